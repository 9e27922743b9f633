"""Accepts and dials for a forward whose target is an address, without the GIL."""

from libc.errno cimport EAGAIN, EINPROGRESS, EMFILE, ENFILE, ENOBUFS, ENOMEM, errno
from libc.string cimport memset

cimport warpproxy.relay.linux as linux
from warpproxy.relay._flow cimport count_failure, open_flow
from warpproxy.relay._legs cimport prepare_to_dial, set_option, unread_bytes
from warpproxy.relay._pipes cimport close_idle_pipes
from warpproxy.relay.linux cimport sockaddr, sockaddr_in6
from warpproxy.relay.model cimport (
    CLIENT, DIAL_FAILED, FLOW_LIMIT_REACHED, LISTENER_TAG, MAX_LISTENERS, SERVER,
    Flow, Listener, Worker,
)


cdef enum:
    SOCKET_FLAGS = linux.SOCK_NONBLOCK | linux.SOCK_CLOEXEC
    PAUSE_US = 100000


cdef int watch_listener(Worker *worker, int index) noexcept nogil:
    cdef linux.epoll_event event
    event.events = linux.EPOLLIN | linux.EPOLLEXCLUSIVE
    event.data.u64 = LISTENER_TAG | index
    return linux.epoll_ctl(worker.epoll_fd, linux.EPOLL_CTL_ADD, worker.listeners[index].fd, &event)


cdef void accept_clients(Worker *worker, int index, int most) noexcept nogil:
    cdef Listener *listener = &worker.listeners[index]
    cdef sockaddr_in6 peer
    cdef linux.socklen_t length
    cdef int client_fd
    if listener.fd < 0:
        return
    for _ in range(most):
        length = sizeof(peer)
        memset(&peer, 0, length)
        client_fd = linux.accept4(listener.fd, <sockaddr *>&peer, &length, SOCKET_FLAGS)
        if client_fd >= 0:
            dial(worker, listener, client_fd, &peer)
        elif errno == EAGAIN:
            return
        elif errno == EMFILE or errno == ENFILE or errno == ENOMEM or errno == ENOBUFS:
            refuse_without_descriptor(worker, listener, errno)
            return


cdef void dial(
    Worker *worker, Listener *listener, int client_fd, sockaddr_in6 *peer
) noexcept nogil:
    cdef int error = FLOW_LIMIT_REACHED
    cdef int server_fd = -1
    if linux.relaxed_load(&worker.shared.flows) < worker.settings.max_flows:
        server_fd = linux.socket(listener.target.sin6_family, linux.SOCK_STREAM | SOCKET_FLAGS, 0)
        error = errno if server_fd < 0 else connect(worker, listener, client_fd, server_fd)
        if not error:
            error = place(worker, client_fd, server_fd, peer, &listener.target)
        if not error:
            return
        worker.counters.opened += 1
        worker.counters.ended[<int>DIAL_FAILED] += 1
    count_failure(worker, error, &listener.target)
    if server_fd >= 0:
        linux.close(server_fd)
    linux.close(client_fd)


cdef int connect(Worker *worker, Listener *listener, int client_fd, int fd) noexcept nogil:
    cdef sockaddr_in6 *target = &listener.target
    prepare_to_dial(fd, &worker.settings)
    if listener.dial_mark:
        set_option(fd, linux.SOL_SOCKET, linux.SO_MARK, listener.dial_mark)
    if listener.segment_limit_bytes:
        set_option(fd, linux.IPPROTO_TCP, linux.TCP_MAXSEG, listener.segment_limit_bytes)
    if unread_bytes(client_fd):
        # The handshake's last ACK can go with the client's first bytes.
        set_option(fd, linux.IPPROTO_TCP, linux.TCP_QUICKACK, 0)
    if linux.connect(fd, <sockaddr *>target, sizeof(sockaddr_in6)) < 0 and errno != EINPROGRESS:
        return errno
    return 0


cdef int place(
    Worker *worker, int client_fd, int server_fd, sockaddr_in6 *peer, sockaddr_in6 *target
) noexcept nogil:
    """Give the flow to a worker that has fewer and is idle, or else keep it. Returns an errno."""
    cdef Worker *home = worker
    cdef Worker *other
    cdef long fewest = worker.flow_count - worker.flow_count // 8
    cdef int index
    for index in range(worker.shared.worker_count):
        other = &worker.shared.workers[index]
        if linux.relaxed_load(&other.flow_count) < fewest:
            fewest = linux.relaxed_load(&other.flow_count)
            home = other
    if home != worker and linux.pthread_mutex_trylock(&home.lock) != 0:
        home = worker

    home.now_us = max(home.now_us, worker.now_us)
    cdef Flow *flow = open_flow(home, client_fd, server_fd)
    cdef int error = errno if flow == NULL else 0
    if flow != NULL:
        flow.connecting = flow.young = True
        flow.legs[<int>CLIENT].peer = peer[0]
        flow.legs[<int>SERVER].peer = target[0]
    if home != worker:
        linux.pthread_mutex_unlock(&home.lock)
    return error


cdef void refuse_without_descriptor(Worker *worker, Listener *listener, int error) noexcept nogil:
    """Spend the spare descriptor on resetting the client. Failing that, pause rather than spin."""
    close_idle_pipes(worker)
    if worker.spare_fd >= 0:
        linux.close(worker.spare_fd)
    cdef int client_fd = linux.accept4(listener.fd, NULL, NULL, SOCKET_FLAGS)
    cdef bint nobody_waits = client_fd < 0 and errno == EAGAIN
    if client_fd >= 0:
        linux.close(client_fd)
    worker.spare_fd = linux.eventfd(0, linux.EFD_CLOEXEC)
    if nobody_waits:
        return
    count_failure(worker, error, &listener.target)
    if client_fd < 0:
        linux.epoll_ctl(worker.epoll_fd, linux.EPOLL_CTL_DEL, listener.fd, NULL)
        worker.resume_accepting_at_us = worker.now_us + PAUSE_US


cdef void resume_accepting(Worker *worker) noexcept nogil:
    cdef int index
    worker.resume_accepting_at_us = 0
    for index in range(MAX_LISTENERS):
        if worker.listeners[index].fd >= 0:
            watch_listener(worker, index)
