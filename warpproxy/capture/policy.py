"""The rules that choose which SYNs to hold. A reload replaces these, and no others."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from warpproxy.capture.host_facts import HostFacts
from warpproxy.capture.nftables import NftablesError, shared_nftables
from warpproxy.capture.packet_log import Event
from warpproxy.capture.table import table_name
from warpproxy.config.capture import CaptureConfig, Selector

#: What must not depend on the proxy: link-local addresses, the clouds' instance services that lie
#: outside them (AWS over IPv6, Azure's wire server), and BGP.
DEFAULT_BYPASS = tuple(
    Selector.parse(text) for text in ("169.254.0.0/16", "fd00:ec2::254", "168.63.129.16", ":179")
)
SSH_PORT = 22
OVER_RATE = "over max_syns_per_s"

#: The ends of a SYN that a selector's network is compared with: those that are not this host.
_FAR_ENDS = {
    Event.ROUTED: ("saddr", "daddr"),
    Event.OUTBOUND: ("daddr",),
    Event.INBOUND: ("saddr",),
}


@dataclass(frozen=True)
class Policy:
    config: CaptureConfig
    #: The proxy's own listeners.
    own_ports: Collection[int] = ()
    host: HostFacts = field(default_factory=HostFacts)

    @property
    def directions(self) -> tuple[Event, ...]:
        return (Event.OUTBOUND, Event.INBOUND) if self.config.sidecar else (Event.ROUTED,)

    @property
    def chain_names(self) -> tuple[str, ...]:
        return tuple(f"{step}_{way}" for way in self.directions for step in ("policy", "limit"))

    def chains(self) -> Iterator[str]:
        """`policy_DIRECTION` returns, or goes on to `hold_DIRECTION`."""
        rate = self.config.max_syns_per_s
        for direction in self.directions:
            # warpproxy.gain fills this chain, and sends a SYN direct by accepting it there.
            yield f"chain holdout_{direction} {{\n}}"
            yield f"chain limit_{direction} {{"
            yield f"jump holdout_{direction}"
            yield f"limit rate {rate}/second burst {rate} packets goto hold_{direction}"
            yield f'counter comment "{OVER_RATE}"'
            yield "}"
            yield f"chain policy_{direction} {{"
            yield from self._rules(direction)
            yield "}"

    def _rules(self, direction: Event) -> Iterator[str]:
        config, ends = self.config, _FAR_ENDS[direction]
        yield from self._unfit_on_this_host(direction)
        if direction is Event.INBOUND:
            for port in sorted({*self.own_ports, *([SSH_PORT] if config.default_bypass else [])}):
                yield f"tcp dport {port} return"
        for selector in DEFAULT_BYPASS if config.default_bypass else ():
            for match in _matches(selector, ("saddr", "daddr")):
                yield f"{match} return"
        # `doctor` finds the entries that match nothing by these counters and comments.
        for selector in config.bypass:
            for match in _matches(selector, ends):
                yield f'{match} counter return comment "bypass {selector}"'
        for selector in config.accelerate:
            for match in _matches(selector, ends):
                yield f'{match} counter goto limit_{direction} comment "accelerate {selector}"'
        if not config.accelerate:
            yield f"goto limit_{direction}"

    def _unfit_on_this_host(self, direction: Event) -> Iterator[str]:
        host, lan = self.host, self.config.gateway
        for hindrance in host.hindrances:
            if hindrance.network is None:
                yield "return"
            else:
                for match in _matches(Selector(hindrance.network), ("saddr", "daddr")):
                    yield f"{match} return"
        # A sidecar cannot keep a client's port, so one that was chosen on purpose goes direct.
        if direction is Event.OUTBOUND:
            yield f"tcp sport != {host.ephemeral_ports[0]}-{host.ephemeral_ports[-1]} return"
        elif direction is Event.INBOUND:
            yield "tcp sport < 1024 return"
        elif host.lan_address:
            # With br_netfilter, what a bridge only switches passes the forward chain too.
            yield f'iifname "{lan}" oifname "{lan}" ether daddr != {host.lan_address} return'


def _matches(selector: Selector, ends: tuple[str, ...]) -> list[str]:
    ports = f"tcp dport {selector.port_range}" if selector.ports else ""
    if selector.network is None:
        return [ports]
    ip = "ip" if selector.network.version == 4 else "ip6"
    return [f"{ip} {end} {selector.network} {ports}" for end in ends]


def matched_entries(slot: int, policy: Policy) -> set[str]:
    """The comments of the entries that a SYN has matched in that slot's table, if it has them."""
    found = set()
    for direction in policy.directions:
        with contextlib.suppress(NftablesError):
            command = f"list chain {table_name(slot)} policy_{direction}"
            for rule in (entry.get("rule", {}) for entry in shared_nftables().listing(command)):
                if any(part.get("counter", {}).get("packets") for part in rule.get("expr", ())):
                    found.add(rule["comment"])
    return found
