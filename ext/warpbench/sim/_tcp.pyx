"""A model of one Linux TCP connection, both ends.

It has the handshake, SACK with its three blocks, DSACK, RACK, the tail loss probe, undo, PAWS,
classic ECN, pacing and offload bursts. It counts in packets of one size.
"""

from libc.stdint cimport INT64_MAX, int64_t
from libc.stdlib cimport free, llabs
from libc.string cimport memcpy

from warpbench._arrays cimport grown
from warpbench._link cimport Direction
from warpbench._packet cimport Packet
from warpbench.sim._receiver cimport (
    QUICK_ACKS,
    SENT_BLOCKS,
    Receiver,
    ack_time_ns,
    add_to_blocks,
    adjoining_block,
    drop_passed_blocks,
    fails_paws,
    note_ack_sent,
)

cdef int64_t MS = 1000000
cdef int64_t LEAST_TIMEOUT_NS = 200 * MS
cdef int64_t TIMER_SLACK_NS = 2 * MS
cdef int64_t SYN_TIMEOUT_NS = 1000 * MS
cdef int LINEAR_SYN_TIMEOUTS = 4
# Two real hosts and an emulator never answer faster, whatever the link does.
cdef int64_t HOSTS_NS = MS
cdef int HEADER_BYTES = 52
cdef int SYN_BYTES = 60
cdef int INITIAL_PACKETS = 10
cdef int FIRST_WINDOW_BYTES = 65160  # a receiver's, which grows by two packets for each
cdef int LARGEST_BURST_BYTES = 65536
cdef int REORDERING_RECOVERIES = 16  # for which RACK keeps a widened window
cdef int64_t NONE = -1


cdef void *grown_ring(void *items, size_t *capacity, size_t item_bytes) noexcept:
    """Doubles a ring. Both halves hold it all, so every index finds its item under the new mask."""
    cdef size_t before_bytes = capacity[0] * item_bytes
    items = grown(items, capacity, item_bytes)
    memcpy(<char *>items + before_bytes, items, before_bytes)
    return items


cdef class Algorithm:
    cdef int open(self, Connection connection, int64_t now_ns) except -1:
        return 0

    cdef int wake(self, Connection connection, int64_t now_ns) except -1:
        return 0

    cdef int ack(self, Connection connection, int64_t now_ns) except -1:
        """As in Linux, an ACK that a higher one has overtaken does not come here."""
        return 0

    cdef int reduce(self, Connection connection, int64_t now_ns) except -1:
        """A loss or a mark begins a round of recovery."""
        return 0

    cdef int undo(self, Connection connection, int64_t now_ns) except -1:
        """The last recovery or timeout was needless."""
        return 0

    cdef int time_out(self, Connection connection, int64_t now_ns) except -1:
        return 0

    cdef int close(self, Connection connection, int64_t now_ns) except -1:
        """Comes once, and only after open()."""
        return 0


cdef class Connection:
    def __init__(
        self, Algorithm algorithm, Direction forward, Direction back, int64_t index, *,
        int lane, bint ecn, int64_t open_ns, close_ns, bint closes_when_done, int mtu_bytes,
        payload_bytes, int64_t window_bytes, bint paws, bint is_answered,
    ):
        self._algorithm, self._forward, self._back = algorithm, forward, back
        self._index, self._lane, self._ecn = index, lane, ecn
        self._paws = paws
        self._closes_when_done, self._is_answered = closes_when_done, is_answered
        self.segment_bytes = mtu_bytes - HEADER_BYTES
        self.payload_bytes = payload_bytes or self.segment_bytes
        self._most_unacked = window_bytes // self.segment_bytes
        self._timeout_at_ns = self.received_ns = open_ns
        self._close_at_ns = INT64_MAX if close_ns is None else close_ns
        self._probe_at_ns = self._losses_at_ns = self._receiver.ack_at_ns = INT64_MAX
        self._receiver.highest = self._undo_from = NONE
        self._receiver.quick_acks = QUICK_ACKS
        self._reordering_steps = 1
        self.window_packets = INITIAL_PACKETS

    def __dealloc__(self):
        free(self._headers)
        free(self._segments)
        free(self._transmissions)

    def offer(self, int64_t packets):
        """The application writes that much more."""
        self.offered += packets

    def stop(self):
        """The application takes back what has not been sent."""
        self.offered = self._next

    @property
    def acked(self):
        return self._unacked

    def longest_wait_ns(self, int64_t now_ns):
        """The longest that the receiver went without new data, from the first SYN on."""
        return max(self._longest_wait_ns, 0 if self.closed else now_ns - self.received_ns)

    cdef bint has_data(self) noexcept:
        return self.awaiting_repair > 0 or self.has_new_data()

    cdef bint has_new_data(self) noexcept:
        return self._next < self.offered

    cdef bint peer_is_full(self) noexcept:
        cdef int64_t opened = FIRST_WINDOW_BYTES // self.segment_bytes + 2 * self._unacked
        return (
            not self.awaiting_repair
            and self._next - self._unacked >= min(self._most_unacked, opened)
        )

    cdef int64_t rack_rtt_ns(self, int64_t now_ns) noexcept:
        """Of the newest packet that was delivered, a repair too, if that was just now."""
        cdef bint is_fresh = self._newest_acked_sent_ns + self._newest_acked_rtt_ns == now_ns
        return self._newest_acked_rtt_ns if is_fresh else NONE

    cdef int64_t next_event_ns(self) noexcept:
        if self.closed:
            return INT64_MAX
        return min(
            self._send_at_ns if self._may_send() else INT64_MAX,
            self._timeout_at_ns,
            self._probe_at_ns,
            self._losses_at_ns,
            self._receiver.ack_at_ns,
            self._close_at_ns,
        )

    cdef int act(self, int64_t now_ns) except -1:
        if now_ns >= self._close_at_ns:
            return self._close(now_ns)
        if not self._opened:
            self._send_syn(now_ns)
            return 0
        if now_ns >= self._receiver.ack_at_ns:
            self._send_ack(now_ns, NONE)
        if now_ns >= self._losses_at_ns:
            self._find_losses(now_ns)
        if now_ns >= self._probe_at_ns:
            self._probed = True
            self._transmit(
                now_ns, self._next - (self.peer_is_full() or not self.has_new_data())
            )
            self._arm_timers(now_ns)
        if now_ns >= self._timeout_at_ns:
            self._time_out(now_ns)
        if now_ns >= self._send_at_ns and self._may_send():
            self._send_burst(now_ns)
        return 0

    cdef int take(self, int64_t now_ns, Packet *packet) except -1:
        """Every packet that this connection sent comes back here, dropped or not."""
        cdef size_t place = packet.tag >> INDEX_BITS
        cdef Header header = self._headers[place]
        self._headers[place].next_free, self._free_header = self._free_header, place + 1
        if packet.dropped or self.closed:
            pass
        elif header.kind == DATA:
            self._on_data(now_ns, &header, packet.ce_marked)
        elif header.kind == ACK:
            self._on_ack(now_ns, &header)
        elif header.kind == SYN:
            header.kind, header.echoed_ns = SYN_ACK, header.stamp_ns
            self._emit(now_ns, &header, SYN_BYTES, False)
        elif not self._opened:
            self._open(now_ns, max(now_ns - header.echoed_ns, 1000))
        return 0

    cdef Segment *_segment(self, int64_t sequence) noexcept:
        return &self._segments[sequence & (self._segment_capacity - 1)]

    cdef void _emit(self, int64_t now_ns, Header *header, int64_t size_bytes, bint ecn) noexcept:
        cdef size_t place = self._header_count
        if self._free_header:
            place = self._free_header - 1
            self._free_header = self._headers[place].next_free
        else:
            if place == self._header_capacity:
                self._headers = <Header *>grown(
                    self._headers, &self._header_capacity, sizeof(Header)
                )
            self._header_count += 1
        header.stamp_ns = now_ns
        self._headers[place] = header[0]
        cdef Packet packet = Packet(
            place << INDEX_BITS | self._index, size_bytes, self._lane, ecn, False, False
        )
        if header.kind == DATA or header.kind == SYN:
            self._forward.send(now_ns, packet)
        else:
            self._back.send(now_ns, packet)

    # --- Opening and closing.

    cdef void _send_syn(self, int64_t now_ns) noexcept:
        cdef Header header
        header.kind = SYN
        self._emit(now_ns, &header, SYN_BYTES, False)
        self._timeout_at_ns = now_ns + (
            SYN_TIMEOUT_NS << min(max(self._backoffs - LINEAR_SYN_TIMEOUTS, 0), 7)
        )
        self._backoffs += 1

    cdef int _open(self, int64_t now_ns, int64_t rtt_ns) except -1:
        self._opened, self._backoffs, self._timeout_at_ns = True, 0, INT64_MAX
        self.srtt_ns = self.min_rtt_ns = rtt_ns
        self._rtt_variation_ns, self.least_patience_ns = rtt_ns // 2, LEAST_TIMEOUT_NS
        self.patience_ns = self._round_patience_ns = max(2 * rtt_ns, LEAST_TIMEOUT_NS)
        return self._algorithm.open(self, now_ns)

    cdef int _close(self, int64_t now_ns) except -1:
        self._longest_wait_ns = self.longest_wait_ns(now_ns)
        self.closed = True
        return self._algorithm.close(self, now_ns) if self._opened else 0

    # --- Sending.

    cdef bint _may_send(self) noexcept:
        return (
            self._opened and self.has_data() and not self.peer_is_full()
            and self.in_flight + 1 <= self.window_packets
        )

    cdef int _send_burst(self, int64_t now_ns) except -1:
        cdef int64_t burst = 0, most
        if self._unacked == self._next:
            self._delivered_ns = self._flight_start_ns = now_ns
            self._algorithm.wake(self, now_ns)
        # A millisecond of data, and more to a near peer.
        most = <int64_t>(self.rate / 1024) + (LARGEST_BURST_BYTES >> min(self.min_rtt_ns >> 19, 31))
        most = max(min(most, LARGEST_BURST_BYTES) // self.segment_bytes, 2)
        while burst < most and self._may_send():
            self._transmit(now_ns, self._next_to_send())
            burst += 1
        self._send_at_ns = now_ns
        if self.rate and self.sent >= INITIAL_PACKETS:
            self._send_at_ns += <int64_t>(burst * self.payload_bytes * 1e9 / self.rate)
        self._arm_probe(now_ns)
        return 0

    cdef int64_t _next_to_send(self) noexcept:
        if not self.awaiting_repair:
            return self._next
        self._first_lost = max(self._first_lost, self._unacked)
        while not self._segment(self._first_lost).lost:
            self._first_lost += 1
        return self._first_lost

    cdef void _transmit(self, int64_t now_ns, int64_t sequence) noexcept:
        cdef bint is_new = sequence == self._next
        cdef Header header
        if is_new and <size_t>(self._next - self._unacked) == self._segment_capacity:
            self._segments = <Segment *>grown_ring(
                self._segments, &self._segment_capacity, sizeof(Segment)
            )
        cdef Segment *segment = self._segment(sequence)
        if is_new:
            segment.acked = segment.received = segment.lost = segment.in_flight = False
            self._next += 1
        else:
            self.awaiting_repair -= segment.lost
            self.retransmitted += 1
            self._repairs_in_doubt += 1
            self._first_repair_ns = min(self._first_repair_ns, now_ns)
        self.in_flight += not segment.in_flight
        self.sent += 1
        segment.repeated, segment.lost, segment.in_flight = not is_new, False, True
        segment.sent_ns = now_ns
        segment.delivered_before = self.delivered
        segment.delivered_before_ns = self._delivered_ns
        segment.flight_start_ns = self._flight_start_ns
        if sequence == self._unacked:
            self._arm_timers(now_ns)

        cdef size_t unseen = self._transmission_count - self._transmissions_seen
        if unseen == self._transmission_capacity:
            self._transmissions = <Transmission *>grown_ring(
                self._transmissions, &self._transmission_capacity, sizeof(Transmission)
            )
        self._transmissions[self._transmission_count & (self._transmission_capacity - 1)] = (
            Transmission(sequence, now_ns)
        )
        self._transmission_count += 1

        header.kind, header.sequence, header.congestion = DATA, sequence, is_new and self._owes_cwr
        self._owes_cwr &= not is_new
        self._emit(now_ns, &header, self.payload_bytes + HEADER_BYTES, self._ecn and is_new)

    # --- The receiver.

    cdef void _on_data(self, int64_t now_ns, Header *data, bint marked) noexcept:
        cdef Receiver *receiver = &self._receiver
        cdef int64_t sequence = data.sequence
        if self._paws and fails_paws(data.stamp_ns, receiver.recent_stamp_ns):
            return
        if sequence == receiver.expected == receiver.acknowledged:
            receiver.recent_stamp_ns = data.stamp_ns
        # A request's reply carries its ACK.
        cdef bint at_once = self.payload_bytes < self.segment_bytes
        at_once |= data.congestion or marked and not receiver.echoes_congestion
        receiver.echoes_congestion = marked or receiver.echoes_congestion and not data.congestion
        if sequence < receiver.expected or self._segment(sequence).received:
            if sequence < receiver.expected:
                receiver.quick_acks = QUICK_ACKS
            else:
                add_to_blocks(receiver, sequence)
            self._send_ack(now_ns, sequence)
            return
        self._segment(sequence).received = True
        if sequence > receiver.expected:
            # A block that is about to slip from view is told first.
            if receiver.compressed and adjoining_block(receiver, sequence) >= SENT_BLOCKS - 1:
                self._send_ack(now_ns, NONE)
            add_to_blocks(receiver, sequence)
            receiver.highest = max(receiver.highest, sequence)
        else:
            while receiver.expected < self._next and self._segment(receiver.expected).received:
                receiver.expected += 1
            drop_passed_blocks(receiver)
            receiver.duplicate_acks = 0
            self._longest_wait_ns = max(self._longest_wait_ns, now_ns - self.received_ns)
            self.received, self.received_ns = receiver.expected, now_ns
            at_once |= self._is_answered and self.received == self.offered
        receiver.ack_at_ns = now_ns if at_once else ack_time_ns(receiver, now_ns, self.srtt_ns)
        if receiver.ack_at_ns <= now_ns:
            self._send_ack(now_ns, NONE)

    cdef void _send_ack(self, int64_t now_ns, int64_t duplicate) noexcept:
        cdef Receiver *receiver = &self._receiver
        cdef int dsacks = duplicate != NONE
        cdef Header ack
        ack.kind, ack.sequence, ack.duplicate = ACK, receiver.expected, duplicate
        ack.echoed_ns, ack.congestion = receiver.recent_stamp_ns, receiver.echoes_congestion
        ack.block_count = min(receiver.block_count, SENT_BLOCKS - dsacks)
        memcpy(ack.blocks, receiver.blocks, sizeof(ack.blocks))
        note_ack_sent(receiver)
        cdef int blocks = ack.block_count + dsacks
        self._emit(now_ns, &ack, HEADER_BYTES + (4 + 8 * blocks if blocks else 0), False)

    # --- ACKs at the sender.

    cdef int _on_ack(self, int64_t now_ns, Header *ack) except -1:
        cdef bint is_old = ack.sequence < self._unacked, advanced = ack.sequence > self._unacked
        cdef int64_t delivered_before = self.delivered, sequence
        cdef bint repair_acked = False
        cdef int place
        if is_old and self._paws and fails_paws(ack.stamp_ns, self._recent_stamp_ns):
            return 0
        self._recent_stamp_ns = max(self._recent_stamp_ns, ack.stamp_ns)
        # The proxy blanks the timestamp beside SACK blocks.
        self.peer_stamp_ns = 0 if ack.block_count or ack.duplicate != NONE else ack.stamp_ns
        self.rtt_ns = self._oldest_sample_ns = self.sample_delivered_before = NONE
        self.sample_rate = 0
        self._overtaken_now = self._original_acked_now = False

        cdef int64_t highest_before = self._highest_acked
        for sequence in range(self._unacked, ack.sequence):
            repair_acked |= self._segment(sequence).repeated
        self._acknowledge_run(now_ns, self._unacked, ack.sequence)
        if repair_acked:  # Karn's rule
            self.rtt_ns = self._oldest_sample_ns = NONE
        if advanced:
            self.sacked -= ack.sequence - self._unacked
            self._unacked, self.acked_ns = ack.sequence, now_ns
            self._backoffs, self._probed = 0, False
        cdef int64_t cumulative_rtt_ns = self.rtt_ns
        self.rtt_ns = NONE
        for place in range(ack.block_count):
            self._acknowledge_run(now_ns, ack.blocks[place].start, ack.blocks[place].end)
            highest_before = max(highest_before, ack.blocks[place].end - 1)
        self._highest_acked = max(highest_before, ack.sequence - 1)
        if self.rtt_ns == NONE:
            self.rtt_ns = cumulative_rtt_ns
        if ack.duplicate != NONE:
            self._count_duplicate(now_ns, ack.duplicate)
        self.reorderings += self._overtaken_now
        self.reordered = self.reorderings > 0
        if ack.congestion and not is_old:
            self.marked += self.delivered - delivered_before
            self.marked_now += self.delivered - delivered_before

        if not is_old:
            self._sample_rtt()
        self._review_recovery(now_ns, ack, advanced)
        self._find_losses(now_ns)
        if advanced:
            self._arm_timers(now_ns)
        elif self.sacked:
            self._probe_at_ns = INT64_MAX
        if is_old:
            return 0
        self._algorithm.ack(self, now_ns)
        self.acked_now = self.lost_now = self.marked_now = 0
        if self._closes_when_done and self._unacked == self.offered:
            self._close(now_ns)
        return 0

    cdef void _acknowledge_run(self, int64_t now_ns, int64_t start, int64_t end) noexcept:
        """The same long block comes again and again, so what is acked is jumped over."""
        cdef Segment *segment
        cdef int64_t sequence = max(start, self._unacked), following
        while sequence < end:
            segment = self._segment(sequence)
            following = segment.acked_until
            if not segment.acked:
                self._acknowledge(now_ns, sequence)
                following = sequence + 1
            segment.acked_until = max(following, end)
            sequence = following

    cdef void _acknowledge(self, int64_t now_ns, int64_t sequence) noexcept:
        cdef Segment *segment = self._segment(sequence)
        cdef int64_t rtt_ns = now_ns - segment.sent_ns, span_ns
        self.delivered += 1
        self._delivered_ns = now_ns
        self.acked_now += 1
        self.sacked += 1
        self.in_flight -= segment.in_flight
        self.awaiting_repair -= segment.lost
        segment.acked, segment.in_flight, segment.lost = True, False, False
        if not segment.repeated:
            self._overtaken_now |= sequence < self._highest_acked
            self._original_acked_now |= sequence < self._recover
            self.rtt_ns = rtt_ns if self.rtt_ns == NONE else min(self.rtt_ns, rtt_ns)
            self._oldest_sample_ns = max(self._oldest_sample_ns, rtt_ns)
        elif rtt_ns < self.min_rtt_ns:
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
                    (self.delivered - segment.delivered_before) * self.payload_bytes * 1e9 / span_ns
                )

    cdef void _count_duplicate(self, int64_t now_ns, int64_t sequence) noexcept:
        self.delivered += 1
        self.duplicates += 1
        self._overtaken_now |= self._unacked <= sequence < self._highest_acked
        self._repairs_in_doubt -= sequence >= self._undo_from
        if not self.reordered:
            return
        self._reordering_recoveries = REORDERING_RECOVERIES
        if now_ns - self._reordering_step_ns > self.srtt_ns:
            self._reordering_steps = min(self._reordering_steps + 1, 255)
            self._reordering_step_ns = now_ns

    cdef void _sample_rtt(self) noexcept:
        """The algorithm gets the youngest packet's RTT, and the timers get the oldest's."""
        if self.rtt_ns == NONE:
            return
        cdef int64_t error_ns = self._oldest_sample_ns - self.srtt_ns
        self.min_rtt_ns = min(self.min_rtt_ns, self.rtt_ns)
        self._rtt_variation_ns += (llabs(error_ns) - self._rtt_variation_ns) // 4
        self.srtt_ns += error_ns // 8
        # As in Linux, the patience rises at once, and falls a little in each round.
        if 4 * self._rtt_variation_ns > self._round_patience_ns:
            self._round_patience_ns = 4 * self._rtt_variation_ns
            self.patience_ns = max(self.patience_ns, self._round_patience_ns)
        if self._unacked > self._round_end:
            self.patience_ns -= max(self.patience_ns - self._round_patience_ns, 0) // 4
            self._round_end, self._round_patience_ns = self._next, self.least_patience_ns

    # --- Loss and recovery.

    cdef int _review_recovery(self, int64_t now_ns, Header *ack, bint advanced) except -1:
        cdef int64_t sequence
        cdef bint in_recovery = self.recovering or self.timed_out
        # F-RTO, Eifel and DSACK, in that order.
        cdef bint needless = self._undo_from != NONE and (
            self.timed_out and self._original_acked_now
            or in_recovery and advanced and self._paws
            and ack.echoed_ns // MS < self._first_repair_ns // MS
            or ack.duplicate != NONE and self._repairs_in_doubt <= 0
        )
        if needless:
            self._undo_from = NONE
            self._algorithm.undo(self, now_ns)
        if needless and self.timed_out:
            # As in Linux, RACK does not look again at those that it had marked.
            for sequence in range(self._unacked, self._next):
                if self._segment(sequence).lost:
                    self._segment(sequence).lost, self._segment(sequence).in_flight = False, True
            self.in_flight += self.awaiting_repair
            self.awaiting_repair = 0
        if needless or self._unacked >= self._recover:
            if in_recovery and not needless:
                self._reordering_recoveries -= 1
                if self._reordering_recoveries <= 0:
                    self._reordering_steps = 1
            self.recovering = self.timed_out = self.reducing = False
        if ack.congestion and not (self.reducing or self.timed_out):
            self._begin_reduction(now_ns)
            self._undo_from = NONE
        return 0

    cdef int _begin_reduction(self, int64_t now_ns) except -1:
        self._recover, self._undo_from = self._next, self._unacked
        self._repairs_in_doubt, self._first_repair_ns = 0, INT64_MAX
        if not self.reducing:
            self.reducing, self._owes_cwr = True, self._ecn
            self._algorithm.reduce(self, now_ns)
        return 0

    cdef int _find_losses(self, int64_t now_ns) except -1:
        """RACK: a packet is lost when a later one is acknowledged and its own time is up."""
        cdef int64_t patience_ns = self._newest_acked_rtt_ns
        cdef Transmission sent
        cdef Segment *segment
        if self.reordered or not (self.recovering or self.timed_out) and self.sacked < 3:
            patience_ns += min(
                max(self.min_rtt_ns, HOSTS_NS) // 4 * self._reordering_steps, self.srtt_ns
            )
        self._losses_at_ns = INT64_MAX
        while self._transmissions_seen < self._transmission_count:
            sent = self._transmissions[self._transmissions_seen & (self._transmission_capacity - 1)]
            segment = self._segment(sent.sequence)
            if (
                sent.sequence >= self._unacked
                and not segment.acked
                and segment.sent_ns == sent.sent_ns
            ):
                if sent.sent_ns > self._newest_acked_sent_ns or (
                    sent.sent_ns == self._newest_acked_sent_ns
                    and sent.sequence > self._highest_acked
                ):
                    break
                if now_ns - sent.sent_ns < patience_ns:
                    self._losses_at_ns = sent.sent_ns + patience_ns + TIMER_SLACK_NS
                    break
                self._mark_lost(sent.sequence)
                if not (self.recovering or self.timed_out):
                    self.recovering, self._probe_at_ns = True, INT64_MAX
                    self._begin_reduction(now_ns)
                    # The first repair waits for no window.
                    self._transmit(now_ns, self._next_to_send())
            self._transmissions_seen += 1
        return 0

    cdef void _mark_lost(self, int64_t sequence) noexcept:
        cdef Segment *segment = self._segment(sequence)
        if not segment.in_flight:
            return
        segment.in_flight, segment.lost = False, True
        self._first_lost = min(self._first_lost, sequence)
        self.in_flight -= 1
        self.awaiting_repair += 1
        self.lost += 1
        self.lost_now += 1

    cdef void _arm_timers(self, int64_t now_ns) noexcept:
        cdef int64_t timeout_ns = self.srtt_ns + self.patience_ns
        self._timeout_at_ns = INT64_MAX
        if self._unacked < self._next:
            self._timeout_at_ns = now_ns + (timeout_ns << min(self._backoffs, 8))
        self._arm_probe(now_ns)

    cdef void _arm_probe(self, int64_t now_ns) noexcept:
        cdef int64_t outstanding = self._next - self._unacked
        self._probe_at_ns = INT64_MAX
        if outstanding and not (
            self._probed or self.sacked or self.awaiting_repair or self.recovering or self.timed_out
        ):
            self._probe_at_ns = min(
                now_ns + 2 * self.srtt_ns
                + (LEAST_TIMEOUT_NS if outstanding == 1 else TIMER_SLACK_NS),
                self._timeout_at_ns,
            )

    cdef int _time_out(self, int64_t now_ns) except -1:
        cdef int64_t sequence
        if not self.timed_out:
            self._begin_reduction(now_ns)
        self.timed_out, self.recovering, self.reducing = True, False, False
        self._recover = self._next
        self._backoffs += 1
        self.timeouts += 1
        for sequence in range(self._unacked, self._next):
            if (
                sequence == self._unacked
                or now_ns - self._segment(sequence).sent_ns >= self._newest_acked_rtt_ns
            ):
                self._mark_lost(sequence)
        self._algorithm.time_out(self, now_ns)
        self.window_packets = self.in_flight + 1
        self._arm_timers(now_ns)
        return 0
