"""A pair's receiving side: puts frames in order, and asks again for those lost at random.

A frame that was lost to congestion is not asked for: the endpoints must see that loss.

A frame waits in the kernel's queue. Its verdict replaces it with the packet that it carried, which
then meets the firewall, NAT and the routes as if it had come by itself.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from warpproxy.packets._headers cimport ESP, UDP, Ip, parse_ip
from warpproxy.packets._stage cimport Output, Ticket
from warpproxy.packets.delay cimport Delay, shows_queue
from warpproxy.packets.frames cimport (
    BODY_AT, FIRST_HALF, MAX_BODY_BYTES, NUMBER_AT, RESENT, SECOND_HALF, WINDOW_FRAMES,
)
from warpproxy.packets.lateness cimport (
    WINDOW_PACKETS, Lateness, note_lateness, note_packet, patience_ns, worst_lateness_ns,
)
from warpproxy.packets.losses cimport Losses, is_congestion, note_fate
from warpproxy.packets.wire cimport (
    NS_PER_MS, NS_PER_US, is_before, load32, set_ipv4_checksum, store32,
)

cdef enum:
    # So many frames in order, with no random loss, show a link that needs no repair.
    CLEAN_FRAMES_AT_START = 2000
    CLEAN_FRAMES_AFTER_LOSS = 20000
    # What has waited for a repair leaves at this share of its spacing. In one burst, it would make
    # the sender answer with a burst that the link's buffer cannot take.
    CATCH_UP_PERCENT = 92
    HARMLESS_BURST_FRAMES = 16
    ANSWER_MARGIN_MS = 2
    ANSWER_MARGIN_JITTERS = 3
    ECN_BITS = 3


cdef void mark_congestion(uint8_t *packet, const Ip *ip) noexcept nogil:
    if ip.traffic_class & ECN_BITS and ip.version == 6:
        packet[1] |= ECN_BITS << 4
    elif ip.traffic_class & ECN_BITS:
        packet[1] |= ECN_BITS
        set_ipv4_checksum(packet)


@cython.final
cdef class Repair:
    def __cinit__(self, Output output, uint8_t version, double max_hold_ms, double max_repair_ms):
        self._output, self._version = output, version
        self._max_repair_ns = <int64_t>(max_repair_ms * <double>NS_PER_MS)
        self._max_hold_ns = min(<int64_t>(max_hold_ms * <double>NS_PER_MS), self._max_repair_ns)

    cdef void restart(self, int64_t now_ns, uint32_t number) noexcept nogil:
        self.release_all()
        self._next = self._judged = self._highest = number
        self._questions_first = self._questions_end
        self._slots[(number - 1) % WINDOW_FRAMES].body.flags = 0
        self._frames_until_clean = CLEAN_FRAMES_AT_START
        memset(&self._losses, 0, sizeof(Losses))
        memset(&self.delay, 0, sizeof(Delay))
        memset(&self.lateness, 0, sizeof(Lateness))
        self.lateness.probation_packets = WINDOW_PACKETS

    cdef bint is_needed(self) noexcept nogil:
        return self._frames_until_clean > 0 or worst_lateness_ns(&self.lateness) > 0

    cdef void learn_of(self, int64_t now_ns, uint32_t number) noexcept nogil:
        cdef Slot *slot
        if is_before(self._highest + WINDOW_FRAMES, number):
            self.release_all()
            self._next = self._judged = self._highest = number - 1
        while is_before(self._highest, number):
            # One slot is spare, for a first half that has gone before its second.
            if self._highest - self._next == WINDOW_FRAMES - 1:
                self._release_next()
            slot = &self._slots[self._highest % WINDOW_FRAMES]
            slot.state, slot.known_ns, slot.met_queue = MISSING, now_ns, shows_queue(&self.delay)
            slot.body.flags = slot.was_resent = slot.is_congestion = 0
            self._highest += 1

    cdef void on_data(
        self, int64_t now_ns, Ticket ticket, const uint8_t *frame, uint32_t body_bytes,
        uint8_t traffic_class,
    ) noexcept nogil:
        cdef uint32_t number = load32(frame + NUMBER_AT)
        cdef bint is_late = is_before(number, self._highest), is_resent = frame[1] & RESENT != 0
        self.learn_of(now_ns, number + 1)
        cdef Slot *slot = &self._slots[number % WINDOW_FRAMES]
        if self._highest - number >= WINDOW_FRAMES:
            self._output.drop(ticket)
            return
        note_packet(&self.lateness, now_ns)
        if is_late and not is_resent:
            self.counts.reordered += 1
            if now_ns - slot.known_ns <= self._max_hold_ns:
                note_lateness(&self.lateness, now_ns - slot.known_ns)
        if slot.state == ARRIVED:
            self._output.drop(ticket)
            return
        if slot.state == ASKED_FOR and not is_resent:
            # It was only late, and needed no excuse.
            self._losses.excuses += slot.met_queue
        slot.state, slot.settled_ns, slot.was_resent = ARRIVED, now_ns, is_resent
        slot.body.flags, slot.body.traffic_class = frame[1], traffic_class
        slot.body.size_bytes, slot.ticket = body_bytes, ticket
        memcpy(slot.body.data, frame + BODY_AT, body_bytes)
        if not is_before(number, self._next):
            self.counts.held_bytes += body_bytes
        elif frame[1] & FIRST_HALF and is_before(number + 1, self._next):
            self._deliver(number + 1, ticket)
        else:
            self._deliver(number, ticket)

    cdef uint32_t judge(self, int64_t now_ns, uint8_t *numbers, uint32_t most) noexcept nogil:
        # Sooner than we would give up: a needless copy costs less than a longer stall.
        cdef int64_t patience = min(patience_ns(&self.lateness), self._max_hold_ns)
        cdef int64_t ask_after_ns = patience // 2
        cdef uint32_t count = 0
        cdef Slot *slot
        cdef Question question
        self._due_ns = INT64_MAX
        while self._judged != self._highest and count < most:
            slot = &self._slots[self._judged % WINDOW_FRAMES]
            if slot.state == MISSING:
                if now_ns < slot.known_ns + ask_after_ns:
                    self._due_ns = slot.known_ns + ask_after_ns
                    break
                slot.is_congestion = is_congestion(&self._losses, slot.met_queue)
                if not slot.is_congestion and self._ask(now_ns, self._judged):
                    store32(numbers + 4 * count, self._judged)
                    count += 1
                else:
                    slot.state, slot.settled_ns = GIVEN_UP, slot.known_ns + patience
            self._judged += 1
        while self._questions_first != self._questions_end and count < most:
            question = self._questions[self._questions_first % WINDOW_FRAMES]
            if now_ns < question.again_ns:
                self._due_ns = min(self._due_ns, question.again_ns)
                break
            self._questions_first += 1
            slot = &self._slots[question.number % WINDOW_FRAMES]
            if slot.state == ASKED_FOR and not is_before(question.number, self._next):
                if self._ask(now_ns, question.number):
                    store32(numbers + 4 * count, question.number)
                    count += 1
                else:
                    slot.state, slot.settled_ns = GIVEN_UP, now_ns
        return count

    cdef bint _ask(self, int64_t now_ns, uint32_t number) noexcept nogil:
        """Only if the answer can come in time."""
        cdef Slot *slot = &self._slots[number % WINDOW_FRAMES]
        if now_ns + self.rtt_ns > slot.known_ns + self._max_repair_ns:
            return False
        if self._questions_end - self._questions_first == WINDOW_FRAMES:
            return False
        cdef int64_t again_ns = now_ns + self.rtt_ns + ANSWER_MARGIN_MS * NS_PER_MS
        again_ns += <int64_t>self.delay.jitter_us * ANSWER_MARGIN_JITTERS * NS_PER_US
        self._questions[self._questions_end % WINDOW_FRAMES] = Question(number, again_ns)
        self._questions_end += 1
        self._due_ns = min(self._due_ns, again_ns)
        slot.state = ASKED_FOR
        return True

    cdef int64_t release(self, int64_t now_ns) noexcept nogil:
        cdef Slot *slot
        cdef int64_t out_ns, spacing_ns
        while self._next != self._highest:
            slot = &self._slots[self._next % WINDOW_FRAMES]
            out_ns = slot.settled_ns if slot.state in (ARRIVED, GIVEN_UP) else INT64_MAX
            if self._highest - self._next > HARMLESS_BURST_FRAMES:
                spacing_ns = (slot.known_ns - self._last_known_ns) // 100 * CATCH_UP_PERCENT
                out_ns = max(out_ns, self._last_out_ns + spacing_ns)
            out_ns = min(out_ns, slot.known_ns + self._max_repair_ns)
            if now_ns < out_ns:
                return min(self._due_ns, out_ns)
            self._last_known_ns, self._last_out_ns = slot.known_ns, out_ns
            self._release_next()
        return self._due_ns

    cdef void release_all(self) noexcept nogil:
        while self._next != self._highest:
            self._release_next()

    cdef void _release_next(self) noexcept nogil:
        cdef Slot *slot = &self._slots[self._next % WINDOW_FRAMES]
        cdef bint was_lost = slot.state != ARRIVED or slot.was_resent
        note_fate(&self._losses, was_lost, slot.met_queue)
        if was_lost and not slot.met_queue:
            self._frames_until_clean = CLEAN_FRAMES_AFTER_LOSS
        self._frames_until_clean -= self._frames_until_clean > 0
        if slot.state == ARRIVED:
            self.counts.held_bytes -= slot.body.size_bytes
            self.counts.repaired += slot.was_resent
            self._deliver(self._next, slot.ticket)
        elif slot.is_congestion:
            self.counts.congestion_losses += 1
        else:
            self.counts.gaps_given_up += 1
        self._judged += self._judged == self._next
        self._next += 1

    cdef void _deliver(self, uint32_t number, Ticket ticket) noexcept nogil:
        """The packet that this frame ends, if we have all of it."""
        cdef uint8_t packet[2 * MAX_BODY_BYTES]
        cdef Slot *slot = &self._slots[number % WINDOW_FRAMES]
        cdef Slot *first = &self._slots[(number - 1) % WINDOW_FRAMES]
        cdef bint is_split = slot.body.flags & SECOND_HALF
        cdef bint is_marked = slot.body.traffic_class & ECN_BITS == ECN_BITS
        cdef uint32_t size_bytes = 0
        cdef Ip ip
        if slot.state != ARRIVED or (is_split and not first.body.flags & FIRST_HALF):
            self._output.drop(ticket)
            return
        if is_split:
            size_bytes = first.body.size_bytes
            is_marked |= first.body.traffic_class & ECN_BITS == ECN_BITS
            memcpy(packet, first.body.data, size_bytes)
        memcpy(packet + size_bytes, slot.body.data, slot.body.size_bytes)
        size_bytes += slot.body.size_bytes
        if (
            parse_ip(packet, size_bytes, &ip) and ip.version == self._version
            and ip.protocol in (UDP, ESP) and ip.header_bytes + ip.payload_bytes == size_bytes
        ):
            if is_marked:
                mark_congestion(packet, &ip)
            self._output.replace(ticket, packet, size_bytes)
        else:
            self._output.drop(ticket)
