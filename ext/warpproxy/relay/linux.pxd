# The parts of libc and Linux that the relay calls.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "<sys/socket.h>" nogil:
    ctypedef unsigned int socklen_t

    struct sockaddr:
        unsigned short sa_family

    struct linger:
        int l_onoff
        int l_linger

    enum:
        AF_INET, AF_INET6, AF_PACKET, SOCK_STREAM, SOCK_NONBLOCK, SOCK_CLOEXEC, SHUT_WR
        SOL_SOCKET, SO_ERROR, SO_KEEPALIVE, SO_LINGER, SO_MARK, SO_OOBINLINE, SO_PEERNAME
        SO_MEMINFO, SO_RCVBUF, SO_RCVBUFFORCE, SO_SNDBUF, SO_SNDBUFFORCE
        MSG_MORE, MSG_NOSIGNAL, MSG_OOB, MSG_TRUNC

    int socket(int family, int kind, int protocol)
    int accept4(int fd, sockaddr *peer, socklen_t *length, int flags)
    int bind(int fd, const sockaddr *own, socklen_t length)
    int connect(int fd, const sockaddr *peer, socklen_t length)
    int shutdown(int fd, int how)
    int sockatmark(int fd)
    int getsockopt(int fd, int level, int name, void *value, socklen_t *length)
    int setsockopt(int fd, int level, int name, const void *value, socklen_t length)
    ssize_t recv(int fd, void *buffer, size_t length, int flags)
    ssize_t send(int fd, const void *buffer, size_t length, int flags)
    ssize_t sendto(int fd, const void *data, size_t, int flags, const sockaddr *to, socklen_t)


cdef extern from "<netpacket/packet.h>" nogil:
    struct sockaddr_ll:
        uint16_t sll_family
        uint16_t sll_protocol
        int sll_ifindex


# Linux 5.14 has these, but older headers do not.
cdef enum:
    SO_BUF_LOCK = 72
    SNDBUF_LOCK = 1
    RCVBUF_LOCK = 2


cdef extern from "<linux/sock_diag.h>" nogil:
    enum:
        SK_MEMINFO_RMEM_ALLOC, SK_MEMINFO_RCVBUF, SK_MEMINFO_SNDBUF, SK_MEMINFO_WMEM_QUEUED
        SK_MEMINFO_VARS


cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN, POLLOUT, POLLPRI

    struct pollfd:
        int fd
        short events
        short revents

    int poll(pollfd *watched, unsigned long count, int timeout_ms)


cdef extern from "<netinet/in.h>" nogil:
    enum:
        IPPROTO_ICMP, IPPROTO_TCP

    struct in_addr:
        uint32_t s_addr

    struct in6_addr:
        pass

    struct sockaddr_in:
        uint16_t sin_family
        uint16_t sin_port
        in_addr sin_addr

    struct sockaddr_in6:
        uint16_t sin6_family
        in6_addr sin6_addr

    uint16_t htons(uint16_t value)
    uint32_t htonl(uint32_t value)


cdef extern from "<linux/tcp.h>" nogil:
    enum:
        TCP_CONGESTION, TCP_INFO, TCP_NODELAY, TCP_NOTSENT_LOWAT, TCP_USER_TIMEOUT
        TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_MAXSEG, TCP_QUICKACK, TCP_WINDOW_CLAMP
        TCP_REPAIR, TCP_REPAIR_ON, TCP_REPAIR_OFF_NO_WP, TCP_REPAIR_OPTIONS, TCP_REPAIR_QUEUE
        TCP_QUEUE_SEQ, TCP_RECV_QUEUE, TCP_SEND_QUEUE, TCP_TIMESTAMP

    struct tcp_repair_opt:
        uint32_t opt_code
        uint32_t opt_val

    struct tcp_info:
        uint64_t tcpi_bytes_received
        uint64_t tcpi_pacing_rate
        uint32_t tcpi_advmss
        uint32_t tcpi_last_data_recv
        uint32_t tcpi_min_rtt
        uint32_t tcpi_notsent_bytes
        uint32_t tcpi_pmtu
        uint32_t tcpi_rtt
        uint32_t tcpi_snd_cwnd
        uint32_t tcpi_snd_mss
        uint32_t tcpi_snd_wnd
        uint8_t tcpi_rcv_wscale
        uint8_t tcpi_retransmits


cdef extern from "<sys/ioctl.h>" nogil:
    int ioctl(int fd, unsigned long request, int *value)


cdef extern from "<linux/sockios.h>" nogil:
    enum:
        SIOCINQ, SIOCOUTQ, SIOCOUTQNSD


cdef extern from "<fcntl.h>" nogil:
    enum:
        O_CLOEXEC, O_NONBLOCK, F_SETPIPE_SZ, SPLICE_F_MOVE, SPLICE_F_NONBLOCK

    int fcntl(int fd, int command, int value)
    ssize_t splice(int source, void *at, int sink, void *to, size_t length, unsigned int flags)


cdef extern from "<unistd.h>" nogil:
    int close(int fd)
    int nice(int step)
    int usleep(unsigned int duration_us)
    int pipe2(int *ends, int flags)
    ssize_t read(int fd, void *buffer, size_t length)


cdef extern from "<sys/epoll.h>" nogil:
    enum:
        EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD

    const uint32_t EPOLLIN, EPOLLOUT, EPOLLPRI, EPOLLERR, EPOLLHUP, EPOLLRDHUP
    const uint32_t EPOLLET, EPOLLEXCLUSIVE

    ctypedef union epoll_data_t:
        uint64_t u64

    struct epoll_event:
        uint32_t events
        epoll_data_t data

    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int operation, int fd, epoll_event *event)
    int epoll_wait(int epoll, epoll_event *events, int capacity, int timeout_ms)


cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK

    int eventfd(unsigned int value, int flags)
    int eventfd_read(int fd, uint64_t *value)
    int eventfd_write(int fd, uint64_t value)


cdef extern from "<sys/prctl.h>" nogil:
    enum:
        PR_SET_NAME, PR_SET_TIMERSLACK

    int prctl(int option, unsigned long value)


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass

    int pthread_mutex_init(pthread_mutex_t *mutex, void *attributes)
    int pthread_mutex_lock(pthread_mutex_t *mutex)
    int pthread_mutex_trylock(pthread_mutex_t *mutex)
    int pthread_mutex_unlock(pthread_mutex_t *mutex)


cdef extern from * nogil:
    """
    #include <errno.h>
    #define set_errno(value) (errno = (value))
    #define relaxed_add(counter, step) __atomic_add_fetch(counter, step, __ATOMIC_RELAXED)
    #define relaxed_load(counter) __atomic_load_n(counter, __ATOMIC_RELAXED)
    #define relaxed_store(counter, value) __atomic_store_n(counter, value, __ATOMIC_RELAXED)
    """
    void set_errno(int value)
    long relaxed_add(long *counter, long step)
    long relaxed_load(long *counter)
    void relaxed_store(long *counter, long value)


# System calls that the C library does not wrap.
cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <sys/resource.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    static inline long delete_from_map(int map_fd, const void *key)
    {
        enum { MAP_DELETE_ELEM = 3 };
        struct { uint32_t fd, unused; uint64_t key; } request = { map_fd, 0, (uintptr_t)key };

        return syscall(SYS_bpf, MAP_DELETE_ELEM, &request, sizeof request);
    }

    static inline long ask_for_slices(uint64_t slice_ns)
    {
        enum { KEEP_POLICY = 8 };
        struct {
            uint32_t size, policy;
            uint64_t flags;
            int32_t nice, priority;
            uint64_t slice_ns, deadline_ns, period_ns;
        } request = { sizeof request, 0, KEEP_POLICY, getpriority(PRIO_PROCESS, 0), 0, slice_ns };

        return syscall(SYS_sched_setattr, 0, &request, 0);
    }
    """
    long delete_from_map(int map_fd, const void *key)
    long ask_for_slices(uint64_t slice_ns)
