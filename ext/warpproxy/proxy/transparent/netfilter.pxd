# Netfilter's messages on a handshake's path: a logged packet, and the end of a conntrack entry.

from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset, strncmp

cimport warpproxy.relay.linux as linux
from warpproxy.proxy.transparent.headers cimport Ends, Segment, address_bytes, parse
from warpproxy.proxy.transparent.system cimport MSG_DONTWAIT, load32, store16


cdef enum:
    NAME_BYTES = 24
    HEADERS_BYTES = 20      # netlink's and netfilter's
    LOGGED_PACKET = 0x400
    LOG_MARK = 2
    LOG_IN_DEVICE = 4
    LOG_OUT_DEVICE = 5
    LOG_PAYLOAD = 9
    LOG_PREFIX = 10
    DELETE_ENTRY = 0x102
    REQUEST_WITH_ACK = 0x5
    NESTED = 0x8000
    ENTRY_ORIGINAL = 1
    ENTRY_ZONE = 18
    TUPLE_IP = 1
    TUPLE_PROTOCOL = 2
    PROTOCOL_NUMBER = 1
    SOURCE_PORT = 2
    DESTINATION_PORT = 3


# The first members of packet_log.Event, in its order. The rest are about flows.
cdef enum Event:
    ROUTED
    OUTBOUND
    INBOUND
    CLIENT_RESET
    ASTRAY
    CLASSED
    REPEATED
    REHEARSED
    DIALLED
    GREETED
    ANSWERED
    MOST_EVENTS = 32


cdef struct EventNames:
    int count
    char names[<int>MOST_EVENTS][<int>NAME_BYTES]


cdef struct Logged:
    int event
    uint32_t mark
    uint32_t in_device
    uint32_t out_device
    Segment segment


cdef struct Header:
    uint32_t length
    uint16_t kind
    uint16_t flags


cdef struct Attribute:
    uint16_t length
    uint16_t kind


cdef inline bint decode(
    Logged *logged, const Header *header, const EventNames *events
) noexcept nogil:
    """Of a message that is there in full."""
    cdef const Attribute *attribute
    cdef const uint8_t *value
    cdef uint32_t at = HEADERS_BYTES
    cdef int index, size
    logged.event = -1
    logged.mark = logged.in_device = logged.out_device = logged.segment.length = 0
    while header.kind == LOGGED_PACKET and at + 4 <= header.length:
        attribute = <const Attribute *>(<const uint8_t *>header + at)
        value, size = <const uint8_t *>(attribute + 1), attribute.length - 4
        if size < 0 or at + attribute.length > header.length:
            return False
        if attribute.kind == LOG_PAYLOAD:
            parse(&logged.segment, value, size)
        elif attribute.kind == LOG_PREFIX and size:
            for index in range(events.count):
                if strncmp(events.names[index], <const char *>value, size) == 0:
                    logged.event = index
                    break
        elif attribute.kind == LOG_MARK and size == 4:
            logged.mark = load32(value)
        elif attribute.kind == LOG_IN_DEVICE and size == 4:
            logged.in_device = load32(value)
        elif attribute.kind == LOG_OUT_DEVICE and size == 4:
            logged.out_device = load32(value)
        at += (attribute.length + 3) & ~3
    return logged.event >= 0 and logged.segment.length > 0


cdef inline uint8_t *put(uint8_t *at, int kind, const void *value, int size) noexcept nogil:
    """Writes an attribute, and returns its end. Without a value, what follows is nested in it."""
    (<Attribute *>at).length, (<Attribute *>at).kind = 4 + size, kind
    if value == NULL:
        return at + 4
    memcpy(at + 4, value, size)
    return at + 4 + ((size + 3) & ~3)


cdef inline uint8_t *put16(uint8_t *at, int kind, int number) noexcept nogil:
    cdef uint8_t[2] value
    store16(value, number)
    return put(at, kind, value, 2)


cdef inline void forget(int netlink_fd, const Ends *ends, int zone) noexcept nogil:
    """Else the client's own SYN would join that entry, with its NAT and sequence numbers."""
    cdef uint32_t[64] message
    cdef uint8_t protocol = linux.IPPROTO_TCP
    cdef int size = address_bytes(ends), source_kind = 1 if ends.version == 4 else 3
    cdef int ip_bytes = 2 * (4 + size), protocol_bytes = 3 * 8
    cdef uint8_t *start = <uint8_t *>message
    memset(message, 0, sizeof(message))
    start[16] = linux.AF_INET if ends.version == 4 else linux.AF_INET6
    cdef uint8_t *at = start + <int>HEADERS_BYTES
    at = put(at, ENTRY_ORIGINAL | NESTED, NULL, 8 + ip_bytes + protocol_bytes)
    at = put(at, TUPLE_IP | NESTED, NULL, ip_bytes)
    at = put(at, source_kind, ends.source, size)
    at = put(at, source_kind + 1, ends.destination, size)
    at = put(at, TUPLE_PROTOCOL | NESTED, NULL, protocol_bytes)
    at = put(at, PROTOCOL_NUMBER, &protocol, 1)
    at = put16(at, SOURCE_PORT, ends.source_port)
    at = put16(at, DESTINATION_PORT, ends.destination_port)
    at = put16(at, ENTRY_ZONE, zone)
    cdef Header header = Header(at - start, DELETE_ENTRY, REQUEST_WITH_ACK)
    memcpy(start, &header, sizeof(header))
    linux.send(netlink_fd, message, header.length, 0)
    # A reset has often removed it already, so the verdict tells nothing.
    linux.recv(netlink_fd, message, sizeof(message), MSG_DONTWAIT)
