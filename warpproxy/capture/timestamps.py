"""Rules that strip the TCP timestamp option from the SYNs of the proxy's own connections.

With timestamps, a sender drops every ACK that arrives out of order as an old duplicate (PAWS),
SACK blocks and all, and then resends what had arrived. One SYN without the option turns them off
for that connection, both ways.
"""

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address

from warpproxy.capture.marks import Kind, mark
from warpproxy.config import Config

#: Without timestamps a port cannot be used again during TIME_WAIT, which lasts 60 s. Under `auto`
#: a peer's connections beyond this rate keep theirs, so at most 7,000 ports are tied up for it.
STRIPS_PER_S = 100
STRIP_BURST = 1000
#: How long `auto` keeps timestamps for a peer whose path has proved fast and clear.
FAST_PEER_S = 600

#: The chains that hold rules. A reload replaces them.
CHAINS = tuple(
    f"timestamps_{name}"
    for name in ("in", "out", "listeners", "saddr", "daddr", "auto_saddr", "auto_daddr")
)
_FAMILIES = ((4, "ip"), (6, "ip6"))
_SYN = "tcp flags & (syn | ack) == syn"
_STRIP = "reset tcp option timestamp"

Listener = tuple[IPv4Address | IPv6Address, int]


def strips_anything(config: Config) -> bool:
    settings = {config.timestamps, *(path.timestamps for path in config.path)}
    return not config.observe_only and bool(settings & {"auto", "strip"})


def sets() -> str:
    return "\n".join(
        f"set fast_peers{version} {{ type ipv{version}_addr; flags timeout; size 4096; "
        f"timeout {FAST_PEER_S}s; }}\n"
        f"set strip_budget{version} {{ type ipv{version}_addr; flags dynamic, timeout; "
        f"size 16384; timeout {STRIP_BURST // STRIPS_PER_S}s; }}"
        for version, _ in _FAMILIES
    )


def chains(config: Config, slot: int, listeners: Sequence[Listener]) -> str:
    """`listeners` are those of --forward. The transparent modes' SYNs are known by their marks."""
    return "\n".join(_chains(config, slot, listeners))


def _chains(config: Config, slot: int, listeners: Sequence[Listener]) -> Iterator[str]:
    for peer in ("saddr", "daddr"):
        yield f"chain timestamps_auto_{peer} {{"
        if peer == "daddr":
            yield "oif lo return"
        else:
            yield f"iif lo meta mark != {mark(slot, Kind.ADMITTED_REMOTE):#x} return"
        for version, ip in _FAMILIES:
            yield f"{ip} {peer} @fast_peers{version} return"
            yield (
                f"update @strip_budget{version} {{ {ip} {peer} "
                f"limit rate {STRIPS_PER_S}/second burst {STRIP_BURST} packets }} {_STRIP}"
            )
        yield "}"
        yield f"chain timestamps_{peer} {{"
        yield from _choose_by_peer(config, peer)
        yield "}"

    yield "chain timestamps_out { type filter hook output priority 900;"
    for kind in (Kind.FORWARD_LEG, Kind.SERVER_LEG):
        yield f"meta mark {mark(slot, kind):#x} {_SYN} goto timestamps_daddr"
    yield "}"

    yield "chain timestamps_in { type filter hook input priority 900;"
    yield f"{_SYN} goto timestamps_listeners"
    yield "}"

    yield "chain timestamps_listeners {"
    for kind in (Kind.ADMITTED_REMOTE, Kind.ADMITTED_LOCAL):
        yield f"meta mark {mark(slot, kind):#x} goto timestamps_saddr"
    for address, port in listeners:
        if address.is_unspecified:
            local = f"meta nfproto ipv{address.version}"
        else:
            # By its bytes, which leaves out a scope.
            local = f"{dict(_FAMILIES)[address.version]} daddr {type(address)(address.packed)}"
        yield f"{local} tcp dport {port} goto timestamps_saddr"
    yield "}"


def _choose_by_peer(config: Config, peer: str) -> Iterator[str]:
    actions = {
        "keep": "return",
        "strip": f"{_STRIP} return",
        "auto": f"goto timestamps_auto_{peer}",
    }
    if any(path.timestamps for path in config.path):
        for path in sorted(config.path, key=lambda path: -path.network.prefixlen):
            ip = dict(_FAMILIES)[path.network.version]
            yield f"{ip} {peer} {path.network} {actions[path.timestamps or config.timestamps]}"
    yield actions[config.timestamps]
