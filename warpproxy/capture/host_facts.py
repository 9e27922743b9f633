"""What capture must know of its network namespace, and must notice when it changes."""

import contextlib
import fcntl
import socket
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from warpproxy.config.capture import CaptureConfig

#: With fewer ephemeral ports than this, an application would miss those that our dials take.
FEWEST_EPHEMERAL_PORTS = 4096

_GET_HARDWARE_ADDRESS = 0x8927
_ETHERNET = 1


@dataclass(frozen=True)
class Hindrance:
    """Why connections that have an end in `network` are left direct. None stands for all."""

    cause: str
    fix: str
    network: IPv4Network | IPv6Network | None = None
    #: What `doctor` files it under.
    topic: str = "forward"

    def __str__(self) -> str:
        which = f"connections of {self.network}" if self.network else "all connections"
        return f"{which} go direct, for {self.cause}"


@dataclass(frozen=True)
class HostFacts:
    hindrances: tuple[Hindrance, ...] = ()
    ephemeral_ports: range = range(32768, 61000)
    #: The LAN interface's own, if it is an Ethernet.
    lan_address: str | None = None
    #: How many handshakes a listener can have under way before it drops SYNs or sends cookies.
    listener_room: int = 4096


def sysctl(path: str) -> list[int]:
    """The numbers in /proc/sys/PATH. Empty if there is no such setting here."""
    try:
        return [int(word) for word in Path("/proc/sys", path).read_text().split()]
    except (FileNotFoundError, PermissionError):
        return []


def read(config: CaptureConfig, in_rules: Sequence[Hindrance] = ()) -> HostFacts:
    """Raises OSError if there is no descriptor to spare."""
    first, last = sysctl("net/ipv4/ip_local_port_range") or (32768, 60999)
    ports = range(first, last + 1)
    cookies = sysctl("net/ipv4/tcp_syncookies")
    room = sysctl("net/core/somaxconn") or [4096]
    if not any(cookies):
        room += (3 * most // 4 for most in sysctl("net/ipv4/tcp_max_syn_backlog"))
    return HostFacts(
        hindrances=(*_in_settings(config, ports, cookies == [2]), *in_rules),
        ephemeral_ports=ports,
        lan_address=hardware_address(config.gateway) if config.gateway else None,
        listener_room=max(min(room), 1),
    )


def _in_settings(config: CaptureConfig, ports: range, only_cookies: bool) -> Iterator[Hindrance]:
    if only_cookies:
        yield Hindrance(
            "SYN cookies are always on, and leave no half-open socket for the rules to find",
            "sysctl -w net.ipv4.tcp_syncookies=1",
            topic="SYN cookies",
        )
    if config.sidecar and len(ports) < FEWEST_EPHEMERAL_PORTS:
        yield Hindrance(
            f"there are only {len(ports)} ephemeral ports, and a captured connection takes two",
            "sysctl -w net.ipv4.ip_local_port_range='32768 60999'",
            topic="ports",
        )


def hardware_address(interface: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
        answer = fcntl.ioctl(sock, _GET_HARDWARE_ADDRESS, interface.encode().ljust(40, b"\0"))
        kind, address = struct.unpack_from("=16xH6s", answer)
        if kind == _ETHERNET:
            return str(address.hex(":"))
    return None
