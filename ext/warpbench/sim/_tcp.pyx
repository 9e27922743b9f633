"""A model of one Linux TCP connection, both ends: SACK, RACK, DSACK, pacing and offload bursts.

It counts in whole packets. An ACK tells of every arrival before it, as if SACK had room for any
number of blocks. There is no tail loss probe, and no receive window that has yet to grow.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT64_MAX, int64_t

from warpbench._link cimport Direction
from warpbench._packet cimport Packet

cdef int64_t MS = 1000000
cdef int64_t PEER_WINDOW_PACKETS = 24 * 2 ** 20 // SEGMENT_BYTES
cdef int64_t DELAYED_ACK_NS = 40 * MS
cdef int64_t LEAST_TIMEOUT_NS = 200 * MS
# Two real hosts and an emulator never answer faster, whatever the link does.
cdef int64_t HOSTS_NS = MS
cdef int HEADER_BYTES = 40
cdef int INITIAL_PACKETS = 10
cdef int LARGEST_BURST_BYTES = 65536


cdef class Algorithm:
    cdef int open(self, Connection connection, int64_t now_ns) except -1:
        return 0

    cdef int wake(self, Connection connection, int64_t now_ns) except -1:
        return 0

    cdef int ack(self, Connection connection, int64_t now_ns) except -1:
        return 0

    cdef int time_out(self, Connection connection, int64_t now_ns) except -1:
        return 0


cdef class Connection:
    def __init__(
        self, Algorithm algorithm, Direction forward, Direction back, int64_t index, *,
        int lane, bint ecn, int64_t open_ns, int64_t handshake_ns,
    ):
        self._algorithm, self._forward, self._back = algorithm, forward, back
        self._index, self._lane, self._ecn = index, lane, ecn
        self._segments = <Segment *>PyMem_Calloc(RING, sizeof(Segment))
        self._transmissions = <Entry *>PyMem_Calloc(RING, sizeof(Entry))
        self._arrivals = <Entry *>PyMem_Calloc(RING, sizeof(Entry))
        if not (self._segments and self._transmissions and self._arrivals):
            raise MemoryError
        self._send_at_ns = open_ns + handshake_ns
        self._timeout_at_ns = self._ack_at_ns = INT64_MAX
        self.srtt_ns = self.min_rtt_ns = max(handshake_ns, 1000)
        self._reordering_steps = 1
        self.window_packets = INITIAL_PACKETS

    def __dealloc__(self):
        PyMem_Free(self._segments)
        PyMem_Free(self._transmissions)
        PyMem_Free(self._arrivals)

    def offer(self, int64_t packets):
        """The application writes that much more."""
        self.offered += packets

    def stop(self):
        """The application takes back what has not been sent."""
        self.offered = self._next

    cdef bint has_data(self) noexcept:
        return self.awaiting_repair > 0 or self.has_new_data()

    cdef bint has_new_data(self) noexcept:
        return self._next < self.offered

    cdef bint peer_is_full(self) noexcept:
        return not self.awaiting_repair and self._next - self._unacked >= PEER_WINDOW_PACKETS

    cdef bint _may_send(self) noexcept:
        return (
            self.has_data() and not self.peer_is_full()
            and self.in_flight + 1 <= self.window_packets
        )

    cdef int64_t next_event_ns(self) noexcept:
        return min(
            self._send_at_ns if self._may_send() else INT64_MAX,
            self._timeout_at_ns,
            self._ack_at_ns,
        )

    cdef int act(self, int64_t now_ns) except -1:
        cdef int64_t sequence, burst = 0, most
        if now_ns >= self._ack_at_ns:
            self._send_ack(now_ns)
        if now_ns >= self._timeout_at_ns:
            self.timed_out, self._recover = True, self._next
            self._backoffs += 1
            for sequence in range(self._unacked, self._next):
                self._mark_lost(sequence)
            self._algorithm.time_out(self, now_ns)
            self.window_packets = 1
            self._arm_timeout(now_ns)
        if now_ns < self._send_at_ns or not self._may_send():
            return 0
        if not self._opened:
            self._opened = True
            self._algorithm.open(self, now_ns)
        if self._unacked == self._next:
            self._delivered_ns = self._flight_start_ns = now_ns
            self._algorithm.wake(self, now_ns)
            self._arm_timeout(now_ns)
        # A millisecond of data, and more to a near peer.
        most = <int64_t>(self.rate / 1024) + (LARGEST_BURST_BYTES >> min(self.min_rtt_ns >> 19, 31))
        most = max(min(most, LARGEST_BURST_BYTES) // SEGMENT_BYTES, 2)
        while burst < most and self._may_send():
            self._transmit(now_ns)
            burst += 1
        self._send_at_ns = now_ns
        if self.rate and self.sent >= INITIAL_PACKETS:
            self._send_at_ns += <int64_t>(burst * SEGMENT_BYTES * 1e9 / self.rate)
        return 0

    cdef void _transmit(self, int64_t now_ns) noexcept:
        cdef int64_t sequence = self._next
        cdef Segment *segment = &self._segments[sequence % RING]
        if self.awaiting_repair:
            sequence = max(self._first_lost, self._unacked)
            while not self._segments[sequence % RING].lost:
                sequence += 1
            self._first_lost = sequence + 1
            segment = &self._segments[sequence % RING]
            segment.repeated = True
            self.awaiting_repair -= 1
            self.retransmitted += 1
        else:
            segment.acked = segment.repeated = segment.received = False
            self._next += 1
        segment.lost, segment.in_flight, segment.sent_ns = False, True, now_ns
        segment.delivered_before = self.delivered
        segment.delivered_before_ns = self._delivered_ns
        segment.flight_start_ns = self._flight_start_ns
        self._transmissions[self._transmission_count % RING] = Entry(sequence, now_ns)
        self._transmission_count += 1
        self.in_flight += 1
        self.sent += 1
        self._forward.send(
            now_ns,
            Packet(
                tag=sequence << 16 | self._index, size_bytes=SEGMENT_BYTES + HEADER_BYTES,
                lane=self._lane, ecn_capable=self._ecn, ce_marked=False, dropped=False,
            ),
        )

    cdef void on_data(self, int64_t now_ns, int64_t sequence, bint marked) noexcept:
        cdef bint in_order = sequence == self._expected >= self._highest_received
        self._arrivals[self._arrival_count % RING] = Entry(sequence, marked)
        self._arrival_count += 1
        self._segments[sequence % RING].received = True
        self._highest_received = max(self._highest_received, sequence)
        while self._expected < self._next and self._segments[self._expected % RING].received:
            self._expected += 1
        self.received = self._expected
        if in_order and self._arrival_count - self._acked_count < 2 and self._arrival_count > 16:
            self._ack_at_ns = now_ns + DELAYED_ACK_NS
        else:
            self._send_ack(now_ns)

    cdef void _send_ack(self, int64_t now_ns) noexcept:
        self._acked_count, self._ack_at_ns = self._arrival_count, INT64_MAX
        self._back.send(
            now_ns,
            Packet(
                tag=self._arrival_count << 16 | self._index, size_bytes=HEADER_BYTES,
                lane=self._lane, ecn_capable=False, ce_marked=False, dropped=False,
            ),
        )

    cdef int on_ack(self, int64_t now_ns, int64_t arrival_count) except -1:
        cdef Entry arrival
        if arrival_count <= self._arrivals_seen:
            return 0
        self.acked_now = self.lost_now = self.marked_now = 0
        self.rtt_ns = self.sample_delivered_before = -1
        self.sample_rate = 0
        while self._arrivals_seen < arrival_count:
            arrival = self._arrivals[self._arrivals_seen % RING]
            self._arrivals_seen += 1
            self.marked_now += arrival.note
            self._acknowledge(now_ns, arrival.sequence)
        self.marked += self.marked_now
        if self.rtt_ns >= 0:
            self.min_rtt_ns = min(self.min_rtt_ns, self.rtt_ns)
            self.srtt_ns += (self.rtt_ns - self.srtt_ns) // 8
        while self._unacked < self._next and self._segments[self._unacked % RING].acked:
            self._unacked += 1
        if self._unacked >= self._recover:
            self.recovering = self.timed_out = False
        self._find_losses(now_ns)
        self._backoffs = 0
        self._arm_timeout(now_ns)
        if self._unacked == self._next:
            self._timeout_at_ns = INT64_MAX
        return self._algorithm.ack(self, now_ns)

    cdef void _acknowledge(self, int64_t now_ns, int64_t sequence) noexcept:
        cdef Segment *segment = &self._segments[sequence % RING]
        cdef int64_t rtt_ns = now_ns - segment.sent_ns, span_ns
        self.delivered += 1
        self._delivered_ns = now_ns
        if segment.acked:
            self.duplicates += 1
            if now_ns - self._reordering_step_ns > self.srtt_ns:
                self._reordering_steps = min(self._reordering_steps + 1, 255)
                self._reordering_step_ns = now_ns
            return
        self.acked_now += 1
        self.in_flight -= segment.in_flight
        self.awaiting_repair -= segment.lost
        segment.acked, segment.in_flight, segment.lost = True, False, False
        if not segment.repeated:
            self.reordered |= sequence < self._highest_acked
            self.rtt_ns = rtt_ns if self.rtt_ns < 0 else min(self.rtt_ns, rtt_ns)
        self._highest_acked = max(self._highest_acked, sequence)
        if segment.repeated and rtt_ns < self.min_rtt_ns:
            return
        self._newest_acked_rtt_ns = rtt_ns
        self._newest_acked_sent_ns = max(self._newest_acked_sent_ns, segment.sent_ns)
        if segment.delivered_before >= self.sample_delivered_before:
            self.sample_delivered_before = segment.delivered_before
            self._flight_start_ns = segment.sent_ns
            span_ns = max(
                now_ns - segment.delivered_before_ns, segment.sent_ns - segment.flight_start_ns, 1
            )
            if span_ns >= self.min_rtt_ns:
                self.sample_rate = (
                    (self.delivered - segment.delivered_before) * SEGMENT_BYTES * 1e9 / span_ns
                )

    cdef void _find_losses(self, int64_t now_ns) noexcept:
        """RACK: a packet is lost when a later one is acknowledged and its own time is up."""
        cdef int64_t patience_ns = self._newest_acked_rtt_ns
        cdef Entry transmission
        cdef Segment *segment
        if self.reordered or not self.recovering and self._highest_acked - self._unacked < 3:
            patience_ns += min(
                max(self.min_rtt_ns, HOSTS_NS) // 4 * self._reordering_steps, self.srtt_ns
            )
        while self._transmissions_seen < self._transmission_count:
            transmission = self._transmissions[self._transmissions_seen % RING]
            segment = &self._segments[transmission.sequence % RING]
            if segment.in_flight and segment.sent_ns == transmission.note:
                if (
                    segment.sent_ns >= self._newest_acked_sent_ns
                    or now_ns - segment.sent_ns < patience_ns
                ):
                    return
                self._mark_lost(transmission.sequence)
                if not self.recovering:
                    self.recovering, self._recover = True, self._next
            self._transmissions_seen += 1

    cdef void _mark_lost(self, int64_t sequence) noexcept:
        cdef Segment *segment = &self._segments[sequence % RING]
        if not segment.in_flight:
            return
        segment.in_flight, segment.lost = False, True
        self._first_lost = min(self._first_lost, sequence)
        self.in_flight -= 1
        self.awaiting_repair += 1
        self.lost += 1
        self.lost_now += 1

    cdef void _arm_timeout(self, int64_t now_ns) noexcept:
        cdef int64_t timeout_ns = self.srtt_ns + max(LEAST_TIMEOUT_NS, self.srtt_ns // 2)
        self._timeout_at_ns = now_ns + (timeout_ns << min(self._backoffs, 8))
