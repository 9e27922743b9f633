"""A pair's receiving side: learns which arriving packets are which of the partners' flows.

A path may rewrite addresses and ports, so a flow is recognised by its payloads. Several flows may
carry the same payload. Then the one whose headers changed least wins, or else the one whose timing
fits. Where neither tells, the flow is left alone.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport labs
from libc.string cimport memcmp, memcpy, memset

from warpproxy.packets._channel cimport Session, closeness, wants_order
from warpproxy.packets._repair cimport PROVING_MATCHES, Inflow, Repair, Seen, note_look
from warpproxy.packets._stage cimport QUEUE, Arrival, Output
from warpproxy.packets._table cimport Key, Table
from warpproxy.packets.datagram cimport Datagram, hint_of, is_ipv4
from warpproxy.packets.delay cimport offset_delay_us
from warpproxy.packets.messages cimport (
    AGE_AT, COUNT_AT, ENTRY_BYTES, FIRST_AT, FLAGS_AT, HINT_AT, PIECE_AT, PROMPT, RECORD_BYTES,
    TICK_US,
)
from warpproxy.packets.wire cimport NS_PER_MS, NS_PER_S, NS_PER_US, load16, load32

cdef enum:
    IDLE_FLOW_S = 10
    SIGHTING_MS = 300
    # A flow that has been told nothing for so long yields its route to any other.
    STALE_MS = 300
    # After so many packets that did not come, a flow may be arriving with other headers.
    MAX_MISSES = 3
    # Less than this is no difference in timing.
    TIMING_US = 1000
    FILTER_SIZE = 1024


cdef uint32_t likeness_of(const Session *session, uint32_t hint, const Key *key) noexcept nogil:
    """The source counts most, then the destination's port. A NAT may change any of them."""
    cdef uint32_t changed = hint ^ hint_of(key)
    return (
        8 * (changed >> 24 == 0 or closeness(session, key.source) > 0)
        + 4 * (changed & 0xFF == 0)
        + 2 * (changed >> 16 & 0xFF == 0)
        + (changed >> 8 & 0xFF == 0)
        + (changed >> 24 == 0)
    )


cdef inline bint is_better(const Candidate *one, const Candidate *other) noexcept nogil:
    if other.sighting == NULL or one.likeness != other.likeness:
        return other.sighting == NULL or one.likeness > other.likeness
    return one.error_ns < other.error_ns


cdef inline bint is_same(const Key *one, const Key *other) noexcept nogil:
    return memcmp(one, other, sizeof(Key)) == 0


cdef inline bint is_stale(const Inflow *flow, int64_t now_ns) noexcept nogil:
    return now_ns - flow.told_ns > STALE_MS * NS_PER_MS


cdef inline uint32_t digest_at(const uint8_t *record, uint32_t place) noexcept nogil:
    return load32(record + RECORD_BYTES + place * ENTRY_BYTES)


cdef int64_t timing_error_ns(
    const Session *session, const Sighting *sighting, const uint8_t *record, uint32_t told_us
) noexcept nogil:
    """How far the sighting is from when a packet with its hash should have come, if one should."""
    cdef uint32_t place, age_us, left_us = <uint32_t>(sighting.at_ns // NS_PER_US)
    cdef int64_t error_ns = INT64_MAX
    left_us -= offset_delay_us(&session.delay)
    for place in range(record[COUNT_AT]):
        if digest_at(record, place) == <uint32_t>sighting.hash:
            age_us = load16(record + RECORD_BYTES + place * ENTRY_BYTES + AGE_AT) * TICK_US
            error_ns = min(error_ns, labs(<int32_t>(left_us - told_us + age_us)) * NS_PER_US)
    return error_ns


cdef inline Key key_of(const Session *session, const uint8_t *flow_id) noexcept nogil:
    cdef Key key
    memset(&key, 0, sizeof(Key))
    key.label = <uint64_t>session.id << 32 | load32(flow_id)
    return key


@cython.final
cdef class Inflows:
    def __cinit__(self, Output output, Repair repair not None):
        self._output, self._repair = output, repair
        self._flows, self._routes = Table(INFLOWS, sizeof(Inflow)), Table(INFLOWS, sizeof(Route))

    cdef Inflow *arriving_as(self, int64_t now_ns, const Key *key) noexcept nogil:
        cdef Route *route = <Route *>self._routes.find(now_ns, key)
        return route.flow if route != NULL else NULL

    cdef Inflow *bound_at(self, uint32_t index) noexcept nogil:
        cdef Route *route = <Route *>self._routes.at(index)
        return route.flow if route.entry.until_ns else NULL

    cdef void on_packet(
        self, int64_t now_ns, const Arrival *arrival, const Datagram *datagram, bint is_sample
    ) noexcept nogil:
        cdef Inflow *flow = self.arriving_as(now_ns, &datagram.key)
        cdef bint is_queued = arrival.source == QUEUE
        cdef Seen seen
        if flow != NULL and flow.interface != arrival.interface:
            flow = NULL
        if flow == NULL or flow.proofs < PROVING_MATCHES or is_stale(flow, now_ns):
            self._sightings[self._sighted % SIGHTINGS] = Sighting(
                datagram.hash, now_ns, datagram.key, arrival.interface, is_sample
            )
            self._sighted += 1
        if flow != NULL and not is_sample:
            seen = Seen(
                datagram.hash, now_ns, arrival.ticket, datagram.size_bytes, is_held=is_queued,
                is_excused=False, is_twin=False, follows_silence=note_look(flow, now_ns, datagram),
            )
            self._repair.on_packet(flow, seen)
            self._list(flow)
            return
        if flow != NULL:
            flow.watched_since_ns = flow.misses = 0
        if is_queued:
            self._output.accept(arrival.ticket)
        flow = self._seekers[datagram.hash % SEEKERS]
        if (
            flow != NULL and flow.session != NULL and not flow.is_bound
            and digest_at(flow.sought, 0) == <uint32_t>datagram.hash
        ):
            self._seekers[datagram.hash % SEEKERS] = NULL
            self._follow(now_ns, flow, flow.sought, flow.sought_sent_us)

    cdef void on_digests(
        self, int64_t now_ns, Session *session, const uint8_t *body, uint32_t size_bytes,
        uint32_t sent_us,
    ) noexcept nogil:
        cdef uint32_t record_bytes
        while size_bytes >= RECORD_BYTES:
            record_bytes = RECORD_BYTES + body[COUNT_AT] * ENTRY_BYTES
            if not RECORD_BYTES < record_bytes <= size_bytes:
                return
            self._on_record(now_ns, session, body, sent_us)
            body += record_bytes
            size_bytes -= record_bytes

    cdef void _on_record(
        self, int64_t now_ns, Session *session, const uint8_t *record, uint32_t sent_us
    ) noexcept nogil:
        cdef Key key = key_of(session, record)
        cdef Inflow *flow = <Inflow *>self._flows.find_or_add(now_ns, &key)
        if flow == NULL:
            self.over_limit += 1
            return
        # It owns memory, so only the sweep ends it.
        flow.entry.until_ns, flow.session, flow.told_ns = INT64_MAX, session, now_ns
        self._follow(now_ns, flow, record, sent_us)
        if not flow.is_bound:
            self._seek(now_ns, flow, record, sent_us)

    cdef void _follow(
        self, int64_t now_ns, Inflow *flow, const uint8_t *record, uint32_t sent_us
    ) noexcept nogil:
        cdef Candidate candidate
        if not flow.is_bound:
            candidate = self._recognise(now_ns, flow, record, sent_us)
            if candidate.sighting != NULL:
                self._bind(now_ns, flow, candidate, load32(record + FIRST_AT))
        if flow.is_bound:
            flow.is_prompt = record[FLAGS_AT] & PROMPT != 0
            flow.keeps_order = flow.is_prompt or wants_order(flow.session)
            flow.keeps_order &= not flow.is_rewritten
            self._repair.on_digests(now_ns, flow, record, sent_us)
            self._list(flow)

    cdef void _seek(
        self, int64_t now_ns, Inflow *flow, const uint8_t *record, uint32_t sent_us
    ) noexcept nogil:
        """For digests that overtake their packets."""
        cdef uint32_t place
        flow.is_constant = record[COUNT_AT] > 1 and flow.sought_ns != 0
        for place in range(record[COUNT_AT]):
            flow.is_constant &= digest_at(record, place) == digest_at(flow.sought, 0)
        if now_ns - flow.sought_ns > SIGHTING_MS // 2 * NS_PER_MS:
            memcpy(flow.sought, record, sizeof(flow.sought))
            flow.sought[COUNT_AT], flow.sought_sent_us, flow.sought_ns = 1, sent_us, now_ns
            self._seekers[digest_at(record, 0) % SEEKERS] = flow

    cdef Candidate _recognise(
        self, int64_t now_ns, const Inflow *flow, const uint8_t *record, uint32_t sent_us
    ) noexcept nogil:
        cdef Candidate each, best = Candidate(NULL, 0, 0), rival = best
        cdef uint8_t told[FILTER_SIZE]
        cdef uint32_t place
        cdef const Inflow *owner
        memset(told, 0, sizeof(told))
        told[digest_at(flow.sought, 0) % FILTER_SIZE] = True
        for place in range(record[COUNT_AT]):
            told[digest_at(record, place) % FILTER_SIZE] = True
        for place in range(<uint32_t>SIGHTINGS):
            each.sighting = &self._sightings[(self._sighted - 1 - place) % SIGHTINGS]
            if each.sighting.at_ns == 0 or now_ns - each.sighting.at_ns > SIGHTING_MS * NS_PER_MS:
                break
            # A repair takes its message's place, so it must come the same way as the flow.
            if not (
                told[each.sighting.hash % FILTER_SIZE]
                and each.sighting.interface == flow.session.interface
                and is_ipv4(each.sighting.key.source) == (flow.session.partner.version == 4)
            ):
                continue
            each.error_ns = min(
                timing_error_ns(flow.session, each.sighting, record, sent_us),
                timing_error_ns(flow.session, each.sighting, flow.sought, flow.sought_sent_us),
            )
            each.likeness = likeness_of(flow.session, load32(record + HINT_AT), &each.sighting.key)
            owner = self.arriving_as(now_ns, &each.sighting.key)
            if each.error_ns == INT64_MAX or (
                owner != NULL and owner.likeness >= each.likeness and not is_stale(owner, now_ns)
            ):
                continue
            if best.sighting != NULL and is_same(&best.sighting.key, &each.sighting.key):
                best.error_ns = min(best.error_ns, each.error_ns)
            elif is_better(&each, &best):
                rival, best = best, each
            elif is_better(&each, &rival):
                rival = each
        # To swap two flows of one constant payload does no harm.
        if (
            rival.sighting != NULL and rival.likeness == best.likeness and not flow.is_constant
            and rival.error_ns - best.error_ns < TIMING_US * NS_PER_US
        ):
            best.sighting = NULL
        return best

    cdef void _bind(
        self, int64_t now_ns, Inflow *flow, Candidate candidate, uint32_t number
    ) noexcept nogil:
        cdef const Sighting *sighting = candidate.sighting
        cdef Inflow *owner = self.arriving_as(now_ns, &sighting.key)
        cdef uint32_t place
        if owner != NULL:
            self._unbind(owner)
        cdef Route *route = <Route *>self._routes.add(now_ns, &sighting.key)
        if route == NULL:
            self.over_limit += 1
            return
        route.entry.until_ns, route.flow = INT64_MAX, flow
        flow.route, flow.interface = sighting.key, sighting.interface
        flow.is_bound, flow.keeps_order, flow.likeness = True, False, candidate.likeness
        self._repair.start(flow, number)
        cdef Seen seen
        memset(&seen, 0, sizeof(Seen))
        seen.is_excused = True
        for place in range(<uint32_t>SIGHTINGS):
            sighting = &self._sightings[(self._sighted + place) % SIGHTINGS]
            if (
                now_ns - sighting.at_ns <= SIGHTING_MS * NS_PER_MS and not sighting.is_sample
                and is_same(&sighting.key, &flow.route)
            ):
                seen.hash, seen.at_ns = sighting.hash, sighting.at_ns
                self._repair.on_packet(flow, seen)
        if closeness(flow.session, flow.route.source) == 0:
            self._output.notify()

    cdef void _unbind(self, Inflow *flow) noexcept nogil:
        if flow.is_bound:
            self._repair.stop(flow)
            self._routes.find(0, &flow.route).until_ns = 0
            flow.is_bound, flow.due_ns = False, INT64_MAX

    cdef void on_repair(
        self, int64_t now_ns, Session *session, const Arrival *arrival, const uint8_t *body,
        uint32_t size_bytes,
    ) noexcept nogil:
        cdef Inflow *flow = NULL
        cdef Key key
        if size_bytes >= PIECE_AT:
            key = key_of(session, body)
            flow = <Inflow *>self._flows.find(now_ns, &key)
        if flow != NULL and flow.is_bound and flow.interface == arrival.interface:
            self._repair.on_repair(now_ns, flow, arrival.ticket, body, size_bytes)
            self._list(flow)
        else:
            self._output.drop(arrival.ticket)

    cdef void _list(self, Inflow *flow) noexcept nogil:
        self._due_ns = min(self._due_ns, flow.due_ns)
        if not flow.is_listed:
            flow.is_listed, self._listed[self._listed_count] = True, flow
            self._listed_count += 1

    cdef int64_t on_time(self, int64_t now_ns) noexcept nogil:
        cdef uint32_t index, count = self._listed_count
        cdef Inflow *flow
        if now_ns >= self._due_ns:
            self._due_ns, self._listed_count = INT64_MAX, 0
            for index in range(count):
                flow = self._listed[index]
                flow.is_listed = False
                if now_ns >= flow.due_ns:
                    self._repair.settle(now_ns, flow)
                if flow.misses >= MAX_MISSES:
                    self._unbind(flow)
                if flow.due_ns != INT64_MAX:
                    self._list(flow)
        if now_ns >= self._sweep_ns:
            self._sweep_ns = now_ns + NS_PER_S
            for index in range(<uint32_t>INFLOWS):
                flow = <Inflow *>self._flows.at(index)
                if flow.session != NULL and now_ns - flow.told_ns > <int64_t>IDLE_FLOW_S * NS_PER_S:
                    self._remove(flow)
        return self._due_ns

    cdef void forget(self, const Session *session) noexcept nogil:
        cdef uint32_t index
        for index in range(<uint32_t>INFLOWS):
            if (<Inflow *>self._flows.at(index)).session == session:
                self._remove(<Inflow *>self._flows.at(index))

    cdef void _remove(self, Inflow *flow) noexcept nogil:
        cdef uint32_t index = 0
        self._unbind(flow)
        if flow.is_listed:
            while self._listed[index] != flow:
                index += 1
            self._listed_count -= 1
            self._listed[index] = self._listed[self._listed_count]
        flow.entry.until_ns, flow.session = 0, NULL
