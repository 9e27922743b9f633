"""Devices whose packets a process reads and writes, one wire-sized packet at a time."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from warpbench.errors import BenchError
from warpbench.links.link import End
from warpbench.namespaces import Namespace, veth_command

ETHERNET_HEADER_BYTES = 14

_TUN = "/dev/net/tun"
_TUNSETIFF = 0x400454CA
_IFF_TUN_NO_PI = 0x1001
_SIOCETHTOOL = 0x8946
_ETHTOOL_SWITCHES = {"tx-checksum": 0x17, "tso": 0x1F, "gso": 0x24, "gro": 0x2C}
_ETH_P_ALL = 3
_SOL_PACKET = 263
_PACKET_STATISTICS = 6
# Room for a whole window sent at once. An overflow would be a loss that no scenario asked for.
_QUEUE_PACKETS = 30_000


@dataclass(frozen=True)
class Device:
    descriptor: int
    header_bytes: int
    overflowed_packets: Callable[[], int]


def open_device(end: End, resources: ExitStack) -> Device:
    """TUN where this user may open it, and otherwise a veth pair, which costs more CPU."""
    try:
        with end.namespace.entered():
            descriptor = os.open(_TUN, os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        return _open_veth(end, resources)
    resources.callback(os.close, descriptor)
    try:
        request = struct.pack("16sH22x", end.device.encode(), _IFF_TUN_NO_PI)
        fcntl.ioctl(descriptor, _TUNSETIFF, request)
    except OSError as error:
        raise BenchError(f"cannot make the TUN device {end.device}: {error.strerror}") from None
    end.bring_up(f"txqueuelen {_QUEUE_PACKETS}")
    return Device(descriptor, 0, lambda: _transmit_drops(end))


def bring_up_as_wire(end: End) -> None:
    """Makes a veth act as a TUN device does: no 64 KB packets, and no round trip for ARP."""
    with end.namespace.socket(kind=socket.SOCK_DGRAM) as handle:
        for command in _ETHTOOL_SWITCHES.values():
            off = ctypes.create_string_buffer(struct.pack("II", command, 0))
            request = struct.pack("16sP16x", end.device.encode(), ctypes.addressof(off))
            fcntl.ioctl(handle, _SIOCETHTOOL, request)
    # Without ARP a device sends to its own address, so both ends are given the same one.
    end.bring_up("address 02:00:00:00:00:01 arp off")


def _open_veth(end: End, resources: ExitStack) -> Device:
    wire = resources.enter_context(Namespace())
    with suppress(BenchError):  # a kernel without IPv6 is quiet already
        wire.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
    wire.ip(
        veth_command("wire", end.namespace, end.device),
        f"link set wire mtu {end.mtu_bytes} arp off up",
    )
    bring_up_as_wire(end)
    wire.wait_for_devices()
    tap = resources.enter_context(wire.socket(socket.AF_PACKET, socket.SOCK_RAW))
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _QUEUE_PACKETS * 2048)
    tap.setblocking(False)
    tap.bind(("wire", _ETH_P_ALL))

    def overflowed_packets() -> int:
        return int(struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1])

    return Device(tap.fileno(), ETHERNET_HEADER_BYTES, overflowed_packets)


def _transmit_drops(end: End) -> int:
    with end.namespace.entered():
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    rows = (line.partition(":") for line in lines)
    return sum(int(values.split()[11]) for name, _, values in rows if name.strip() == end.device)
