"""A pair's sending side: keeps a copy of each packet, tells its digest, and resends on request.

The packets themselves go on as they are. A digest costs bytes, so several go in one message. It
goes promptly only if the partner holds the flow's packets for it.
"""

cimport cython
from libc.stdint cimport INT64_MAX, UINT16_MAX, int64_t, uint8_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from warpproxy.packets._channel cimport Channel, Session
from warpproxy.packets._table cimport Key, Table
from warpproxy.packets.datagram cimport Datagram, hint_of
from warpproxy.packets.messages cimport (
    AGE_AT, BODY_AT, COUNT_AT, DIGESTS, ENTRY_BYTES, FIRST_AT, FLAGS_AT, HINT_AT, LAZY_LEAST_US,
    LAZY_LONGEST_US, MAX_BODY_BYTES, MAX_MESSAGE_BYTES, MAX_PACKET_BYTES, NUMBER_AT, NUMBERS_AT,
    OFFSET_AT, PIECE_AT, PROMPT, PROMPT_LEAST_US, PROMPT_LONGEST_US, PROOF_AT, RECORD_BYTES, REPAIR,
    SIZE_AT, TICK_US, WANTS_ORDER, WITNESS_AT,
)
from warpproxy.packets.pace cimport PAUSE_MS, next_mean_gap_ns
from warpproxy.packets.ring cimport (
    MAX_RING_ITEMS, clear_ring, new_ring, ring_at, ring_has, ring_length, ring_push,
)
from warpproxy.packets.wire cimport NS_PER_MS, NS_PER_S, NS_PER_US, load32, store16, store32

cdef enum:
    FLOWS = 8192
    IDLE_FLOW_S = 10
    # A quarter of a second at 1 Gbit/s.
    STORE_BYTES = 32 << 20
    RING_BUDGET_BYTES = 16 << 20
    # Longer than the largest max_repair_ms.
    KEPT_MS = 3000
    MAX_RESENDS = 8

    # A steady trickle of small packets is a call or a game. A message for each of them would
    # add a third to its bytes, so it is not told promptly.
    TRICKLE_GAP_MS = 5
    TRICKLE_BYTES = 600
    TRICKLE_PACKETS = 16
    # The partner needs digests to recognise a new flow.
    YOUNG_PACKETS = 4

    # A slow trickle waits longer than others, so that its digests still go in twos.
    SLOW_GAP_PERCENT = 125
    SLOWEST_US = 75000
    # On a lossy link a digest is told twice. The repeat goes with the next ones, if they come soon.
    REPEAT_GAPS = 2
    REPEAT_LEAST_US = 7000
    REPEAT_LONGEST_US = 50000
    MESSAGE_ENTRIES = (MAX_BODY_BYTES - RECORD_BYTES) >> 3


cdef inline Copy *copy_of(const Outflow *flow, uint32_t number) noexcept nogil:
    return <Copy *>ring_at(&flow.copies, number)


cdef void note_pace(Outflow *flow, int64_t gap_ns, uint32_t size_bytes) noexcept nogil:
    flow.mean_gap_ns = next_mean_gap_ns(flow.mean_gap_ns, gap_ns)
    if gap_ns > PAUSE_MS * NS_PER_MS:
        flow.small_packets = 0
    flow.small_packets = flow.small_packets + 1 if size_bytes < TRICKLE_BYTES else 0
    flow.is_prompt = flow.session.partner_flags & WANTS_ORDER and not (
        flow.mean_gap_ns > TRICKLE_GAP_MS * NS_PER_MS and flow.small_packets >= TRICKLE_PACKETS
    )


cdef int64_t longest_lazy_wait_us(const Outflow *flow) noexcept nogil:
    cdef int64_t wait_us = <int64_t>flow.mean_gap_ns // NS_PER_US * SLOW_GAP_PERCENT // 100
    return min(max(wait_us, LAZY_LONGEST_US), SLOWEST_US)


cdef int64_t wait_to_tell_us(const Outflow *flow, uint32_t now_us, int64_t gap_ns) noexcept nogil:
    """After a packet, which came `gap_ns` after the one before."""
    cdef int64_t waited_us = now_us - copy_of(flow, flow.fresh_from).sent_us
    if flow.copies.end - flow.repeat_from >= MESSAGE_ENTRIES - 1 and (
        flow.copies.end - flow.fresh_from >= MESSAGE_ENTRIES // 2
    ):
        return 0
    if not (flow.is_prompt or flow.told_prompt or flow.copies.end <= YOUNG_PACKETS):
        return 0 if waited_us >= LAZY_LEAST_US else longest_lazy_wait_us(flow) - waited_us
    if waited_us >= PROMPT_LEAST_US or gap_ns > LAZY_LONGEST_US * NS_PER_US:
        return 0
    cdef int64_t mean_gap_us = <int64_t>flow.mean_gap_ns // NS_PER_US
    if mean_gap_us >= PROMPT_LONGEST_US:
        return 0
    return min(PROMPT_LEAST_US + 2 * mean_gap_us, PROMPT_LONGEST_US) - waited_us


cdef int64_t wait_to_repeat_us(const Outflow *flow) noexcept nogil:
    cdef int64_t wait_us = REPEAT_GAPS * <int64_t>flow.mean_gap_ns // NS_PER_US
    if not flow.is_prompt:
        return REPEAT_GAPS * longest_lazy_wait_us(flow)
    return min(max(wait_us, REPEAT_LEAST_US), REPEAT_LONGEST_US)


cdef void write_record(
    uint8_t *record, const Outflow *flow, uint32_t first, uint32_t count, uint32_t now_us
) noexcept nogil:
    cdef uint32_t place
    cdef uint8_t *entry
    cdef const Copy *copy
    store32(record, flow.id)
    store32(record + FIRST_AT, first)
    record[COUNT_AT], record[FLAGS_AT] = count, PROMPT if flow.is_prompt else 0
    store32(record + HINT_AT, hint_of(&flow.entry.key))
    for place in range(count):
        copy, entry = copy_of(flow, first + place), record + RECORD_BYTES + place * ENTRY_BYTES
        store32(entry, <uint32_t>copy.hash)
        store16(entry + SIZE_AT, copy.size_bytes)
        store16(entry + AGE_AT, min((now_us - copy.sent_us) // TICK_US, UINT16_MAX))


@cython.final
cdef class Outflows:
    def __cinit__(self, Channel channel not None):
        self._channel, self._budget_bytes = channel, RING_BUDGET_BYTES
        self._flows = Table(FLOWS, sizeof(Outflow))
        self._store = <uint8_t *>malloc(STORE_BYTES + MAX_PACKET_BYTES)
        if self._store == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self._store)

    cdef Outflow *flow_of(self, int64_t now_ns, const Key *key) noexcept nogil:
        cdef Outflow *flow = <Outflow *>self._flows.find_or_add(now_ns, key)
        if flow == NULL:
            self.over_limit += 1
        elif flow.entry.until_ns == 0:
            # It owns memory, so only the sweep ends it.
            flow.entry.until_ns = INT64_MAX
            flow.copies = new_ring(sizeof(Copy), &self._budget_bytes)
        return flow

    cdef void assign(self, int64_t now_ns, Outflow *flow, Session *session) noexcept nogil:
        cdef Outflow **link
        flow.assigned_ns = now_ns
        if session == flow.session:
            return
        if flow.is_listed:
            link = &self._agendas[flow.session.index].first
            while link[0] != flow:
                link = &link[0].next_listed
            link[0], flow.is_listed = flow.next_listed, False
        clear_ring(&flow.copies)
        flow.copies.first = flow.copies.end = flow.repeat_from = flow.fresh_from = 0
        self._serial += 1
        flow.id = self._serial * FLOWS + (flow - <Outflow *>self._flows.at(0))
        flow.session, flow.told_prompt = session, False

    cdef void keep(self, int64_t now_ns, Outflow *flow, const Datagram *datagram) noexcept nogil:
        cdef uint32_t now_us = <uint32_t>(now_ns // NS_PER_US)
        cdef int64_t gap_ns = now_ns - flow.last_ns
        while flow.copies.first != flow.repeat_from and (
            ring_length(&flow.copies) == MAX_RING_ITEMS
            or now_us - copy_of(flow, flow.copies.first).sent_us > KEPT_MS * 1000
        ):
            flow.copies.first += 1
        cdef Copy *copy = <Copy *>ring_push(&flow.copies)
        if copy == NULL and flow.copies.first != flow.repeat_from:
            flow.copies.first += 1
            copy = <Copy *>ring_push(&flow.copies)
        if copy == NULL:
            self.over_limit += 1
            return
        copy[0] = Copy(self._stored_bytes, datagram.hash, now_us, datagram.size_bytes, 0)
        memcpy(self._store + copy.offset % STORE_BYTES, datagram.payload, datagram.size_bytes)
        self._stored_bytes += datagram.size_bytes
        flow.session.counts.carried += 1
        flow.last_ns = now_ns
        note_pace(flow, gap_ns, datagram.size_bytes)
        self._schedule(flow, now_ns + wait_to_tell_us(flow, now_us, gap_ns) * NS_PER_US)

    cdef void _schedule(self, Outflow *flow, int64_t due_ns) noexcept nogil:
        cdef Agenda *agenda = &self._agendas[flow.session.index]
        agenda.due_ns = due_ns if agenda.first == NULL else min(agenda.due_ns, due_ns)
        self._due_ns = min(self._due_ns, due_ns)
        if not flow.is_listed:
            flow.is_listed, flow.next_listed = True, agenda.first
            agenda.first = flow

    cdef int64_t on_time(self, int64_t now_ns) noexcept nogil:
        cdef uint32_t index
        cdef Agenda *agenda
        if now_ns >= self._sweep_ns:
            self._sweep(now_ns)
        if now_ns < self._due_ns:
            return self._due_ns
        self._due_ns = INT64_MAX
        for index in range(self._channel.end_index):
            agenda = &self._agendas[index]
            if agenda.first != NULL and now_ns >= agenda.due_ns:
                self._tell(now_ns, self._channel.at(index))
            elif agenda.first != NULL:
                self._due_ns = min(self._due_ns, agenda.due_ns)
        return self._due_ns

    cdef void _tell(self, int64_t now_ns, Session *session) noexcept nogil:
        cdef uint8_t message[MAX_MESSAGE_BYTES]
        cdef uint32_t size_bytes = 0, number, count, now_us = <uint32_t>(now_ns // NS_PER_US)
        cdef Outflow *flow
        cdef Outflow *following = self._agendas[session.index].first
        self._agendas[session.index].first = NULL
        while following != NULL:
            flow, following = following, following.next_listed
            number = flow.repeat_from
            while number != flow.copies.end:
                if size_bytes + RECORD_BYTES + ENTRY_BYTES > MAX_BODY_BYTES:
                    self._channel.send(now_ns, session, DIGESTS, message, size_bytes)
                    size_bytes = 0
                count = (MAX_BODY_BYTES - RECORD_BYTES - size_bytes) // ENTRY_BYTES
                count = min(count, flow.copies.end - number)
                write_record(message + BODY_AT + size_bytes, flow, number, count, now_us)
                size_bytes += RECORD_BYTES + count * ENTRY_BYTES
                number += count
            flow.repeat_from = flow.fresh_from if session.partner_flags & WANTS_ORDER else number
            flow.fresh_from, flow.told_prompt, flow.is_listed = number, flow.is_prompt, False
            if flow.repeat_from != number:
                self._schedule(flow, now_ns + wait_to_repeat_us(flow) * NS_PER_US)
        self._channel.send(now_ns, session, DIGESTS, message, size_bytes)

    cdef void on_ask(
        self, int64_t now_ns, Session *session, const uint8_t *body, uint32_t size_bytes
    ) noexcept nogil:
        if size_bytes < NUMBERS_AT:
            return
        cdef Outflow *flow = <Outflow *>self._flows.at(load32(body) % FLOWS)
        cdef uint32_t place, witness = load32(body + WITNESS_AT)
        if (
            flow.session == session and flow.id == load32(body) and ring_has(&flow.copies, witness)
            and copy_of(flow, witness).hash >> 32 == load32(body + PROOF_AT)
        ):
            for place in range((size_bytes - NUMBERS_AT) // 4):
                self._resend(now_ns, flow, load32(body + NUMBERS_AT + 4 * place))

    cdef void _resend(self, int64_t now_ns, Outflow *flow, uint32_t number) noexcept nogil:
        cdef uint8_t message[MAX_MESSAGE_BYTES]
        cdef uint8_t *body = message + BODY_AT
        if not ring_has(&flow.copies, number):
            return
        cdef Copy *copy = copy_of(flow, number)
        if self._stored_bytes - copy.offset > STORE_BYTES or copy.resends == MAX_RESENDS:
            return
        copy.resends += 1
        flow.session.counts.resent += 1
        cdef uint32_t offset = 0, size_bytes = copy.size_bytes
        if PIECE_AT + size_bytes > MAX_BODY_BYTES:
            size_bytes //= 2
        while True:
            store32(body, flow.id)
            store32(body + NUMBER_AT, number)
            store16(body + OFFSET_AT, offset)
            memcpy(body + PIECE_AT, self._store + copy.offset % STORE_BYTES + offset, size_bytes)
            self._channel.send(now_ns, flow.session, REPAIR, message, PIECE_AT + size_bytes)
            offset += size_bytes
            size_bytes = copy.size_bytes - offset
            if size_bytes == 0:
                return

    cdef void forget(self, const Session *session) noexcept nogil:
        cdef uint32_t index
        for index in range(<uint32_t>FLOWS):
            if (<Outflow *>self._flows.at(index)).session == session:
                self.assign(0, <Outflow *>self._flows.at(index), NULL)

    cdef void _sweep(self, int64_t now_ns) noexcept nogil:
        cdef uint32_t index
        cdef Outflow *flow
        self._sweep_ns = now_ns + NS_PER_S
        for index in range(<uint32_t>FLOWS):
            flow = <Outflow *>self._flows.at(index)
            if flow.entry.until_ns and now_ns - flow.assigned_ns > <int64_t>IDLE_FLOW_S * NS_PER_S:
                self.assign(now_ns, flow, NULL)
                flow.entry.until_ns = 0
