"""Measures what the proxy's own sockets receive, from the kernel's sock_diag, when someone asks."""

import asyncio
import contextlib
import socket
import struct
import time
from collections import defaultdict
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from warpproxy.capture import netlink
from warpproxy.capture.marks import Marks

_NETLINK_SOCK_DIAG, _BY_FAMILY = 4, 20
_BYTECODE, _INFO = 1, 2
_MARK_CONDITION = 10
#: ESTABLISHED, FIN_WAIT1 and FIN_WAIT2.
_RECEIVING_STATES = 1 << 1 | 1 << 4 | 1 << 5
#: inet_diag_msg: the peer, the socket's cookie, and the bytes that wait to be read.
_SOCKET = struct.Struct("=24x16s4xQ4xI12x")
#: tcp_info: tcpi_rcv_rtt, tcpi_bytes_received and tcpi_min_rtt.
_TCP_INFO = struct.Struct("=92xI32xQ12xI")
_SPAN_S, _STALE_S = 0.5, 10
#: Readings take at most this share of the admin thread, however many sockets there are.
_MOST_EFFORT = 0.1


class _Socket(NamedTuple):
    peer: bytes
    unread_bytes: int
    rtt_us: int
    received_bytes: int
    base_rtt_us: int


@dataclass(frozen=True)
class Reception:
    """From one peer. The round trips are those of its busiest connection."""

    rate_bps: float
    base_rtt_us: int
    rtt_us: int
    #: What waited in our socket, for the other leg to take, at both readings.
    unread_bytes: int


class Receivers:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._sockets: dict[int, _Socket] = {}
        self._read_at_s = self._fresh_until_s = -float("inf")
        self._receptions: dict[IPv4Address | IPv6Address, Reception] = {}

    async def measure(self) -> dict[IPv4Address | IPv6Address, Reception]:
        """Takes half a second if nobody has asked lately."""
        if time.monotonic() - self._read_at_s > _STALE_S:
            self._read()
            self._receptions = {}
            await asyncio.sleep(_SPAN_S)
        elif time.monotonic() < self._fresh_until_s:
            return self._receptions
        before, before_s = self._sockets, self._read_at_s
        self._read()
        self._receptions = _compare(before, self._sockets, self._read_at_s - before_s)
        return self._receptions

    def _read(self) -> None:
        self._read_at_s = time.monotonic()
        self._sockets = {}
        for family in (socket.AF_INET, socket.AF_INET6):
            # A kernel may lack IPv6, or sock_diag.
            with contextlib.suppress(OSError):
                self._sockets |= _dump(family, self._marks)
        effort_s = time.monotonic() - self._read_at_s
        self._fresh_until_s = self._read_at_s + max(_SPAN_S, effort_s / _MOST_EFFORT)


def _dump(family: int, marks: Marks) -> dict[int, _Socket]:
    # One instruction, which runs off the program's end for a socket with another mark.
    ours = struct.pack("=BBHII", _MARK_CONDITION, 12, 16, marks.own, marks.own_mask)
    request = struct.pack(
        "=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INFO - 1), _RECEIVING_STATES
    )
    with contextlib.closing(netlink.Netlink(_NETLINK_SOCK_DIAG)) as connection:
        request += netlink.attribute(_BYTECODE, ours)
        replies = connection.request(_BY_FAMILY, request, netlink.DUMP)
    sockets = {}
    for reply in replies:
        peer, cookie, unread_bytes = _SOCKET.unpack_from(reply)
        if info := netlink.attributes(reply[_SOCKET.size :]).get(_INFO):
            peer = peer[:4] if family == socket.AF_INET else peer
            sockets[cookie] = _Socket(peer, unread_bytes, *_TCP_INFO.unpack_from(info))
    return sockets


def _compare(
    before: dict[int, _Socket], after: dict[int, _Socket], span_s: float
) -> dict[IPv4Address | IPv6Address, Reception]:
    by_peer = defaultdict(list)
    for cookie, now in after.items():
        earlier = before.get(cookie, now._replace(received_bytes=0, unread_bytes=0))
        if grown_bytes := now.received_bytes - earlier.received_bytes:
            unread_bytes = min(now.unread_bytes, earlier.unread_bytes)
            by_peer[now.peer].append((grown_bytes, now.base_rtt_us, now.rtt_us, unread_bytes))
    return {
        ip_address(peer): Reception(8 * sum(row[0] for row in rows) / span_s, *max(rows)[1:])
        for peer, rows in by_peer.items()
    }
