"""How `drain` and `doctor` reach the proxies that capture in their network namespace.

The socket is abstract, so it belongs to the namespace as the filters do. Anyone may bind such a
name, so a proxy is believed only if it runs as the user that its filter names.
"""

import secrets
import socket
from typing import Any

from warpproxy import control_socket
from warpproxy.capture import filters
from warpproxy.capture.filters import Owner
from warpproxy.capture.links import LOOPBACK_INDEX
from warpproxy.capture.netlink import NETLINK_ROUTE, Netlink
from warpproxy.credentials import peer_of

_PREFIX = "warpproxy/capture/"


def listen() -> socket.socket:
    """Under a name that nobody can have taken beforehand."""
    return control_socket.listen(_PREFIX + secrets.token_hex(8))


def token_of(listener: socket.socket) -> str:
    return str(listener.getsockname().decode().removeprefix(f"\0{_PREFIX}"))


def is_running(owner: Owner) -> bool:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.setblocking(False)
        try:
            sock.connect(f"\0{_PREFIX}{owner.token}")
        except BlockingIOError:
            return True  # It hangs.
        except ConnectionRefusedError:
            return False
        return peer_of(sock).uid in (0, owner.uid)


def running_proxies() -> list[Owner]:
    with Netlink(NETLINK_ROUTE) as netlink:
        found = {each.owner for each in filters.filters_on(netlink, LOOPBACK_INDEX) if each.owner}
    return sorted(filter(is_running, found), key=lambda owner: owner.instance)


def ask(owner: Owner, word: str) -> dict[str, Any] | None:
    """The proxy's state after the request, or None if it has gone or does not know the word."""
    return control_socket.ask(_PREFIX + owner.token, word, lambda peer: peer.uid in (0, owner.uid))
