# Packets between a spliced leg and the address on lo that stands in for its peer. We write them
# on the packet socket that held packets come by.

from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memset

cimport warpproxy.capture.splice as splice
cimport warpproxy.relay.linux as linux
from warpproxy.packets.wire cimport fold, sum_words
from warpproxy.relay.linux cimport htonl, htons
from warpproxy.relay.model cimport Splice


cdef enum:
    # The packet socket's virtio header keeps a held packet's segment size and checksum state.
    VIRTIO_BYTES = 10
    MAC_BYTES = 12
    ETHERTYPE_IPV4 = 0x0800
    LOOPBACK_DEVICE = 1
    DONT_FRAGMENT = 0x4000
    FIN = 0x01
    ACK = 0x10
    MOST_PROBE_BYTES = 32768


cdef packed struct Link:
    uint8_t virtio[<int>VIRTIO_BYTES]
    uint8_t macs[<int>MAC_BYTES]
    uint16_t ethertype


cdef struct Ipv4:
    uint8_t version_length
    uint8_t service
    uint16_t total_bytes
    uint32_t fragment
    uint8_t hops
    uint8_t protocol
    uint16_t checksum
    uint32_t source
    uint32_t destination


cdef struct Ack:
    Link link
    Ipv4 ip
    uint16_t ports[2]
    uint32_t sequence
    uint32_t acknowledged
    uint16_t flags
    uint16_t window
    uint16_t checksum
    uint16_t urgent
    uint32_t stamp[3]


cdef struct Probe:
    Ack ack
    uint8_t zeros[<int>MOST_PROBE_BYTES]


cdef struct TooBig:
    Link link
    Ipv4 ip
    uint16_t type_code
    uint16_t checksum
    uint32_t mtu
    Ipv4 quoted
    uint16_t ports[2]
    uint32_t sequence


cdef inline uint32_t leg_address(Splice *shared, splice.flow *flow, int side) noexcept nogil:
    return htonl(splice.LEG_NETWORK | (flow - shared.flows) << 1 | side)


cdef inline uint16_t checksum(const void *data, size_t length, uint32_t total) noexcept nogil:
    return htons(<uint16_t>~fold(total + sum_words(<const uint8_t *>data, length)))


cdef inline void write_ip(
    Ipv4 *ip, uint32_t source, uint32_t destination, int protocol, size_t total_bytes
) noexcept nogil:
    cdef uint32_t fragment = htonl(DONT_FRAGMENT)
    ip[0] = Ipv4(0x45, 0, htons(total_bytes), fragment, 64, protocol, 0, source, destination)
    ip.checksum = checksum(ip, sizeof(Ipv4), 0)


cdef inline void send_frame(Splice *shared, Link *link, size_t length) noexcept nogil:
    cdef linux.sockaddr_ll loopback
    memset(&loopback, 0, sizeof(loopback))
    loopback.sll_family = linux.AF_PACKET
    loopback.sll_ifindex = LOOPBACK_DEVICE
    loopback.sll_protocol = link.ethertype = htons(ETHERTYPE_IPV4)
    memset(link.macs, 0, MAC_BYTES)
    linux.sendto(shared.packet_fd, link, length, 0, <linux.sockaddr *>&loopback, sizeof(loopback))


cdef inline void send_ack(
    Splice *shared, Ack *ack, uint32_t source, uint32_t destination, size_t zeros
) noexcept nogil:
    """The caller has set the rest of the header, and as many zeros after it."""
    cdef size_t header_bytes = sizeof(Ack) - sizeof(Link) - sizeof(Ipv4)
    cdef size_t tcp_bytes = header_bytes + zeros
    write_ip(&ack.ip, source, destination, linux.IPPROTO_TCP, sizeof(Ipv4) + tcp_bytes)
    ack.flags |= htons(header_bytes // 4 << 12 | ACK)
    ack.stamp[0] = htonl(0x0101080a)
    # The two addresses come just before the segment.
    ack.checksum = checksum(&ack.ip.source, 8 + header_bytes, linux.IPPROTO_TCP + tcp_bytes)
    send_frame(shared, &ack.link, sizeof(Ack) + zeros)


cdef inline void acknowledge_syn(
    Splice *shared, splice.flow *flow, int side, uint32_t tsecr
) noexcept nogil:
    """To a new leg, in its peer's name. It learns the peer's window, clock and RTT from this."""
    cdef Ack ack
    memset(&ack, 0, sizeof(ack))
    ack.ports[0], ack.ports[1] = flow.key.ports[side], htons(shared.settings.leg_port)
    ack.sequence = htonl(flow.connection.ends[side].first_sequence)
    ack.acknowledged = htonl(flow.connection.ends[1 - side].first_sequence)
    ack.window = htons(flow.connection.ends[side].window)
    ack.stamp[1], ack.stamp[2] = htonl(flow.legs[1 - side].shown_tsval), htonl(tsecr)
    send_ack(shared, &ack, flow.legs[side].peer, leg_address(shared, flow, side), 0)


cdef inline void send_as_leg(
    Splice *shared, splice.flow *flow, int side, uint32_t sequence, int flags, size_t zeros
) noexcept nogil:
    cdef Probe probe
    cdef Ack *ack = &probe.ack
    memset(&probe, 0, sizeof(Ack) + zeros)
    ack.ports[0], ack.ports[1] = htons(shared.settings.leg_port), flow.key.ports[side]
    ack.sequence = htonl(sequence)
    ack.acknowledged = htonl(flow.legs[side].promised)
    ack.flags = htons(flags)
    ack.window = htons(flow.connection.ends[1 - side].window)
    send_ack(shared, ack, leg_address(shared, flow, side), flow.legs[side].peer, zeros)


cdef inline void probe_peer(
    Splice *shared, splice.flow *flow, int side, size_t size
) noexcept nogil:
    """A segment that ends before what its end has acknowledged. Any TCP answers, and drops it."""
    size = min(size, <size_t>MOST_PROBE_BYTES)
    send_as_leg(shared, flow, side, flow.connection.ends[side].acknowledged - size - 1, 0, size)


cdef inline void report_too_big(
    Splice *shared, splice.flow *flow, int side, uint32_t sequence, uint32_t mtu
) noexcept nogil:
    """To a leg, which checks that the number is in flight."""
    cdef uint32_t own = leg_address(shared, flow, side), peer = flow.legs[side].peer
    cdef TooBig error
    memset(&error, 0, sizeof(error))
    write_ip(&error.ip, peer, own, linux.IPPROTO_ICMP, sizeof(error) - sizeof(Link))
    write_ip(&error.quoted, own, peer, linux.IPPROTO_TCP, mtu + 1)
    error.type_code = htons(0x0304)
    error.mtu = htonl(mtu)
    error.ports[0], error.ports[1] = htons(shared.settings.leg_port), flow.key.ports[side]
    error.sequence = htonl(sequence)
    error.checksum = checksum(&error.type_code, sizeof(error) - sizeof(Link) - sizeof(Ipv4), 0)
    send_frame(shared, &error.link, sizeof(error))
