"""What a router knows of its gateways, and which of them get which connections. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Self

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

MAX_GATEWAYS = 64
#: Calling a gateway lost resets its flows, so a few missed probes are not enough.
LOST_AFTER_S = 2.5


class Health(StrEnum):
    READY = "ready"
    #: The host answers, but its proxy is drained, hung or not running. It still routes.
    UNREADY = "unready"
    LOST = "lost"


@dataclass(frozen=True)
class Gateway:
    #: One for each IP version. Probes go to the first.
    addresses: tuple[Address, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        addresses = tuple(ip_address(word.strip()) for word in text.split(","))
        if len({address.version for address in addresses}) < len(addresses):
            raise ValueError(f"{text!r} names two gateways: give each its own --via")
        if "%" in text or any(address.is_link_local for address in addresses):
            raise ValueError(f"{text!r} is link-local: give an address from the link's subnet")
        return cls(addresses)

    def address(self, version: int) -> Address | None:
        return next((each for each in self.addresses if each.version == version), None)

    def __str__(self) -> str:
        return str(self.addresses[0])


@dataclass
class Watch:
    """One gateway's health, from its probes. `health` is None until they have settled it."""

    answered_s: float
    health: Health | None = None

    def on_probe(self, now_s: float, answer: Health | None) -> None:
        if answer is not None:
            self.answered_s, self.health = now_s, answer
        elif now_s - self.answered_s >= LOST_AFTER_S:
            self.health = Health.LOST


@dataclass(frozen=True)
class Choice:
    #: New connections are hashed over these.
    for_new: tuple[Gateway, ...]
    #: These keep the connections that they have.
    keeping: tuple[Gateway, ...]


def choose(health: Mapping[Gateway, Health]) -> Choice:
    """Never none. If all seem lost, the fault is as likely to be in the probes."""
    reachable = tuple(g for g in health if health[g] is not Health.LOST) or tuple(health)
    ready = tuple(g for g in health if health[g] is Health.READY)
    return Choice(for_new=ready or reachable, keeping=reachable)
