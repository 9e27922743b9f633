"""The pair's stage: hands each packet and message to its part, and shows Python the sessions."""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from warpproxy.packets._channel cimport (
    KEY_BYTES, MAX_NETWORKS, Channel, Network, Session, SessionCounts, Site, closeness, is_up,
    wants_order,
)
from warpproxy.packets._headers cimport ADDRESS_BYTES, UDP, address_of
from warpproxy.packets._inflows cimport INFLOWS, Inflows
from warpproxy.packets._outflows cimport Outflow, Outflows
from warpproxy.packets._repair cimport Inflow, Repair
from warpproxy.packets._stage cimport QUEUE, Arrival, Output, Stage
from warpproxy.packets._table cimport Key
from warpproxy.packets.datagram cimport Datagram, is_ipv4, parse_datagram, protocol_of, reverse_of
from warpproxy.packets.lateness cimport worst_lateness_ns
from warpproxy.packets.messages cimport (
    ASK, BODY_AT, DIGESTS, LEAVING, MAX_MESSAGE_BYTES, MAX_SITE_BYTES, REPAIR, SENT_AT,
    TAG_BYTES, WANTS_ORDER,
)
from warpproxy.packets.wire cimport NS_PER_MS, load32


# The low three bits of a queue's number tell what it carries.
cpdef enum Inlet:
    # Whatever comes to the pair's port.
    CHANNEL = 4
    # Every packet that leaves for a partner's site, and every one that arrives from there.
    OUTBOUND = 5
    INBOUND = 6
    # Some of those that arrive from elsewhere, among which a NAT may hide a partner's.
    ELSEWHERE = 7


cdef enum:
    INLET_BITS = 7
    DOOR_BITS = 0xFFFFFF
    ASSIGNMENT_MS = 100
    LETTERS = 256
    LETTER_BYTES = 96


# What came to the port outside any session, for Python to read.
cdef struct Letter:
    Key key
    uint32_t size_bytes
    uint8_t text[LETTER_BYTES]


cdef struct Origin:
    uint8_t address[ADDRESS_BYTES]
    bint wants_order


cdef struct State:
    uint32_t id
    uint8_t address[ADDRESS_BYTES]
    bint is_up
    bint has_left
    bint wants_order
    bint is_order_wanted
    int64_t rtt_ns
    int64_t lateness_ns
    Site site
    SessionCounts counts


cdef void add_counts(SessionCounts *total, const SessionCounts *counts) noexcept nogil:
    cdef size_t index
    for index in range(sizeof(SessionCounts) // sizeof(uint64_t)):
        (<uint64_t *>total)[index] += (<const uint64_t *>counts)[index]


cdef bytes mapped(address):
    return address.packed if address.version == 6 else bytes(10) + b"\xff\xff" + address.packed


@cython.final
cdef class Pair(Stage):
    cdef Channel _channel
    cdef Outflows _outflows
    cdef Inflows _inflows
    cdef Repair _repair
    cdef uint32_t _door, _letter_count
    cdef Letter _letters[LETTERS]
    cdef Origin _sources[INFLOWS]
    cdef uint64_t _packets, _not_understood
    # Of the sessions that have ended.
    cdef SessionCounts _past_counts
    cdef bint _has_endings

    def __cinit__(
        self, Output output, tuple sodium not None, uint32_t door, double max_hold_ms,
        double max_repair_ms,
    ):
        self._channel, self._door = Channel(output, *sodium), door
        self.is_patient = True
        self._repair = Repair(output, self._channel, max_hold_ms, max_repair_ms)
        self._outflows, self._inflows = Outflows(self._channel), Inflows(output, self._repair)

    def open_session(self, keys, int socket, address, uint16_t port, own_address):
        """`own_address` is the one that the partner dialled, if it did. Returns false if full."""
        cdef bytes sealing = keys.sealing, opening = keys.opening, there = mapped(address)
        cdef bytes here = mapped(own_address or address)
        cdef uint32_t session_id = keys.session_id, door = keys.partner_door
        cdef bint was_dialled = own_address is not None
        if not len(sealing) == len(opening) == KEY_BYTES:
            raise ValueError("a key has 32 bytes")
        self.lock()
        cdef Session *session = self._channel.add(session_id)
        if session != NULL:
            memcpy(session.sealing_key, <const char *>sealing, KEY_BYTES)
            memcpy(session.opening_key, <const char *>opening, KEY_BYTES)
            memcpy(session.partner.address, <const char *>there, ADDRESS_BYTES)
            memcpy(session.own_address, <const char *>here, ADDRESS_BYTES)
            session.partner.socket, session.partner.port = socket, port
            session.partner.version = 4 if is_ipv4(session.partner.address) else 6
            session.partner_door, session.was_dialled = door, was_dialled
        self.unlock()
        return session != NULL

    def end_session(self, uint32_t session_id):
        """The loop then lets go of its packets, and tells the partner."""
        self.lock()
        cdef Session *session = self._channel.find(session_id)
        if session != NULL:
            session.is_ending = self._has_endings = True
        self.unlock()

    def set_site(self, bytes text not None):
        """What to tell every partner of our own site."""
        if len(text) > MAX_SITE_BYTES:
            raise ValueError("the site is too long")
        self.lock()
        self._channel.set_site(<const uint8_t *><const char *>text, len(text))
        self.unlock()

    def set_networks(self, uint32_t session_id, networks):
        """Packets to these, and to the partner's own address, are told to it."""
        cdef Network table[MAX_NETWORKS]
        cdef uint32_t count = 0
        cdef bytes address
        for network in networks[:MAX_NETWORKS]:
            address = mapped(network.network_address)
            memcpy(table[count].address, <const char *>address, ADDRESS_BYTES)
            table[count].prefix_bits = network.prefixlen + 128 - network.max_prefixlen
            count += 1
        self.lock()
        cdef Session *session = self._channel.find(session_id)
        if session != NULL:
            memcpy(session.networks, table, count * sizeof(Network))
            session.network_count = count
        self.unlock()

    def take_letters(self):
        """The text, source address, source port and destination of each. For one thread."""
        cdef Letter letters[LETTERS]
        cdef Letter letter
        self.lock()
        cdef uint32_t count = self._letter_count
        memcpy(letters, self._letters, count * sizeof(Letter))
        self._letter_count = 0
        self.unlock()
        return [
            (
                letter.text[:letter.size_bytes], address_of(letter.key.source),
                letter.key.label >> 16 & 0xFFFF, address_of(letter.key.destination),
            )
            for letter in letters[:count]
        ]

    def foreign_sources(self):
        """The addresses outside a partner's site from which its flows arrive, and for each
        whether its packets are to be queued. For one thread.
        """
        cdef uint32_t index, count = 0
        cdef Inflow *flow
        self.lock()
        for index in range(<uint32_t>INFLOWS):
            flow = self._inflows.bound_at(index)
            if flow != NULL and closeness(flow.session, flow.route.source) == 0:
                memcpy(self._sources[count].address, flow.route.source, ADDRESS_BYTES)
                self._sources[count].wants_order = wants_order(flow.session)
                count += 1
        self.unlock()
        return {
            (address_of(self._sources[index].address), self._sources[index].wants_order)
            for index in range(count)
        }

    def sessions(self, int64_t now_ns):
        cdef uint32_t index
        cdef Session *session
        cdef State state
        found = []
        for index in range(self._channel.end_index):
            self.lock()
            session = self._channel.at(index)
            state.id = 0 if session == NULL or session.is_ending else session.id
            if state.id:
                memcpy(state.address, session.partner.address, ADDRESS_BYTES)
                state.is_up = is_up(session, now_ns)
                state.has_left = session.partner_flags & LEAVING
                state.wants_order = wants_order(session)
                state.is_order_wanted = session.partner_flags & WANTS_ORDER
                state.rtt_ns = session.rtt_ns
                state.lateness_ns = worst_lateness_ns(&session.lateness)
                state.site, state.counts = session.site, session.counts
            self.unlock()
            if state.id:
                found.append((
                    state.id, address_of(state.address), state.is_up, state.has_left,
                    state.wants_order, state.is_order_wanted, state.rtt_ns,
                    state.lateness_ns, state.site.text[:state.site.size_bytes], dict(state.counts),
                ))
        return found

    def totals(self):
        cdef uint32_t index
        self.lock()
        cdef SessionCounts counts = self._past_counts
        for index in range(self._channel.end_index):
            if self._channel.at(index) != NULL:
                add_counts(&counts, &self._channel.at(index).counts)
        self.unlock()
        return dict(counts) | {
            "packets": self._packets,
            "forged": self._channel.forged,
            "replayed": self._channel.replayed,
            "not_understood": self._not_understood,
            "over_limit": (
                self._outflows.over_limit + self._inflows.over_limit + self._repair.over_limit
            ),
            "flushed": self.flushed_packets,
            "held_bytes": self._repair.held_bytes,
        }

    cdef void on_packet(self, int64_t now_ns, const Arrival *arrival) noexcept nogil:
        cdef Datagram datagram
        cdef uint32_t inlet = arrival.ticket.queue & INLET_BITS
        if not parse_datagram(arrival, &datagram):
            self._not_understood += inlet == OUTBOUND or inlet == INBOUND
            self.pass_untouched(arrival)
        elif inlet == OUTBOUND:
            self.pass_untouched(arrival)
            self._on_outbound(now_ns, &datagram)
        elif inlet != CHANNEL:
            datagram.hash = self._channel.hash(datagram.payload, datagram.size_bytes)
            self._inflows.on_packet(now_ns, arrival, &datagram, inlet == ELSEWHERE)
        elif (
            arrival.source == QUEUE and datagram.size_bytes >= 4
            and load32(datagram.payload) & DOOR_BITS == self._door
        ):
            self._on_message(now_ns, arrival, &datagram)
        else:
            self._file_letter(&datagram)
            # It may also be for the process that replaces us.
            self.pass_untouched(arrival)

    cdef void _on_outbound(self, int64_t now_ns, Datagram *datagram) noexcept nogil:
        cdef Outflow *flow = self._outflows.flow_of(now_ns, &datagram.key)
        self._packets += 1
        if flow == NULL:
            return
        if now_ns - flow.assigned_ns >= ASSIGNMENT_MS * NS_PER_MS:
            self._outflows.assign(now_ns, flow, self._partner_for(now_ns, &datagram.key))
        if flow.session != NULL:
            datagram.hash = self._channel.hash(datagram.payload, datagram.size_bytes)
            self._outflows.keep(now_ns, flow, datagram)

    cdef Session *_partner_for(self, int64_t now_ns, const Key *key) noexcept nogil:
        """Answers go to whoever sent the questions. That tells apart sites behind one address."""
        cdef Key reverse = reverse_of(key)
        cdef Inflow *questions = self._inflows.arriving_as(now_ns, &reverse)
        if protocol_of(key) == UDP and questions != NULL and is_up(questions.session, now_ns):
            return questions.session
        return self._channel.toward(now_ns, key.destination)

    cdef void _on_message(
        self, int64_t now_ns, const Arrival *arrival, const Datagram *datagram
    ) noexcept nogil:
        cdef uint8_t message[MAX_MESSAGE_BYTES]
        cdef const uint8_t *body = message + BODY_AT
        cdef uint32_t size_bytes = datagram.size_bytes - BODY_AT - TAG_BYTES
        cdef Session *session = self._channel.receive(now_ns, datagram, arrival.interface, message)
        if session != NULL and message[0] == REPAIR:
            self._inflows.on_repair(now_ns, session, arrival, body, size_bytes)
            return
        self.output.drop(arrival.ticket)
        if session != NULL and message[0] == DIGESTS:
            self._inflows.on_digests(now_ns, session, body, size_bytes, load32(message + SENT_AT))
        elif session != NULL and message[0] == ASK:
            self._outflows.on_ask(now_ns, session, body, size_bytes)

    cdef void _file_letter(self, const Datagram *datagram) noexcept nogil:
        if self._letter_count == LETTERS:
            return
        cdef Letter *letter = &self._letters[self._letter_count]
        letter.key, letter.size_bytes = datagram.key, min(datagram.size_bytes, LETTER_BYTES)
        memcpy(letter.text, datagram.payload, letter.size_bytes)
        self._letter_count += 1
        self.output.notify()

    cdef int64_t on_time(self, int64_t now_ns) noexcept nogil:
        if self._has_endings:
            self._end_sessions(now_ns, False)
        cdef int64_t due_ns = min(self._inflows.on_time(now_ns), self._outflows.on_time(now_ns))
        return min(due_ns, self._channel.on_time(now_ns))

    cdef void on_stop(self, int64_t now_ns) noexcept nogil:
        self._end_sessions(now_ns, True)

    cdef void _end_sessions(self, int64_t now_ns, bint ends_all) noexcept nogil:
        cdef uint32_t index
        cdef Session *session
        self._has_endings = False
        for index in range(self._channel.end_index):
            session = self._channel.at(index)
            if session != NULL and (ends_all or session.is_ending):
                self._inflows.forget(session)
                self._outflows.forget(session)
                add_counts(&self._past_counts, &session.counts)
                self._channel.remove(now_ns, session)
