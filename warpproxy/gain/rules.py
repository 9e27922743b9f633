"""The rules that draw the control group, and tell the meter each connection's group."""

from collections.abc import Collection, Iterator

from warpproxy.capture.packet_log import Event
from warpproxy.capture.policy import Policy
from warpproxy.capture.rules.text import LEGS
from warpproxy.capture.table import OwnedTable
from warpproxy.config import Config

#: On the connections that were held out.
HELD_OUT_LABEL = 95
_DRAWS = 10_000
_FIRST, _LAST = -2_000_000_000, 2_000_000_000
_HANDSHAKE = "tcp flags & syn == syn"


def tag(slot: int, *, is_proxied: bool) -> int:
    """The priority of a handshake's packet.

    Unlike a mark it cannot change a route. It names no class, and its low bits mean best effort.
    """
    return 0x7740_0000 | slot << 8 | (0x10 if is_proxied else 0x20)


class Rules:
    """Adds nothing to the table until there is a holdout."""

    def __init__(self, table: OwnedTable) -> None:
        self._table = table
        self._installed: dict[str, list[str]] = {}

    def apply(self, config: Config, bypassed: Collection[str]) -> None:
        """In one transaction. Raises NftablesError."""
        if not config.gain.holdout and not self._installed:
            return
        chains = dict(self._chains(config, bypassed))
        if chains != self._installed:
            text = (
                f"chain {name} {{\n" + "\n".join([*rules, "}"]) for name, rules in chains.items()
            )
            self._table.define("\n".join(text), replacing=tuple(self._installed))
            self._installed = chains

    def _chains(self, config: Config, bypassed: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        lan, share = config.capture.gateway, round(config.gain.holdout * _DRAWS / 100)
        direct, proxied = self._tagging(is_proxied=False), self._tagging(is_proxied=True)
        legs = self._table.marks.is_kind(*LEGS)
        draw, ours, answers = [], [], []
        if share == _DRAWS:
            draw = ["accept"]
        elif share:
            held_out = f"numgen random mod {_DRAWS} < {share}"
            draw = [f"{held_out} ct label set {HELD_OUT_LABEL} {direct} accept"]
            ours = [f"{_HANDSHAKE} {legs} {proxied}"]
            # The SYN of an inbound connection never leaves, and an encrypted one leaves unseen.
            answer = f"tcp flags & (syn | ack) == syn | ack ct label {HELD_OUT_LABEL} {direct}"
            answers = [f'{side} "{lan}" {answer}' for side in ("iifname", "oifname")]
            answers = answers if lan else [answer]
        for direction in Policy(config.capture).directions:
            yield f"holdout_{direction}", [*_bypassing(direction, lan, bypassed), *draw]
        yield "gain_ours", [f"type filter hook output priority {_FIRST};", *ours]
        yield "gain_answers", [f"type filter hook postrouting priority {_LAST};", *answers]

    def _tagging(self, *, is_proxied: bool) -> str:
        major, minor = divmod(tag(self._table.slot, is_proxied=is_proxied), 1 << 16)
        return f"meta priority set {major:x}:{minor:x}"


def _bypassing(direction: Event, lan: str | None, networks: Collection[str]) -> Iterator[str]:
    far_ends = {
        Event.OUTBOUND: [("", "daddr")],
        Event.INBOUND: [("", "saddr")],
        Event.ROUTED: [(f'iifname "{lan}"', "daddr"), (f'iifname != "{lan}"', "saddr")],
    }
    for family in ("ip", "ip6"):
        listed = ", ".join(sorted(each for each in networks if (":" in each) == (family == "ip6")))
        for way, end in far_ends[direction] if listed else ():
            yield f"{way} {family} {end} {{ {listed} }} accept"
