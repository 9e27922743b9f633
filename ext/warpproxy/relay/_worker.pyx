"""One relay thread: an epoll loop that holds its lock except while it waits."""

from libc.errno cimport errno
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc

cimport warpproxy.capture.splice as splice
cimport warpproxy.relay.linux as linux
from warpproxy.relay._balance cimport balance
from warpproxy.relay._buffers cimport is_memory_short, reclaim_buffers
from warpproxy.relay._flow cimport check_closing_flows, end_flow, handle_event, let_go, mature
from warpproxy.relay._forward cimport accept_clients, resume_accepting
from warpproxy.relay._pipes cimport close_idle_pipes
from warpproxy.relay._spliced cimport is_unneeded, tend_legs
from warpproxy.relay.model cimport (
    COPY_BUFFER_BYTES, LISTENER_TAG, MAX_LISTENERS, RESET, TIMED_OUT, WAKE_TAG,
    Flow, Leg, Shared, Worker, lock_worker, unlock_worker,
)


cdef enum:
    BATCH_EVENTS = 64
    SWEEP_EVERY_US = 1000000
    STREAM_WINDOW_US = 10000
    # 4 Gbit/s to start. Half of that to go on, since losing the core for a while is no lull.
    STREAM_BYTES_PER_US = 500
    FULL_BATCH_BYTES = 1048576
    TIMER_SLACK_NS = 5000
    MATURE_WITHIN_US = 50000


cdef int init_worker(Worker *worker, Shared *shared, long slot_count) noexcept nogil:
    """Set up a zeroed worker. Returns an errno; `free_worker` is owed either way."""
    cdef int index
    cdef linux.epoll_event event
    linux.pthread_mutex_init(&worker.lock, NULL)
    linux.pthread_mutex_init(&worker.gate, NULL)
    worker.shared = shared
    for index in range(MAX_LISTENERS):
        worker.listeners[index].fd = -1
    worker.epoll_fd = linux.epoll_create1(linux.EPOLL_CLOEXEC)
    worker.wake_fd = linux.eventfd(0, linux.EFD_CLOEXEC | linux.EFD_NONBLOCK)
    worker.spare_fd = linux.eventfd(0, linux.EFD_CLOEXEC)
    worker.buffer = <char *>malloc(COPY_BUFFER_BYTES)
    # Slots never move, so a late event can be checked against one. Unused ones take no memory.
    worker.slots = <Flow *>calloc(slot_count, sizeof(Flow))
    worker.slot_count = slot_count
    if worker.spare_fd < 0 or worker.buffer == NULL or worker.slots == NULL:
        return errno
    event.events = linux.EPOLLIN
    event.data.u64 = WAKE_TAG
    if linux.epoll_ctl(worker.epoll_fd, linux.EPOLL_CTL_ADD, worker.wake_fd, &event) < 0:
        return errno
    return 0


cdef void free_worker(Worker *worker) noexcept nogil:
    """Resets the flows that are left, unless they can be let go. The thread must have ended."""
    let_go_of_flows(worker, 0)
    while worker.oldest != NULL:
        if worker.oldest.spliced != NULL and splice.owes_bytes(worker.oldest.spliced):
            worker.counters.flows_cut += 1
        end_flow(worker, worker.oldest, RESET)
    close_idle_pipes(worker)
    linux.close(worker.epoll_fd)
    linux.close(worker.wake_fd)
    linux.close(worker.spare_fd)
    free(worker.buffer)
    free(worker.slots)
    worker.epoll_fd = worker.wake_fd = worker.spare_fd = -1
    worker.buffer = NULL
    worker.slots = worker.free = NULL
    worker.slot_count = 0


cdef long let_go_of_flows(Worker *worker, uint32_t ifindex) noexcept nogil:
    """The spliced ones at an interface, or with 0 all of them. Returns how many."""
    cdef long count = 0
    cdef Flow *flow = worker.oldest
    cdef Flow *following
    while flow != NULL:
        following = flow.newer
        if flow.spliced != NULL and ifindex in (0, flow.spliced.connection.ifindex):
            let_go(worker, flow)
            count += 1
        flow = following
    return count


cdef void wake_worker(Worker *worker) noexcept nogil:
    linux.eventfd_write(worker.wake_fd, 1)


cdef void run_worker(Worker *worker) noexcept nogil:
    cdef linux.epoll_event[BATCH_EVENTS] events
    cdef int count, index, timeout_ms
    cdef uint64_t tag, wakes
    cdef uint64_t spliced_bytes, copied_bytes
    cdef int delay_us = 0
    linux.prctl(linux.PR_SET_NAME, <unsigned long><char *>b"warp-relay")
    linux.prctl(linux.PR_SET_TIMERSLACK, TIMER_SLACK_NS)
    lock_worker(worker)
    while not worker.stopping:
        timeout_ms = run_timers(worker)
        worker.round += 1
        unlock_worker(worker)
        if delay_us:
            linux.usleep(delay_us)
        count = linux.epoll_wait(worker.epoll_fd, events, BATCH_EVENTS, timeout_ms)
        lock_worker(worker)
        spliced_bytes, copied_bytes = worker.counters.bytes_spliced, total_copied_bytes(worker)
        for index in range(count):
            tag = events[index].data.u64
            if tag & LISTENER_TAG:
                # An accept that finds nobody is costly, so try as many as the worker is busy.
                accept_clients(worker, <uint32_t>tag - LISTENER_TAG, (count + 3) // 4)
            elif tag & WAKE_TAG:
                linux.eventfd_read(worker.wake_fd, &wakes)
            else:
                handle_event(worker, tag, events[index].events)
        delay_us = 0
        # A copy is a small message, and somebody may be waiting for the answer to it.
        if is_chasing_a_stream(worker, spliced_bytes):
            if copied_bytes == total_copied_bytes(worker):
                delay_us = worker.settings.batch_delay_us
        balance(worker)
    unlock_worker(worker)


cdef inline uint64_t total_copied_bytes(Worker *worker) noexcept nogil:
    cdef uint64_t passed_bytes = worker.counters.bytes_from[0] + worker.counters.bytes_from[1]
    return passed_bytes - worker.counters.bytes_spliced


cdef bint is_chasing_a_stream(Worker *worker, uint64_t spliced_before) noexcept nogil:
    """Whether this round moved little, although bytes are pouring in.

    Taking each packet as it comes then costs a wake-up, an ACK and a fight for the socket's lock
    every time. A short sleep lets them gather, as interrupt moderation does in a network card.
    """
    cdef uint64_t spliced = worker.counters.bytes_spliced
    cdef int64_t elapsed_us = worker.now_us - worker.marked_at_us
    if elapsed_us >= STREAM_WINDOW_US:
        worker.is_streaming = spliced - worker.spliced_at_mark >= (
            <uint64_t>elapsed_us * STREAM_BYTES_PER_US // (2 if worker.is_streaming else 1)
        )
        worker.spliced_at_mark = spliced
        worker.marked_at_us = worker.now_us
    return worker.is_streaming and 0 < spliced - spliced_before < FULL_BATCH_BYTES


cdef int run_timers(Worker *worker) noexcept nogil:
    """Returns the milliseconds until the next is due, or -1."""
    cdef int64_t now_us = worker.now_us
    if 0 < worker.check_closing_at_us <= now_us:
        check_closing_flows(worker)
    if 0 < worker.resume_accepting_at_us <= now_us:
        resume_accepting(worker)
    if 0 < worker.sweep_at_us <= now_us:
        sweep(worker)
    if not worker.sweep_at_us and (
        worker.idle_pipe_count or worker.settings.idle_timeout_us or worker.counters.reserved_bytes
        or has_spliced_flows(worker)
    ):
        worker.sweep_at_us = now_us + SWEEP_EVERY_US
    if 0 < worker.mature_at_us <= now_us:
        mature_new_flows(worker)
    elif not worker.mature_at_us and worker.newest != NULL:
        if worker.newest.id > worker.last_matured_id:
            worker.mature_at_us = now_us + MATURE_WITHIN_US
    cdef int64_t due_us = earlier(worker.check_closing_at_us, worker.resume_accepting_at_us)
    due_us = earlier(due_us, earlier(worker.sweep_at_us, worker.mature_at_us))
    return (due_us - now_us + 999) // 1000 if due_us else -1


cdef inline int64_t earlier(int64_t first_us, int64_t second_us) noexcept nogil:
    """Of two times, where 0 is never."""
    return min(first_us, second_us) if first_us and second_us else first_us + second_us


cdef void mature_new_flows(Worker *worker) noexcept nogil:
    cdef Flow *flow = worker.newest
    while flow != NULL and flow.id > worker.last_matured_id:
        if flow.young:
            mature(worker, flow)
        flow = flow.older
    if worker.newest != NULL:
        worker.last_matured_id = worker.newest.id
    worker.mature_at_us = 0


cdef inline bint is_hoarding(Leg *leg, int64_t now_us) noexcept nogil:
    return leg.reserved_bytes and now_us - leg.measured_at_us >= SWEEP_EVERY_US


cdef inline bint has_spliced_flows(Worker *worker) noexcept nogil:
    return worker.shared.splice.flows != NULL and worker.oldest != NULL


cdef void sweep(Worker *worker) noexcept nogil:
    cdef int64_t idle_us, timeout_us = worker.settings.idle_timeout_us
    cdef bint reclaiming = is_memory_short(worker)
    cdef bint is_needed = timeout_us or reclaiming or has_spliced_flows(worker)
    cdef Flow *flow = worker.oldest if is_needed else NULL
    cdef Flow *following
    cdef int side
    while flow != NULL:
        following = flow.newer
        idle_us = worker.now_us - flow.active_at_us
        if 0 < timeout_us <= idle_us:
            end_flow(worker, flow, TIMED_OUT)
        else:
            for side in range(2):
                if reclaiming and is_hoarding(&flow.legs[side], worker.now_us):
                    reclaim_buffers(worker, &flow.legs[side], &flow.legs[1 - side])
            if flow.spliced != NULL:
                tend_legs(worker, flow)
                if flow.spliced.state >= splice.LEAVING or is_unneeded(worker, flow):
                    let_go(worker, flow)
        flow = following
    if worker.now_us - worker.pipe_used_at_us >= SWEEP_EVERY_US:
        close_idle_pipes(worker)
    worker.sweep_at_us = 0
