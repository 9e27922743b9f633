"""Finds the sockets in TIME_WAIT that a gateway's legs have left."""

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
# inet_diag_msg, as far as the local and remote ports and addresses.
_SOCKET = struct.Struct("!4xHH16s16s")


def foreign_time_waits(version: int) -> Iterator[Ends]:
    """Those whose local address is not this host's, as a packet that arrives for them has it."""
    request = struct.pack("=BB2xI48x", FAMILIES[version], socket.IPPROTO_TCP, _TIME_WAIT)
    size = 4 if version == 4 else 16
    with (
        contextlib.closing(Netlink(_NETLINK_SOCK_DIAG)) as sockets,
        contextlib.closing(Routes()) as routes,
    ):
        is_local = functools.cache(routes.is_local)
        for reply in sockets.request(_BY_FAMILY, request, DUMP):
            local_port, remote_port, local, remote = _SOCKET.unpack_from(reply)
            if not is_local(local[:size]):
                yield Ends(remote[:size], remote_port, local[:size], local_port)
