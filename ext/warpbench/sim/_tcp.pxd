from libc.stdint cimport int64_t, uint16_t

from warpbench._link cimport Direction
from warpbench._packet cimport Packet
from warpbench.sim._receiver cimport SENT_BLOCKS, Block, Receiver


cdef enum:
    SEGMENT_BYTES = 1448   # at an MTU of 1500. A connection's own is its `segment_bytes`.
    INDEX_BITS = 24        # of a packet's tag hold its connection's index


cdef struct Segment:
    int64_t sent_ns
    int64_t acked_until    # once acked: so is every segment from this one up to there
    # For delivery rate samples: the connection's state when this was sent.
    int64_t delivered_before, delivered_before_ns, flight_start_ns
    bint acked, lost, in_flight, repeated, received


cdef struct Transmission:
    int64_t sequence, sent_ns


cdef enum Kind:
    SYN
    SYN_ACK
    DATA
    ACK


cdef struct Header:
    Kind kind
    int64_t sequence       # of the data, or the first that an ACK still expects
    int64_t stamp_ns, echoed_ns
    int64_t duplicate      # the sequence in a DSACK, or -1
    Block blocks[SENT_BLOCKS]
    int block_count
    bint congestion        # CWR on data, ECE on an ACK
    size_t next_free


cdef class Connection


cdef class Algorithm:
    cdef int open(self, Connection connection, int64_t now_ns) except -1
    cdef int wake(self, Connection connection, int64_t now_ns) except -1
    cdef int ack(self, Connection connection, int64_t now_ns) except -1
    cdef int reduce(self, Connection connection, int64_t now_ns) except -1
    cdef int undo(self, Connection connection, int64_t now_ns) except -1
    cdef int time_out(self, Connection connection, int64_t now_ns) except -1
    cdef int close(self, Connection connection, int64_t now_ns) except -1


cdef class Connection:
    cdef Algorithm _algorithm
    cdef Direction _forward, _back
    cdef int64_t _index, _most_unacked
    cdef uint16_t _lane
    cdef bint _ecn, _paws, _closes_when_done, _is_answered, _opened
    cdef Receiver _receiver
    cdef Header *_headers
    cdef size_t _header_count, _header_capacity, _free_header
    cdef Segment *_segments
    cdef Transmission *_transmissions
    cdef size_t _segment_capacity, _transmission_capacity
    cdef int64_t _transmissions_seen, _transmission_count
    cdef int64_t _unacked, _next, _first_lost, _highest_acked, _recover
    cdef int64_t _send_at_ns, _timeout_at_ns, _probe_at_ns, _losses_at_ns, _close_at_ns
    cdef int64_t _newest_acked_sent_ns, _newest_acked_rtt_ns, _reordering_step_ns
    cdef int64_t _oldest_sample_ns, _rtt_variation_ns, _recent_stamp_ns
    cdef int64_t _round_patience_ns, _round_end
    cdef int64_t _undo_from, _repairs_in_doubt, _first_repair_ns
    cdef int64_t _delivered_ns, _flight_start_ns, _longest_wait_ns
    cdef int _reordering_steps, _reordering_recoveries, _backoffs
    cdef bint _probed, _owes_cwr, _overtaken_now, _original_acked_now

    cdef readonly int64_t segment_bytes, payload_bytes
    cdef readonly int64_t offered, received, sent, retransmitted, timeouts
    cdef readonly int64_t received_ns, acked_ns   # when each end last saw progress in order
    cdef readonly bint closed
    cdef int64_t delivered, duplicates, lost, marked, in_flight, awaiting_repair, sacked
    cdef int64_t srtt_ns, min_rtt_ns, reorderings
    cdef int64_t patience_ns, least_patience_ns  # the timeout less the RTT, and its floor
    cdef bint reordered, timed_out, recovering, reducing
    # What has happened since the algorithm last saw an ACK.
    cdef int64_t acked_now, lost_now, marked_now, rtt_ns, sample_delivered_before
    cdef int64_t peer_stamp_ns
    cdef double sample_rate
    # What the algorithm sets. A rate of 0 is unpaced.
    cdef double window_packets, rate

    cdef int64_t next_event_ns(self) noexcept
    cdef int act(self, int64_t now_ns) except -1
    cdef int take(self, int64_t now_ns, Packet *packet) except -1
    cdef bint has_data(self) noexcept
    cdef bint has_new_data(self) noexcept
    cdef bint peer_is_full(self) noexcept
    cdef int64_t rack_rtt_ns(self, int64_t now_ns) noexcept

    cdef Segment *_segment(self, int64_t sequence) noexcept
    cdef void _emit(self, int64_t now_ns, Header *header, int64_t size_bytes, bint ecn) noexcept
    cdef void _send_syn(self, int64_t now_ns) noexcept
    cdef int _open(self, int64_t now_ns, int64_t rtt_ns) except -1
    cdef int _close(self, int64_t now_ns) except -1
    cdef bint _may_send(self) noexcept
    cdef int _send_burst(self, int64_t now_ns) except -1
    cdef int64_t _next_to_send(self) noexcept
    cdef void _transmit(self, int64_t now_ns, int64_t sequence) noexcept
    cdef void _on_data(self, int64_t now_ns, Header *data, bint marked) noexcept
    cdef void _send_ack(self, int64_t now_ns, int64_t duplicate) noexcept
    cdef int _on_ack(self, int64_t now_ns, Header *ack) except -1
    cdef void _acknowledge_run(self, int64_t now_ns, int64_t start, int64_t end) noexcept
    cdef void _acknowledge(self, int64_t now_ns, int64_t sequence) noexcept
    cdef void _count_duplicate(self, int64_t now_ns, int64_t sequence) noexcept
    cdef void _sample_rtt(self) noexcept
    cdef int _review_recovery(self, int64_t now_ns, Header *ack, bint advanced) except -1
    cdef int _begin_reduction(self, int64_t now_ns) except -1
    cdef int _find_losses(self, int64_t now_ns) except -1
    cdef void _mark_lost(self, int64_t sequence) noexcept
    cdef void _arm_timers(self, int64_t now_ns) noexcept
    cdef void _arm_probe(self, int64_t now_ns) noexcept
    cdef int _time_out(self, int64_t now_ns) except -1
