"""A TUN device with a route to it. The kernel removes both when the process dies."""

import contextlib
import fcntl
import os
import socket
import struct
from ipaddress import IPv4Network

from warpproxy.capture import netlink

_TUNSETIFF, _SIOCGIFMTU = 0x400454CA, 0x8921
_TUN_WITHOUT_HEADER = 0x1001
_NEW_LINK, _NEW_ROUTE = 16, 24
_UP, _LINK_QUEUE_LENGTH = 1, 13
_MAIN_TABLE, _STATIC, _LINK_SCOPE, _UNICAST = 254, 4, 253, 1
_ROUTE_DESTINATION, _ROUTE_OIF = 1, 4
_QUEUE_PACKETS = 8192
#: What tunnels cross has at least IPv6's least, and is taken to have at most Ethernet's.
_PLAUSIBLE_MTUS = range(1280, 1501)


def open_device(name: str, network: IPv4Network) -> int:
    """Returns its descriptor. Raises OSError."""
    with contextlib.ExitStack() as stack:
        descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC)
        stack.callback(os.close, descriptor)
        fcntl.ioctl(
            descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER)
        )
        index = socket.if_nametoindex(name)
        link = struct.pack("=4xiII", index, _UP, _UP) + _number(_LINK_QUEUE_LENGTH, _QUEUE_PACKETS)
        route = struct.pack(
            "=BB2x4B4x",
            *(socket.AF_INET, network.prefixlen, _MAIN_TABLE, _STATIC, _LINK_SCOPE, _UNICAST),
        )
        route += netlink.attribute(_ROUTE_DESTINATION, network.network_address.packed)
        with contextlib.closing(netlink.Netlink(netlink.NETLINK_ROUTE)) as connection:
            connection.request(_NEW_LINK, link)
            connection.request(_NEW_ROUTE, route + _number(_ROUTE_OIF, index), netlink.CREATE)
        stack.pop_all()
    return descriptor


def smallest_mtu() -> int:
    mtus = [_PLAUSIBLE_MTUS[-1]]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(handle, _SIOCGIFMTU, struct.pack("16s24x", name.encode()))
                mtus += struct.unpack_from("=16xi", answer)
    return min(mtu for mtu in mtus if mtu in _PLAUSIBLE_MTUS)


def _number(kind: int, value: int) -> bytes:
    return netlink.attribute(kind, struct.pack("=I", value))
