"""One side of a pair, for one IP version: hellos, the sending of frames, and answers to requests.

Packets go in frames only while the partner hears us and wants them repaired. Otherwise they pass
untouched, and a sample of them each sets off a probe, by which the partner judges the link.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from warpproxy.packets._headers cimport ADDRESS_BYTES, UDP, UDP_BYTES, Ip, parse_ip
from warpproxy.packets._repair cimport Repair, RepairCounts
from warpproxy.packets._session cimport ADOPTED, FORGED, REPLAYED, UNPROVEN, Opening, Session
from warpproxy.packets._stage cimport QUEUE, Arrival, Destination, Output, Stage
from warpproxy.packets.delay cimport note_delay, offset_delay_us
from warpproxy.packets.frames cimport (
    ASK, BODY_AT, DATA, DELAY_AT, FIRST_HALF, HEARS_PARTNER, HELLO, MAX_BODY_BYTES, MAX_FRAME_BYTES,
    MAX_PACKET_BYTES, MAX_SITE_BYTES, NUMBER_AT, RESENT, SECOND_HALF, SENT_AT, SITE_AT, TAG_BYTES,
    WANTS_REPAIR, WINDOW_FRAMES, Body,
)
from warpproxy.packets.lateness cimport worst_lateness_ns
from warpproxy.packets.wire cimport NS_PER_MS, NS_PER_US, is_before, load16, load32, store32

cdef enum:
    HELLO_INTERVAL_MS = 200
    # For a hello that has news, or answers a stranger.
    PROMPT_HELLO_MS = 10
    # A hello follows the last frame of a run, so that its loss shows.
    TAIL_MS = 30
    SILENCE_MS = 900


cdef struct Counts:
    uint64_t packets
    uint64_t carried
    uint64_t resent
    uint64_t forged
    uint64_t replayed
    uint64_t not_understood


cdef struct Site:
    uint32_t size_bytes
    uint8_t text[MAX_BODY_BYTES]


@cython.final
cdef class Pair(Stage):
    cdef Session _session
    cdef Repair _repair
    cdef Destination _partner
    cdef Site _own_site, _partner_site
    cdef bint _is_on, _has_partner, _is_heard, _is_wanted
    cdef uint8_t _told_flags
    cdef int64_t _heard_ns, _hello_sent_ns, _hello_due_ns, _tail_ns
    cdef uint32_t _number, _last_hello_us
    cdef Body _sent[WINDOW_FRAMES]
    cdef Counts _counts

    def __cinit__(
        self, Output output, Session session not None, uint8_t version, int socket, uint16_t port,
        double max_hold_ms, double max_repair_ms,
    ):
        self._session = session
        self._repair = Repair(output, version, max_hold_ms, max_repair_ms)
        self._partner.socket, self._partner.version, self._partner.port = socket, version, port

    def turn_on(self, bytes partner not None, bytes site not None):
        """`partner` is its address, mapped into IPv6. `site` is what to tell it of ours."""
        if len(partner) != ADDRESS_BYTES or len(site) > MAX_SITE_BYTES:
            raise ValueError("the address or the site has the wrong length")
        self.lock()
        memcpy(self._partner.address, <const char *>partner, ADDRESS_BYTES)
        memcpy(self._own_site.text, <const char *>site, len(site))
        self._own_site.size_bytes, self._is_on = len(site), True
        self.unlock()

    def turn_off(self):
        """The partner is told. Frames that are on their way are still taken."""
        self.lock()
        self._is_on = False
        self.unlock()

    def totals(self):
        self.lock()
        cdef Counts counts = self._counts
        cdef RepairCounts repairs = self._repair.counts
        self.unlock()
        return dict(counts) | dict(repairs)

    def state(self, int64_t now_ns):
        self.lock()
        cdef bint hears = self._hears(now_ns), is_heard = self._is_heard
        cdef bint sends = self._sends_frames(now_ns), needs = self._repair.is_needed()
        cdef int64_t rtt_ns = self._repair.rtt_ns
        cdef int64_t lateness_ns = worst_lateness_ns(&self._repair.lateness)
        cdef Site site = self._partner_site
        self.unlock()
        return hears, is_heard, sends, needs, rtt_ns, lateness_ns, site.text[:site.size_bytes]

    cdef bint _hears(self, int64_t now_ns) noexcept nogil:
        return self._has_partner and now_ns - self._heard_ns < SILENCE_MS * NS_PER_MS

    cdef bint _is_up(self, int64_t now_ns) noexcept nogil:
        return self._is_on and self._is_heard and self._hears(now_ns)

    cdef bint _sends_frames(self, int64_t now_ns) noexcept nogil:
        return self._is_wanted and self._is_up(now_ns)

    cdef void on_packet(self, int64_t now_ns, const Arrival *arrival) noexcept nogil:
        cdef Ip ip
        if arrival.source != QUEUE:
            self._counts.packets += 1
            if self._is_up(now_ns):
                self._send_new(now_ns, 0, 0, arrival.data, 0)
        elif not (
            parse_ip(arrival.data, arrival.copied_bytes, &ip)
            and UDP_BYTES <= ip.payload_bytes == ip.copied_bytes
            and ip.header_bytes + ip.payload_bytes <= MAX_PACKET_BYTES
        ):
            self._counts.not_understood += 1
            self.pass_untouched(arrival)
        elif ip.protocol == UDP and load16(ip.payload + 2) == self._partner.port:
            self._receive(now_ns, arrival, &ip)
        else:
            self._counts.packets += 1
            if self._sends_frames(now_ns):
                self._carry(now_ns, arrival.data, &ip)
                self.output.drop(arrival.ticket)
            else:
                self.pass_untouched(arrival)

    cdef void _carry(self, int64_t now_ns, const uint8_t *packet, const Ip *ip) noexcept nogil:
        cdef uint32_t size_bytes = ip.header_bytes + ip.payload_bytes, half = size_bytes // 2
        self._counts.carried += 1
        self._tail_ns = now_ns + TAIL_MS * NS_PER_MS
        if size_bytes <= MAX_BODY_BYTES:
            self._send_new(now_ns, 0, ip.traffic_class, packet, size_bytes)
        else:
            self._send_new(now_ns, FIRST_HALF, ip.traffic_class, packet, half)
            self._send_new(now_ns, SECOND_HALF, ip.traffic_class, packet + half, size_bytes - half)

    cdef void _send_new(
        self, int64_t now_ns, uint8_t flags, uint8_t traffic_class, const uint8_t *data,
        uint32_t size_bytes,
    ) noexcept nogil:
        cdef Body *body = &self._sent[self._number % WINDOW_FRAMES]
        body.flags, body.traffic_class, body.size_bytes = flags, traffic_class, size_bytes
        if size_bytes:
            memcpy(body.data, data, size_bytes)
        self._send_data(now_ns, self._number, 0)
        self._number += 1

    cdef void _send_data(self, int64_t now_ns, uint32_t number, uint8_t flags) noexcept nogil:
        cdef uint8_t frame[MAX_FRAME_BYTES]
        cdef Body *body = &self._sent[number % WINDOW_FRAMES]
        frame[0], frame[1] = DATA, body.flags | flags
        memcpy(frame + BODY_AT, body.data, body.size_bytes)
        self._send(now_ns, frame, BODY_AT + body.size_bytes, number, body.traffic_class)

    cdef void _send(
        self, int64_t now_ns, uint8_t *frame, uint32_t size_bytes, uint32_t number,
        uint8_t traffic_class,
    ) noexcept nogil:
        store32(frame + NUMBER_AT, number)
        store32(frame + SENT_AT, <uint32_t>(now_ns // NS_PER_US))
        self._partner.traffic_class = traffic_class
        self.output.send(&self._partner, frame, self._session.seal(frame, size_bytes))

    cdef void _receive(self, int64_t now_ns, const Arrival *arrival, const Ip *ip) noexcept nogil:
        cdef const uint8_t *frame = ip.payload + UDP_BYTES
        cdef uint32_t size_bytes = ip.payload_bytes - UDP_BYTES
        cdef Opening opening = self._session.open(frame, size_bytes)
        if opening == FORGED:
            # It may be for the process that replaces us.
            self._counts.forged += 1
            self.pass_untouched(arrival)
            return
        size_bytes -= TAG_BYTES
        if opening == REPLAYED:
            self._counts.replayed += 1
        elif opening == UNPROVEN:
            self._hurry_hello()
        else:
            if opening == ADOPTED:
                self._repair.restart(now_ns, load32(frame + NUMBER_AT))
                self._has_partner, self._last_hello_us = True, load32(frame + SENT_AT)
                self._hurry_hello()
            self._heard_ns = now_ns
            note_delay(
                &self._repair.delay, now_ns,
                <uint32_t>(now_ns // NS_PER_US) - load32(frame + SENT_AT),
            )
            if frame[0] == DATA:
                self._repair.on_data(
                    now_ns, arrival.ticket, frame, size_bytes - BODY_AT, ip.traffic_class
                )
                return
            if frame[0] == HELLO:
                self._on_hello(now_ns, frame, size_bytes)
            elif frame[0] == ASK:
                self._answer(now_ns, frame + BODY_AT, (size_bytes - BODY_AT) // 4)
        self.output.drop(arrival.ticket)

    cdef void _on_hello(self, int64_t now_ns, const uint8_t *hello, uint32_t size) noexcept nogil:
        # One that a later hello has overtaken is out of date.
        if 0 < self._last_hello_us - load32(hello + SENT_AT) < SILENCE_MS * 1000:
            return
        self._last_hello_us = load32(hello + SENT_AT)
        cdef bint did_send = self._sends_frames(now_ns)
        self._is_heard = hello[1] & HEARS_PARTNER and self._session.is_for_us(hello)
        self._is_wanted = hello[1] & WANTS_REPAIR
        self._partner_site.size_bytes = size - SITE_AT
        memcpy(self._partner_site.text, hello + SITE_AT, size - SITE_AT)
        cdef int32_t rtt_us = load32(hello + DELAY_AT) + offset_delay_us(&self._repair.delay)
        if self._is_heard:
            self._repair.rtt_ns = <int64_t>max(rtt_us, 0) * NS_PER_US
            self._repair.learn_of(now_ns, load32(hello + NUMBER_AT))
        if did_send != self._sends_frames(now_ns):
            self.output.notify()

    cdef void _answer(self, int64_t now_ns, const uint8_t *numbers, uint32_t count) noexcept nogil:
        cdef uint32_t index, number
        for index in range(count):
            number = load32(numbers + 4 * index)
            if is_before(number, self._number) and self._number - number <= WINDOW_FRAMES:
                self._counts.resent += 1
                self._send_data(now_ns, number, RESENT)

    cdef void _hurry_hello(self) noexcept nogil:
        self._hello_due_ns = min(
            self._hello_due_ns, self._hello_sent_ns + PROMPT_HELLO_MS * NS_PER_MS
        )

    cdef uint8_t _hello_flags(self, int64_t now_ns) noexcept nogil:
        if not (self._is_on and self._hears(now_ns)):
            return 0
        return HEARS_PARTNER | (WANTS_REPAIR if self._repair.is_needed() else 0)

    cdef void _send_hello(self, int64_t now_ns) noexcept nogil:
        cdef uint8_t frame[MAX_FRAME_BYTES]
        self._told_flags = self._hello_flags(now_ns)
        frame[0], frame[1] = HELLO, self._told_flags
        store32(frame + DELAY_AT, offset_delay_us(&self._repair.delay))
        memcpy(frame + SITE_AT, self._own_site.text, self._own_site.size_bytes)
        self._send(now_ns, frame, SITE_AT + self._own_site.size_bytes, self._number, 0)
        self._hello_sent_ns, self._hello_due_ns = now_ns, now_ns + HELLO_INTERVAL_MS * NS_PER_MS

    cdef int64_t on_time(self, int64_t now_ns) noexcept nogil:
        cdef uint8_t frame[MAX_FRAME_BYTES]
        cdef uint32_t count
        while (count := self._repair.judge(now_ns, frame + BODY_AT, MAX_BODY_BYTES // 4)):
            frame[0], frame[1] = ASK, 0
            self._send(now_ns, frame, BODY_AT + 4 * count, self._number, 0)
        cdef int64_t due_ns = self._repair.release(now_ns)
        if not self._is_on and not self._told_flags:
            return due_ns
        if self._told_flags != self._hello_flags(now_ns) or 0 < self._tail_ns <= now_ns:
            self._tail_ns = 0
            self._hurry_hello()
        if now_ns >= self._hello_due_ns:
            self._send_hello(now_ns)
        return min(due_ns, self._hello_due_ns, self._tail_ns or due_ns)

    cdef void on_stop(self, int64_t now_ns) noexcept nogil:
        self._repair.release_all()
        self._is_on = False
        if self._told_flags:
            self._send_hello(now_ns)
