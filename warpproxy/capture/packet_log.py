"""The packets that the rules pass up to the proxy, through NFLOG."""

import contextlib
import errno
import socket
import struct
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from warpproxy.capture import netlink
from warpproxy.capture.segments import MAX_HEADER_BYTES, Segment

_FIRST_GROUP = 47000
_PACKET, _CONFIG = 4 << 8, 4 << 8 | 1
_CONFIG_COMMAND, _CONFIG_MODE = 1, 2
_BIND, _COPY_PACKET = 1, 2
_MARK, _IN_DEVICE, _OUT_DEVICE, _PAYLOAD, _PREFIX = 2, 4, 5, 9, 10
_SO_RCVBUFFORCE = 33
# Room for all the SYNs that the rules can hold during one lease.
_BUFFER_BYTES = 16 << 20
# So that a flood of packets cannot keep the reader from its deadline.
_DATAGRAMS_PER_READ = 128


class Event(StrEnum):
    """Why a packet was logged. netfilter.pxd has those up to ANSWERED in the same order."""

    #: A SYN was held: one routed through a gateway, or one leaving or entering a sidecar.
    ROUTED = "routed"
    OUTBOUND = "outbound"
    INBOUND = "inbound"
    #: The client reset a connection whose SYN is held.
    RESET = "reset"
    #: Our SYN was dropped, for it would have taken another next hop than the client's.
    ASTRAY = "astray"
    #: A packet for one of our legs has another DSCP than those before it.
    CLASSED = "classed"
    #: The client has sent a held SYN again.
    REPEATED = "repeated"
    #: The rehearsal of a SYN for our listener, or of the ACK, got through the firewall.
    REHEARSED = "rehearsed"
    #: Our SYN is on its way to the server, and the server's SYN-ACK has come back.
    DIALLED = "dialled"
    GREETED = "greeted"
    #: Our SYN-ACK to the client, or its rehearsal, got through the firewall.
    ANSWERED = "answered"
    #: The SYN-ACK of a direct connection cannot be forwarded, for an old leg's TIME_WAIT.
    BLOCKED = "blocked"
    #: A gateway's leg was stopped on a way that the forward chain has yet to allow.
    DOUBTED = "doubted"
    #: It has allowed it now.
    ALLOWED = "allowed"
    #: Conntrack has forgotten the leg to which this packet was going.
    CLIENT_UNTRACKED = "client_untracked"
    SERVER_UNTRACKED = "server_untracked"
    #: A leg that is being watched has sent a segment, or its peer has.
    STUCK = "stuck"
    HEARD = "heard"


class Logged(NamedTuple):
    event: Event
    segment: Segment
    mark: int
    #: The interfaces' indexes, or 0.
    in_device: int
    out_device: int


_EVENTS = {event.encode() + b"\0": event for event in Event}


def log_group(slot: int) -> int:
    return _FIRST_GROUP + slot


class PacketLog:
    def __init__(self, slot: int) -> None:
        self._netlink = netlink.Netlink(netlink.NETLINK_NETFILTER)
        try:
            self._subscribe(log_group(slot))
        except OSError:
            self.close()
            raise

    def _subscribe(self, group: int) -> None:
        sock = self._netlink.socket
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        with contextlib.suppress(PermissionError):
            sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        self._netlink.request(
            _CONFIG,
            struct.pack("!2xH", group)
            + netlink.attribute(_CONFIG_COMMAND, bytes([_BIND]))
            + netlink.attribute(_CONFIG_MODE, struct.pack("!IBx", MAX_HEADER_BYTES, _COPY_PACKET)),
        )

    def fileno(self) -> int:
        return self._netlink.socket.fileno()

    def read(self) -> Iterator[Logged]:
        """Some of what is waiting. A SYN lost to an overflow is as one lost on the wire."""
        for _ in range(_DATAGRAMS_PER_READ):
            try:
                received = self._netlink.receive()
            except OSError as error:
                if error.errno == errno.ENOBUFS:
                    continue
                if error.errno == errno.EAGAIN:
                    return
                raise
            for kind, body in received:
                found = netlink.attributes(body[4:]) if kind == _PACKET else {}
                event = _EVENTS.get(found.get(_PREFIX, b""))
                if event and (segment := Segment.parse(found.get(_PAYLOAD, b""))):
                    mark = int.from_bytes(found.get(_MARK, b""))
                    in_device = int.from_bytes(found.get(_IN_DEVICE, b""))
                    out_device = int.from_bytes(found.get(_OUT_DEVICE, b""))
                    yield Logged(event, segment, mark, in_device, out_device)

    def close(self) -> None:
        self._netlink.close()
