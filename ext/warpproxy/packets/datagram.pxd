# A UDP or ESP packet as a pair sees it: a payload, which crosses a path unchanged, and headers,
# which may not.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from warpproxy.packets._headers cimport (
    ADDRESS_BYTES, ESP, IPV4_BYTES, IPV6_BYTES, UDP, UDP_BYTES, Ip, parse_ip,
)
from warpproxy.packets._stage cimport Arrival
from warpproxy.packets._table cimport Key
from warpproxy.packets.messages cimport MAX_PACKET_BYTES
from warpproxy.packets.wire cimport (
    fold, load16, load32, load64, set_ipv4_checksum, store16, store32, sum_words,
)


cdef enum:
    DONT_FRAGMENT = 0x4000
    FLOW_LABEL_BITS = 0xFFFFF
    ECN_BITS = 3
    ECN_CAPABLE = 2


# What a packet's headers hold besides its key.
cdef struct Look:
    uint8_t version
    uint8_t traffic_class
    uint8_t hop_limit
    bint has_checksum
    # IPv4's flags, or IPv6's flow label.
    uint32_t extra


cdef struct Datagram:
    # Its label is the protocol, and then the ports or the security association.
    Key key
    Look look
    const uint8_t *payload
    uint16_t size_bytes
    uint64_t hash


cdef inline bint parse_datagram(const Arrival *arrival, Datagram *datagram) noexcept nogil:
    """Fills in all but the hash."""
    cdef Ip ip
    if not (
        parse_ip(arrival.data, arrival.copied_bytes, &ip)
        and UDP_BYTES <= ip.payload_bytes == ip.copied_bytes
        and ip.header_bytes + ip.payload_bytes <= MAX_PACKET_BYTES
        and ip.protocol in (UDP, ESP)
        and (ip.protocol == ESP or load16(ip.payload + 4) == ip.payload_bytes)
    ):
        return False
    cdef uint32_t header_bytes = UDP_BYTES if ip.protocol == UDP else 0
    memcpy(datagram.key.source, ip.source, ADDRESS_BYTES)
    memcpy(datagram.key.destination, ip.destination, ADDRESS_BYTES)
    datagram.key.label = <uint64_t>ip.protocol << 32 | load32(ip.payload)
    datagram.look = Look(
        ip.version, ip.traffic_class, ip.hop_limit, load16(ip.payload + 6) != 0,
        load16(arrival.data + 6) & DONT_FRAGMENT if ip.version == 4
        else load32(arrival.data) & FLOW_LABEL_BITS,
    )
    datagram.payload = ip.payload + header_bytes
    datagram.size_bytes = ip.payload_bytes - header_bytes
    return True


cdef inline uint8_t protocol_of(const Key *key) noexcept nogil:
    return <uint8_t>(key.label >> 32)


cdef inline bint has_helped_port(const Key *key) noexcept nogil:
    """NATs commonly rewrite addresses inside SNMP, H.323, SIP and Amanda."""
    return protocol_of(key) == UDP and (
        _is_helped(<uint16_t>key.label) or _is_helped(<uint16_t>(key.label >> 16))
    )


cdef inline bint _is_helped(uint16_t port) noexcept nogil:
    return port in (161, 162, 1719, 5060, 10080)


cdef inline bint is_ipv4(const uint8_t *address) noexcept nogil:
    return load64(address) == 0 and load32(address + 8) == 0xFFFF


cdef inline Key reverse_of(const Key *key) noexcept nogil:
    """Of a UDP flow's answers."""
    cdef Key reverse
    memcpy(reverse.source, key.destination, ADDRESS_BYTES)
    memcpy(reverse.destination, key.source, ADDRESS_BYTES)
    reverse.label = key.label >> 32 << 32 | (key.label & 0xFFFF) << 16 | key.label >> 16 & 0xFFFF
    return reverse


cdef inline uint32_t hint_of(const Key *key) noexcept nogil:
    """A byte each for the source, the destination, the source port and the destination port."""
    return (
        _to_byte(sum_words(key.source, ADDRESS_BYTES)) << 24
        | _to_byte(sum_words(key.destination, ADDRESS_BYTES)) << 16
        | _to_byte(key.label >> 16 & 0xFFFF) << 8
        | _to_byte(key.label & 0xFFFF)
    )


cdef inline uint32_t _to_byte(uint32_t value) noexcept nogil:
    return <uint32_t>(value * 0x9E3779B1U) >> 24


cdef inline uint32_t build_packet(uint8_t *packet, const Datagram *datagram) noexcept nogil:
    """Returns its size, which is that of the packet that `datagram` could be parsed from."""
    cdef const Look *look = &datagram.look
    cdef uint8_t protocol = protocol_of(&datagram.key), traffic_class = look.traffic_class
    cdef uint32_t ip_bytes = IPV4_BYTES if look.version == 4 else IPV6_BYTES
    cdef uint32_t address_bytes = 4 if look.version == 4 else ADDRESS_BYTES
    cdef uint32_t size_bytes = datagram.size_bytes + (UDP_BYTES if protocol == UDP else 0)
    cdef uint8_t *addresses = packet + ip_bytes - 2 * address_bytes
    cdef uint8_t *transport = packet + ip_bytes
    if traffic_class & ECN_BITS == ECN_BITS:
        # The congestion mark was another packet's.
        traffic_class = traffic_class & ~ECN_BITS | ECN_CAPABLE
    memset(packet, 0, ip_bytes)
    memcpy(addresses, datagram.key.source + ADDRESS_BYTES - address_bytes, address_bytes)
    memcpy(
        addresses + address_bytes, datagram.key.destination + ADDRESS_BYTES - address_bytes,
        address_bytes,
    )
    if look.version == 4:
        packet[0], packet[1], packet[8], packet[9] = 0x45, traffic_class, look.hop_limit, protocol
        store16(packet + 2, ip_bytes + size_bytes)
        # Any identification will do that differs between packets.
        store16(packet + 4, <uint32_t>datagram.hash)
        store16(packet + 6, look.extra)
        set_ipv4_checksum(packet)
    else:
        store32(packet, 6 << 28 | traffic_class << 20 | look.extra)
        store16(packet + 4, size_bytes)
        packet[6], packet[7] = protocol, look.hop_limit
    memcpy(transport + size_bytes - datagram.size_bytes, datagram.payload, datagram.size_bytes)
    if protocol == UDP:
        store32(transport, <uint32_t>datagram.key.label)
        store32(transport + 4, size_bytes << 16)
        if look.has_checksum:
            store16(transport + 6, _udp_checksum(addresses, 2 * address_bytes, size_bytes))
    return ip_bytes + size_bytes


cdef inline uint16_t _udp_checksum(
    const uint8_t *addresses, uint32_t address_bytes, uint32_t udp_bytes
) noexcept nogil:
    """The datagram follows the addresses."""
    cdef uint32_t size_bytes = address_bytes + udp_bytes
    cdef uint32_t total = sum_words(addresses, size_bytes) + UDP + udp_bytes
    if size_bytes % 2:
        total += addresses[size_bytes - 1] << 8
    return <uint16_t>~fold(total) or 0xFFFF
