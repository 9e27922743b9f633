"""One flow from a partner: matches packets to digests, restores their order, and mends losses.

A packet that was lost to congestion is not asked for: the endpoints must see that loss. Nor is one
that the path may have meant to stop: see may_repair().

A repair's last message waits in the kernel's queue. Its verdict replaces it with the lost packet,
which then meets the firewall, NAT and the routes as if it had come by itself.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, labs, malloc
from libc.string cimport memcpy, memset

from warpproxy.packets._channel cimport CLEAN_PACKETS, Channel, Session
from warpproxy.packets._stage cimport Output, Ticket
from warpproxy.packets._table cimport Key, Table
from warpproxy.packets.datagram cimport Datagram, build_packet, has_helped_port
from warpproxy.packets.delay cimport Delay, note_delay, offset_delay_us, raise_to, shows_queue
from warpproxy.packets.lateness cimport note_lateness, note_packet, patience_ns
from warpproxy.packets.losses cimport is_congestion, is_heavy, note_fate, note_recent
from warpproxy.packets.messages cimport (
    AGE_AT, ASK, BODY_AT, COUNT_AT, ENTRY_BYTES, FIRST_AT, LAZY_LEAST_US, MAX_BODY_BYTES,
    MAX_MESSAGE_BYTES, MAX_PACKET_BYTES, NUMBER_AT, NUMBERS_AT, OFFSET_AT, PIECE_AT,
    PROMPT_LONGEST_US, PROOF_AT, RECORD_BYTES, SIZE_AT, TICK_US, WITNESS_AT,
)
from warpproxy.packets.pace cimport next_mean_gap_ns
from warpproxy.packets.ring cimport clear_ring, new_ring, ring_at, ring_length, ring_push
from warpproxy.packets.wire cimport (
    NS_PER_MS, NS_PER_S, NS_PER_US, is_before, load16, load32, store32,
)

cdef enum:
    MAX_HELD_PACKETS = 8192
    RING_BUDGET_BYTES = 32 << 20
    # Bounds the work for one packet.
    MAX_SEARCHED_GAPS = 4096
    # After a longer run of lost digests the flow starts afresh.
    MAX_UNTOLD = 1024
    # A digest comes within this time of its packet, even a lazy one that had to be repeated.
    DIGEST_LIMIT_MS = 250
    # A partner that is alive is heard within this time, even if one of its statuses is lost.
    PARTNER_LIMIT_MS = 450
    # For how long, and for how many repairs, the original is known if it comes after all.
    MENDED_MS = 2000
    MAX_MENDED = 8192
    # After a clean link's first loss, the rules take up to this long to queue its packets.
    QUEUE_START_MS = 50
    # Packets that are sent within this time of one that arrived belong to its burst.
    BURST_US = 20000
    # A steady flow that loses a packet is silent for two of its gaps.
    SILENCE_PERCENT = 150
    # How far a packet or an answer may be from the time at which it is expected.
    MARGIN_US = 2000
    MARGIN_JITTERS = 3
    # What has waited for a repair leaves at this share of its spacing. In one burst, it would make
    # the sender answer with a burst that the link's buffer cannot take.
    CATCH_UP_PERCENT = 92
    HARMLESS_BURST_PACKETS = 16
    FIRST_PIECE = 1
    LAST_PIECE = 2
    WHOLE = 3


cdef inline Gap *gap_at(const Inflow *flow, uint32_t index) noexcept nogil:
    return <Gap *>ring_at(&flow.gaps, index)


cdef inline Seen *seen_at(const Inflow *flow, uint32_t index) noexcept nogil:
    return <Seen *>ring_at(&flow.seen, index)


cdef inline Held *held_at(const Inflow *flow, uint32_t index) noexcept nogil:
    return <Held *>ring_at(&flow.held, index)


cdef inline bint has_come(Inflow *flow, int64_t now_ns, int64_t time_ns) noexcept nogil:
    """If not, the flow will be settled again then."""
    if now_ns < time_ns:
        flow.due_ns = min(flow.due_ns, time_ns)
    return now_ns >= time_ns


cdef inline int64_t margin_ns(const Delay *delay) noexcept nogil:
    return <int64_t>(MARGIN_US + MARGIN_JITTERS * delay.jitter_us) * NS_PER_US


cdef inline int64_t beyond_delay_ns(
    const Gap *gap, int64_t time_ns, const Delay *delay
) noexcept nogil:
    """By how much a time is later than that at which the packet should come."""
    cdef uint32_t delay_us = <uint32_t>(time_ns // NS_PER_US) - gap.sent_us
    return <int64_t><int32_t>(delay_us - offset_delay_us(delay)) * NS_PER_US


cdef inline bint meets_queue(const Inflow *flow) noexcept nogil:
    """A queue for each flow shows only in its own delay, and an older one only in the channel's."""
    return shows_queue(&flow.delay) or shows_queue(&flow.session.delay)


cdef inline Key mended_key(const Inflow *flow, uint64_t hash) noexcept nogil:
    cdef Key key = flow.route
    key.label ^= hash
    return key


cdef bint note_look(Inflow *flow, int64_t now_ns, const Datagram *datagram) noexcept nogil:
    cdef int64_t age_ns = now_ns - flow.largest_since_ns, gap_ns = now_ns - flow.arrival_ns
    cdef bint follows_silence = 100.0 * gap_ns > flow.mean_gap_ns * <double>SILENCE_PERCENT
    if age_ns >= NS_PER_S:
        flow.largest_bytes[1] = flow.largest_bytes[0] if age_ns < 2 * <int64_t>NS_PER_S else 0
        flow.largest_bytes[0], flow.largest_since_ns = 0, now_ns
    flow.largest_bytes[0] = max(flow.largest_bytes[0], datagram.size_bytes)
    flow.look, flow.arrival_ns = datagram.look, now_ns
    flow.mean_gap_ns = next_mean_gap_ns(flow.mean_gap_ns, gap_ns)
    return follows_silence


cdef bint may_repair(const Inflow *flow, const Gap *gap) noexcept nogil:
    """Only what is like the packets that do arrive: a path may stop larger ones, or alter some."""
    return (
        flow.arrival_ns != 0 and not flow.is_rewritten
        and gap.size_bytes <= max(flow.largest_bytes[0], flow.largest_bytes[1])
        and (flow.proofs >= PROVING_MATCHES or gap.digest == <uint32_t>flow.witness_hash)
    )


cdef bint is_lost_tail(Inflow *flow, int64_t now_ns, const Gap *gap) noexcept nogil:
    """With no later packet to show it, a firewall may have begun to stop the flow. So this holds
    only on a link that is known to lose packets at random, and only for a single packet or for the
    rest of a burst that has ended.
    """
    cdef const Delay *delay = &flow.session.delay if gap.is_common else &flow.delay
    cdef int64_t late_ns = now_ns - beyond_delay_ns(gap, now_ns, delay) + margin_ns(delay)
    if flow.watched_since_ns == 0 or flow.session.packets_until_clean == 0:
        return False
    if gap.number == flow.witness + 1 == flow.told_end - 1:
        return gap.told_ns - flow.arrival_ns < NS_PER_S and has_come(flow, now_ns, late_ns)
    if flow.last_sent_us - flow.witness_sent_us > BURST_US:
        return False
    late_ns += <int64_t><int32_t>(flow.last_sent_us - gap.sent_us) * NS_PER_US
    return has_come(flow, now_ns, max(late_ns, flow.arrival_ns) + PROMPT_LONGEST_US * NS_PER_US)


cdef int64_t lazy_digest_wait_ns(const Inflow *flow) noexcept nogil:
    """How long after a packet of a steady flow the digest of the one before it may come."""
    cdef int64_t batch_ns = LAZY_LEAST_US * NS_PER_US
    return margin_ns(&flow.session.delay) + (batch_ns if flow.mean_gap_ns < batch_ns else 0)


cdef Gap *find_gap(const Inflow *flow, uint32_t number) noexcept nogil:
    cdef uint32_t first = flow.gaps.first, end = flow.gaps.end, middle
    while first != end:
        middle = first + (end - first) // 2
        if gap_at(flow, middle).number == number:
            return gap_at(flow, middle)
        if is_before(gap_at(flow, middle).number, number):
            first = middle + 1
        else:
            end = middle
    return NULL


cdef void describe(Inflow *flow, Gap *gap, const uint8_t *entry, uint32_t told_us) noexcept nogil:
    gap.state, gap.digest, gap.size_bytes = MISSING, load32(entry), load16(entry + SIZE_AT)
    gap.sent_us = told_us - load16(entry + AGE_AT) * TICK_US
    if gap.number == flow.told_end - 1:
        flow.last_sent_us = gap.sent_us
    gap.is_common = flow.recent_digests[gap.digest % RECENT_DIGESTS] == gap.digest
    flow.recent_digests[gap.digest % RECENT_DIGESTS] = gap.digest


cdef void count_fate(Inflow *flow, Gap *gap, bint was_lost) noexcept nogil:
    cdef Session *session = flow.session
    if gap.is_counted:
        return
    gap.is_counted = True
    note_fate(&session.losses, was_lost, gap.met_queue)
    note_recent(&flow.loss_ratio, was_lost)
    if was_lost and not gap.met_queue:
        session.packets_until_clean = CLEAN_PACKETS
    session.packets_until_clean -= session.packets_until_clean > 0


@cython.final
cdef class Repair:
    def __cinit__(self, Output output, Channel channel, double max_hold_ms, double max_repair_ms):
        self._output, self._channel, self._budget_bytes = output, channel, RING_BUDGET_BYTES
        self._mended = Table(MAX_MENDED, sizeof(Mended))
        self._max_repair_ns = <int64_t>(max_repair_ms * <double>NS_PER_MS)
        self._max_hold_ns = min(<int64_t>(max_hold_ms * <double>NS_PER_MS), self._max_repair_ns)

    cdef void start(self, Inflow *flow, uint32_t number) noexcept nogil:
        flow.gaps = new_ring(sizeof(Gap), &self._budget_bytes)
        flow.seen = new_ring(sizeof(Seen), &self._budget_bytes)
        flow.held = new_ring(sizeof(Held), &self._budget_bytes)
        flow.told_end = number
        flow.watched_since_ns = flow.arrival_ns = flow.largest_since_ns = 0
        flow.proofs = flow.misses = 0
        memset(&flow.delay, 0, sizeof(Delay))

    cdef void stop(self, Inflow *flow) noexcept nogil:
        cdef uint32_t place
        for place in range(ring_length(&flow.held)):
            self._pass_held(flow, held_at(flow, flow.held.first + place))
        for place in range(ring_length(&flow.seen)):
            self._pass_seen(seen_at(flow, flow.seen.first + place))
        for place in range(ring_length(&flow.gaps)):
            self._discard_repair(gap_at(flow, flow.gaps.first + place))
        clear_ring(&flow.held)
        clear_ring(&flow.seen)
        clear_ring(&flow.gaps)

    cdef void on_packet(self, Inflow *flow, Seen seen) noexcept nogil:
        cdef Seen *kept
        seen.is_twin = self._is_twin(flow, &seen)
        if seen.is_held and not (flow.is_queued and flow.is_prompt):
            # A repair may be waiting for the queue, or this packet need not wait for its digest.
            flow.due_ns = 0
        flow.is_queued = seen.is_held
        if seen.is_held:
            if self._held_packets >= MAX_HELD_PACKETS and flow.keeps_order:
                self.over_limit += 1
                flow.keeps_order = False
                self.settle(seen.at_ns, flow)
            self._held_packets += 1
            self.held_bytes += seen.size_bytes
            if not (flow.keeps_order or seen.is_twin):
                self._pass_seen(&seen)
        if self._match(flow, &seen, flow.gaps.first, False):
            flow.due_ns = 0
        elif (kept := <Seen *>ring_push(&flow.seen)) != NULL:
            kept[0] = seen
            flow.due_ns = min(flow.due_ns, seen.at_ns + self._max_hold_ns)
        else:
            # Its digest will look like a loss.
            self.over_limit += 1
            flow.proofs = flow.watched_since_ns = 0
            self._pass_seen(&seen)

    cdef bint _is_twin(self, Inflow *flow, const Seen *seen) noexcept nogil:
        cdef Key key = mended_key(flow, seen.hash)
        cdef Mended *mended = <Mended *>self._mended.find(seen.at_ns, &key)
        if mended != NULL:
            mended.entry.until_ns = 0
            self._note_late(flow, seen.at_ns - mended.overdue_ns)
        return mended != NULL

    cdef void _note_late(self, Inflow *flow, int64_t late_ns) noexcept nogil:
        flow.session.counts.reordered += 1
        if late_ns <= self._max_hold_ns:
            note_lateness(&flow.session.lateness, late_ns)

    cdef void on_digests(
        self, int64_t now_ns, Inflow *flow, const uint8_t *record, uint32_t sent_us
    ) noexcept nogil:
        cdef uint32_t place, number = load32(record + FIRST_AT), start = flow.gaps.end, kept
        cdef Gap *gap
        cdef Seen *seen
        flow.due_ns = 0
        if is_before(flow.told_end + MAX_UNTOLD, number):
            self.stop(flow)
            self.start(flow, number)
            start = flow.gaps.end
        while is_before(flow.told_end, number):
            self._add_gap(now_ns, flow)
        for place in range(record[COUNT_AT]):
            if number + place == flow.told_end:
                gap = self._add_gap(now_ns, flow)
            elif (gap := find_gap(flow, number + place)) != NULL and gap.state == UNTOLD:
                gap.told_ns, start = now_ns, flow.gaps.first
            else:
                continue
            if gap != NULL:
                describe(flow, gap, record + RECORD_BYTES + place * ENTRY_BYTES, sent_us)
        kept = flow.seen.first
        for place in range(ring_length(&flow.seen)):
            seen = seen_at(flow, flow.seen.first + place)
            if not self._match(flow, seen, start, True):
                seen_at(flow, kept)[0] = seen[0]
                kept += 1
        flow.seen.end = kept

    cdef Gap *_add_gap(self, int64_t now_ns, Inflow *flow) noexcept nogil:
        cdef Gap *gap = <Gap *>ring_push(&flow.gaps)
        flow.told_end += 1
        if gap == NULL:
            self.over_limit += 1
            return NULL
        memset(gap, 0, sizeof(Gap))
        gap.state, gap.number = UNTOLD, flow.told_end - 1
        gap.told_ns, gap.overdue_ns = now_ns, INT64_MAX
        return gap

    cdef bint _match(
        self, Inflow *flow, Seen *seen, uint32_t start, bint may_be_common
    ) noexcept nogil:
        """Gaps before `start` have been tried. Of packets that are all alike, only the time tells
        which one this is, and only once its digest has had the chance to come.
        """
        cdef uint32_t digest = <uint32_t>seen.hash, place
        cdef const Delay *delay = &flow.session.delay
        cdef int64_t error_ns, least_ns = INT64_MAX
        cdef Gap *gap
        cdef Gap *nearest = NULL
        if may_be_common and flow.recent_digests[digest % RECENT_DIGESTS] == digest:
            start = flow.gaps.first
        for place in range(min(flow.gaps.end - start, <uint32_t>MAX_SEARCHED_GAPS)):
            gap = gap_at(flow, start + place)
            if gap.digest != digest or gap.state == ARRIVED or gap.state == UNTOLD:
                continue
            if not gap.is_common:
                nearest = gap
                break
            error_ns = beyond_delay_ns(gap, seen.at_ns, delay)
            if not may_be_common or (seen.is_excused and error_ns < -margin_ns(delay)):
                break
            if labs(error_ns) < least_ns:
                nearest, least_ns = gap, labs(error_ns)
            if error_ns <= 0:
                break
        if nearest != NULL:
            self._on_match(flow, nearest, seen)
        return nearest != NULL

    cdef void _on_match(self, Inflow *flow, Gap *gap, Seen *seen) noexcept nogil:
        cdef Session *session = flow.session
        cdef uint32_t index = flow.gaps.first
        cdef int64_t since_ns = min(seen.at_ns, gap.overdue_ns)
        if flow.watched_since_ns == 0:
            # The packets before it may have passed unseen.
            flow.watched_since_ns, flow.witness = seen.at_ns, gap.number
            while gap_at(flow, index) != gap:
                self._discard_repair(gap_at(flow, index))
                gap_at(flow, index).state, gap_at(flow, index).is_counted = CLOSED, True
                index += 1
        flow.proofs += flow.proofs < PROVING_MATCHES and seen.hash != flow.witness_hash
        if not is_before(gap.number, flow.witness):
            flow.witness, flow.witness_hash = gap.number, seen.hash
            flow.witness_sent_us = gap.sent_us
        if not gap.is_common:
            note_delay(&flow.delay, seen.at_ns, <uint32_t>(seen.at_ns // NS_PER_US) - gap.sent_us)
            raise_to(&flow.delay, &session.delay)
        if gap.first_asked_ns and not gap.is_counted:
            # It was only late, and needed no excuse.
            session.losses.excuses += gap.met_queue
        self._discard_repair(gap)
        gap.state, gap.arrived_ns, gap.met_queue = ARRIVED, seen.at_ns, meets_queue(flow)
        flow.misses = 0
        session.counts.matched += 1
        note_packet(&session.lateness, seen.at_ns)
        count_fate(flow, gap, False)
        if seen.is_held:
            self._hold(flow, Held(gap.number, seen.ticket, seen.size_bytes, since_ns, NULL))

    cdef void _hold(self, Inflow *flow, Held held) noexcept nogil:
        cdef uint32_t index = flow.held.end
        if ring_push(&flow.held) == NULL:
            self.over_limit += 1
            self._pass_held(flow, &held)
            return
        while index != flow.held.first and is_before(held.number, held_at(flow, index - 1).number):
            held_at(flow, index)[0] = held_at(flow, index - 1)[0]
            index -= 1
        held_at(flow, index)[0] = held

    cdef void on_repair(
        self, int64_t now_ns, Inflow *flow, Ticket ticket, const uint8_t *body, uint32_t size_bytes
    ) noexcept nogil:
        cdef Gap *gap = find_gap(flow, load32(body + NUMBER_AT))
        cdef uint32_t offset = load16(body + OFFSET_AT), end = offset + size_bytes - PIECE_AT
        if (
            gap == NULL or not gap.first_asked_ns or gap.state not in (ASKED_FOR, AWAITED)
            or end > gap.size_bytes
        ):
            self._output.drop(ticket)
            return
        if gap.payload == NULL and self._budget_bytes >= MAX_PACKET_BYTES:
            gap.payload = <uint8_t *>malloc(MAX_PACKET_BYTES)
            self._budget_bytes -= MAX_PACKET_BYTES if gap.payload != NULL else 0
        if gap.payload != NULL:
            memcpy(gap.payload + offset, body + PIECE_AT, end - offset)
            gap.pieces |= (offset == 0) * FIRST_PIECE | (end == gap.size_bytes) * LAST_PIECE
        if (
            gap.pieces == WHOLE
            and <uint32_t>self._channel.hash(gap.payload, gap.size_bytes) == gap.digest
        ):
            gap.state, gap.ticket, gap.arrived_ns, flow.due_ns = MENDED, ticket, now_ns, 0
        else:
            self._output.drop(ticket)

    cdef void settle(self, int64_t now_ns, Inflow *flow) noexcept nogil:
        cdef uint8_t message[MAX_MESSAGE_BYTES]
        cdef uint8_t *ask = message + BODY_AT
        cdef uint32_t place, kept = flow.gaps.first, ask_bytes = NUMBERS_AT
        cdef int64_t linger_ns = self._max_repair_ns + self._max_hold_ns
        cdef Gap *gap
        cdef Gap *blocker = NULL
        flow.due_ns = INT64_MAX
        self._age_unexplained(now_ns, flow)
        self._mark_overdue(flow)
        for place in range(ring_length(&flow.gaps)):
            gap = gap_at(flow, flow.gaps.first + place)
            if gap.state in (MISSING, ASKED_FOR):
                if ask_bytes + 4 > MAX_BODY_BYTES:
                    flow.due_ns = now_ns
                elif self._judge(now_ns, flow, gap):
                    store32(ask + ask_bytes, gap.number)
                    ask_bytes += 4
            if gap.state == MENDED:
                self._deliver_repair(now_ns, flow, gap)
            if gap.state in (UNTOLD, AWAITED):
                self._close_when_due(now_ns, flow, gap)
            if gap.state == ARRIVED or (gap.state == CLOSED and gap.is_common):
                continue
            if (gap.is_counted or gap.overdue_ns == INT64_MAX) and has_come(
                flow, now_ns, gap.told_ns + linger_ns
            ):
                flow.misses += not gap.is_counted
                self._discard_repair(gap)
                continue
            gap_at(flow, kept)[0] = gap[0]
            if blocker == NULL and not gap.is_counted:
                blocker = gap_at(flow, kept)
            kept += 1
        flow.gaps.end = kept
        if ask_bytes > NUMBERS_AT:
            store32(ask, <uint32_t>flow.entry.key.label)
            store32(ask + WITNESS_AT, flow.witness)
            store32(ask + PROOF_AT, flow.witness_hash >> 32)
            self._channel.send(now_ns, flow.session, ASK, message, ask_bytes)
        self._release(now_ns, flow, blocker)
        self._channel.review(now_ns, flow.session)

    cdef void _age_unexplained(self, int64_t now_ns, Inflow *flow) noexcept nogil:
        cdef uint32_t place
        cdef Seen *seen
        cdef bint was_heard
        cdef int64_t limit_ms
        while ring_length(&flow.seen):
            seen = seen_at(flow, flow.seen.first)
            was_heard = flow.session.heard_ns > seen.at_ns
            limit_ms = PARTNER_LIMIT_MS if seen.is_twin and not was_heard else DIGEST_LIMIT_MS
            if not has_come(flow, now_ns, seen.at_ns + limit_ms * NS_PER_MS):
                break
            flow.seen.first += 1
            if self._match(flow, seen, flow.gaps.first, True):
                continue
            if seen.is_twin and was_heard and self._unhold(seen):
                self._output.drop(seen.ticket)
            self._pass_seen(seen)
            if not (seen.is_twin or seen.is_excused) and 0 < flow.watched_since_ns < seen.at_ns:
                self._distrust(flow)
        for place in range(ring_length(&flow.seen) if flow.keeps_order else 0):
            seen = seen_at(flow, flow.seen.first + place)
            if seen.is_held and not seen.is_twin:
                # If the digests have stopped, nothing waits until they come again.
                flow.keeps_order = not has_come(flow, now_ns, seen.at_ns + self._max_hold_ns)
                break

    cdef void _distrust(self, Inflow *flow) noexcept nogil:
        """A packet has come that nobody sent. It may be an altered form of what is missing."""
        cdef uint32_t place
        cdef Gap *gap
        flow.proofs, flow.is_rewritten = 0, has_helped_port(&flow.route)
        for place in range(ring_length(&flow.gaps)):
            gap = gap_at(flow, flow.gaps.first + place)
            if gap.overdue_ns != INT64_MAX and gap.state != ARRIVED:
                self._discard_repair(gap)
                gap.state, gap.is_counted = CLOSED, True

    cdef void _mark_overdue(self, Inflow *flow) noexcept nogil:
        cdef int64_t later_ns = INT64_MAX, late_ns
        cdef uint32_t place
        cdef Gap *gap
        for place in range(ring_length(&flow.gaps)):
            gap = gap_at(flow, flow.gaps.end - 1 - place)
            if gap.state == ARRIVED:
                late_ns = gap.arrived_ns - min(gap.overdue_ns, later_ns)
                if late_ns > 0 and not gap.is_common:
                    self._note_late(flow, late_ns)
                later_ns = min(later_ns, gap.arrived_ns)
            elif later_ns < gap.overdue_ns:
                if gap.overdue_ns == INT64_MAX:
                    gap.met_queue = meets_queue(flow)
                gap.overdue_ns = later_ns

    cdef int64_t _patience_ns(self, const Inflow *flow) noexcept nogil:
        return min(patience_ns(&flow.session.lateness), self._max_hold_ns)

    cdef bint _judge(self, int64_t now_ns, Inflow *flow, Gap *gap) noexcept nogil:
        """Returns whether to ask for it now."""
        cdef Session *session = flow.session
        if gap.overdue_ns == INT64_MAX:
            if not is_lost_tail(flow, now_ns, gap):
                return False
            gap.overdue_ns, gap.met_queue = now_ns, meets_queue(flow)
        if gap.state == MISSING:
            # Sooner than we would give up: a needless copy costs less than a longer stall.
            if not has_come(flow, now_ns, gap.overdue_ns + self._patience_ns(flow) // 2):
                return False
            gap.state = AWAITED
            if not may_repair(flow, gap):
                return False
            gap.is_congestion = is_heavy(flow.loss_ratio) or is_congestion(
                &session.losses, gap.met_queue
            )
            if gap.is_congestion:
                return False
        elif not has_come(
            flow, now_ns, min(gap.ask_again_ns, gap.overdue_ns + self._max_repair_ns)
        ):
            return False
        if now_ns + session.rtt_ns >= gap.overdue_ns + self._max_repair_ns:
            gap.state = AWAITED
            return False
        gap.state, gap.first_asked_ns = ASKED_FOR, gap.first_asked_ns or now_ns
        gap.ask_again_ns = now_ns + session.rtt_ns + margin_ns(&session.delay)
        flow.due_ns = min(flow.due_ns, gap.ask_again_ns, gap.overdue_ns + self._max_repair_ns)
        return True

    cdef void _close_when_due(self, int64_t now_ns, Inflow *flow, Gap *gap) noexcept nogil:
        """It stays in its state, in which its digest or its repair may still come."""
        cdef int64_t since_ns = gap.told_ns if gap.state == UNTOLD else gap.overdue_ns
        cdef uint32_t place
        cdef Seen *seen
        if gap.is_counted or not has_come(flow, now_ns, since_ns + self._patience_ns(flow)):
            return
        if gap.state == UNTOLD:
            for place in range(ring_length(&flow.seen)):
                seen = seen_at(flow, flow.seen.first + place)
                if seen.at_ns > gap.told_ns + self._patience_ns(flow):
                    break
                if not (seen.is_excused or seen.is_twin):
                    seen.is_excused = True
                    if seen.is_held:
                        seen.is_held = False
                        self._hold(
                            flow, Held(gap.number, seen.ticket, seen.size_bytes, seen.at_ns, NULL)
                        )
                    break
        elif may_repair(flow, gap):
            count_fate(flow, gap, True)
            flow.session.counts.congestion_losses += gap.is_congestion
            flow.session.counts.gaps_given_up += not gap.is_congestion
        gap.is_counted = True

    cdef void _deliver_repair(self, int64_t now_ns, Inflow *flow, Gap *gap) noexcept nogil:
        cdef uint32_t place
        cdef Seen *seen
        for place in range(ring_length(&flow.seen)):
            seen = seen_at(flow, flow.seen.first + place)
            if seen.at_ns > gap.first_asked_ns:
                break
            if not (seen.is_excused or seen.is_twin):
                # It may be the packet itself, altered. Its digest or its age will tell.
                return
        count_fate(flow, gap, True)
        # A late original can be stopped only in the queue, which this loss is about to turn on.
        cdef int64_t queued_ns = gap.arrived_ns + QUEUE_START_MS * NS_PER_MS
        if not (flow.is_queued or has_come(flow, now_ns, queued_ns)):
            return
        cdef Key key = mended_key(flow, self._channel.hash(gap.payload, gap.size_bytes))
        cdef Mended *mended
        if not gap.is_common and (mended := <Mended *>self._mended.add(now_ns, &key)) != NULL:
            mended.entry.until_ns = now_ns + <int64_t>MENDED_MS * NS_PER_MS
            mended.overdue_ns = gap.overdue_ns
        flow.session.counts.repaired += 1
        self._held_packets += 1
        self.held_bytes += gap.size_bytes
        self._hold(flow, Held(gap.number, gap.ticket, gap.size_bytes, gap.overdue_ns, gap.payload))
        gap.state, gap.payload = ARRIVED, NULL

    cdef void _discard_repair(self, Gap *gap) noexcept nogil:
        if gap.state == MENDED:
            self._output.drop(gap.ticket)
            gap.state = CLOSED
        if gap.payload != NULL:
            free(gap.payload)
            self._budget_bytes += MAX_PACKET_BYTES
            gap.payload, gap.pieces = NULL, 0

    cdef void _release(self, int64_t now_ns, Inflow *flow, const Gap *blocker) noexcept nogil:
        cdef Held *held
        cdef int64_t out_ns, limit_ns, spacing_ns
        # A late wake-up must not slow the pace, or a busy host's backlog would never drain.
        cdef int64_t earliest_ns = 0 if flow.is_catching_up else now_ns
        cdef bint is_blocked
        flow.is_catching_up = False
        while ring_length(&flow.held):
            held, out_ns = held_at(flow, flow.held.first), now_ns
            limit_ns = held.since_ns + self._max_repair_ns
            if flow.keeps_order:
                is_blocked = blocker != NULL and is_before(blocker.number, held.number)
                if is_blocked:
                    out_ns = limit_ns
                elif ring_length(&flow.held) > HARMLESS_BURST_PACKETS:
                    spacing_ns = (held.since_ns - flow.released_since_ns) // 100 * CATCH_UP_PERCENT
                    out_ns = min(max(flow.released_ns + max(spacing_ns, 0), earliest_ns), limit_ns)
                if not has_come(flow, now_ns, out_ns):
                    flow.is_catching_up = not is_blocked
                    return
            flow.released_ns = out_ns
            flow.released_since_ns = max(flow.released_since_ns, held.since_ns)
            flow.held.first += 1
            self._pass_held(flow, held)
        if not (flow.keeps_order and flow.is_prompt):
            self._release_unexplained(now_ns, flow, blocker)

    cdef void _release_unexplained(
        self, int64_t now_ns, Inflow *flow, const Gap *blocker
    ) noexcept nogil:
        """Where digests come late, a packet waits for its own only if there is a sign of a loss."""
        cdef uint32_t place
        cdef Seen *seen
        if flow.keeps_order and blocker != NULL and not blocker.is_common:
            return
        for place in range(ring_length(&flow.seen)):
            seen = seen_at(flow, flow.seen.first + place)
            if not seen.is_held or seen.is_twin:
                continue
            if flow.keeps_order and seen.follows_silence and not has_come(
                flow, now_ns, seen.at_ns + lazy_digest_wait_ns(flow)
            ):
                return
            self._pass_seen(seen)

    cdef void _pass_held(self, Inflow *flow, Held *held) noexcept nogil:
        cdef uint8_t packet[2 * MAX_PACKET_BYTES]
        cdef Datagram datagram
        self._held_packets -= 1
        self.held_bytes -= held.size_bytes
        if held.repair == NULL:
            self._output.accept(held.ticket)
            return
        datagram = Datagram(flow.route, flow.look, held.repair, held.size_bytes, held.ticket.id)
        self._output.replace(held.ticket, packet, build_packet(packet, &datagram))
        free(held.repair)
        self._budget_bytes += MAX_PACKET_BYTES

    cdef void _pass_seen(self, Seen *seen) noexcept nogil:
        if self._unhold(seen):
            self._output.accept(seen.ticket)

    cdef bint _unhold(self, Seen *seen) noexcept nogil:
        """Returns whether its verdict is still owed."""
        if not seen.is_held:
            return False
        seen.is_held = False
        self._held_packets -= 1
        self.held_bytes -= seen.size_bytes
        return True
