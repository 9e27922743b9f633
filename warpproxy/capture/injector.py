"""Sends held SYNs on, packets in a leg's name, and notes to the rules."""

import contextlib
import socket
import struct

from warpproxy.capture.marks import Kind, Marks
from warpproxy.capture.segments import FAMILIES, Ends, Segment

LOOPBACK = {4: "127.0.0.1", 6: "::1"}
TRANSPARENT = {4: (socket.IPPROTO_IP, socket.IP_TRANSPARENT), 6: (socket.IPPROTO_IPV6, 75)}

_IP_PKTINFO = 8


def signature(slot: int) -> int:
    """In the unused urgent pointer of a packet that only tries the host's rules, and is dropped."""
    return 0x9440 | slot


class Injector:
    """One IP version's raw socket. `foreign_mark` is what other software gave the client's SYN."""

    def __init__(self, marks: Marks, version: int) -> None:
        self._marks = marks
        self._version = version
        self._socket_mark = 0
        nowhere = (LOOPBACK[version], 0)
        self._blank = Segment.bare_syn(Ends.between(nowhere, nowhere))
        self._socket = socket.socket(FAMILIES[version], socket.SOCK_RAW, socket.IPPROTO_RAW)
        self._socket.setblocking(False)
        try:
            # Else the kernel picks a source for the route, which an IPsec policy may match.
            self._socket.bind((LOOPBACK[version], 0))
            self._socket.setsockopt(*TRANSPARENT[version], 1)
        except OSError:
            self.close()
            raise

    def send(self, segment: Segment, kind: Kind, foreign_mark: int = 0) -> None:
        """For a kind that is routed to this host. Raises OSError if a rule drops it at once."""
        self._mark(kind, foreign_mark)
        self._socket.sendto(segment.packet(), (segment.ends.destination_address[0], 0))

    def send_as_leg(self, segment: Segment, kind: Kind, foreign_mark: int = 0) -> None:
        """Routed as that leg's own packets are. Raises OSError."""
        ends = segment.ends
        if self._version == 4:
            source = (socket.IPPROTO_IP, _IP_PKTINFO, bytes(4) + ends.source + bytes(4))
        else:
            source = (socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, ends.source + bytes(4))
        self._mark(kind, foreign_mark)
        self._socket.sendmsg([segment.packet()], [source], 0, (ends.destination_address[0], 0))

    def lower_path_mtu(self, stuck: Segment, mtu_bytes: int) -> None:
        """Tell our leg, as a router should have, that a segment of its own was too big."""
        self._mark(Kind.LOOPED)
        self._socket.sendto(stuck.too_big(mtu_bytes), (stuck.ends.source_address[0], 0))

    def note(self, kind: Kind, segment: Segment | None = None) -> None:
        """Safe from any thread. The rule that takes a note drops it, so an error tells nothing."""
        marking = (socket.SOL_SOCKET, socket.SO_MARK, struct.pack("=I", self._marks.of(kind)))
        packet = (segment or self._blank).packet()
        with contextlib.suppress(OSError):
            self._socket.sendmsg([packet], [marking], 0, (LOOPBACK[self._version], 0))

    def evict(self, arriving: Ends) -> None:
        """End the TIME_WAIT of the socket that such a packet would reach. For a gateway."""
        with contextlib.suppress(OSError):
            self._mark(Kind.EVICTING)
            self._socket.sendto(Segment.bare_syn(arriving).packet(), (LOOPBACK[self._version], 0))

    def _mark(self, kind: Kind, foreign_mark: int = 0) -> None:
        """On the socket, from where the rules can restore it."""
        if (mark := self._marks.of(kind) | foreign_mark) != self._socket_mark:
            set_mark(self._socket, mark)
            self._socket_mark = mark

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()


def set_mark(sock: socket.socket, mark: int) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, struct.pack("=I", mark))
