"""Turns longest-prefix matching into ranges that do not overlap, as a set in nftables needs."""

from collections.abc import Hashable, Iterable
from ipaddress import IPv4Network, IPv6Network
from typing import TypeVar

_Value = TypeVar("_Value", bound=Hashable)


def ranges_by_value(
    entries: Iterable[tuple[IPv4Network | IPv6Network, _Value]],
) -> dict[_Value, list[str]]:
    """For each value, the addresses whose longest prefix has it. All of one IP version."""
    nested = sorted(entries, key=lambda entry: (int(entry[0].network_address), entry[0].prefixlen))
    if not nested:
        return {}
    address = type(nested[0][0].network_address)
    ranges: dict[_Value, list[str]] = {}
    #: The end and the value of each prefix that holds `position`, the longest last.
    holding: list[tuple[int, _Value]] = []
    position = 0

    def advance(to: int) -> None:
        nonlocal position
        while holding and position < to:
            end, value = holding[-1]
            if position < (stop := min(end, to)):
                ranges.setdefault(value, []).append(f"{address(position)}-{address(stop - 1)}")
                position = stop
            if end <= to:
                holding.pop()
        position = to

    for network, value in nested:
        advance(int(network.network_address))
        holding.append((position + (1 << network.max_prefixlen - network.prefixlen), value))
    advance(1 << 128)
    return ranges
