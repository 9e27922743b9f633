"""Sends held SYNs on, and notes to the rules."""

import contextlib
import socket
import struct

from warpproxy.capture.marks import Kind, mark
from warpproxy.capture.segments import FAMILIES, Ends, Segment

LOOPBACK = {4: "127.0.0.1", 6: "::1"}


class Injector:
    """One IP version's raw socket. Whatever it sends is routed to this host by its mark."""

    def __init__(self, slot: int, version: int) -> None:
        self._slot = slot
        self._version = version
        nowhere = (LOOPBACK[version], 0)
        self._blank = Segment.bare_syn(Ends.between(nowhere, nowhere)).packet()
        self._socket = socket.socket(FAMILIES[version], socket.SOCK_RAW, socket.IPPROTO_RAW)
        self._socket.setblocking(False)
        try:
            # Else the kernel picks a source for the route, which an IPsec policy may match.
            self._socket.bind((LOOPBACK[version], 0))
        except OSError:
            self.close()
            raise

    def send(self, segment: Segment, kind: Kind) -> None:
        """Raises OSError if a rule drops it, or there is no route."""
        self._send(segment.packet(), segment.ends.destination_address[0], kind)

    def note(self, kind: Kind, segment: Segment | None = None) -> None:
        """The rule that takes a note drops it, so an error tells nothing."""
        packet = segment.packet() if segment else self._blank
        with contextlib.suppress(OSError):
            self._send(packet, LOOPBACK[self._version], kind)

    def evict(self, arriving: Ends) -> None:
        """End the TIME_WAIT of the socket that such a packet would reach. For a gateway."""
        self.note(Kind.EVICTING, Segment.bare_syn(arriving))

    def _send(self, packet: bytes, route_to: str, kind: Kind) -> None:
        marking = (socket.SOL_SOCKET, socket.SO_MARK, struct.pack("=I", mark(self._slot, kind)))
        self._socket.sendmsg([packet], [marking], 0, (route_to, 0))

    def close(self) -> None:
        self._socket.close()
