"""Registrations that dead proxies left behind. Only kernels before 6.4 keep any."""

import contextlib
import errno
import os
import re
import secrets
import socket
from pathlib import Path

from warpproxy.congestion.kernel import libbpf

AVAILABLE = Path("/proc/sys/net/ipv4/tcp_available_congestion_control")
# Six digits name the network namespace, and four the proxy.
_NAME = re.compile(rb"warp_[0-9a-f]{10}")


def _namespace_prefix() -> bytes:
    return b"warp_%06x" % (os.stat("/proc/thread-self/ns/net").st_ino & 0xFFFFFF)


def _bind(name: bytes) -> socket.socket | None:
    """An abstract socket lives as long as its process, and is seen in its namespace alone."""
    witness = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        witness.bind(b"\0warpproxy/" + name)
    except OSError as error:
        witness.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return witness


def claim_name() -> tuple[bytes, socket.socket]:
    """A name for the algorithm, and the socket that shows its owner to be alive."""
    taken = registered_names()
    while True:
        name = _namespace_prefix() + secrets.token_hex(2).encode()
        if name not in taken and (witness := _bind(name)):
            return name, witness


def registered_names() -> list[bytes]:
    try:
        return _NAME.findall(AVAILABLE.read_bytes())
    except OSError:
        return []


def stale_names() -> list[bytes]:
    """Of this network namespace. Whether a proxy in another one lives cannot be seen from here."""
    stale = []
    for name in registered_names():
        if name.startswith(_namespace_prefix()) and (witness := _bind(name)):
            witness.close()
            stale.append(name)
    return stale


def remove_stale() -> list[str]:
    """Unregister them, and name those that went. Without CAP_SYS_ADMIN none does."""
    stale, removed = stale_names(), []
    if not stale:
        return []
    with contextlib.suppress(PermissionError):
        for map_id, value in libbpf.struct_ops_values().items():
            for name in (name for name in stale if name in value):
                with contextlib.suppress(OSError):
                    libbpf.unregister_struct_ops(map_id)
                    removed.append(name.decode())
    return removed
