"""Adds an iptables target to a chain, for kernels that are built without nftables' own `queue`.

libnftables cannot write such a rule, and only its socket may change a table that it owns. So the
rule is sent on that socket.
"""

import contextlib
import errno
import os
import socket
import struct
from pathlib import Path

from warpproxy.capture import netlink
from warpproxy.capture.netlink import NESTED, attribute

_NFTABLES = 10
_GET_TABLE, _NEW_RULE = _NFTABLES << 8 | 1, _NFTABLES << 8 | 6
_BATCH_BEGIN, _BATCH_END = 16, 17
_REQUEST, _ACK, _APPEND = 0x1, 0x4, 0x800
_INET = bytes([1, 0, 0, 0])
_TABLE_NAME, _TABLE_OWNER = 1, 7
_RULE_TABLE, _RULE_CHAIN, _RULE_EXPRESSIONS = 1, 2, 4
_LIST_ELEMENT, _EXPRESSION_NAME, _EXPRESSION_DATA = 1, 1, 2
_TARGET_NAME, _TARGET_REVISION, _TARGET_INFO = 1, 2, 3


def append_target(table: str, chain: str, name: str, revision: int, info: bytes) -> None:
    """Raises OSError."""
    target = (
        _text(_TARGET_NAME, name)
        + attribute(_TARGET_REVISION, revision.to_bytes(4))
        + attribute(_TARGET_INFO, info)
    )
    expression = _text(_EXPRESSION_NAME, "target") + attribute(NESTED | _EXPRESSION_DATA, target)
    rule = (
        _INET
        + _text(_RULE_TABLE, table)
        + _text(_RULE_CHAIN, chain)
        + attribute(NESTED | _RULE_EXPRESSIONS, attribute(NESTED | _LIST_ELEMENT, expression))
    )
    subsystem = struct.pack("!2xH", _NFTABLES)
    with _owner_of(table) as owner:
        owner.send(
            _message(_BATCH_BEGIN, 0, subsystem)
            + _message(_NEW_RULE, _ACK | netlink.CREATE | _APPEND, rule)
            + _message(_BATCH_END, 0, subsystem)
        )
        _, answer = next(netlink.messages(owner.recv(4096, socket.MSG_DONTWAIT)))
    if code := -struct.unpack_from("=i", answer)[0]:
        raise OSError(code, os.strerror(code))


def _text(kind: int, value: str) -> bytes:
    return attribute(kind, value.encode() + b"\0")


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("=IHH8x", 16 + len(body), kind, _REQUEST | flags) + body


def _owner_of(table: str) -> socket.socket:
    """A copy of the descriptor."""
    with contextlib.closing(netlink.Netlink(netlink.NETLINK_NETFILTER)) as connection:
        (reply,) = connection.request(_GET_TABLE, _INET + _text(_TABLE_NAME, table))
    port = int.from_bytes(netlink.attributes(reply[4:])[_TABLE_OWNER])
    # The columns are the protocol, the port and the inode.
    rows = map(str.split, Path("/proc/thread-self/net/netlink").read_text().splitlines())
    wanted = [str(netlink.NETLINK_NETFILTER), str(port)]
    links = {f"socket:[{row[-1]}]" for row in rows if row[1:3] == wanted}
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(entry) in links:
                return socket.socket(fileno=os.dup(int(entry.name)))
    raise OSError(errno.EBADF, "the table's socket is not in this process")
