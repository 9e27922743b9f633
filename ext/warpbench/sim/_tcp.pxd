from libc.stdint cimport int64_t, uint8_t

from warpbench._link cimport Direction


cdef enum:
    SEGMENT_BYTES = 1460
    RING = 1 << 17       # packets; more than the 32 MB that a socket may hold


cdef struct Segment:
    int64_t sent_ns
    # For delivery rate samples: the connection's state when this was sent.
    int64_t delivered_before, delivered_before_ns, flight_start_ns
    bint acked, lost, in_flight, repeated, received


cdef struct Entry:
    int64_t sequence
    int64_t note         # the sending time of a transmission, or the CE mark of an arrival


cdef class Connection


cdef class Algorithm:
    cdef int open(self, Connection connection, int64_t now_ns) except -1
    cdef int wake(self, Connection connection, int64_t now_ns) except -1
    cdef int ack(self, Connection connection, int64_t now_ns) except -1
    cdef int time_out(self, Connection connection, int64_t now_ns) except -1


cdef class Connection:
    cdef Algorithm _algorithm
    cdef Direction _forward, _back
    cdef int64_t _index
    cdef uint8_t _lane
    cdef bint _ecn, _opened
    cdef Segment *_segments
    cdef Entry *_transmissions
    cdef Entry *_arrivals
    cdef int64_t _transmissions_seen, _transmission_count, _arrivals_seen, _arrival_count
    cdef int64_t _unacked, _next, _first_lost, _highest_acked, _recover, _expected
    cdef int64_t _send_at_ns, _timeout_at_ns, _ack_at_ns, _acked_count, _highest_received
    cdef int64_t _newest_acked_sent_ns, _newest_acked_rtt_ns, _reordering_step_ns
    cdef int64_t _delivered_ns, _flight_start_ns
    cdef int _reordering_steps, _backoffs

    cdef readonly int64_t offered, received, sent, retransmitted
    cdef int64_t delivered, duplicates, lost, marked, in_flight, awaiting_repair
    cdef int64_t srtt_ns, min_rtt_ns
    cdef bint reordered, timed_out, recovering
    # What the last ACK brought.
    cdef int64_t acked_now, lost_now, marked_now, rtt_ns, sample_delivered_before
    cdef double sample_rate
    # What the algorithm sets. A rate of 0 is unpaced.
    cdef double window_packets, rate

    cdef int64_t next_event_ns(self) noexcept
    cdef int act(self, int64_t now_ns) except -1
    cdef void on_data(self, int64_t now_ns, int64_t sequence, bint marked) noexcept
    cdef int on_ack(self, int64_t now_ns, int64_t arrival_count) except -1
    cdef bint has_data(self) noexcept
    cdef bint has_new_data(self) noexcept
    cdef bint peer_is_full(self) noexcept
    cdef bint _may_send(self) noexcept
    cdef void _transmit(self, int64_t now_ns) noexcept
    cdef void _send_ack(self, int64_t now_ns) noexcept
    cdef void _acknowledge(self, int64_t now_ns, int64_t sequence) noexcept
    cdef void _find_losses(self, int64_t now_ns) noexcept
    cdef void _mark_lost(self, int64_t sequence) noexcept
    cdef void _arm_timeout(self, int64_t now_ns) noexcept
