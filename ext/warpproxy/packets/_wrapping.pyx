"""Reads and writes GTP-U (3GPP TS 29.281), with 5G's PDU session container (TS 38.415)."""

from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy, memset

from warpproxy.packets._headers cimport (
    ADDRESS_BYTES, IPV4_BYTES, IPV6_BYTES, UDP, UDP_BYTES, Ip, parse_ip,
)
from warpproxy.packets.wire cimport (
    fold, load16, load32, set_ipv4_checksum, store16, store32, sum_words,
)

cdef enum:
    GTP_BYTES = 8
    GTP_1 = 0x30
    HAS_EXTENSION = 4
    HAS_PDU_NUMBER = 1
    HAS_OPTIONAL_WORD = 7
    G_PDU = 255
    SESSION_CONTAINER = 0x85
    # The container's flags for timestamps, delays and sequence numbers.
    PER_PACKET_FIELDS = 0x0F
    QOS_FLOW_BITS = 0x3F
    DSCP_BITS = 0xFC
    HOP_LIMIT = 64


cdef bint unwrap(const Ip *outer, Wrapping *wrapping, Ip *inner) noexcept nogil:
    if outer.protocol != UDP or outer.payload_bytes != outer.copied_bytes:
        return False
    if outer.payload_bytes < UDP_BYTES + GTP_BYTES:
        return False
    cdef const uint8_t *gtp = outer.payload + UDP_BYTES
    cdef uint32_t size_bytes = outer.payload_bytes - UDP_BYTES, at = GTP_BYTES, extension_bytes
    cdef uint8_t kind = 0
    if gtp[0] & 0xF0 != GTP_1 or gtp[1] != G_PDU or load16(gtp + 2) != size_bytes - GTP_BYTES:
        return False
    wrapping.version, wrapping.traffic_class = outer.version, outer.traffic_class & DSCP_BITS
    memcpy(wrapping.source, outer.source, ADDRESS_BYTES)
    memcpy(wrapping.destination, outer.destination, ADDRESS_BYTES)
    wrapping.ports, wrapping.tunnel_id = load32(outer.payload), load32(gtp + 4)
    wrapping.container_bytes, wrapping.is_plain = 0, not gtp[0] & HAS_PDU_NUMBER
    if gtp[0] & HAS_OPTIONAL_WORD:
        at += 4
        if at > size_bytes:
            return False
        kind = gtp[at - 1] if gtp[0] & HAS_EXTENSION else 0
    while kind:
        extension_bytes = 4 * gtp[at] if at < size_bytes else 0
        if not 0 < extension_bytes <= size_bytes - at:
            return False
        if kind == SESSION_CONTAINER:
            keep_container(wrapping, gtp + at, extension_bytes)
        else:
            wrapping.is_plain = False
        at += extension_bytes
        kind = gtp[at - 1]
    return (
        parse_ip(gtp + at, size_bytes - at, inner)
        and inner.header_bytes + inner.payload_bytes == size_bytes - at
    )


cdef void keep_container(Wrapping *wrapping, const uint8_t *data, uint32_t size) noexcept nogil:
    """Of one with fields that differ by packet, only its type and its QoS flow."""
    if size > MAX_CONTAINER_BYTES or data[1] & PER_PACKET_FIELDS:
        wrapping.is_plain, wrapping.container_bytes = False, 4
        store16(wrapping.container, 1 << 8 | data[1] & 0xF0)
        store16(wrapping.container + 2, (data[2] & QOS_FLOW_BITS) << 8)
    else:
        wrapping.container_bytes = size
        memcpy(wrapping.container, data, size)
        wrapping.container[size - 1] = 0


cdef uint32_t wrap(const Wrapping *wrapping, uint8_t *packet, uint32_t size_bytes) noexcept nogil:
    """With no sequence number, which is optional: our packets are not the sender's, one for one."""
    cdef uint32_t optional_bytes = wrapping.container_bytes + 4 if wrapping.container_bytes else 0
    cdef uint8_t *gtp = packet - optional_bytes - GTP_BYTES
    cdef uint8_t *udp = gtp - UDP_BYTES
    gtp[0], gtp[1] = GTP_1 | (HAS_EXTENSION if optional_bytes else 0), G_PDU
    store16(gtp + 2, optional_bytes + size_bytes)
    store32(gtp + 4, wrapping.tunnel_id)
    if optional_bytes:
        store32(gtp + GTP_BYTES, SESSION_CONTAINER)
        memcpy(gtp + GTP_BYTES + 4, wrapping.container, wrapping.container_bytes)
    cdef Ip ip
    ip.version, ip.protocol, ip.traffic_class = wrapping.version, UDP, wrapping.traffic_class
    ip.hop_limit, ip.identification, ip.payload_bytes = HOP_LIMIT, 0, packet - udp + size_bytes
    memcpy(ip.source, wrapping.source, ADDRESS_BYTES)
    memcpy(ip.destination, wrapping.destination, ADDRESS_BYTES)
    store32(udp, wrapping.ports)
    store32(udp + 4, ip.payload_bytes << 16)
    if ip.version == 6:
        store16(udp + 6, transport_checksum(&ip, udp) or 0xFFFF)
    return packet - udp + write_ip(udp - (IPV4_BYTES if ip.version == 4 else IPV6_BYTES), &ip)


cdef uint32_t write_ip(uint8_t *packet, const Ip *ip) noexcept nogil:
    if ip.version == 6:
        store32(packet, <uint32_t>6 << 28 | ip.traffic_class << 20)
        store16(packet + 4, ip.payload_bytes)
        packet[6], packet[7] = ip.protocol, ip.hop_limit
        memcpy(packet + 8, ip.source, ADDRESS_BYTES)
        memcpy(packet + 24, ip.destination, ADDRESS_BYTES)
        return IPV6_BYTES
    memset(packet, 0, IPV4_BYTES)
    packet[0], packet[1], packet[8], packet[9] = 0x45, ip.traffic_class, ip.hop_limit, ip.protocol
    store16(packet + 2, IPV4_BYTES + ip.payload_bytes)
    store16(packet + 4, ip.identification)
    # TCP finds its path's MTU. A tunnel's own packets may be fragmented.
    packet[6] = 0 if ip.protocol == UDP else 0x40
    memcpy(packet + 12, ip.source + 12, 4)
    memcpy(packet + 16, ip.destination + 12, 4)
    set_ipv4_checksum(packet)
    return IPV4_BYTES


cdef uint32_t sum_addresses(const Ip *ip) noexcept nogil:
    """A mapped IPv4 address sums as the plain one does: its 0xFFFF is a zero."""
    return sum_words(ip.source, ADDRESS_BYTES) + sum_words(ip.destination, ADDRESS_BYTES)


cdef uint32_t transport_checksum(const Ip *ip, const uint8_t *payload) noexcept nogil:
    cdef uint32_t size_bytes = ip.payload_bytes
    cdef uint32_t total = sum_addresses(ip) + ip.protocol + size_bytes
    if size_bytes & 1:
        total += payload[size_bytes - 1] << 8
    return 0xFFFF - fold(total + sum_words(payload, size_bytes))
