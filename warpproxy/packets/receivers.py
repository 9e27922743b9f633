"""Measures what the proxy's own sockets receive, from the kernel's sock_diag, when someone asks."""

import asyncio
import contextlib
import socket
import struct
import time
from collections import defaultdict
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from warpproxy.capture import netlink
from warpproxy.capture.splice import Splice

_NETLINK_SOCK_DIAG, _BY_FAMILY = 4, 20
_BYTECODE, _INFO = 1, 2
_SOURCE_CONDITION = 7
#: ESTABLISHED, FIN_WAIT1 and FIN_WAIT2.
_RECEIVING_STATES = 1 << 1 | 1 << 4 | 1 << 5
#: inet_diag_msg: the two addresses, the socket's cookie, and the bytes that wait to be read.
_SOCKET = struct.Struct("=8x4s12x4s16xQ4xI12x")
#: tcp_info: tcpi_rcv_rtt, tcpi_bytes_received, tcpi_notsent_bytes and tcpi_min_rtt.
_TCP_INFO = struct.Struct("=92xI32xQ8x2I")
_SPAN_S, _STALE_S = 0.5, 10
#: Readings take at most this share of the admin thread, however many sockets there are.
_MOST_EFFORT = 0.1


#: The real address, and its stand-in.
Peer = tuple[IPv4Address | IPv6Address, IPv4Address]


class _Socket(NamedTuple):
    peer: Peer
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
    #: What waited in our two sockets for the way onward, at both readings.
    unread_bytes: int


class Receivers:
    def __init__(self, splice: Splice) -> None:
        self._splice = splice
        self._sockets: dict[int, _Socket] = {}
        self._read_at_s = self._fresh_until_s = -float("inf")
        self._receptions: dict[Peer, Reception] = {}

    async def measure(self) -> dict[Peer, Reception]:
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
        with contextlib.suppress(OSError):  # A kernel may lack sock_diag.
            self._sockets = _dump(self._splice)
        effort_s = time.monotonic() - self._read_at_s
        self._fresh_until_s = self._read_at_s + max(_SPAN_S, effort_s / _MOST_EFFORT)


def _dump(splice: Splice) -> dict[int, _Socket]:
    # One instruction, which runs off the program's end for a socket with another port.
    ours = struct.pack("=BBH4xi", _SOURCE_CONDITION, 12, 16, splice.tables.leg_port)
    request = struct.pack(
        "=BBBxI48x", socket.AF_INET, socket.IPPROTO_TCP, 1 << (_INFO - 1), _RECEIVING_STATES
    )
    with netlink.Netlink(_NETLINK_SOCK_DIAG) as connection:
        request += netlink.attribute(_BYTECODE, ours)
        replies = connection.request(_BY_FAMILY, request, netlink.DUMP)
    sockets, legs, unsent_bytes = {}, {}, {}
    for reply in replies:
        leg, stand_in, cookie, unread_bytes = _SOCKET.unpack_from(reply)
        info = netlink.attributes(reply[_SOCKET.size :]).get(_INFO)
        if info and (real := splice.peer_of(IPv4Address(leg))):
            legs[cookie] = own = int.from_bytes(leg)
            rtt_us, received_bytes, unsent_bytes[own], least_rtt_us = _TCP_INFO.unpack_from(info)
            peer, base_rtt_us = (real[0], IPv4Address(stand_in)), min(least_rtt_us, real[1])
            sockets[cookie] = _Socket(peer, unread_bytes, rtt_us, received_bytes, base_rtt_us)
    # The addresses of a flow's two legs differ in the last bit.
    return {
        cookie: each._replace(
            unread_bytes=each.unread_bytes + unsent_bytes.get(legs[cookie] ^ 1, 0)
        )
        for cookie, each in sockets.items()
    }


def _compare(
    before: dict[int, _Socket], after: dict[int, _Socket], span_s: float
) -> dict[Peer, Reception]:
    by_peer = defaultdict(list)
    for cookie, now in after.items():
        earlier = before.get(cookie, now._replace(received_bytes=0, unread_bytes=0))
        if grown_bytes := now.received_bytes - earlier.received_bytes:
            unread_bytes = min(now.unread_bytes, earlier.unread_bytes)
            by_peer[now.peer].append((grown_bytes, now.base_rtt_us, now.rtt_us, unread_bytes))
    return {
        peer: Reception(8 * sum(row[0] for row in rows) / span_s, *max(rows)[1:])
        for peer, rows in by_peer.items()
    }
