"""A flow's life: connecting, open, closing, gone.

    what happened                 the flow waits until                     then
    the dial failed               -                                        reset the client
    both streams ended            both peers have acknowledged every byte  close both
    one leg broke                 the other has acknowledged every byte    reset the other
    both legs broke               -                                        close both
    we let go of a spliced flow   each end has what we have acknowledged   close both, unseen
"""

from libc.errno cimport ECONNRESET, ENOMEM, EPIPE
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

cimport warpproxy.capture.splice as splice
cimport warpproxy.relay.linux as linux
from warpproxy.relay._buffers cimport reserve
from warpproxy.relay._legs cimport (
    prepare_for_long_life, set_connect_timeout, set_reset_on_close, take_error,
    unacknowledged_bytes, unread_bytes, unsent_bytes,
)
from warpproxy.relay._pump cimport break_leg, discard, drop_held, pump
from warpproxy.relay._spliced cimport free_splice_slot, has_left, has_passed_fin, start_leaving
from warpproxy.relay.linux cimport (
    EPOLLERR, EPOLLET, EPOLLHUP, EPOLLIN, EPOLLOUT, EPOLLPRI, EPOLLRDHUP, sockaddr_in6,
)
from warpproxy.relay.model cimport (
    CLIENT, CLOSED, CUT, DIAL_FAILED, END_PASSED, ERRNO_COUNT, FIRST_ROOM_BYTES,
    FIRST_UNSENT_BYTES, HANDED_OVER, LET_GO, RESET, SERVER, TIMED_OUT, Flow, Leg, Outcome, Worker,
)


cdef enum:
    MIN_CHECK_US = 1000
    MAX_CHECK_US = 500000
    STALLED_AFTER_US = 200000


cdef Flow *open_flow(Worker *worker, int client_fd, int server_fd) noexcept nogil:
    """Start to watch a pair. On failure returns NULL with errno set, and closes nothing."""
    cdef Flow *flow = take_slot(worker)
    if flow == NULL:
        return NULL
    flow.opened_at_us = flow.active_at_us = worker.now_us
    init_leg(&flow.legs[<int>CLIENT], client_fd, worker.now_us)
    init_leg(&flow.legs[<int>SERVER], server_fd, worker.now_us)
    if not watch_both(worker, flow):
        return NULL
    flow.id = linux.relaxed_add(&worker.shared.last_flow_id, 1)
    link(worker, flow, NULL)
    linux.relaxed_add(&worker.shared.flows, 1)
    worker.counters.opened += 1
    return flow


cdef bint move_flow(Worker *worker, Flow *flow, Worker *target, Flow *newer) noexcept nogil:
    """Put it before `newer` in the target's list, unless its worker has a timer or pipe for it."""
    if flow.young or flow.closing or flow.legs[0].held_bytes or flow.legs[1].held_bytes:
        return False
    cdef Flow *moved = take_slot(target)
    if moved == NULL:
        return False
    cdef uint32_t generation = moved.generation
    moved[0] = flow[0]
    moved.generation = generation
    # Watching reports the sockets' state afresh, so no event is lost on the way.
    if not watch_both(target, moved):
        return False
    link(target, moved, newer)
    cdef int side
    for side in range(2):
        linux.epoll_ctl(worker.epoll_fd, linux.EPOLL_CTL_DEL, flow.legs[side].fd, NULL)
        worker.counters.reserved_bytes -= flow.legs[side].reserved_bytes
        target.counters.reserved_bytes += flow.legs[side].reserved_bytes
    unlink(worker, flow)
    worker.counters.flows_moved += 1
    return True


cdef Flow *take_slot(Worker *worker) noexcept nogil:
    cdef Flow *flow = worker.free
    if flow != NULL:
        worker.free = flow.newer
    elif worker.slots_used < worker.slot_count:
        flow = &worker.slots[worker.slots_used]
        worker.slots_used += 1
    else:
        linux.set_errno(ENOMEM)
        return NULL
    cdef uint32_t generation = flow.generation + 1
    memset(flow, 0, sizeof(Flow))
    flow.generation = generation
    return flow


cdef void free_slot(Worker *worker, Flow *flow) noexcept nogil:
    flow.id = 0
    flow.newer = worker.free
    worker.free = flow


cdef void link(Worker *worker, Flow *flow, Flow *newer) noexcept nogil:
    """The list is in order of id. NULL is its end."""
    flow.newer = newer
    flow.older = worker.newest if newer == NULL else newer.older
    if flow.older != NULL:
        flow.older.newer = flow
    else:
        worker.oldest = flow
    if newer != NULL:
        newer.older = flow
    else:
        worker.newest = flow
    linux.relaxed_add(&worker.flow_count, 1)


cdef void unlink(Worker *worker, Flow *flow) noexcept nogil:
    if flow.older != NULL:
        flow.older.newer = flow.newer
    else:
        worker.oldest = flow.newer
    if flow.newer != NULL:
        flow.newer.older = flow.older
    else:
        worker.newest = flow.older
    free_slot(worker, flow)
    linux.relaxed_add(&worker.flow_count, -1)


cdef bint watch_both(Worker *worker, Flow *flow) noexcept nogil:
    """On failure frees the slot, with errno set."""
    if watch(worker, flow, CLIENT, linux.EPOLL_CTL_ADD):
        if watch(worker, flow, SERVER, linux.EPOLL_CTL_ADD):
            return True
        linux.epoll_ctl(worker.epoll_fd, linux.EPOLL_CTL_DEL, flow.legs[<int>CLIENT].fd, NULL)
    free_slot(worker, flow)
    return False


cdef void init_leg(Leg *leg, int fd, int64_t now_us) noexcept nogil:
    leg.fd = fd
    leg.pipe.read_fd = leg.pipe.write_fd = -1
    leg.unsent_limit_bytes = FIRST_UNSENT_BYTES
    leg.room_bytes = FIRST_ROOM_BYTES
    leg.measured_at_us = now_us


cdef bint watch(Worker *worker, Flow *flow, int side, int operation) noexcept nogil:
    cdef linux.epoll_event event
    event.events = EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP | EPOLLET
    event.data.u64 = <uint64_t>flow.generation << 32 | (flow - worker.slots) << 1 | side
    return linux.epoll_ctl(worker.epoll_fd, operation, flow.legs[side].fd, &event) == 0


cdef void handle_event(Worker *worker, uint64_t tag, uint32_t events) noexcept nogil:
    cdef Flow *flow = &worker.slots[<uint32_t>tag >> 1]
    if flow.id == 0 or flow.generation != tag >> 32:
        return
    cdef int side = tag & 1
    cdef Leg *leg = &flow.legs[side]
    if events & (EPOLLIN | EPOLLHUP):
        leg.readable = True
        # The joiner, or the other leg's event, may have read what this event describes.
        leg.just_polled = leg.read_in_round != worker.round
    if events & EPOLLOUT:
        leg.writable = True
    if events & EPOLLRDHUP:
        leg.fin_waiting = True
    if events & EPOLLPRI:
        leg.urgent_waiting = True
    if events & EPOLLERR:
        break_leg(leg, take_error(leg.fd))
    if flow.connecting and not finish_dial(worker, flow):
        return

    cdef bint was_broken = leg.broken
    take_turn(worker, flow, side)
    take_turn(worker, flow, 1 - side)
    if leg.broken and not was_broken:
        take_turn(worker, flow, side)
    if flow.legs[0].broken or flow.legs[1].broken or (
        flow.legs[0].stream == END_PASSED and flow.legs[1].stream == END_PASSED
    ):
        try_to_finish(worker, flow)


cdef void start_flow(Worker *worker, Flow *flow) noexcept nogil:
    """Pass on the first bytes of a spliced flow, so that they need not wait for its worker."""
    cdef int side
    for side in range(2):
        flow.legs[side].writable = True
        flow.legs[side].readable = unread_bytes(flow.legs[side].fd) > 0
    for side in range(2):
        take_turn(worker, flow, side)


cdef inline void take_turn(Worker *worker, Flow *flow, int side) noexcept nogil:
    # Watching a ready socket anew puts it at the back of epoll's queue.
    if pump(worker, flow, side):
        watch(worker, flow, side, linux.EPOLL_CTL_MOD)


cdef bint finish_dial(Worker *worker, Flow *flow) noexcept nogil:
    cdef Leg *server = &flow.legs[<int>SERVER]
    # These two errors mean that the server accepted first, and may have sent something.
    if server.broken and server.error != ECONNRESET and server.error != EPIPE:
        count_failure(worker, server.error, &server.peer)
        end_flow(worker, flow, DIAL_FAILED)
        return False
    if not server.writable:
        return False
    flow.connecting = False
    if not flow.young:
        set_connect_timeout(server.fd, 0)
    return True


cdef void mature(Worker *worker, Flow *flow) noexcept nogil:
    """Set the options that a dial put off: a short flow is over before it needs these calls."""
    cdef int fd = flow.legs[<int>SERVER].fd
    flow.young = False
    prepare_for_long_life(fd, &worker.settings, flow.legs[<int>CLIENT].unsent_limit_bytes)
    if flow.connecting:
        set_connect_timeout(fd, worker.settings.connect_timeout_ms)


cdef void let_go(Worker *worker, Flow *flow) noexcept nogil:
    """Leave a spliced flow to its ends, as soon as that is safe."""
    start_leaving(flow)
    try_to_finish(worker, flow)


cdef void try_to_finish(Worker *worker, Flow *flow) noexcept nogil:
    if not flow.closing:
        flow.progress_at_us = worker.now_us
    cdef Leg *client = &flow.legs[<int>CLIENT]
    cdef Leg *server = &flow.legs[<int>SERVER]
    cdef bint is_left = flow.spliced != NULL and has_left(flow)
    if client.broken or server.broken:
        if is_left or client.broken and server.broken or reset_is_due(worker, flow, server.broken):
            end_flow(worker, flow, outcome_of(client.error or server.error))
            return
    elif is_left:
        end_flow(worker, flow, LET_GO if flow.spliced.state == splice.GONE else RESET)
        return
    elif is_delivered(worker, flow, CLIENT) & is_delivered(worker, flow, SERVER):
        end_flow(worker, flow, CLOSED)
        return

    if not flow.closing:
        flow.closing = True
        flow.next_closing = worker.closing
        if worker.closing != NULL:
            worker.closing.previous_closing = flow
        worker.closing = flow
    cdef int64_t wait_us = (worker.now_us - flow.progress_at_us) // 4
    flow.check_at_us = worker.now_us + max(<int64_t>MIN_CHECK_US, min(wait_us, MAX_CHECK_US))
    if not worker.check_closing_at_us or flow.check_at_us < worker.check_closing_at_us:
        worker.check_closing_at_us = flow.check_at_us


cdef bint is_delivered(Worker *worker, Flow *flow, int side) noexcept nogil:
    """The whole stream from this side."""
    cdef Leg *source = &flow.legs[side]
    if source.stream != END_PASSED:
        return False
    # A spliced leg will vanish. If its FIN is lost, the end that it speaks for sends another.
    if flow.spliced != NULL:
        return has_passed_fin(worker, flow, 1 - side)
    # The kernel sees to the FIN by itself, but gives up on an orphan whose reader is slow.
    return source.bytes_passed == 0 or unacknowledged_bytes(flow.legs[1 - side].fd) <= 1


cdef bint reset_is_due(Worker *worker, Flow *flow, int broken_side) noexcept nogil:
    cdef Leg *source = &flow.legs[broken_side]
    cdef Leg *survivor = &flow.legs[1 - broken_side]
    if survivor.defers_fin:
        survivor.defers_fin = False
        linux.shutdown(survivor.fd, linux.SHUT_WR)
    cdef int waiting_bytes = unacknowledged_bytes(survivor.fd)
    if waiting_bytes == 0 and (source.stream == CUT or source.stream == END_PASSED):
        return True
    cdef uint64_t acknowledged_bytes = source.bytes_passed - waiting_bytes
    if acknowledged_bytes != flow.acknowledged_bytes:
        flow.acknowledged_bytes = acknowledged_bytes
        flow.progress_at_us = worker.now_us
    cdef int64_t stalled_us = worker.now_us - flow.progress_at_us
    if stalled_us >= STALLED_AFTER_US and unsent_bytes(survivor.fd) > 0:
        discard(worker, flow, survivor)
    # A silent peer may take its time. One that writes and does not read has to be told.
    return flow.discarded_bytes > 0 and stalled_us >= worker.settings.reset_timeout_us


cdef Outcome outcome_of(int error) noexcept nogil:
    return RESET if error == 0 or error == ECONNRESET or error == EPIPE else TIMED_OUT


cdef void check_closing_flows(Worker *worker) noexcept nogil:
    cdef Flow *flow = worker.closing
    cdef Flow *following
    worker.check_closing_at_us = 0
    while flow != NULL:
        following = flow.next_closing
        if flow.check_at_us <= worker.now_us:
            try_to_finish(worker, flow)
        elif not worker.check_closing_at_us or flow.check_at_us < worker.check_closing_at_us:
            worker.check_closing_at_us = flow.check_at_us
        flow = following


cdef void end_flow(Worker *worker, Flow *flow, Outcome outcome) noexcept nogil:
    """CLOSED closes in order, LET_GO unseen, HANDED_OVER not at all, and the rest reset."""
    cdef int side
    cdef Leg *leg
    cdef splice.flow *spliced = NULL if outcome == HANDED_OVER else flow.spliced
    if spliced != NULL:
        # Its legs always close with a reset, and this tells the kernel whether to pass that on.
        splice.shared_swap(
            &spliced.state, splice.GONE if outcome == CLOSED or outcome == LET_GO else splice.BROKEN
        )
    for side in range(2):
        leg = &flow.legs[side]
        drop_held(worker, leg)
        reserve(worker, leg, 0)
        if outcome == HANDED_OVER:
            linux.epoll_ctl(worker.epoll_fd, linux.EPOLL_CTL_DEL, leg.fd, NULL)
            continue
        if outcome == CLOSED and spliced == NULL:
            set_reset_on_close(leg.fd, False)
        linux.close(leg.fd)
    if spliced != NULL:
        free_splice_slot(&worker.shared.splice, spliced)

    if flow.closing:
        if flow.previous_closing != NULL:
            flow.previous_closing.next_closing = flow.next_closing
        else:
            worker.closing = flow.next_closing
        if flow.next_closing != NULL:
            flow.next_closing.previous_closing = flow.previous_closing
    unlink(worker, flow)
    linux.relaxed_add(&worker.shared.flows, -1)
    worker.counters.ended[<int>outcome] += 1


cdef void count_failure(Worker *worker, int error, const sockaddr_in6 *target) noexcept nogil:
    """The event loop reads these counters and writes the log line."""
    error = min(error, ERRNO_COUNT - 1)
    worker.counters.failures[error] += 1
    worker.counters.failed_targets[error] = target[0]
