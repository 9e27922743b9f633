"""Takes TCP out of GTP-U for the ordinary captured path, and wraps what that path sends.

    tunnel -> queue -> unwrap, stand-in addresses -> device -> capture and the relay
    tunnel <- raw socket <- wrap, real addresses  <- device <-

Inner addresses repeat across tunnels, so each inner host gets an IPv4 stand-in. A connection learns
each direction's tunnel from the packets that come in it. A packet in a tunnel that the connection
does not know yet, as with the SYN-ACK or after a handover, is recognised by its TCP numbers.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from warpproxy.packets._headers cimport (
    ACK, ADDRESS_BYTES, FIN, IPV4_BYTES, IPV6_BYTES, RST, SYN, TCP, TCP_BYTES, Ip, Tcp, parse_ip,
    parse_tcp,
)
from warpproxy.packets._stage cimport DEVICE, MAX_COPY_BYTES, Arrival, Destination, Output, Stage
from warpproxy.packets._table cimport WAYS, Entry, Key, Table
from warpproxy.packets._wrapping cimport (
    MAX_GTP_BYTES, MAX_WRAPPING_BYTES, Wrapping, sum_addresses, transport_checksum, unwrap, wrap,
    write_ip,
)
from warpproxy.packets.wire cimport (
    NS_PER_MS, NS_PER_S, fold, is_before, load16, load32, store16, store32, sum_words,
)


cpdef enum:
    MAX_CONNECTIONS = 32768
    MAX_HOSTS = 32768

cdef enum:
    CLIENT = 0
    SERVER = 1
    OPENING_S = 30
    OPEN_S = 3 * 3600
    CLOSED_S = 10
    # How far a packet's numbers may lie from the last ones, in a tunnel that is new to us.
    SEQUENCE_SLACK = 1 << 24
    ACK_SLACK = 1 << 16
    NUDGE_INTERVAL_MS = 300
    # A SYN that is repeated this much later, with nothing come of it, has met the firewall.
    BLOCKED_MS = 500
    BLOCKED_REST_S = 60
    ICMP = 1
    ICMPV6 = 58
    ICMP_BYTES = 8
    QUOTED_BYTES = 8
    FRAGMENTATION_NEEDED = 0x0304
    PACKET_TOO_BIG = 0x0200


# One end of a connection.
cdef struct Side:
    # Its index in the table of hosts, which makes its stand-in address.
    uint32_t host
    bint was_heard
    bint was_sent_to
    bint has_finished
    int64_t heard_ns
    # What its packets come in. Ours to the other side leave in the same.
    Wrapping wrapping
    uint32_t sequence
    uint32_t acknowledged
    # The end of what we have sent to it, and what we last acknowledged.
    uint32_t sent_end
    uint32_t our_acknowledged


# Its key leads from the client to the server.
cdef struct Connection:
    Entry entry
    uint8_t version
    bint is_closed
    uint32_t client_syn
    int64_t nudged_ns
    Side sides[2]


cdef struct Counts:
    uint64_t packets
    uint64_t connections
    uint64_t unwrapped
    uint64_t wrapped
    uint64_t handovers
    uint64_t blocked
    uint64_t not_understood
    uint64_t over_limit


cdef inline uint32_t swapped(uint32_t ports) noexcept nogil:
    return ports << 16 | ports >> 16


cdef void make_key(
    Key *key, const uint8_t *source, const uint8_t *destination, uint32_t ports, int sender
) noexcept nogil:
    memcpy(key.source, destination if sender == SERVER else source, ADDRESS_BYTES)
    memcpy(key.destination, source if sender == SERVER else destination, ADDRESS_BYTES)
    key.label = swapped(ports) if sender == SERVER else ports


cdef bint is_same_tunnel(const Side *side, const Wrapping *wrapping) noexcept nogil:
    return (
        side.was_heard and side.wrapping.tunnel_id == wrapping.tunnel_id
        and memcmp(side.wrapping.destination, wrapping.destination, ADDRESS_BYTES) == 0
    )


cdef bint is_in_flight(const Side *side, uint32_t position) noexcept nogil:
    cdef uint32_t span = side.sent_end - side.acknowledged + ACK_SLACK if side.was_heard else 0
    return side.was_sent_to and side.sent_end - position <= span


cdef bint numbers_fit(const Side *side, const Tcp *tcp) noexcept nogil:
    cdef uint32_t distance = tcp.sequence - side.sequence + SEQUENCE_SLACK
    return (
        tcp.flags & ACK and is_in_flight(side, tcp.acknowledged)
        and (not side.was_heard or distance < 2 * SEQUENCE_SLACK)
    )


cdef uint32_t header_bytes(uint8_t version) noexcept nogil:
    return IPV4_BYTES if version == 4 else IPV6_BYTES


@cython.final
cdef class Gtp(Stage):
    cdef Table _connections, _hosts
    cdef int _raw_sockets[2]
    cdef uint32_t _first_stand_in, _mtu
    cdef bint _takes_new
    cdef int64_t _blocked_until_ns
    cdef Counts _counts
    cdef uint8_t _buffer[MAX_WRAPPING_BYTES + IPV6_BYTES + MAX_COPY_BYTES]

    def __cinit__(
        self, Output output, int device, int raw4, int raw6, uint32_t first_stand_in, uint32_t mtu
    ):
        """`mtu` is that of the links that the tunnels cross."""
        self.device, self._raw_sockets[0], self._raw_sockets[1] = device, raw4, raw6
        self._first_stand_in, self._mtu = first_stand_in, mtu
        self._connections = Table(MAX_CONNECTIONS, sizeof(Connection))
        self._hosts = Table(MAX_HOSTS, sizeof(Entry))

    def take_new(self, bint takes_new):
        self.lock()
        self._takes_new = takes_new
        self.unlock()

    def totals(self):
        self.lock()
        cdef Counts counts = self._counts
        self.unlock()
        return counts

    def is_blocked(self, int64_t now_ns):
        self.lock()
        cdef bint is_blocked = now_ns < self._blocked_until_ns
        self.unlock()
        return is_blocked

    cdef void on_packet(self, int64_t now_ns, const Arrival *arrival) noexcept nogil:
        cdef Ip outer, inner
        cdef Tcp tcp
        cdef Wrapping wrapping
        cdef bint is_ip = (
            arrival.copied_bytes <= MAX_COPY_BYTES
            and parse_ip(arrival.data, arrival.copied_bytes, &outer)
        )
        if arrival.source == DEVICE:
            if is_ip and outer.copied_bytes == outer.payload_bytes and parse_tcp(&outer, &tcp):
                self._from_proxy(now_ns, &outer, &tcp)
            return
        self._counts.packets += 1
        if not (is_ip and unwrap(&outer, &wrapping, &inner)):
            self._counts.not_understood += 1
        elif not parse_tcp(&inner, &tcp):
            self._relay_too_big(now_ns, &inner)
        elif self._from_tunnel(now_ns, &wrapping, &inner, &tcp):
            self._counts.unwrapped += 1
            self.output.drop(arrival.ticket)
            return
        self.pass_untouched(arrival)

    cdef bint _from_tunnel(
        self, int64_t now_ns, const Wrapping *wrapping, const Ip *ip, const Tcp *tcp
    ) noexcept nogil:
        """Returns whether the segment was ours to take."""
        cdef int sender = CLIENT
        cdef Connection *connection = self._find(now_ns, wrapping, ip, tcp, &sender)
        if tcp.flags & (SYN | ACK | RST | FIN) == SYN and sender == CLIENT:
            connection = self._on_syn(now_ns, connection, wrapping, ip, tcp)
        if connection == NULL:
            return False
        cdef Side *side = &connection.sides[sender]
        self._counts.handovers += side.was_heard and not is_same_tunnel(side, wrapping)
        if not side.was_heard or is_before(side.acknowledged, tcp.acknowledged):
            side.acknowledged = tcp.acknowledged if tcp.flags & ACK else side.acknowledged
        side.was_heard, side.heard_ns = True, now_ns
        side.wrapping, side.sequence = wrapping[0], tcp.sequence
        side.has_finished |= tcp.flags & FIN
        self._keep(now_ns, connection, tcp.flags)
        self._to_proxy(connection, sender, ip, tcp)
        return True

    cdef Connection *_find(
        self, int64_t now_ns, const Wrapping *wrapping, const Ip *ip, const Tcp *tcp, int *sender
    ) noexcept nogil:
        cdef Key key
        cdef Connection *connection
        cdef Connection *fitting = NULL
        cdef uint32_t home, index
        cdef int side
        for side in range(2):
            make_key(&key, ip.source, ip.destination, tcp.ports, side)
            home = self._connections.home(&key)
            for index in range(home, home + WAYS):
                if self._connections.holds(index, now_ns, &key):
                    connection = <Connection *>self._connections.at(index)
                    if is_same_tunnel(&connection.sides[side], wrapping):
                        sender[0] = side
                        return connection
                    if numbers_fit(&connection.sides[side], tcp):
                        sender[0], fitting = side, connection
        return fitting

    cdef Connection *_on_syn(
        self, int64_t now_ns, Connection *known, const Wrapping *wrapping, const Ip *ip,
        const Tcp *tcp,
    ) noexcept nogil:
        if known != NULL and known.client_syn == tcp.sequence:
            if known.sides[SERVER].was_sent_to or (
                now_ns - known.sides[CLIENT].heard_ns < BLOCKED_MS * NS_PER_MS
            ):
                return known
            self._counts.blocked += 1
            self._blocked_until_ns = now_ns + <int64_t>BLOCKED_REST_S * NS_PER_S
        if known != NULL:
            known.entry.until_ns = 0
        if not (self._takes_new and wrapping.is_plain) or now_ns < self._blocked_until_ns:
            return NULL
        cdef Key key
        make_key(&key, ip.source, ip.destination, tcp.ports, CLIENT)
        cdef Connection *connection = <Connection *>self._connections.add(now_ns, &key)
        if connection == NULL or not (
            self._add_host(now_ns, &connection.sides[CLIENT], ip.source, wrapping, CLIENT)
            and self._add_host(now_ns, &connection.sides[SERVER], ip.destination, wrapping, SERVER)
        ):
            self._counts.over_limit += 1
            return NULL
        connection.version, connection.client_syn = ip.version, tcp.sequence
        self._counts.connections += 1
        return connection

    cdef bint _add_host(
        self, int64_t now_ns, Side *side, const uint8_t *address, const Wrapping *wrapping, int role
    ) noexcept nogil:
        """A client is one tunnel's. The tunnels to one end share a server, and so its path."""
        cdef Key key
        make_key(&key, address, wrapping.destination, wrapping.tunnel_id, CLIENT)
        if role == SERVER:
            key.label = <uint64_t>1 << 32
        cdef Entry *host = self._hosts.find_or_add(now_ns, &key)
        if host == NULL:
            return False
        host.until_ns = max(host.until_ns, now_ns + <int64_t>OPENING_S * NS_PER_S)
        side.host = <uint32_t>(host - self._hosts.at(0))
        return True

    cdef void _keep(self, int64_t now_ns, Connection *connection, uint8_t flags) noexcept nogil:
        cdef Side *sides = connection.sides
        cdef int64_t seconds = OPEN_S if sides[CLIENT].was_sent_to else OPENING_S
        cdef Entry *host
        cdef int side
        connection.is_closed = flags & RST or (sides[0].has_finished and sides[1].has_finished)
        if connection.is_closed:
            seconds = CLOSED_S
        connection.entry.until_ns = now_ns + seconds * NS_PER_S
        for side in range(2):
            host = self._hosts.at(sides[side].host)
            host.until_ns = max(host.until_ns, connection.entry.until_ns)

    cdef void _from_proxy(self, int64_t now_ns, const Ip *ip, const Tcp *tcp) noexcept nogil:
        cdef int sender = CLIENT
        cdef Connection *connection = self._find_by_stand_ins(now_ns, ip, tcp, &sender)
        if connection == NULL or not connection.sides[sender].was_heard:
            return
        cdef Side *receiver = &connection.sides[1 - sender]
        cdef uint32_t end = tcp.sequence + tcp.data_bytes + (tcp.flags & (SYN | FIN) != 0)
        if tcp.flags & SYN:
            receiver.sent_end, receiver.acknowledged = end, tcp.sequence
        elif is_before(receiver.sent_end, end):
            receiver.sent_end = end
        elif end != tcp.sequence:
            self._nudge(now_ns, connection, sender)
        receiver.was_sent_to, receiver.our_acknowledged = True, tcp.acknowledged
        self._keep(now_ns, connection, tcp.flags)
        self._to_tunnel(connection, sender, ip, tcp)
        # Capture has let the client's own SYN go on, so the rest need not come through here.
        if sender == CLIENT and tcp.flags & SYN and tcp.sequence == connection.client_syn:
            connection.entry.until_ns = 0

    cdef Connection *_find_by_stand_ins(
        self, int64_t now_ns, const Ip *ip, const Tcp *tcp, int *sender
    ) noexcept nogil:
        cdef uint32_t source = load32(ip.source + 12) - self._first_stand_in
        cdef uint32_t destination = load32(ip.destination + 12) - self._first_stand_in
        if ip.version != 4 or max(source, destination) >= self._hosts.capacity:
            return NULL
        cdef Key key
        cdef Key *from_host = &self._hosts.at(source).key
        cdef int side = SERVER if from_host.label >> 32 else CLIENT
        make_key(&key, from_host.source, self._hosts.at(destination).key.source, tcp.ports, side)
        cdef uint32_t home = self._connections.home(&key), index
        cdef Connection *connection
        for index in range(home, home + WAYS):
            connection = <Connection *>self._connections.at(index)
            if (
                self._connections.holds(index, now_ns, &key)
                and connection.sides[side].host == source
                and connection.sides[1 - side].host == destination
            ):
                sender[0] = side
                return connection
        return NULL

    cdef void _nudge(self, int64_t now_ns, Connection *connection, int silent) noexcept nogil:
        """We resend in vain if a handover has changed the tunnel, which only that side can show."""
        cdef Side *side = &connection.sides[silent]
        if now_ns - max(side.heard_ns, connection.nudged_ns) > NUDGE_INTERVAL_MS * NS_PER_MS:
            connection.nudged_ns = now_ns
            # A keep-alive, which it must answer.
            self._make_up(connection, 1 - silent, False, side.acknowledged - 1, ACK)

    cdef void _make_up(
        self, Connection *connection, int sender, bint to_proxy, uint32_t sequence, uint8_t flags
    ) noexcept nogil:
        """Sends a bare segment in one side's name."""
        cdef uint8_t segment[TCP_BYTES]
        cdef Ip ip
        cdef Tcp tcp
        cdef uint32_t ports = <uint32_t>connection.entry.key.label
        memset(&ip, 0, sizeof(Ip))
        memset(&tcp, 0, sizeof(Tcp))
        memset(segment, 0, TCP_BYTES)
        ip.protocol, ip.hop_limit, ip.payload, ip.payload_bytes = TCP, 64, &segment[0], TCP_BYTES
        store32(segment, swapped(ports) if sender == SERVER else ports)
        store32(segment + 4, sequence)
        store32(segment + 8, connection.sides[1 - sender].our_acknowledged)
        segment[12], segment[13] = TCP_BYTES << 2, flags
        store16(segment + 16, transport_checksum(&ip, segment))
        if to_proxy:
            self._to_proxy(connection, sender, &ip, &tcp)
        else:
            self._to_tunnel(connection, sender, &ip, &tcp)

    cdef void _give_stand_ins(self, Connection *connection, int sender, Ip *ip) noexcept nogil:
        ip.version = 4
        memset(ip.source, 0, ADDRESS_BYTES)
        memset(ip.destination, 0, ADDRESS_BYTES)
        store32(ip.source + 12, self._first_stand_in + connection.sides[sender].host)
        store32(ip.destination + 12, self._first_stand_in + connection.sides[1 - sender].host)

    cdef void _to_proxy(
        self, Connection *connection, int sender, const Ip *ip, const Tcp *tcp
    ) noexcept nogil:
        cdef Ip translated = ip[0]
        self._give_stand_ins(connection, sender, &translated)
        self._write_to_device(self._translate(connection, ip, tcp, &translated))

    cdef void _write_to_device(self, uint32_t size_bytes) noexcept nogil:
        cdef Destination device
        device.socket, device.version = self.device, 0
        self.output.send(&device, self._buffer + MAX_WRAPPING_BYTES, size_bytes)

    cdef void _to_tunnel(
        self, Connection *connection, int sender, const Ip *ip, const Tcp *tcp
    ) noexcept nogil:
        cdef Key *key = &connection.entry.key
        cdef Key ends
        make_key(&ends, key.source, key.destination, 0, sender)
        cdef Wrapping *wrapping = &connection.sides[sender].wrapping
        cdef Ip translated = ip[0]
        translated.version = connection.version
        memcpy(translated.source, ends.source, ADDRESS_BYTES)
        memcpy(translated.destination, ends.destination, ADDRESS_BYTES)
        cdef uint8_t *packet = self._buffer + MAX_WRAPPING_BYTES
        cdef uint32_t size_bytes = self._translate(connection, ip, tcp, &translated)
        cdef uint32_t wrapping_bytes = wrap(wrapping, packet, size_bytes)
        cdef Destination destination
        destination.socket = self._raw_sockets[wrapping.version == 6]
        destination.version, destination.port, destination.traffic_class = wrapping.version, 0, 0
        memcpy(destination.address, wrapping.destination, ADDRESS_BYTES)
        self._counts.wrapped += 1
        self.output.send(&destination, packet - wrapping_bytes, wrapping_bytes + size_bytes)

    cdef uint32_t _translate(
        self, Connection *connection, const Ip *ip, const Tcp *tcp, const Ip *translated
    ) noexcept nogil:
        """Into the buffer. The checksum is adjusted and not made anew, so a bad one stays bad."""
        cdef uint8_t *packet = self._buffer + MAX_WRAPPING_BYTES
        cdef uint8_t *segment = packet + write_ip(packet, translated)
        memcpy(segment, ip.payload, ip.payload_bytes)
        cdef uint32_t before = sum_addresses(ip), after = sum_addresses(translated)
        cdef uint32_t mss = self._mtu - MAX_GTP_BYTES - TCP_BYTES - (
            header_bytes(connection.sides[CLIENT].wrapping.version)
            + header_bytes(connection.version)
        )
        if tcp.flags & SYN and tcp.mss_offset and load16(segment + tcp.mss_offset) > mss:
            before += sum_words(segment, ip.payload_bytes - tcp.data_bytes)
            store16(segment + tcp.mss_offset, mss)
            after += sum_words(segment, ip.payload_bytes - tcp.data_bytes)
        after += <uint16_t>~load16(segment + 16) + <uint16_t>~fold(before)
        store16(segment + 16, ~fold(after))
        return segment - packet + ip.payload_bytes

    cdef void _relay_too_big(self, int64_t now_ns, const Ip *error) noexcept nogil:
        """A router inside found one of our segments too big. It is our socket that must know."""
        cdef Ip quoted
        cdef bint is_ipv4 = error.version == 4
        if not (
            error.protocol == (ICMP if is_ipv4 else ICMPV6) and error.payload_bytes >= ICMP_BYTES
            and load16(error.payload) == (FRAGMENTATION_NEEDED if is_ipv4 else PACKET_TOO_BIG)
            and parse_ip(error.payload + ICMP_BYTES, error.payload_bytes - ICMP_BYTES, &quoted)
            and quoted.protocol == TCP and quoted.copied_bytes >= QUOTED_BYTES
        ):
            return
        cdef uint32_t mtu = load16(error.payload + 6) + IPV4_BYTES - quoted.header_bytes
        cdef Key key
        cdef Connection *connection
        cdef uint32_t home, index
        cdef int sender
        for sender in range(2):
            make_key(&key, quoted.source, quoted.destination, load32(quoted.payload), sender)
            home = self._connections.home(&key)
            for index in range(home, home + WAYS):
                connection = <Connection *>self._connections.at(index)
                if self._connections.holds(index, now_ns, &key) and is_in_flight(
                    &connection.sides[1 - sender], load32(quoted.payload + 4)
                ):
                    self._report_too_big(connection, sender, quoted, mtu)

    cdef void _report_too_big(
        self, Connection *connection, int sender, Ip quoted, uint32_t mtu
    ) noexcept nogil:
        cdef Ip error = quoted
        cdef uint8_t *icmp = self._buffer + MAX_WRAPPING_BYTES + IPV4_BYTES
        self._give_stand_ins(connection, sender, &quoted)
        self._give_stand_ins(connection, 1 - sender, &error)
        error.protocol, error.hop_limit = ICMP, 64
        error.payload_bytes = ICMP_BYTES + IPV4_BYTES + QUOTED_BYTES
        store32(icmp, FRAGMENTATION_NEEDED << 16)
        store32(icmp + 4, mtu & 0xFFFF)
        memcpy(
            icmp + ICMP_BYTES + write_ip(icmp + ICMP_BYTES, &quoted), quoted.payload, QUOTED_BYTES
        )
        store16(icmp + 2, ~fold(sum_words(icmp, error.payload_bytes)))
        self._write_to_device(write_ip(icmp - IPV4_BYTES, &error) + error.payload_bytes)

    cdef void on_stop(self, int64_t now_ns) noexcept nogil:
        """No other process knows these connections, so all four ends are told."""
        cdef Connection *connection
        cdef Side *side
        cdef uint32_t index
        cdef int end
        for index in range(self._connections.capacity):
            connection = <Connection *>self._connections.at(index)
            if connection.entry.until_ns <= now_ns or connection.is_closed:
                continue
            for end in range(2):
                side = &connection.sides[end]
                if side.was_heard and connection.sides[1 - end].was_heard:
                    self._make_up(connection, 1 - end, False, side.sent_end, RST)
                    self._make_up(connection, end, True, side.our_acknowledged, RST)
