"""Clients and servers that cost less than the relay between them. None holds the GIL."""

from libc.errno cimport EAGAIN, EINPROGRESS, errno
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cimport warpproxy.relay.linux as linux


cdef enum:
    BLOCK_BYTES = 262144
    MESSAGE_BYTES = 64
    BATCH_EVENTS = 64
    WAIT_MS = 20
    MAX_CLIENTS = 256
    SOCKET_FLAGS = linux.SOCK_NONBLOCK | linux.SOCK_CLOEXEC

cdef char[BLOCK_BYTES] ZEROS


cdef inline int64_t now_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <int64_t>now.tv_sec * 1000000000 + now.tv_nsec


cdef void watch(int epoll_fd, int fd, unsigned int events, uint64_t tag) noexcept nogil:
    cdef linux.epoll_event event
    event.events = events
    event.data.u64 = tag
    linux.epoll_ctl(epoll_fd, linux.EPOLL_CTL_ADD, fd, &event)


def stream(descriptors, bint sending, int64_t until_ns):
    cdef linux.epoll_event[BATCH_EVENTS] events
    cdef int epoll_fd = linux.epoll_create1(linux.EPOLL_CLOEXEC)
    cdef int fd, index
    cdef ssize_t count
    cdef int64_t total = 0
    for fd in descriptors:
        watch(epoll_fd, fd, linux.EPOLLOUT if sending else linux.EPOLLIN, fd)
    with nogil:
        while total >= 0 and now_ns() < until_ns:
            for index in range(linux.epoll_wait(epoll_fd, events, BATCH_EVENTS, WAIT_MS)):
                fd = events[index].data.u64
                if sending:
                    count = linux.send(fd, ZEROS, BLOCK_BYTES, linux.MSG_NOSIGNAL)
                else:
                    count = linux.recv(fd, NULL, 64 * BLOCK_BYTES, linux.MSG_TRUNC)
                if count > 0:
                    total += count
                elif count == 0 or errno != EAGAIN:
                    total = -1
                    break
    linux.close(epoll_fd)
    if total < 0:
        raise ConnectionError("a flow ended early")
    return total


def echo(int fd):
    cdef char[MESSAGE_BYTES] message
    cdef ssize_t count
    with nogil:
        while (count := linux.recv(fd, message, MESSAGE_BYTES, 0)) > 0:
            linux.send(fd, message, count, linux.MSG_NOSIGNAL)


def ping(int fd, int64_t until_ns, int64_t[::1] times_ns):
    cdef char[MESSAGE_BYTES] message
    cdef Py_ssize_t done = 0, capacity = times_ns.shape[0]
    cdef int64_t *slots = &times_ns[0]
    cdef int64_t start_ns
    cdef ssize_t count = MESSAGE_BYTES
    with nogil:
        while done < capacity and count == MESSAGE_BYTES and (start_ns := now_ns()) < until_ns:
            linux.send(fd, ZEROS, MESSAGE_BYTES, linux.MSG_NOSIGNAL)
            count = linux.recv(fd, message, MESSAGE_BYTES, 0)
            slots[done] = now_ns() - start_ns
            done += 1
    if count != MESSAGE_BYTES:
        raise ConnectionError("a reply was lost")
    return done


def answer(int listener_fd, int stop_fd):
    cdef linux.epoll_event[BATCH_EVENTS] events
    cdef char[MESSAGE_BYTES] message
    cdef int epoll_fd = linux.epoll_create1(linux.EPOLL_CLOEXEC)
    cdef int fd, index
    cdef bint stopping = False
    with nogil:
        watch(epoll_fd, listener_fd, linux.EPOLLIN, listener_fd)
        watch(epoll_fd, stop_fd, linux.EPOLLIN, stop_fd)
        while not stopping:
            for index in range(linux.epoll_wait(epoll_fd, events, BATCH_EVENTS, -1)):
                fd = events[index].data.u64
                if fd == stop_fd:
                    stopping = True
                elif fd == listener_fd:
                    if (fd := linux.accept4(listener_fd, NULL, NULL, SOCKET_FLAGS)) >= 0:
                        watch(epoll_fd, fd, linux.EPOLLIN, fd)
                else:
                    if linux.recv(fd, message, MESSAGE_BYTES, 0) > 0:
                        linux.send(fd, message, MESSAGE_BYTES, linux.MSG_NOSIGNAL)
                    linux.close(fd)
    linux.close(epoll_fd)


cdef struct Client:
    int fd
    bint asked
    ssize_t received_bytes


def churn(bytes address, int concurrency, int64_t until_ns):
    cdef linux.epoll_event[BATCH_EVENTS] events
    cdef Client[MAX_CLIENTS] clients
    cdef linux.sockaddr_in6 target
    memset(&target, 0, sizeof(target))
    memcpy(&target, <char *>address, min(<size_t>len(address), sizeof(target)))
    cdef int epoll_fd = linux.epoll_create1(linux.EPOLL_CLOEXEC)
    cdef int index, count, waiting = 0
    cdef long completed = 0, failed = 0
    cdef int64_t give_up_ns = until_ns + 3000000000
    cdef Client *client
    concurrency = min(concurrency, MAX_CLIENTS)
    with nogil:
        for index in range(concurrency):
            waiting += dial(epoll_fd, &clients[index], &target)
        while waiting and now_ns() < give_up_ns:
            count = linux.epoll_wait(epoll_fd, events, BATCH_EVENTS, WAIT_MS)
            for index in range(count):
                client = <Client *>events[index].data.u64
                if not converse(client):
                    continue
                linux.close(client.fd)
                client.fd = -1
                waiting -= 1
                failed += client.received_bytes != MESSAGE_BYTES
                if now_ns() < until_ns:
                    completed += client.received_bytes == MESSAGE_BYTES
                    waiting += dial(epoll_fd, client, &target)
        for index in range(concurrency):
            linux.close(clients[index].fd)
    linux.close(epoll_fd)
    return completed, failed + waiting


cdef bint dial(int epoll_fd, Client *client, linux.sockaddr_in6 *target) noexcept nogil:
    client.fd = linux.socket(target.sin6_family, linux.SOCK_STREAM | SOCKET_FLAGS, 0)
    client.asked = False
    client.received_bytes = 0
    if linux.connect(client.fd, <linux.sockaddr *>target, sizeof(target[0])) < 0:
        if errno != EINPROGRESS:
            return False
    watch(epoll_fd, client.fd, linux.EPOLLIN | linux.EPOLLOUT | linux.EPOLLET, <size_t>client)
    return True


cdef bint converse(Client *client) noexcept nogil:
    """Ask, then read to the end. True once the connection is over."""
    cdef char[MESSAGE_BYTES] message
    cdef ssize_t count
    if not client.asked:
        client.asked = True
        return linux.send(client.fd, ZEROS, MESSAGE_BYTES, linux.MSG_NOSIGNAL) < 0
    while (count := linux.recv(client.fd, message, MESSAGE_BYTES, 0)) > 0:
        client.received_bytes += count
    return count == 0 or errno != EAGAIN
