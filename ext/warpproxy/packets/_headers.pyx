"""The headers that the packet path reads. Fragments and IP options are not understood."""

from ipaddress import IPv6Address

from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy, memset

from warpproxy.packets.wire cimport load16, load32

cdef enum:
    FRAGMENT_BITS = 0x3FFF
    END_OPTION = 0
    NOP_OPTION = 1
    MSS_OPTION = 2
    TIMESTAMP_OPTION = 8
    ESP_BYTES = 8
    # Lower ones are reserved. IKE shares ESP's UDP port, and puts zero there.
    FIRST_SPI = 256
    WIREGUARD_DATA = 0x04000000
    WIREGUARD_BYTES = 16
    WIREGUARD_TAG_BYTES = 16


cdef void map_ipv4(uint8_t *mapped, const uint8_t *address) noexcept nogil:
    memset(mapped, 0, 10)
    memset(mapped + 10, 0xFF, 2)
    memcpy(mapped + 12, address, 4)


cdef bint parse_ip(const uint8_t *data, uint32_t copied_bytes, Ip *ip) noexcept nogil:
    if copied_bytes >= IPV4_BYTES and data[0] == 0x45:
        if load16(data + 2) < IPV4_BYTES or load16(data + 6) & FRAGMENT_BITS:
            return False
        ip.version, ip.header_bytes, ip.protocol = 4, IPV4_BYTES, data[9]
        ip.traffic_class, ip.hop_limit, ip.identification = data[1], data[8], load16(data + 4)
        ip.payload_bytes = load16(data + 2) - IPV4_BYTES
        map_ipv4(ip.source, data + 12)
        map_ipv4(ip.destination, data + 16)
    elif copied_bytes >= IPV6_BYTES and data[0] >> 4 == 6:
        ip.version, ip.header_bytes, ip.protocol = 6, IPV6_BYTES, data[6]
        ip.traffic_class, ip.hop_limit, ip.identification = <uint8_t>(load16(data) >> 4), data[7], 0
        ip.payload_bytes = load16(data + 4)
        memcpy(ip.source, data + 8, ADDRESS_BYTES)
        memcpy(ip.destination, data + 24, ADDRESS_BYTES)
    else:
        return False
    ip.payload = data + ip.header_bytes
    ip.copied_bytes = min(copied_bytes - ip.header_bytes, ip.payload_bytes)
    return True


cdef bint parse_tcp(const Ip *ip, Tcp *tcp) noexcept nogil:
    cdef const uint8_t *header = ip.payload
    if ip.protocol != TCP or ip.copied_bytes < TCP_BYTES:
        return False
    cdef uint32_t header_bytes = (header[12] >> 4) * 4, at = TCP_BYTES, option_bytes
    if not TCP_BYTES <= header_bytes <= ip.copied_bytes:
        return False
    tcp.ports, tcp.flags = load32(header), header[13]
    tcp.sequence, tcp.acknowledged = load32(header + 4), load32(header + 8)
    tcp.data_bytes = ip.payload_bytes - header_bytes
    tcp.has_timestamp = tcp.timestamp = tcp.mss_offset = 0
    while at + 1 < header_bytes and header[at] != END_OPTION:
        if header[at] == NOP_OPTION:
            at += 1
            continue
        option_bytes = header[at + 1]
        if option_bytes < 2 or at + option_bytes > header_bytes:
            break
        if header[at] == TIMESTAMP_OPTION and option_bytes == 10:
            tcp.has_timestamp, tcp.timestamp = True, load32(header + at + 2)
        elif header[at] == MSS_OPTION and option_bytes == 4:
            tcp.mss_offset = at + 2
        at += option_bytes
    return True


cdef bint parse_esp(const Ip *ip, Counted *counted) noexcept nogil:
    cdef uint32_t at = UDP_BYTES if ip.protocol == UDP else 0
    if ip.protocol not in (ESP, UDP) or ip.copied_bytes < at + ESP_BYTES:
        return False
    counted.association, counted.counter = load32(ip.payload + at), load32(ip.payload + at + 4)
    return counted.association >= FIRST_SPI


cdef bint parse_wireguard(const Ip *ip, Counted *counted) noexcept nogil:
    if ip.protocol != UDP or ip.copied_bytes < UDP_BYTES + WIREGUARD_BYTES:
        return False
    cdef const uint8_t *header = ip.payload + UDP_BYTES
    counted.association = load32(header + 4)
    # The low half of a little-endian counter.
    counted.counter = header[8] | header[9] << 8 | header[10] << 16 | <uint32_t>header[11] << 24
    return (
        load32(header) == WIREGUARD_DATA
        and ip.payload_bytes >= UDP_BYTES + WIREGUARD_BYTES + WIREGUARD_TAG_BYTES
    )


cdef object address_of(const uint8_t *address):
    mapped = IPv6Address(address[:ADDRESS_BYTES])
    return mapped.ipv4_mapped or mapped
