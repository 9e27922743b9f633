from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from warpbench._bottleneck cimport Bottleneck
from warpbench._packet cimport Packet
from warpbench._schedule cimport Episodes, Handovers


cdef enum Stage:
    ENTERING_BOTTLENECK   # leaves a delay line that comes before the bottleneck
    LEAVING_DELAY_LINE
    LEAVING_BOTTLENECK
    TAKING_HEAD           # a turn to send, for whichever packet then heads the queue
    DONE


cdef struct Event:
    int64_t due_ns
    int64_t order         # breaks ties, so that packets due together keep their order
    Stage stage
    Packet packet


cdef struct Lane:
    double loss_after_success, loss_after_loss
    bint lost_last
    double delay_ns
    double later_delay_ns
    int64_t later_from_ns
    double jitter_ns, tail_ns, spread_ns
    double late_chance, late_ns
    const int64_t *recorded_ms
    int64_t recorded_count, recorded_first
    int routes
    int64_t hold_ns, slot_ns, slot_phase_ns
    bint reorders
    int64_t last_due_ns
    Episodes stalls
    # One stream each, so that stalls and wander are the same whatever traffic meets them.
    uint64_t loss_random, jitter_random, tail_random, late_random
    PyObject *far_bottleneck


cdef class Direction:
    cdef Bottleneck _bottleneck
    cdef list _far_bottlenecks, _recordings
    cdef Lane *_lanes
    cdef size_t _lane_count
    cdef bint _delay_first
    cdef int64_t _outage_from_ns, _outage_until_ns, _handover_gap_ns
    cdef Handovers _handovers
    cdef Event *_events
    cdef size_t _event_count, _event_capacity
    cdef int64_t _order
    cdef bint _drops_head
    cdef Packet *_queue
    cdef size_t _queue_first, _queue_end, _queue_capacity

    # A packet enters. Every packet comes back once through receive(), dropped or not.
    # Time counts from the link's start and never goes back.
    cdef void send(self, int64_t now_ns, Packet packet) noexcept nogil
    # When receive() next has work to do; INT64_MAX when the link is empty.
    cdef int64_t next_event_ns(self) noexcept nogil
    # Advance to now_ns; true and *packet filled while a packet is due.
    cdef bint receive(self, int64_t now_ns, Packet *packet) noexcept nogil

    cdef void _join_queue(self, int64_t now_ns, Packet packet) noexcept nogil
    cdef bint _is_dark(self, int64_t now_ns) noexcept nogil
    cdef void _schedule(self, int64_t due_ns, Stage stage, Packet packet) noexcept nogil
    cdef void _push(self, Event event) noexcept nogil
    cdef Event _pop(self) noexcept nogil
