"""The network interfaces' own counters, which tell a bad link from a busy one."""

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
