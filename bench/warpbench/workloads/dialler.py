"""A site's side of a pair with no proxy around it, so that one process can play many sites."""

import socket
import struct
import time
from contextlib import suppress
from ipaddress import IPv4Address

from warpproxy.config.pair_keys import PairKey
from warpproxy.packets._pair import Inlet, Pair
from warpproxy.packets._stage import Output, Source
from warpproxy.packets.greeting import Greeter
from warpproxy.packets.partners import Partners
from warpproxy.packets.sodium import sodium_functions

PAIR_PORT = 9471
_UPDATE_NS = 100_000_000


class Dialler:
    """Takes two UDP sockets that are connected to the hub: to its pair's port, and for a call."""

    def __init__(self, key: PairKey, channel: socket.socket, phone: socket.socket) -> None:
        self.channel, self._phone, self._output = channel, phone, Output()
        channel.setblocking(False)
        greeter = Greeter([key])
        self._stage = Pair(self._output, sodium_functions(), greeter.door, 60, 200)
        self._partners = Partners(self._stage, greeter, [key], {4: -1}, PAIR_PORT, self._post)
        self.due_ns = self._update_ns = 0

    def speak(self, payload: bytes) -> None:
        self._phone.send(payload)
        packet = _packet(self._phone.getsockname(), self._phone.getpeername(), payload)
        self._stage.feed(time.monotonic_ns(), packet, 0, Source.SAMPLE, Inlet.OUTBOUND)
        self.act()

    def listen(self) -> None:
        with suppress(OSError):
            ends = self.channel.getpeername(), self.channel.getsockname()
            packet = _packet(*ends, self.channel.recv(2048))
            self._stage.feed(time.monotonic_ns(), packet, 0, Source.QUEUE, Inlet.CHANNEL)
        self.act()

    def act(self) -> None:
        now_ns = time.monotonic_ns()
        if now_ns >= self._update_ns:
            self._update_ns = now_ns + _UPDATE_NS
            self._partners.update(now_ns / 1e9, [IPv4Address(self.channel.getpeername()[0])])
        self.due_ns = min(self._stage.advance(now_ns), self._update_ns)
        for kind, *_, message in self._output.events:
            if kind == "send" and isinstance(message, bytes):
                self._post(message)
        self._output.events.clear()

    def _post(self, text: bytes, *_: object) -> None:
        with suppress(OSError):
            self.channel.send(text)


def _packet(source: tuple[str, int], target: tuple[str, int], payload: bytes) -> bytes:
    addresses = socket.inet_aton(source[0]) + socket.inet_aton(target[0])
    header = struct.pack("!BxH4xBB2x", 0x45, 28 + len(payload), 64, socket.IPPROTO_UDP)
    return (
        header + addresses + struct.pack("!3H2x", source[1], target[1], 8 + len(payload)) + payload
    )
