"""Paired gateways on a scripted network, in simulated time."""

import ctypes
import heapq
import itertools
from ipaddress import IPv6Address, ip_address

from support import packets
from support.packets import MS
from warpproxy.config.pair_keys import PairKey
from warpproxy.packets._pair import Inlet, Pair
from warpproxy.packets._stage import Output, Source
from warpproxy.packets.greeting import Greeter
from warpproxy.packets.partners import Partners
from warpproxy.packets.sodium import sodium_functions

KEY, PORT = PairKey(bytes(range(32))), 9471
_UPDATE_MS = 50


def ends_of(packet):
    addresses = packet[12:20] if packet[0] >> 4 == 4 else packet[8:40]
    half = len(addresses) // 2
    return str(ip_address(addresses[:half])), str(ip_address(addresses[half:]))


def ports_of(packet):
    udp = packet[20 if packet[0] >> 4 == 4 else 40 :]
    return int.from_bytes(udp[:2]), int.from_bytes(udp[2:4])


def payload_of(packet):
    return packet[28 if packet[0] >> 4 == 4 else 48 :]


def is_message(packet):
    return PORT in ports_of(packet)


def resealed(message, key, change):
    """A sealed message whose encrypted part has been changed, as a holder of its key could."""
    size, number = ctypes.c_ulonglong, ctypes.CFUNCTYPE(ctypes.c_int)
    seal, unseal = (number(address) for address in sodium_functions()[:2])
    seal.argtypes = unseal.argtypes = None
    nonce, sealed, tag = message[:12], message[12:-16], message[-16:]
    text = ctypes.create_string_buffer(len(sealed))
    assert unseal(text, None, sealed, size(len(sealed)), tag, None, size(0), nonce, key) == 0
    changed = change(text.raw)
    text, tag = ctypes.create_string_buffer(len(changed)), ctypes.create_string_buffer(16)
    seal(text, tag, None, changed, size(len(changed)), None, size(0), None, nonce, key)
    return nonce + text.raw + tag.raw


class Gateway:
    """`fate` gives each packet that it sends a delay in ms, or None. `rewrite` is its NAT."""

    def __init__(self, world, address, dials=None, keys=(KEY,)):
        self.world, self.address = world, address
        self.targets = [ip_address(dials)] if dials else []
        self.output, greeter = Output(), Greeter(keys)
        self.stage = Pair(self.output, sodium_functions(), greeter.door, 60, 200)
        self.partners = Partners(self.stage, greeter, keys, {4: -1, 6: -1}, PORT, self._greet)
        self.fate, self.rewrite = lambda _: 20, lambda packet: packet
        self.due_ns, self.queued, self.messages, self.arrivals = 0, {}, [], []
        self.is_alive, self.queues_from_ns = True, 0
        world.gateways.append(self)
        world.route(address, self)

    @property
    def delivered(self):
        return [packet for _, packet in self.arrivals]

    @property
    def session_keys(self):
        return [session.keys for session in self.partners._sessions.values()]

    def send(self, packet):
        """From its site."""
        self._transmit(packet)
        self.feed(packet, Inlet.OUTBOUND, Source.SAMPLE)

    def receive(self, packet):
        if ports_of(packet)[1] == PORT:
            self.feed(packet, Inlet.CHANNEL)
        elif self.world.now_ns >= self.queues_from_ns:
            self.feed(packet, Inlet.INBOUND)
        else:
            self.arrivals.append((self.world.now_ns, packet))
            self.feed(packet, Inlet.INBOUND, Source.SAMPLE)

    def feed(self, packet, inlet, source=Source.QUEUE, interface=1):
        if not self.is_alive:
            return
        ticket = next(self.world.order)
        if source is Source.QUEUE:
            self.queued[ticket] = packet if inlet is Inlet.INBOUND else None
        self.stage.feed(self.world.now_ns, packet, ticket, source, inlet, interface)
        self.act()

    def act(self):
        self.due_ns = self.stage.advance(self.world.now_ns)
        for kind, subject, *data in self.output.events:
            if kind == "send":
                address = IPv6Address(subject[0])
                self._greet(*data, address.ipv4_mapped or address, subject[1], None)
                continue
            packet = self.queued.pop(subject)
            if kind == "drop" and packet:
                assert payload_of(packet) in map(payload_of, self.delivered), "a packet was lost"
            elif kind == "replace" or packet:
                self.arrivals.append((self.world.now_ns, packet or data[0]))
        self.output.events.clear()

    def _greet(self, text, address, port, _source):
        self.messages.append(packets.udp(text, (self.address, str(address)), (PORT, port)))
        self._transmit(self.messages[-1])

    def _transmit(self, packet):
        if (delay_ms := self.fate(packet)) is not None:
            self.world.launch(self.rewrite(packet), delay_ms)


class World:
    def __init__(self):
        self.now_ns, self.gateways, self.order = 1000 * MS, [], itertools.count(1)
        self._routes, self._flying, self._update_ns = {}, [], 0

    def route(self, address, gateway, rewrite=lambda packet: packet, port=None):
        self._routes[address, port] = gateway, rewrite

    def launch(self, packet, delay_ms):
        heapq.heappush(self._flying, (self.now_ns + round(delay_ms * MS), next(self.order), packet))

    def run(self, ms):
        end_ns = self.now_ns + round(ms * MS)
        while self.now_ns < end_ns:
            alive = [gateway for gateway in self.gateways if gateway.is_alive]
            times = [end_ns, self._update_ns, *(gateway.due_ns for gateway in alive)]
            self.now_ns = max(self.now_ns + 1, min(times + [each[0] for each in self._flying[:1]]))
            while self._flying and self._flying[0][0] <= self.now_ns:
                self._land(heapq.heappop(self._flying)[2])
            updates = self.now_ns >= self._update_ns
            if updates:
                self._update_ns = self.now_ns + _UPDATE_MS * MS
            for gateway in alive:
                if updates:
                    gateway.partners.update(self.now_ns / 1e9, gateway.targets)
                if updates or gateway.due_ns <= self.now_ns:
                    gateway.act()

    def _land(self, packet):
        address = ends_of(packet)[1]
        route = self._routes.get((address, ports_of(packet)[1])) or self._routes.get(
            (address, None)
        )
        if route:
            route[0].receive(route[1](packet))
