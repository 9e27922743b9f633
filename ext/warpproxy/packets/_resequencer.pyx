"""Puts TCP segments, ESP and WireGuard back in the order in which they were sent.

A packet that comes after a gap stays in the kernel's queue until the gap fills, or has been open
for longer than the peer's packets have lately been late. Nothing is copied, changed or dropped.

    stream   what one counter numbers: one direction of a connection, or a security association
    peer     the address that streams come from. They share its measured lateness.
    repair   a TCP segment that was sent again, for a gap that was given up. It waits for the data
             that it has overtaken: after its newer timestamp, the receiver's PAWS would drop that.

TCP from another warpproxy is left alone. It does not slow down for reordering, so a hold would only
delay its repairs. Its coarse clock gives it away.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from warpproxy.packets._headers cimport (
    ADDRESS_BYTES, FIN, RST, SYN, Counted, Ip, Tcp, address_of, parse_esp, parse_ip, parse_tcp,
    parse_wireguard,
)
from warpproxy.packets._stage cimport QUEUE, Arrival, Output, Stage, Ticket
from warpproxy.packets._table cimport Entry, Key, Table
from warpproxy.packets.lateness cimport (
    WINDOW_PACKETS, Lateness, note_lateness, note_packet, patience_ns, worst_lateness_ns,
)
from warpproxy.packets.wire cimport NS_PER_MS, NS_PER_S, NS_PER_US, is_before


cpdef enum Protocol:
    TCP
    ESP
    WIREGUARD


cpdef enum:
    MAX_PEERS = 1024
    MAX_STREAMS = 4096
    MAX_HELD_PACKETS = 8192
    MAX_HELD_BYTES = 32 << 20
    # A coarse clock has all these bits set: one less than timestamps.TICK_MS.
    COARSE_BITS = 511

cdef enum:
    PEER_IDLE_S = 30
    # So that its next transfer is in order from the first flight.
    REORDERING_PEER_IDLE_S = 600
    STREAM_IDLE_S = 5
    # Gaps that open close together are kept as one, so that this many span the longest hold.
    GAPS = 64
    # An association whose first packet has a counter below this is new, and starts at the start.
    NEW_ASSOCIATION_COUNTER = 64
    # After so many packets in a row from behind every gap, it is our position that is wrong.
    MOST_STRAYS = 32
    # How far back an IPv4 id may lie and still show that its packet was sent earlier.
    IDENTIFICATION_SPAN = 1024
    # Bounds the cost of looking through the waiting streams.
    SCAN_INTERVAL_US = 250


# A packet's place in its stream.
cdef struct Place:
    uint32_t start
    uint32_t end
    # When it was sent, as far as a TCP segment tells.
    bint has_timestamp
    uint32_t timestamp
    uint16_t identification


cdef struct Gap:
    uint32_t start
    int64_t opened_ns
    # The packet that showed the gap, and ends it.
    Place after


# A node of a skew heap, lowest start first.
cdef struct Held:
    Held *left
    Held *right
    uint32_t start
    uint32_t end
    uint32_t timestamp
    uint32_t size_bytes
    Ticket ticket


cdef struct Counts:
    uint64_t packets
    uint64_t reordered
    uint64_t resent
    uint64_t held
    uint64_t gaps_given_up


cdef struct Peer:
    Entry entry
    int64_t heard_ns
    Lateness lateness
    Counts counts


cdef struct Stream:
    Entry entry
    Peer *peer
    # All before `expected` has gone on. Nothing from `highest` on has come.
    uint32_t expected
    uint32_t highest
    uint32_t strays
    bint is_queued
    Held *held
    int64_t due_ns
    # Of the last segment that went on in order, and when `highest` last rose.
    uint32_t passed_timestamp
    int64_t advanced_ns
    # Their `start` is their timestamp, so that they leave in the order in which they were sent.
    Held *repairs
    int64_t repairs_due_ns
    bint is_waiting
    # Since when every timestamp has been coarse, or 0.
    int64_t coarse_since_ns
    uint64_t gap_count
    Gap gaps[GAPS]


cdef Held *merge(Held *one, Held *other) noexcept nogil:
    cdef Held *root = NULL
    cdef Held **link = &root
    cdef Held *rest
    while one != NULL and other != NULL:
        if is_before(other.start, one.start):
            one, other = other, one
        link[0], rest = one, one.right
        one.right = one.left
        link = &one.left
        one = rest
    link[0] = one if one != NULL else other
    return root


cdef Gap *gap_at(Stream *stream, uint32_t position) noexcept nogil:
    """The remembered gap that holds this position, or NULL."""
    cdef Gap *gap
    cdef uint64_t back
    for back in range(min(stream.gap_count, <uint64_t>GAPS)):
        gap = &stream.gaps[(stream.gap_count - 1 - back) % GAPS]
        if not is_before(position, gap.start):
            return gap if is_before(position, gap.after.start) else NULL
    return NULL


cdef bint was_sent_before(const Place *one, const Place *other) noexcept nogil:
    """Tells a segment that was overtaken from one that was lost and sent again."""
    if one.has_timestamp and other.has_timestamp:
        return not is_before(other.timestamp, one.timestamp)
    return 0 < <uint16_t>(other.identification - one.identification) <= IDENTIFICATION_SPAN


@cython.final
cdef class Resequencer(Stage):
    cdef Protocol _protocol
    cdef int64_t _max_hold_ns, _due_ns
    cdef Table _peers, _streams
    cdef Held _pool[MAX_HELD_PACKETS]
    cdef Held *_free
    cdef uint32_t _pool_used, _held_packets, _held_bytes
    cdef Stream *_waiting[MAX_STREAMS]
    cdef uint32_t _waiting_count
    cdef Counts _counts
    cdef uint64_t _not_understood, _over_limit
    # What peers() has copied. The GIL guards it.
    cdef Peer _copies[MAX_PEERS]

    def __cinit__(self, Output output, Protocol protocol, double max_hold_ms):
        self._protocol = protocol
        self._max_hold_ns = <int64_t>(max_hold_ms * <double>NS_PER_MS)
        self._due_ns = INT64_MAX
        self._peers = Table(MAX_PEERS, sizeof(Peer))
        self._streams = Table(MAX_STREAMS, sizeof(Stream))

    def totals(self):
        self.lock()
        cdef Counts counts = self._counts
        cdef uint64_t not_understood = self._not_understood, over_limit = self._over_limit
        cdef uint32_t held_bytes = self._held_bytes
        self.unlock()
        return dict(counts, not_understood=not_understood, over_limit=over_limit,
                    held_bytes=held_bytes)

    def peers(self, int64_t now_ns):
        """Each one's address, then its silence, lateness and hold in ns, and its counts."""
        cdef uint32_t index, count = 0
        self.lock()
        for index in range(self._peers.capacity):
            if self._peers.at(index).until_ns > now_ns:
                self._copies[count] = (<Peer *>self._peers.at(index))[0]
                count += 1
        self.unlock()
        cdef Peer *peer
        rows = []
        for index in range(count):
            peer = &self._copies[index]
            rows.append((
                address_of(peer.entry.key.source), now_ns - peer.heard_ns,
                worst_lateness_ns(&peer.lateness), self._hold_ns(peer), peer.counts,
            ))
        return rows

    cdef void on_packet(self, int64_t now_ns, const Arrival *arrival) noexcept nogil:
        cdef Ip ip
        cdef Key key
        cdef Place place
        if not (
            parse_ip(arrival.data, arrival.copied_bytes, &ip) and self._locate(&ip, &key, &place)
        ):
            self._not_understood += 1
            self.pass_untouched(arrival)
            return
        cdef Stream *stream = self._stream_of(now_ns, &key, &place)
        if stream == NULL:
            self._over_limit += 1
            self.pass_untouched(arrival)
            return
        if self._is_from_proxy(now_ns, stream, &place):
            self._let_pass(now_ns, stream, &place)
            self.pass_untouched(arrival)
            return
        self._measure(now_ns, stream, &place)
        # While packets were only sampled, the others went on unseen.
        if arrival.source != QUEUE or not stream.is_queued:
            self._release_up_to(stream, stream.highest)
        stream.is_queued = arrival.source == QUEUE
        cdef Held waiting = Held(
            NULL, NULL, place.start, place.end, place.timestamp,
            ip.header_bytes + ip.payload_bytes, arrival.ticket,
        )
        if is_before(place.start, stream.expected):
            if place.has_timestamp and self._hold_repair(now_ns, stream, waiting):
                return
        elif (
            place.start == stream.expected or not stream.is_queued
            or not self._hold(now_ns, stream, waiting)
        ):
            self._release_up_to(stream, place.start)
            stream.passed_timestamp = place.timestamp
        else:
            return
        self.pass_untouched(arrival)
        self._release_up_to(stream, place.end)

    cdef bint _locate(self, const Ip *ip, Key *key, Place *place) noexcept nogil:
        cdef Tcp tcp
        cdef Counted counted
        memcpy(key.source, ip.source, ADDRESS_BYTES)
        memcpy(key.destination, ip.destination, ADDRESS_BYTES)
        if self._protocol == TCP:
            if not parse_tcp(ip, &tcp) or tcp.flags & (SYN | RST):
                return False
            key.label = tcp.ports
            place[0] = Place(
                tcp.sequence, tcp.sequence + tcp.data_bytes + (tcp.flags & FIN),
                tcp.has_timestamp, tcp.timestamp, ip.identification,
            )
            return place.end != place.start
        if not (parse_esp if self._protocol == ESP else parse_wireguard)(ip, &counted):
            return False
        key.label = counted.association
        place[0] = Place(counted.counter, counted.counter + 1, False, 0, 0)
        return True

    cdef Stream *_stream_of(self, int64_t now_ns, Key *key, const Place *place) noexcept nogil:
        cdef Key address
        memset(&address, 0, sizeof(Key))
        memcpy(address.source, key.source, ADDRESS_BYTES)
        cdef Peer *peer = <Peer *>self._peers.find_or_add(now_ns, &address)
        if peer == NULL:
            return NULL
        if peer.heard_ns == 0 and self._protocol != TCP:
            peer.lateness.probation_packets = WINDOW_PACKETS
            self.output.notify()
        peer.heard_ns = now_ns
        peer.entry.until_ns = now_ns + <int64_t>NS_PER_S * (
            REORDERING_PEER_IDLE_S if worst_lateness_ns(&peer.lateness) else PEER_IDLE_S
        )
        # Before an idle stream's entry is used again, it must have let go of its packets.
        self.on_time(now_ns)
        cdef Stream *stream = <Stream *>self._streams.find_or_add(now_ns, key)
        if stream == NULL:
            return NULL
        if stream.peer == NULL:
            stream.peer, stream.is_queued = peer, True
            stream.expected = place.start
            if self._protocol != TCP and place.start < NEW_ASSOCIATION_COUNTER:
                stream.expected = min(place.start, <uint32_t>(self._protocol == ESP))
            stream.highest = stream.expected
        stream.entry.until_ns = now_ns + <int64_t>STREAM_IDLE_S * NS_PER_S
        return stream

    cdef bint _is_from_proxy(
        self, int64_t now_ns, Stream *stream, const Place *place
    ) noexcept nogil:
        """Any clock looks coarse for one tick, and jitter spreads that tick's packets."""
        if place.timestamp & COARSE_BITS != COARSE_BITS:
            stream.coarse_since_ns = 0
            return False
        stream.coarse_since_ns = stream.coarse_since_ns or now_ns
        return now_ns - stream.coarse_since_ns > self._max_hold_ns

    cdef void _let_pass(self, int64_t now_ns, Stream *stream, const Place *place) noexcept nogil:
        """It counts as in order, so that a peer with no other streams is left to the kernel."""
        self._count(now_ns, stream.peer)
        if is_before(stream.highest, place.end):
            stream.highest = place.end
        self._release_up_to(stream, stream.highest)

    cdef void _count(self, int64_t now_ns, Peer *peer) noexcept nogil:
        self._counts.packets += 1
        peer.counts.packets += 1
        note_packet(&peer.lateness, now_ns)

    cdef void _measure(self, int64_t now_ns, Stream *stream, const Place *place) noexcept nogil:
        self._count(now_ns, stream.peer)
        if is_before(place.start, stream.highest):
            self._measure_late(now_ns, stream, place)
        else:
            stream.strays = 0
            if place.start != stream.highest:
                self._open_gap(now_ns, stream, place)
        if is_before(stream.highest, place.end):
            stream.highest, stream.advanced_ns = place.end, now_ns

    cdef void _open_gap(self, int64_t now_ns, Stream *stream, const Place *after) noexcept nogil:
        cdef Gap *gap = &stream.gaps[(stream.gap_count - 1) % GAPS]
        if stream.gap_count == 0 or now_ns - gap.opened_ns > self._max_hold_ns // (GAPS - 1):
            gap = &stream.gaps[stream.gap_count % GAPS]
            gap.start, gap.opened_ns = stream.highest, now_ns
            stream.gap_count += 1
        gap.after = after[0]

    cdef void _measure_late(
        self, int64_t now_ns, Stream *stream, const Place *place
    ) noexcept nogil:
        cdef Peer *peer = stream.peer
        cdef Gap *gap = gap_at(stream, place.start)
        stream.strays += 1
        if gap != NULL and (self._protocol != TCP or was_sent_before(place, &gap.after)):
            self._counts.reordered += 1
            peer.counts.reordered += 1
            # No hold would have caught a later one.
            if now_ns - gap.opened_ns <= self._max_hold_ns:
                stream.strays = 0
                self._note_lateness(peer, now_ns - gap.opened_ns)
        elif self._protocol == TCP:
            self._counts.resent += 1
            peer.counts.resent += 1
        if stream.strays > MOST_STRAYS and stream.held == NULL:
            stream.expected = stream.highest = place.start
            stream.strays = stream.gap_count = 0

    cdef void _note_lateness(self, Peer *peer, int64_t late_ns) noexcept nogil:
        cdef bint was_in_order = self._hold_ns(peer) == 0
        note_lateness(&peer.lateness, late_ns)
        if was_in_order and self._hold_ns(peer):
            self.output.notify()

    cdef int64_t _hold_ns(self, Peer *peer) noexcept nogil:
        return min(patience_ns(&peer.lateness), self._max_hold_ns)

    cdef int64_t _deadline_ns(self, int64_t now_ns, Stream *stream) noexcept nogil:
        """When the stream's first gap has been waited on for long enough."""
        cdef Gap *gap = gap_at(stream, stream.expected)
        return now_ns if gap == NULL else gap.opened_ns + self._hold_ns(stream.peer)

    cdef bint _hold(self, int64_t now_ns, Stream *stream, Held packet) noexcept nogil:
        if stream.held == NULL:
            stream.due_ns = self._deadline_ns(now_ns, stream)
            if stream.due_ns <= now_ns:
                return False
            self._due_ns = min(self._due_ns, stream.due_ns)
        return self._keep(stream, &stream.held, packet)

    cdef bint _hold_repair(self, int64_t now_ns, Stream *stream, Held packet) noexcept nogil:
        if not stream.is_queued or is_before(stream.expected, packet.end):
            return False
        if not is_before(stream.passed_timestamp, packet.timestamp):
            return False
        if stream.repairs == NULL:
            # Once new data has stopped coming for a hold, none is left to overtake.
            stream.repairs_due_ns = stream.advanced_ns + self._hold_ns(stream.peer)
            if stream.repairs_due_ns <= now_ns:
                return False
            self._due_ns = min(self._due_ns, stream.repairs_due_ns)
        packet.start = packet.timestamp
        return self._keep(stream, &stream.repairs, packet)

    cdef bint _keep(self, Stream *stream, Held **heap, Held packet) noexcept nogil:
        if (
            self._held_packets == MAX_HELD_PACKETS
            or self._held_bytes + packet.size_bytes > MAX_HELD_BYTES
        ):
            self._over_limit += 1
            return False
        if not stream.is_waiting:
            stream.is_waiting = True
            self._waiting[self._waiting_count] = stream
            self._waiting_count += 1
        cdef Held *held = self._free
        if held == NULL:
            held = &self._pool[self._pool_used]
            self._pool_used += 1
        else:
            self._free = held.left
        held[0] = packet
        heap[0] = merge(heap[0], held)
        self._held_packets += 1
        self._held_bytes += packet.size_bytes
        self._counts.held += 1
        stream.peer.counts.held += 1
        return True

    cdef void _release_up_to(self, Stream *stream, uint32_t position) noexcept nogil:
        """And whatever follows on from there without a gap, and the repairs sent before that."""
        cdef Held *first
        if is_before(stream.expected, position):
            stream.expected = position
        while stream.held != NULL and not is_before(stream.expected, stream.held.start):
            first = self._release_first(&stream.held)
            stream.passed_timestamp = first.timestamp
            if is_before(stream.expected, first.end):
                stream.expected = first.end
        while stream.repairs != NULL:
            if is_before(stream.passed_timestamp, stream.repairs.timestamp):
                break
            self._release_first(&stream.repairs)

    cdef Held *_release_first(self, Held **heap) noexcept nogil:
        cdef Held *first = heap[0]
        heap[0] = merge(first.left, first.right)
        self.output.accept(first.ticket)
        self._held_packets -= 1
        self._held_bytes -= first.size_bytes
        first.left, self._free = self._free, first
        return first

    cdef void _release_all(self, Held **heap) noexcept nogil:
        while heap[0] != NULL:
            self._release_first(heap)

    cdef void _give_up_gaps(self, int64_t now_ns, Stream *stream) noexcept nogil:
        while stream.held != NULL and stream.due_ns <= now_ns:
            stream.due_ns = self._deadline_ns(now_ns, stream)
            if stream.due_ns <= now_ns:
                self._counts.gaps_given_up += 1
                stream.peer.counts.gaps_given_up += 1
                stream.expected = stream.held.start
                self._release_up_to(stream, stream.expected)

    cdef int64_t on_time(self, int64_t now_ns) noexcept nogil:
        if now_ns < self._due_ns:
            return self._due_ns
        cdef uint32_t index, kept = 0
        cdef int64_t due_ns = INT64_MAX
        cdef Stream *stream
        for index in range(self._waiting_count):
            stream = self._waiting[index]
            self._give_up_gaps(now_ns, stream)
            if stream.repairs_due_ns <= now_ns:
                self._release_all(&stream.repairs)
            if stream.held != NULL:
                due_ns = min(due_ns, stream.due_ns)
            if stream.repairs != NULL:
                due_ns = min(due_ns, stream.repairs_due_ns)
            stream.is_waiting = stream.held != NULL or stream.repairs != NULL
            if stream.is_waiting:
                self._waiting[kept] = stream
                kept += 1
        self._waiting_count = kept
        self._due_ns = max(due_ns, now_ns + SCAN_INTERVAL_US * NS_PER_US)
        return self._due_ns

    cdef void on_stop(self, int64_t now_ns) noexcept nogil:
        cdef uint32_t index
        for index in range(self._waiting_count):
            self._release_all(&self._waiting[index].held)
            self._release_all(&self._waiting[index].repairs)
