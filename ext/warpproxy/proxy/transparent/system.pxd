# The parts of libc and Linux that the handshakes call, beyond the relay's.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from warpproxy.relay.linux cimport sockaddr, socklen_t


cdef extern from "<sys/socket.h>" nogil:
    enum:
        SO_REUSEADDR, MSG_DONTWAIT

    struct iovec:
        void *iov_base
        size_t iov_len

    struct msghdr:
        void *msg_name
        socklen_t msg_namelen
        iovec *msg_iov
        size_t msg_iovlen
        void *msg_control
        size_t msg_controllen

    struct mmsghdr:
        msghdr msg_hdr
        unsigned int msg_len

    struct cmsghdr:
        size_t cmsg_len
        int cmsg_level
        int cmsg_type

    size_t CMSG_LEN(size_t length)
    size_t CMSG_SPACE(size_t length)
    int bind(int fd, const sockaddr *address, socklen_t length)
    int getsockname(int fd, sockaddr *address, socklen_t *length)
    ssize_t sendmsg(int fd, const msghdr *message, int flags)
    int recvmmsg(int fd, mmsghdr *messages, unsigned int count, int flags, void *timeout)


cdef extern from "<netinet/in.h>" nogil:
    enum:
        IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, IP_PKTINFO, IP_TOS, IP_TRANSPARENT, IP_TTL
        IPPROTO_IPV6, IPV6_PKTINFO, IPV6_TCLASS, IPV6_TRANSPARENT, IPV6_UNICAST_HOPS


cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN


cdef extern from "<net/if.h>" nogil:
    struct hardware_address "sockaddr":
        uint16_t sa_family
        char sa_data[14]

    struct ifreq:
        char ifr_name[16]
        int ifr_ifindex
        hardware_address ifr_hwaddr


cdef extern from "<net/if_arp.h>" nogil:
    enum:
        ARPHRD_ETHER


cdef extern from "<sys/ioctl.h>" nogil:
    enum:
        SIOCGIFHWADDR, SIOCGIFNAME

    int ioctl(int fd, unsigned long request, ifreq *interface)


cdef extern from "<sys/syscall.h>" nogil:
    enum:
        SYS_bpf, SYS_sched_setattr


cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)


# struct sched_attr, as first published.
cdef struct Scheduling:
    uint32_t size, policy
    uint64_t flags
    int nice
    uint32_t priority
    uint64_t slice_ns, deadline_ns, period_ns


cdef inline uint32_t load16(const uint8_t *at) noexcept nogil:
    """In the network's byte order, as are the next three."""
    return at[0] << 8 | at[1]


cdef inline uint32_t load32(const uint8_t *at) noexcept nogil:
    return load16(at) << 16 | load16(at + 2)


cdef inline void store16(uint8_t *at, uint32_t value) noexcept nogil:
    at[0] = <uint8_t>(value >> 8)
    at[1] = <uint8_t>value


cdef inline void store32(uint8_t *at, uint32_t value) noexcept nogil:
    store16(at, value >> 16)
    store16(at + 2, value)
