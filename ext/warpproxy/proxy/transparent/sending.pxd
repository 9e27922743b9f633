# Sends a handshake's segments through a raw socket. Each function returns an errno.

from libc.errno cimport errno
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

cimport warpproxy.proxy.transparent.system as system
cimport warpproxy.relay.linux as linux
from warpproxy.proxy.transparent.headers cimport Segment, address_bytes, seal, to_sockaddr


cdef struct Raw:
    int fd
    uint32_t mark


cdef struct Control:
    int level
    int kind
    int size
    uint8_t value[20]


cdef inline int send_routed(Raw *raw, Segment segment, uint32_t mark) noexcept nogil:
    """For a mark that is routed to this host. EPERM says that a rule dropped it at once."""
    set_mark(raw, mark)
    return transmit(raw, &segment, segment.ends.destination, NULL)


cdef inline int send_as_leg(Raw *raw, Segment segment, uint32_t mark) noexcept nogil:
    """Routed as that leg's own packets are."""
    cdef Control source
    memset(&source, 0, sizeof(source))
    if segment.ends.version == 4:
        source.level, source.kind, source.size = system.IPPROTO_IP, system.IP_PKTINFO, 12
    else:
        source.level, source.kind, source.size = system.IPPROTO_IPV6, system.IPV6_PKTINFO, 20
    cdef int offset = 4 if segment.ends.version == 4 else 0
    memcpy(source.value + offset, segment.ends.source, address_bytes(&segment.ends))
    set_mark(raw, mark)
    return transmit(raw, &segment, segment.ends.destination, &source)


cdef inline int send_note(Raw *raw, Segment segment, uint32_t mark) noexcept nogil:
    """The rule that takes a note drops it, so an error tells nothing."""
    cdef Control marking
    marking.level, marking.kind, marking.size = linux.SOL_SOCKET, linux.SO_MARK, sizeof(mark)
    memcpy(marking.value, &mark, sizeof(mark))
    return to_loopback(raw, &segment, &marking)


cdef inline int send_eviction(Raw *raw, Segment syn, uint32_t mark) noexcept nogil:
    set_mark(raw, mark)
    return to_loopback(raw, &syn, NULL)


cdef inline void set_mark(Raw *raw, uint32_t mark) noexcept nogil:
    """On the socket, from where the rules can restore it."""
    if mark != raw.mark:
        linux.setsockopt(raw.fd, linux.SOL_SOCKET, linux.SO_MARK, &mark, sizeof(mark))
        raw.mark = mark


cdef inline int to_loopback(Raw *raw, Segment *segment, const Control *control) noexcept nogil:
    cdef uint8_t[16] host
    memset(host, 0, sizeof(host))
    if segment.ends.version == 4:
        host[0], host[3] = 127, 1
    else:
        host[15] = 1
    return transmit(raw, segment, host, control)


cdef inline int transmit(
    Raw *raw, Segment *segment, const uint8_t *host, const Control *control
) noexcept nogil:
    cdef linux.sockaddr_in6 target = to_sockaddr(segment.ends.version, host, 0)
    cdef system.iovec packet
    cdef system.msghdr message
    cdef uint64_t[8] space
    cdef system.cmsghdr header
    seal(segment)
    packet.iov_base, packet.iov_len = segment.data, segment.length
    memset(&message, 0, sizeof(message))
    message.msg_name, message.msg_namelen = &target, sizeof(target)
    message.msg_iov, message.msg_iovlen = &packet, 1
    if control != NULL:
        memset(space, 0, sizeof(space))
        header.cmsg_len = system.CMSG_LEN(control.size)
        header.cmsg_level, header.cmsg_type = control.level, control.kind
        memcpy(space, &header, sizeof(header))
        memcpy(<uint8_t *>space + system.CMSG_LEN(0), control.value, control.size)
        message.msg_control, message.msg_controllen = space, system.CMSG_SPACE(control.size)
    return errno if system.sendmsg(raw.fd, &message, 0) < 0 else 0
