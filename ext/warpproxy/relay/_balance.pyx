"""Keeps fast flows on as few workers as can carry them.

Two half-busy workers take far more CPU than one busy one. They read less at a time and sleep more,
and each wake-up draws a worker to its waker's core, which is the busy one. So streaming workers
merge their busy flows while the sum fits, and one that is nearly full gives half away.
"""

from libc.stdint cimport int64_t
from posix.time cimport CLOCK_THREAD_CPUTIME_ID

cimport warpproxy.relay.linux as linux
from warpproxy.relay._flow cimport move_flow
from warpproxy.relay.model cimport Flow, Worker, clock_us, lock_worker, unlock_worker


cdef enum:
    INTERVAL_US = 40000
    # In percent of a core. The gap between the two keeps flows from going back and forth.
    MERGE_UNDER_PCT = 75
    SPLIT_OVER_PCT = 85


cdef void balance(Worker *worker) noexcept nogil:
    """Call between rounds, on the worker's own thread."""
    cdef int64_t elapsed_us = worker.now_us - worker.load_at_us
    if elapsed_us < INTERVAL_US:
        return
    cdef int64_t cpu_us = clock_us(CLOCK_THREAD_CPUTIME_ID)
    linux.relaxed_store(&worker.load_pct, 100 * (cpu_us - worker.cpu_us) // elapsed_us)
    linux.relaxed_store(&worker.load_at_us, worker.now_us)
    worker.cpu_us = cpu_us
    cdef bint was_streaming = worker.was_streaming
    linux.relaxed_store(&worker.was_streaming, worker.is_streaming)
    if worker.load_pct > SPLIT_OVER_PCT:
        split(worker)
    elif was_streaming and worker.is_streaming:
        merge(worker)


cdef void merge(Worker *worker) noexcept nogil:
    """Only into an earlier worker, so that waiting for its lock cannot deadlock."""
    cdef Worker *target
    for target in worker.shared.workers[:worker - worker.shared.workers]:
        if not linux.relaxed_load(&target.was_streaming) or not load_pct(target, worker.now_us):
            continue
        if load_pct(target, worker.now_us) + worker.load_pct < MERGE_UNDER_PCT:
            lock_worker(target)
            if move_busy_flows(worker, target, 1):
                add_load(target, worker.load_pct)
            unlock_worker(target)
            return


cdef void split(Worker *worker) noexcept nogil:
    cdef Worker *target = worker
    cdef Worker *other
    for other in worker.shared.workers[:worker.shared.worker_count]:
        if load_pct(other, worker.now_us) < load_pct(target, worker.now_us):
            target = other
    if load_pct(target, worker.now_us) + worker.load_pct // 2 >= MERGE_UNDER_PCT:
        return
    if linux.pthread_mutex_trylock(&target.lock) == 0:
        if move_busy_flows(worker, target, 2):
            add_load(target, worker.load_pct // 2)
        unlock_worker(target)


cdef inline long load_pct(Worker *worker, int64_t now_us) noexcept nogil:
    """A worker that has not measured it lately is asleep."""
    if now_us - linux.relaxed_load(&worker.load_at_us) > 2 * INTERVAL_US:
        return 0
    return linux.relaxed_load(&worker.load_pct)


cdef inline void add_load(Worker *worker, long pct) noexcept nogil:
    """Until it measures for itself, so that a third worker does not count on the same room."""
    linux.relaxed_add(&worker.load_pct, pct)


cdef int move_busy_flows(Worker *worker, Worker *target, int one_in) noexcept nogil:
    """The caller holds both locks. Returns how many moved."""
    cdef Flow *flow = worker.oldest
    cdef Flow *following
    cdef Flow *newer = target.oldest
    cdef int seen = 0, moved = 0
    while flow != NULL:
        following = flow.newer
        if is_busy(flow, worker.now_us):
            seen += 1
            if seen % one_in == 0:
                while newer != NULL and newer.id < flow.id:
                    newer = newer.newer
                moved += move_flow(worker, flow, target, newer)
        flow = following
    return moved


cdef inline bint is_busy(Flow *flow, int64_t now_us) noexcept nogil:
    return (flow.legs[0].bulk or flow.legs[1].bulk) and now_us - flow.active_at_us < INTERVAL_US
