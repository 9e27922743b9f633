"""Finds a gateway's legs in certain states, through sock_diag."""

import contextlib
import functools
import socket
import struct
from collections.abc import Iterator

from warpproxy.capture.netlink import DUMP, Netlink
from warpproxy.capture.routes import Routes
from warpproxy.capture.segments import FAMILIES, Ends

_NETLINK_SOCK_DIAG = 4
_BY_FAMILY = 20
_TIME_WAIT = 1 << 6
# ESTABLISHED, FIN_WAIT1, CLOSE_WAIT, LAST_ACK and CLOSING.
_SENDING = 1 << 1 | 1 << 4 | 1 << 8 | 1 << 9 | 1 << 11
_RETRANSMIT_TIMER = 1
# inet_diag_msg, as far as the local and remote ports and addresses.
_SOCKET = struct.Struct("!4xHH16s16s")


def foreign_time_waits(version: int) -> Iterator[Ends]:
    """Those whose local address is not this host's, as a packet that arrives for them has it."""
    with contextlib.closing(Routes()) as routes:
        is_local = functools.cache(routes.is_local)
        for reply in _dump(version, _TIME_WAIT):
            ends = _ends(version, reply)
            if not is_local(ends.source):
                yield ends.reversed()


def timing_out(version: int, timeouts: int) -> list[Ends]:
    """The sockets that have had this many timeouts in a row, as their own packets name them."""
    return [
        _ends(version, reply)
        for reply in _dump(version, _SENDING)
        if reply[3] >= timeouts and reply[2] == _RETRANSMIT_TIMER
    ]


def _dump(version: int, states: int) -> list[bytes]:
    request = struct.pack("=BB2xI48x", FAMILIES[version], socket.IPPROTO_TCP, states)
    with contextlib.closing(Netlink(_NETLINK_SOCK_DIAG)) as sockets:
        return sockets.request(_BY_FAMILY, request, DUMP)


def _ends(version: int, reply: bytes) -> Ends:
    size = 4 if version == 4 else 16
    local_port, remote_port, local, remote = _SOCKET.unpack_from(reply)
    return Ends(local[:size], local_port, remote[:size], remote_port)
