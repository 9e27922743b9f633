from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t


cdef struct Packet:
    uint64_t tag          # the caller's handle; the link never looks at it
    uint32_t size_bytes   # IP bytes
    uint8_t lane          # which delay line it takes; ignored when there is only one
    bint ecn_capable
    bint ce_marked        # set by the link
    bint dropped          # set by the link: the caller frees the packet and does not deliver it


cdef enum Stage:
    ENTERING_BOTTLENECK   # leaves a delay line that comes before the bottleneck
    LEAVING_DELAY_LINE
    DONE


cdef struct Event:
    int64_t due_ns
    int64_t order         # breaks ties, so that packets due together keep their order
    Stage stage
    Packet packet


cdef struct DelayLine:
    double loss_ratio
    double delay_ns
    double later_delay_ns
    int64_t later_from_ns
    double jitter_ns
    int64_t hold_ns
    bint reorders
    int64_t last_due_ns
    int64_t stall_ns
    double mean_stall_gap_ns
    int64_t stall_end_ns
    # One stream each, so that stalls and wander are the same whatever traffic meets them.
    uint64_t loss_random
    uint64_t jitter_random
    uint64_t stall_random


cdef struct Waiting:
    int64_t until_ns
    uint32_t size_bytes


cdef struct Interval:
    uint32_t arrived
    uint32_t dropped
    uint32_t marked
    uint64_t passed_bytes
    int64_t queue_sum_ns
    int64_t queue_min_ns
    int64_t queue_max_ns


cdef class QueueLog:
    cdef int64_t _interval_ns, _warmup_ns
    cdef Interval *_intervals
    cdef size_t _interval_count, _interval_capacity
    cdef uint64_t *_histogram
    cdef readonly uint64_t arrived, dropped, marked

    cdef void record(self, int64_t now_ns, Packet *packet, int64_t queue_ns) noexcept nogil


cdef class Bottleneck:
    cdef double _ns_per_byte, _second_ns_per_byte
    cdef int64_t _period_ns, _mark_above_ns, _free_at_ns
    cdef double _buffer_bytes, _backlog_bytes
    cdef Waiting *_waiting
    cdef size_t _waiting_first, _waiting_end, _waiting_capacity
    cdef double _bucket_bytes, _tokens_bytes
    cdef int64_t _filled_at_ns
    cdef const int64_t[::1] _trace_ms
    cdef int64_t _trace_length, _opportunity, _opportunity_bytes
    cdef QueueLog log

    cdef int64_t enqueue(self, int64_t now_ns, Packet *packet) noexcept nogil
    cdef double _ns_per_byte_at(self, int64_t now_ns) noexcept nogil
    cdef bint _police(self, int64_t now_ns, uint32_t size_bytes) noexcept nogil
    cdef bint _has_room(self, int64_t now_ns, uint32_t size_bytes) noexcept nogil
    cdef void _wait(self, int64_t until_ns, uint32_t size_bytes) noexcept nogil
    cdef int64_t _opportunity_ns(self) noexcept nogil
    cdef int64_t _send_on_trace(self, int64_t now_ns, uint32_t size_bytes) noexcept nogil


cdef class Direction:
    cdef Bottleneck _bottleneck
    cdef DelayLine *_lines
    cdef size_t _line_count
    cdef bint _delay_first
    cdef int64_t _outage_from_ns, _outage_until_ns
    cdef Event *_events
    cdef size_t _event_count, _event_capacity
    cdef int64_t _order

    # A packet enters. Every packet comes back once through receive(), dropped or not.
    # Time counts from the link's start and never goes back.
    cdef void send(self, int64_t now_ns, Packet packet) noexcept nogil
    # When receive() next has work to do; INT64_MAX when the link is empty.
    cdef int64_t next_event_ns(self) noexcept nogil
    # Advance to now_ns; true and *packet filled while a packet is due.
    cdef bint receive(self, int64_t now_ns, Packet *packet) noexcept nogil

    cdef void _schedule(self, int64_t due_ns, Stage stage, Packet packet) noexcept nogil
    cdef void _push(self, Event event) noexcept nogil
    cdef Event _pop(self) noexcept nogil
