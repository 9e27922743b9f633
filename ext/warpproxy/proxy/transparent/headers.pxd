# The headers of a handshake's segments: read from the packet log, and made fit to send again.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from warpproxy.proxy.transparent.system cimport load16, load32, store16, store32
from warpproxy.relay.linux cimport AF_INET, AF_INET6, IPPROTO_TCP, sockaddr_in6


cdef enum:
    MAX_HEADER_BYTES = 100
    TCP_HEADER_BYTES = 20
    SYN = 0x02
    RST = 0x04
    ACK = 0x10
    ECE_AND_CWR = 0xC0
    OPTION_END = 0
    OPTION_PADDING = 1
    OPTION_MSS = 2


# A connection, as one of its packets names it. Without padding, and zero past an IPv4 address.
cdef struct Ends:
    uint8_t source[16]
    uint8_t destination[16]
    uint16_t source_port
    uint16_t destination_port
    uint32_t version


cdef struct Segment:
    Ends ends
    uint8_t traffic_class   # the DSCP, in the upper six bits
    uint8_t hop_limit
    uint8_t tcp_offset
    uint8_t length          # 0 while there is no segment
    uint8_t data[<int>MAX_HEADER_BYTES]


cdef inline int address_bytes(const Ends *ends) noexcept nogil:
    return 4 if ends.version == 4 else 16


cdef inline bint are_same(const Ends *first, const Ends *second) noexcept nogil:
    return memcmp(first, second, sizeof(Ends)) == 0


cdef inline Ends reverse(const Ends *ends) noexcept nogil:
    cdef Ends back
    memcpy(back.source, ends.destination, 16)
    memcpy(back.destination, ends.source, 16)
    back.source_port, back.destination_port = ends.destination_port, ends.source_port
    back.version = ends.version
    return back


cdef inline uint32_t hash_of(const Ends *ends, uint64_t secret) noexcept nogil:
    """Other hosts choose the ends, and must not be able to choose the hash."""
    cdef uint64_t[5] words
    cdef uint64_t mixed = secret
    cdef int index
    memcpy(words, ends, sizeof(words))
    for index in range(5):
        mixed = (mixed ^ words[index]) * 0x9E3779B97F4A7C15ULL
        mixed = (mixed ^ mixed >> 32) * (secret | 1)
        mixed ^= mixed >> 29
    return mixed >> 32


cdef inline sockaddr_in6 to_sockaddr(int version, const uint8_t *host, int port) noexcept nogil:
    """Holds a sockaddr_in for IPv4."""
    cdef sockaddr_in6 address
    cdef uint8_t *raw = <uint8_t *>&address
    memset(raw, 0, sizeof(address))
    address.sin6_family = AF_INET if version == 4 else AF_INET6
    store16(raw + 2, port)
    memcpy(raw + (4 if version == 4 else 8), host, 4 if version == 4 else 16)
    return address


cdef inline sockaddr_in6 destination_of(const Ends *ends) noexcept nogil:
    return to_sockaddr(ends.version, ends.destination, ends.destination_port)


cdef inline Ends between(const sockaddr_in6 *source, const sockaddr_in6 *target) noexcept nogil:
    cdef Ends ends
    memset(&ends, 0, sizeof(ends))
    ends.version = 4 if source.sin6_family == AF_INET else 6
    cdef int offset = 4 if ends.version == 4 else 8
    memcpy(ends.source, <const uint8_t *>source + offset, address_bytes(&ends))
    memcpy(ends.destination, <const uint8_t *>target + offset, address_bytes(&ends))
    ends.source_port = load16(<const uint8_t *>source + 2)
    ends.destination_port = load16(<const uint8_t *>target + 2)
    return ends


cdef inline bint parse(Segment *segment, const uint8_t *packet, int length) noexcept nogil:
    """False for anything but a whole TCP header right after a plain IP header."""
    cdef int version = packet[0] >> 4 if length else 0
    cdef int start = 20 if version == 4 else 40
    if version not in (4, 6) or length < start + TCP_HEADER_BYTES:
        return False
    if packet[9 if version == 4 else 6] != IPPROTO_TCP or (version == 4 and packet[0] != 0x45):
        return False
    cdef int end = start + (packet[start + 12] >> 4) * 4
    if not start + TCP_HEADER_BYTES <= end <= length:
        return False
    cdef Ends *ends = &segment.ends
    memset(ends, 0, sizeof(Ends))
    ends.version = version
    cdef int size = address_bytes(ends)
    memcpy(ends.source, packet + start - 2 * size, size)
    memcpy(ends.destination, packet + start - size, size)
    ends.source_port, ends.destination_port = load16(packet + start), load16(packet + start + 2)
    segment.traffic_class = (packet[1] if version == 4 else load16(packet) >> 4) & 0xFC
    segment.hop_limit = packet[8 if version == 4 else 7]
    segment.tcp_offset, segment.length = start, end
    memcpy(segment.data, packet, end)
    return True


cdef inline Segment made(Ends ends, int flags, uint32_t sequence, uint32_t acked) noexcept nogil:
    cdef Segment segment
    memset(&segment, 0, sizeof(segment))
    cdef int size = address_bytes(&ends), start = 20 if ends.version == 4 else 40
    cdef uint8_t *tcp = segment.data + start
    segment.ends, segment.hop_limit = ends, 64
    segment.tcp_offset, segment.length = start, start + TCP_HEADER_BYTES
    if ends.version == 4:
        segment.data[0], segment.data[8], segment.data[9] = 0x45, segment.hop_limit, IPPROTO_TCP
    else:
        segment.data[0], segment.data[6], segment.data[7] = 0x60, IPPROTO_TCP, segment.hop_limit
    memcpy(tcp - 2 * size, ends.source, size)
    memcpy(tcp - size, ends.destination, size)
    store16(tcp, ends.source_port)
    store16(tcp + 2, ends.destination_port)
    store32(tcp + 4, sequence)
    store32(tcp + 8, acked)
    tcp[12], tcp[13] = 0x50, flags
    store16(tcp + 14, 0xFFFF)
    return segment


cdef inline uint32_t sequence_after(const Segment *syn) noexcept nogil:
    return load32(syn.data + syn.tcp_offset + 4) + 1U


cdef inline uint32_t sequence_of(const Segment *segment) noexcept nogil:
    return load32(segment.data + segment.tcp_offset + 4)


cdef inline Segment reset_after(const Segment *syn) noexcept nogil:
    """What would end the connection that this SYN or SYN-ACK has begun."""
    return made(syn.ends, RST, sequence_after(syn), 0)


cdef inline uint32_t signature_of(const Segment *segment) noexcept nogil:
    return load16(segment.data + segment.tcp_offset + 18)


cdef inline Segment with_signature(Segment segment, uint32_t signature) noexcept nogil:
    store16(segment.data + segment.tcp_offset + 18, signature)
    return segment


cdef inline bint asks_for_ecn(const Segment *syn) noexcept nogil:
    return syn.data[syn.tcp_offset + 13] & ECE_AND_CWR == ECE_AND_CWR


cdef inline int mss_of(const Segment *syn) noexcept nogil:
    """What it announces, or the protocol's default."""
    cdef int at = syn.tcp_offset + TCP_HEADER_BYTES
    while at + 4 <= syn.length and syn.data[at] != OPTION_END:
        if syn.data[at] == OPTION_MSS and syn.data[at + 1] == 4:
            return load16(syn.data + at + 2)
        at += 1 if syn.data[at] == OPTION_PADDING else max(syn.data[at + 1], 2)
    return 536 if syn.ends.version == 4 else 1220


cdef inline uint32_t checksum(const uint8_t *data, int length, uint32_t total) noexcept nogil:
    cdef int at
    for at in range(0, length, 2):
        total += load16(data + at)
    total = (total & 0xFFFF) + (total >> 16)
    return ~(total + (total >> 16))


cdef inline void seal(Segment *segment) noexcept nogil:
    """Sets the length, which leaves out any data, and the checksums, which offloading left open."""
    cdef uint8_t *ip = segment.data
    cdef uint8_t *tcp = ip + segment.tcp_offset
    cdef int tcp_bytes = segment.length - segment.tcp_offset
    cdef int both_bytes = 2 * address_bytes(&segment.ends)
    if segment.ends.version == 4:
        store16(ip + 2, segment.length)
        store16(ip + 10, 0)
        store16(ip + 10, checksum(ip, segment.tcp_offset, 0))
    else:
        store16(ip + 4, tcp_bytes)
    store16(tcp + 16, 0)
    # The addresses end the IP header.
    store16(tcp + 16, checksum(tcp - both_bytes, both_bytes + tcp_bytes, IPPROTO_TCP + tcp_bytes))
