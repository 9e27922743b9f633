"""Which addresses are a gateway's own clients, by its routes or its bridge. Nothing is sent."""

import asyncio
import contextlib
import functools
import logging
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

from warpproxy.capture.netlink import NETLINK_ROUTE, Netlink, attribute, attributes
from warpproxy.capture.splice import Splice
from warpproxy.config import Config
from warpproxy.runtime import Component

log = logging.getLogger(__name__)

_GET_ROUTE = 26
_ROUTE_HEADER = struct.Struct("BB10x")
_DESTINATION, _DEVICE, _NEXT_HOP = 1, 4, 5
# Reserved for documentation, so that only a default route leads to them.
_FAR_AWAY = {4: ip_address("203.0.113.1"), 6: ip_address("2001:db8:ffff::1")}
_MOST_NAMED = 5
_REMEMBERED_PEERS = 1 << 15


def is_on_lan(address: IPv4Address | IPv6Address, lan: str, splice: Splice | None = None) -> bool:
    if splice and splice.is_behind_port(address):
        return True
    try:
        device = socket.if_nametoindex(lan).to_bytes(4, sys.byteorder)
        with contextlib.closing(Netlink(NETLINK_ROUTE)) as netlink:
            route = _route(netlink, address)
            if route.get(_DEVICE) != device:
                return False
            # On a gateway with one interface, everything leaves by it.
            has_one_arm = _route(netlink, _FAR_AWAY[address.version]).get(_DEVICE) == device
            return _NEXT_HOP not in route or not has_one_arm
    except OSError:
        return False


def client_test(lans: Sequence[str], splice: Splice | None = None) -> Callable[[str], bool]:
    """Whether an address is behind any of the LAN interfaces. It remembers its answers."""

    @functools.lru_cache(_REMEMBERED_PEERS)
    def is_client(address: str) -> bool:
        return any(is_on_lan(ip_address(address), lan, splice) for lan in lans)

    return is_client


def misplaced_limits(config: Config) -> str | None:
    """A warning, if some `max_rate` cannot do what it was most likely meant to."""
    lans = config.capture.gateway
    networks = [
        str(path.network)
        for path in config.path
        if path.max_rate
        and any(all(is_on_lan(path.network[end], lan) for end in (0, -1)) for lan in lans)
    ]
    if not networks:
        return None
    more = f" and {len(networks) - _MOST_NAMED} more" if len(networks) > _MOST_NAMED else ""
    return (
        f"max_rate for {', '.join(networks[:_MOST_NAMED])}{more} covers only clients on "
        f"{', '.join(lans)}: it limits what each of them downloads, and not their uploads; "
        "for those, add a [[group]] with lan and cap"
    )


def _route(netlink: Netlink, address: IPv4Address | IPv6Address) -> dict[int, bytes]:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    header = _ROUTE_HEADER.pack(family, address.max_prefixlen)
    try:
        [reply] = netlink.request(_GET_ROUTE, header + attribute(_DESTINATION, address.packed))
    except OSError:
        return {}
    return attributes(reply[_ROUTE_HEADER.size :])


class LimitCheck(Component):
    """Logs that warning at a start and at each reload."""

    async def start(self) -> None:
        await self.reload(self.runtime.config)

    async def reload(self, config: Config) -> None:
        if config.path and (warning := await asyncio.to_thread(misplaced_limits, config)):
            log.warning("%s", warning)
