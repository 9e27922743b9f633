# Makes a leg's socket like the endpoint in whose name it speaks. An int that returns is an errno.

from libc.errno cimport EADDRINUSE, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset, strncmp

cimport warpproxy.proxy.transparent.system as system
cimport warpproxy.relay.linux as linux
from warpproxy.proxy.transparent.headers cimport Ends, Segment, hash_of, mss_of, to_sockaddr
from warpproxy.relay.linux cimport IPPROTO_TCP, SOL_SOCKET


cdef enum:
    LEAST_MSS = 88
    MOST_MSS = 32767
    PORT_TRIES = 8
    # Of tcpi_bytes_acked, in words of eight bytes.
    BYTES_ACKED_INDEX = 15


cdef struct Ports:
    int first
    int count


cdef inline int set_int(int fd, int level, int name, int value) noexcept nogil:
    return errno if linux.setsockopt(fd, level, name, &value, sizeof(value)) < 0 else 0


cdef inline int set_ip(int fd, int version, int name4, int name6, int value) noexcept nogil:
    if version == 4:
        return set_int(fd, system.IPPROTO_IP, name4, value)
    return set_int(fd, system.IPPROTO_IPV6, name6, value)


cdef inline void set_traffic_class(int fd, int version, int traffic_class) noexcept nogil:
    set_ip(fd, version, system.IP_TOS, system.IPV6_TCLASS, traffic_class)


cdef inline void set_hop_limit(int fd, int version, int hop_limit) noexcept nogil:
    set_ip(fd, version, system.IP_TTL, system.IPV6_UNICAST_HOPS, hop_limit)


cdef inline void clamp_mss(int fd, const Segment *syn, const Segment *greeting) noexcept nogil:
    """To what the ends announce, which shows any clamp on the way, the firewall's included."""
    cdef int mss = min(mss_of(syn), mss_of(greeting if greeting.length else syn))
    set_int(fd, IPPROTO_TCP, linux.TCP_MAXSEG, max(mss, <int>LEAST_MSS) if mss <= MOST_MSS else 0)


cdef inline int stand_in_for_client(int fd, const Segment *syn, uint32_t mark) noexcept nogil:
    """So that its SYN is like the client's."""
    cdef int version = syn.ends.version
    clamp_mss(fd, syn, syn)
    if syn.traffic_class:
        set_traffic_class(fd, version, syn.traffic_class)
    set_hop_limit(fd, version, max(syn.hop_limit, 1))
    set_int(fd, SOL_SOCKET, system.SO_REUSEADDR, 1)
    cdef int error = set_int(fd, SOL_SOCKET, linux.SO_MARK, mark)
    return error or set_ip(fd, version, system.IP_TRANSPARENT, system.IPV6_TRANSPARENT, 1)


cdef inline void stand_in_for_server(
    int fd, int version, const Segment *greeting, int hops
) noexcept nogil:
    """So that its packets are like the server's SYN-ACK. A client may check the hop limit."""
    set_traffic_class(fd, version, greeting.traffic_class if greeting.length else 0)
    set_hop_limit(fd, version, max(greeting.hop_limit - hops, 1) if greeting.length else -1)


cdef inline bint has_algorithm(int fd, const char *name) noexcept nogil:
    """A route's `congctl` replaces ours during the handshake."""
    cdef char[16] found
    cdef linux.socklen_t length = sizeof(found)
    found[0] = 0
    linux.getsockopt(fd, IPPROTO_TCP, linux.TCP_CONGESTION, found, &length)
    return strncmp(found, name, sizeof(found)) == 0


cdef inline bint was_established(int fd) noexcept nogil:
    """Also if it has been reset since. SO_ERROR would use that up, and the relay must see it."""
    cdef uint64_t[BYTES_ACKED_INDEX + 1] info
    cdef linux.socklen_t length = sizeof(info)
    memset(info, 0, length)
    linux.getsockopt(fd, IPPROTO_TCP, linux.TCP_INFO, info, &length)
    # The SYN counts as a byte.
    return info[<int>BYTES_ACKED_INDEX] != 0


cdef inline int bind_source(int fd, const Ends *client, int port) noexcept nogil:
    """Without a port, connect() picks an ephemeral one."""
    cdef linux.sockaddr_in6 address = to_sockaddr(client.version, client.source, port)
    if not port:
        set_int(fd, system.IPPROTO_IP, system.IP_BIND_ADDRESS_NO_PORT, 1)
    return errno if system.bind(fd, <linux.sockaddr *>&address, sizeof(address)) < 0 else 0


cdef inline int bind_among(int fd, const Ends *client, Ports ports, uint64_t chance) noexcept nogil:
    # Without SO_REUSEADDR bind() finds a port that none of this client's other flows has. With it
    # afterwards, the application may still listen on that number.
    cdef int attempt, place, error = 0
    set_int(fd, SOL_SOCKET, system.SO_REUSEADDR, 0)
    for attempt in range(PORT_TRIES):
        place = hash_of(client, chance + 2 * attempt) % <uint32_t>ports.count
        if ports.first + place == client.source_port:
            place = (place + 1) % ports.count
        if attempt == PORT_TRIES - 1:
            # Those in TIME_WAIT will do. If this one is live after all, connect() says so.
            set_int(fd, SOL_SOCKET, system.SO_REUSEADDR, 1)
        error = bind_source(fd, client, ports.first + place)
        if error != EADDRINUSE:
            break
    set_int(fd, SOL_SOCKET, system.SO_REUSEADDR, 1)
    return error
