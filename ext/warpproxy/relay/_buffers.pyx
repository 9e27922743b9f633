"""Sizes a direction's two socket buffers, within the memory that all flows share.

A direction always has its allowance. Beyond that it may reserve as much as it leaves free, which is
the dynamic threshold of a switch's shared buffer (Choudhury and Hahne): N greedy directions get
1 / (N + 1) each, and there is always some left for a newcomer.
"""

from libc.limits cimport INT_MAX
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset

cimport warpproxy.relay.linux as linux
from warpproxy.relay._legs cimport get_option, set_option
from warpproxy.relay.linux cimport SO_BUF_LOCK, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET
from warpproxy.relay.model cimport MAX_BUFFER_BYTES, WINDOW_FREE, WINDOW_HELD, Leg, Worker


cdef enum:
    # Holds the kernel's first receive buffer, and two segments on loopback.
    RECEIVE_ALLOWANCE_BYTES = 196608
    SEND_ALLOWANCE_BYTES = 65536
    ALLOWANCE_BYTES = RECEIVE_ALLOWANCE_BYTES + SEND_ALLOWANCE_BYTES


# One of a socket's buffers, as the kernel counts: with each packet's overhead.
cdef struct Buffer:
    int64_t size_bytes
    int64_t used_bytes


cdef bint size_buffers(Worker *worker, Leg *source, Leg *sink, Demand *demand) noexcept nogil:
    """True if there is not enough for the demand, which is then lowered."""
    cdef Buffer receive = read_buffer(source.fd, SO_RCVBUF)
    cdef Buffer send = read_buffer(sink.fd, SO_SNDBUF)
    cdef int64_t receive_bytes = next_receive_bytes(worker, receive, demand)
    # A socket is writable while a third of its buffer is free, and packets add their overhead.
    cdef int64_t send_bytes = min(2 * (send.used_bytes + demand.unsent_bytes), MAX_BUFFER_BYTES)

    cdef int64_t extra_receive_bytes = max(receive_bytes - RECEIVE_ALLOWANCE_BYTES, 0)
    cdef int64_t extra_bytes = extra_receive_bytes + max(send_bytes - SEND_ALLOWANCE_BYTES, 0)
    cdef int64_t share_bytes = max(free_bytes(worker) + source.reserved_bytes, 0) // 2
    cdef bint rationed = extra_bytes > share_bytes
    if rationed:
        worker.counters.buffer_shortages += 1
        extra_receive_bytes = extra_receive_bytes * share_bytes // extra_bytes
        receive_bytes = min(receive_bytes, RECEIVE_ALLOWANCE_BYTES + extra_receive_bytes)
        send_bytes = SEND_ALLOWANCE_BYTES + share_bytes - extra_receive_bytes
        demand.unsent_bytes = min(demand.unsent_bytes, send_bytes // 3)

    if rationed or send_bytes > send.size_bytes:
        resize(worker, sink.fd, SO_SNDBUF, send.size_bytes, send_bytes)
    cdef bint autotune = demand.source_is_far and not (source.waited or rationed)
    set_receive_buffer(worker, source, &receive, receive_bytes, autotune)
    reserve(worker, source, footprint_bytes(source, receive, send) + demand.unsent_bytes)
    return rationed


cdef int64_t next_receive_bytes(Worker *worker, Buffer receive, Demand *demand) noexcept nogil:
    cdef int64_t least_bytes = min(demand.least_receive_bytes, RECEIVE_ALLOWANCE_BYTES)
    cdef int64_t wanted_bytes = max(demand.receive_bytes, least_bytes)
    if wanted_bytes > receive.size_bytes:
        return wanted_bytes
    # We could not undo it, and autotuning grows a buffer only for a rate that it has not seen yet.
    if demand.source_is_far and receive.size_bytes > worker.settings.largest_receive_buffer_bytes:
        return receive.size_bytes
    # An offered window cannot be taken back, and what no longer fits is dropped. So a buffer
    # shrinks only when it is full, which is also the only time that its size delays anything, and
    # by no more than we are about to read.
    cdef int64_t slack_bytes = max(receive.size_bytes // 8, least_bytes // 4)
    if demand.source_is_paused and receive.used_bytes + slack_bytes >= receive.size_bytes:
        return max(wanted_bytes, receive.size_bytes - demand.unsent_bytes // 2)
    return receive.size_bytes


cdef void set_receive_buffer(
    Worker *worker, Leg *leg, Buffer *receive, int64_t size_bytes, bint autotune
) noexcept nogil:
    cdef bint window_is_open = receive.used_bytes < receive.size_bytes // 4
    if size_bytes != receive.size_bytes:
        leg.clamp_is_lifted = False
        leg.window = WINDOW_FREE
        if resize(worker, leg.fd, SO_RCVBUF, receive.size_bytes, size_bytes):
            leg.window = WINDOW_HELD
            receive.size_bytes = size_bytes
        else:
            receive[0] = read_buffer(leg.fd, SO_RCVBUF)
            autotune = True
    if leg.window != (WINDOW_FREE if autotune else WINDOW_HELD):
        leg.window = WINDOW_FREE if autotune else WINDOW_HELD
        set_lock(leg.fd, linux.RCVBUF_LOCK, not autotune)
    # Only autotuning raises the window's clamp with the buffer. Before Linux 6.7, setting it while
    # the window is shut keeps it shut for good.
    if window_is_open and not leg.clamp_is_lifted:
        leg.clamp_is_lifted = True
        set_option(leg.fd, linux.IPPROTO_TCP, linux.TCP_WINDOW_CLAMP, receive.size_bytes)


cdef bint is_memory_short(Worker *worker) noexcept nogil:
    return free_bytes(worker) < worker.settings.max_buffer_bytes // 2


cdef void reclaim_buffers(Worker *worker, Leg *source, Leg *sink) noexcept nogil:
    """Take back what an idle direction has reserved and does not use."""
    cdef Buffer receive = read_buffer(source.fd, SO_RCVBUF)
    cdef int64_t size_bytes = min(receive.size_bytes, RECEIVE_ALLOWANCE_BYTES)
    set_receive_buffer(worker, source, &receive, size_bytes, False)
    source.room_bytes = 0
    reserve_as_found(worker, source, sink)


cdef void reserve_as_found(Worker *worker, Leg *source, Leg *sink) noexcept nogil:
    cdef Buffer receive = read_buffer(source.fd, SO_RCVBUF)
    reserve(worker, source, footprint_bytes(source, receive, read_buffer(sink.fd, SO_SNDBUF)))


cdef void reserve(Worker *worker, Leg *source, int64_t total_bytes) noexcept nogil:
    """Note the most that a direction can hold until its buffers are next sized."""
    cdef int64_t change_bytes = max(total_bytes - ALLOWANCE_BYTES, 0) - source.reserved_bytes
    if change_bytes:
        source.reserved_bytes += change_bytes
        worker.counters.reserved_bytes += change_bytes
        linux.relaxed_add(&worker.shared.reserved_bytes, change_bytes)


cdef inline int64_t footprint_bytes(Leg *source, Buffer receive, Buffer send) noexcept nogil:
    return max(receive.size_bytes, receive.used_bytes) + source.held_bytes + send.used_bytes


cdef inline int64_t free_bytes(Worker *worker) noexcept nogil:
    return worker.settings.max_buffer_bytes - linux.relaxed_load(&worker.shared.reserved_bytes)


cdef Buffer read_buffer(int fd, int option) noexcept nogil:
    cdef uint32_t[<int>linux.SK_MEMINFO_VARS] memory
    cdef linux.socklen_t length = sizeof(memory)
    memset(memory, 0, length)
    linux.getsockopt(fd, SOL_SOCKET, linux.SO_MEMINFO, memory, &length)
    if option == SO_RCVBUF:
        return Buffer(
            memory[<int>linux.SK_MEMINFO_RCVBUF], memory[<int>linux.SK_MEMINFO_RMEM_ALLOC]
        )
    return Buffer(memory[<int>linux.SK_MEMINFO_SNDBUF], memory[<int>linux.SK_MEMINFO_WMEM_QUEUED])


cdef bint resize(
    Worker *worker, int fd, int option, int64_t old_bytes, int64_t new_bytes
) noexcept nogil:
    """False if that takes CAP_NET_ADMIN and we lack it. Autotuning then does what it can."""
    cdef bint sending = option == SO_SNDBUF
    cdef int most_bytes = (
        worker.settings.largest_send_buffer_bytes if sending
        else worker.settings.largest_receive_buffer_bytes
    )
    if new_bytes < old_bytes or old_bytes < most_bytes:
        set_buffer(fd, option, new_bytes)
    if new_bytes < old_bytes or new_bytes <= most_bytes:
        return True
    set_lock(fd, linux.SNDBUF_LOCK if sending else linux.RCVBUF_LOCK, False)
    return False


cdef void set_buffer(int fd, int option, int size_bytes) noexcept nogil:
    """Without CAP_NET_ADMIN it stops at twice net.core.wmem_max or rmem_max."""
    cdef int half = size_bytes // 2  # The kernel doubles it.
    cdef int forced = linux.SO_SNDBUFFORCE if option == SO_SNDBUF else linux.SO_RCVBUFFORCE
    if linux.setsockopt(fd, SOL_SOCKET, forced, &half, sizeof(half)) < 0:
        set_option(fd, SOL_SOCKET, option, half)


cdef void set_lock(int fd, int lock, bint locked) noexcept nogil:
    """A locked buffer is not autotuned."""
    cdef int locks = get_option(fd, SOL_SOCKET, SO_BUF_LOCK)
    set_option(fd, SOL_SOCKET, SO_BUF_LOCK, locks | lock if locked else locks & ~lock)


cdef int largest_buffer_bytes(int option) noexcept nogil:
    """Found by trying, since a container may not be able to read the limits."""
    cdef int fd = linux.socket(linux.AF_INET, linux.SOCK_STREAM | linux.SOCK_CLOEXEC, 0)
    set_buffer(fd, option, INT_MAX)
    cdef int size_bytes = get_option(fd, SOL_SOCKET, option)
    linux.close(fd)
    return size_bytes
