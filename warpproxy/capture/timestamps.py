"""Rules that keep PAWS from dropping the reordered segments of --forward's connections.

PAWS takes a segment whose timestamp is older than the last one accepted for an old duplicate. That
hits an ACK that a later ACK has overtaken, and data that a retransmission has overtaken. So:

- The option is blanked in arriving ACKs that have SACK blocks and no data.
- From its first such ACK, a connection's clock ticks coarsely on the wire.

Both are needed: with blanking alone, each repair makes new losses. They rest on this, from
net/ipv4/tcp_input.c in Linux 6.1:

- PAWS checks only a segment that has the option. A blanked ACK still meets the checks of its
  numbers, and leaves `ts_recent` to plain ACKs and data. It took the slow path anyway.
- The echo of a coarse clock is set to zero, which the kernel takes for none. RTT samples then come
  from send times alone, and a needless resend shows by DSACK and F-RTO, and not by Eifel.

Here the clock is rounded up, so it never steps back. A connection that finds the set of coarse
ones full gets the first remedy only.

docs/timestamps.md has the reasons. The splice does the same for its flows, in eBPF.
"""

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address

from warpproxy.capture.prefixes import ranges_by_value
from warpproxy.config import Config

_CHAINS = ("in", "out", "sack", "auto", "blank", "echo", "strip_saddr", "strip_daddr")
#: A reload replaces their rules.
CHAINS = tuple(f"timestamps_{name}" for name in _CHAINS)
_FAMILIES = {4: "ip", 6: "ip6"}
_IP_HEADER_BYTES = {4: 20, 6: 40}
#: In words of four bytes. The least holds a timestamp and one SACK block.
_DATA_OFFSETS = range(10, 16)
_SYN = "tcp flags & (syn | ack) == syn"
_BLANK = "reset tcp option timestamp"
#: A power of two. RFC 7323 allows up to a second, and wants a tick for each 2 GB: 33 Gbit/s here.
TICK_MS = 512
#: A connection that has sent nothing for this long is past its tick, and has its own clock back.
_COARSE_S = 5
_BEFORE_NAT, _AFTER_NAT = -400, 900

Listener = tuple[IPv4Address | IPv6Address, int]


def needs_rules(config: Config) -> bool:
    return bool(config.forward) and not config.observe_only and _settings(config) != {"keep"}


def strips(config: Config) -> bool:
    return not config.observe_only and "strip" in _settings(config)


def coarse_set(version: int) -> str:
    """The connections with a coarse clock: the local address and port, then the peer's."""
    return f"coarse_clocks{version}"


def sets() -> str:
    return "\n".join(
        f"set {coarse_set(v)} {{ type ipv{v}_addr . inet_service . ipv{v}_addr . inet_service; "
        f"flags dynamic, timeout; timeout {_COARSE_S}s; size 65535; }}"
        for v in _FAMILIES
    )


def chains(config: Config, mark: int, listeners: Sequence[Listener]) -> str:
    """`listeners` are those of --forward. The sockets that dial are known by their `mark`."""
    rules: dict[str, list[str]] = {name: [] for name in _CHAINS}
    rules["in"].append(f"type filter hook input priority {_AFTER_NAT};")
    rules["out"].append(f"type filter hook output priority {_BEFORE_NAT};")
    # Whatever the settings, so that no clock steps back at a reload.
    found = [*_coarse_clocks()]
    if "auto" in _settings(config):
        found += _auto(config, mark, listeners)
    if "strip" in _settings(config):
        found += _strip(config, mark, listeners)
    for chain, rule in found:
        rules[chain].append(rule)
    return "\n".join(
        "\n".join([f"chain timestamps_{name} {{", *lines, "}"]) for name, lines in rules.items()
    )


def _coarse_clocks() -> Iterator[tuple[str, str]]:
    stamp = "tcp option timestamp"
    for version, ip in _FAMILIES.items():
        coarse = f"@{coarse_set(version)}"
        leaving = f"{ip} saddr . tcp sport . {ip} daddr . tcp dport"
        arriving = f"{ip} daddr . tcp dport . {ip} saddr . tcp sport"
        yield "blank", f"{stamp} exists add {coarse} {{ {arriving} }}"
        # Up, so that the clock does not step back.
        rounding = f"{stamp} tsval set {stamp} tsval | {TICK_MS - 1}"
        yield "out", f"{leaving} {coarse} update {coarse} {{ {leaving} }} {rounding}"
        yield "in", f"{arriving} {coarse} jump timestamps_echo"
        # A SYN cookie keeps the new connection's options in the low bits.
        yield "echo", f"{_SYN} delete {coarse} {{ {arriving} }}"
    # The echo of a coarse clock measures nothing. The kernel takes zero for no echo.
    yield "echo", f"{stamp} tsecr set 0"
    yield "blank", _BLANK


def _auto(config: Config, mark: int, listeners: Sequence[Listener]) -> Iterator[tuple[str, str]]:
    for match in _pure_sacks():
        yield "in", f"{match} iif != lo goto timestamps_sack"
    for match in (_dialling("socket", config, mark), *_to_listeners(listeners)):
        yield "sack", f"{match} goto timestamps_auto"
    for rule in _for_peers(config, "auto", "saddr", "goto timestamps_blank"):
        yield "auto", rule


def _strip(config: Config, mark: int, listeners: Sequence[Listener]) -> Iterator[tuple[str, str]]:
    for match in _to_listeners(listeners):
        yield "in", f"{_SYN} {match} goto timestamps_strip_saddr"
    yield "out", f"{_SYN} {_dialling('meta', config, mark)} goto timestamps_strip_daddr"
    for peer in ("saddr", "daddr"):
        for rule in _for_peers(config, "strip", peer, _BLANK):
            yield f"strip_{peer}", rule


def _dialling(holder: str, config: Config, mark: int) -> str:
    return f"{holder} mark & {config.capture.mark_mask:#x} == {mark:#x}"


def _settings(config: Config) -> set[str]:
    return {config.timestamps, *(path.timestamps or config.timestamps for path in config.path)}


def _pure_sacks() -> Iterator[str]:
    """A segment has no data if its length is that of its headers. Most fail the first test."""
    for version, ip_bytes in _IP_HEADER_BYTES.items():
        lengths = {ip_bytes + 4 * words: words for words in _DATA_OFFSETS}
        # The byte that holds the data offset: nftables 1.0.6 misplaces `tcp doff` in a key.
        sizes = ", ".join(f"{length} . {words << 4:#x}" for length, words in lengths.items())
        yield (
            f"meta length {min(lengths)}-{max(lengths)} meta nfproto ipv{version} "
            f"tcp flags & (fin | syn | rst | ack) == ack tcp option sack exists "
            f"meta length . @th,96,8 & 0xf0 {{ {sizes} }}"
        )


def _to_listeners(listeners: Sequence[Listener]) -> Iterator[str]:
    for version, ip in _FAMILIES.items():
        own = [(address, port) for address, port in listeners if address.version == version]
        if ports := {str(port) for address, port in own if address.is_unspecified}:
            yield f"meta nfproto ipv{version} tcp dport {{ {', '.join(sorted(ports))} }}"
        # By its bytes, which leaves out a scope.
        if ends := {f"{type(a)(a.packed)} . {port}" for a, port in own if not a.is_unspecified}:
            yield f"{ip} daddr . tcp dport {{ {', '.join(sorted(ends))} }}"


def _for_peers(config: Config, setting: str, peer: str, action: str) -> Iterator[str]:
    """Acts for the peers that have this setting, with one look-up for any number."""
    is_default = config.timestamps == setting
    for version, ip in _FAMILIES.items():
        exceptions = ranges_by_value(
            (path.network, (path.timestamps == setting) != is_default)
            for path in config.path
            if path.timestamps and path.network.version == version
        ).get(True)
        if exceptions:
            yield f"{ip} {peer} {{ {', '.join(exceptions)} }} {'return' if is_default else action}"
    if is_default:
        yield action
