"""This host's network interfaces: their addresses, and their error and drop counters."""

import socket
from dataclasses import dataclass
from pathlib import Path

MAX_INTERFACES = 64


@dataclass(frozen=True, slots=True)
class InterfaceCounters:
    device: str
    direction: str
    bytes: int
    packets: int
    errors: int
    drops: int


def is_own_address(address: str) -> bool:
    """The kernel picks an address as the source for itself only if it is this host's."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            socket.inet_pton(family, address)
            probe.connect((address, 9))  # chooses a route, and sends nothing
            return address.startswith("127.") or probe.getsockname()[0] == address
    except OSError:
        return False


def read_interfaces() -> list[InterfaceCounters]:
    # Unlike /sys/class/net, this file follows the process's network namespace.
    try:
        return parse_interfaces(Path("/proc/net/dev").read_text(errors="backslashreplace"))
    except OSError:
        return []


def parse_interfaces(text: str) -> list[InterfaceCounters]:
    """The first `MAX_INTERFACES` devices, which are the oldest, both directions of each."""
    counters = []
    for line in text.split("\n")[2 : 2 + MAX_INTERFACES]:
        device, _, rest = line.rpartition(":")
        columns = rest.split()
        if len(columns) == 16 and all(column.isdecimal() for column in columns):
            values = [int(column) for column in columns]
            counters.append(InterfaceCounters(device.strip(), "receive", *values[0:4]))
            counters.append(InterfaceCounters(device.strip(), "transmit", *values[8:12]))
    return counters
