"""The nftables rules that show a pair its packets.

What leaves is only copied, and so is what arrives unless its link loses or reorders packets. So a
proxy that dies or hangs has no packet of a clean link in its hands.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from warpproxy.config.pair_keys import PairKey
from warpproxy.packets.greeting import GREETING_BYTES, key_id
from warpproxy.packets.queues import Role
from warpproxy.packets.site import IpNetwork, collapsed
from warpproxy.packets.table import (
    AFTER_FIREWALL,
    IP_KEYWORDS,
    PacketTable,
    chain,
    dynamic_set,
    leased,
    queue_chain,
)

#: After reassembly, and before any other table sees the packet.
_BEFORE_RAW = -350
_UDP_OR_ESP = "meta l4proto { 17, 50 }"
#: IPS_HELPER, for which nft has no name. Its `ct helper` is that of a flow's master.
_HAS_HELPER = 0x2000
#: H.323 and SIP.
_SIGNALLING_PORTS = "{ 1719, 5060 }"
#: Larger than any packet that a pair follows, so probably many datagrams in one buffer.
_MERGED = "meta l4proto 17 meta length > 1500"
#: A second, for one address and port and for all. Junk at the port so cannot overload the thread.
_MESSAGE_LIMITS, _GREETING_LIMITS, _STRANGER_LIMIT = (20_000, 60_000), (20, 2000), 20
_SAMPLE_LIMIT = 1000
_SET_SIZE = 4096


class Way(NamedTuple):
    """How a partner's packets come."""

    is_impaired: bool
    interface: int
    version: int


def fixed_rules(
    table: PacketTable, port: int, door: int, is_on: str, is_paired: str
) -> Iterator[str]:
    """`is_on` and `is_paired` are matches. The other functions fill in the empty chains."""
    for name in ("pair_keys", "pair_helped", "pair_from_sites", "pair_to_sites"):
        yield chain(name, [])
    yield from _limited("pair_message", *_MESSAGE_LIMITS)
    yield from _limited("pair_greeting", *_GREETING_LIMITS)
    yield chain(
        "pair_port",
        [
            f"@th,72,24 {door:#x} goto pair_message",
            f"udp length {8 + GREETING_BYTES} jump pair_keys",
            f"{_limit(_STRANGER_LIMIT)} goto {queue_chain(Role.PAIR_CHANNEL)}",
        ],
    )
    yield from _watching(table, "pair_watch_in", Role.PAIR_IN, "saddr")
    yield from _watching(table, "pair_watch_out", Role.PAIR_OUT, "daddr")
    exempt = [f"udp sport {port} accept", f"udp dport {port} accept", "jump bypass"]
    yield chain(
        "pair_arriving",
        [
            *exempt,
            *_if_leased(Role.PAIR_IN, "saddr", queue_chain(Role.PAIR_IN)),
            *_if_leased(Role.PAIR_ELSEWHERE, "saddr", "pair_watch_in"),
            "jump pair_from_sites",
            f"{_limit(_SAMPLE_LIMIT)} {table.sampling(Role.PAIR_ELSEWHERE)}",
        ],
    )
    yield chain(
        "pair_leaving",
        [
            *exempt,
            "jump pair_helped",
            *_if_leased(Role.PAIR_ELSEWHERE, "daddr", "pair_watch_out"),
            "jump pair_to_sites",
        ],
    )
    yield chain(
        "pair_in",
        [
            f"udp dport {port} {is_on} fib daddr type local goto pair_port",
            # What IPsec has decrypted, or has yet to encrypt, crosses the link as ESP.
            f"{_UDP_OR_ESP} {is_paired} iif != lo meta ipsec missing goto pair_arriving",
        ],
        f"prerouting priority {_BEFORE_RAW}",
    )
    yield chain(
        "pair_out",
        [f"{_UDP_OR_ESP} {is_paired} rt ipsec missing goto pair_leaving"],
        f"postrouting priority {AFTER_FIREWALL}",
    )


def key_chain(keys: Sequence[PairKey]) -> str:
    ids = ", ".join(f"0x{key_id(key).hex()}" for key in keys)
    return chain("pair_keys", [f"@th,72,32 {{ {ids} }} goto pair_greeting"])


def helper_chain() -> str:
    """Under a NAT, conntrack's helpers rewrite payloads after our last hook, so our copy is wrong.

    These rules would turn conntrack on, so they are only for a host that already uses it.
    """
    helped = [
        f"ct status & {_HAS_HELPER:#x} != 0",
        # Signalling that a helper has expected inherits it with no mark. A call's audio does not.
        *(f"ct status expected udp {end} {_SIGNALLING_PORTS}" for end in ("sport", "dport")),
    ]
    return chain("pair_helped", [f"ct status snat,dnat {match} accept" for match in helped])


def site_chains(networks: Mapping[Way, list[IpNetwork]]) -> str:
    """A flow that takes another interface than its partner, such as a VPN's, is left alone."""
    arriving, leaving = [], []
    for (is_impaired, interface, version), found in sorted(networks.items(), reverse=True):
        ip, listed = IP_KEYWORDS[version], ", ".join(map(str, collapsed(found)))
        target = queue_chain(Role.PAIR_IN) if is_impaired else "pair_watch_in"
        arriving.append(f"iif {interface} {ip} saddr {{ {listed} }} goto {target}")
        leaving.append(f"oif {interface} {ip} daddr {{ {listed} }} goto pair_watch_out")
    return f"{chain('pair_from_sites', arriving)}\n{chain('pair_to_sites', leaving)}"


def _limit(per_second: int, over: str = "") -> str:
    return f"limit rate {over}{per_second}/second burst {max(per_second // 10, 20)} packets"


def _if_leased(role: Role, end: str, target: str) -> Iterator[str]:
    for version, ip in IP_KEYWORDS.items():
        yield f"{ip} {end} {leased(role, version)} goto {target}"


def _limited(name: str, for_each: int, for_all: int) -> Iterator[str]:
    """What is over a limit goes on to our socket, which drops it."""
    rules = []
    for version, ip in IP_KEYWORDS.items():
        yield dynamic_set(f"@{name}{version}", version, 2, _SET_SIZE, ports=1)
        sender = f"{ip} saddr . udp sport"
        rules.append(f"update @{name}{version} {{ {sender} {_limit(for_each, 'over ')} }} accept")
    yield chain(
        name, [*rules, f"{_limit(for_all)} goto {queue_chain(Role.PAIR_CHANNEL)}", "accept"]
    )


def _watching(table: PacketTable, name: str, role: Role, end: str) -> Iterator[str]:
    """Only a queue takes merged datagrams apart. Their whole flow is queued, to keep its order.

    A flow's first packet is not: some kernels drop the parts if conntrack has yet to confirm it.
    """
    rules = []
    for version, ip in IP_KEYWORDS.items():
        known, merged = f"{name}_known{version}", f"{name}_merged{version}"
        flow = f"{ip} {end} . udp sport . udp dport"
        for each in (known, merged):
            yield dynamic_set(f"@{each}", version, 10, _SET_SIZE, ports=2)
        rules += [
            f"{_MERGED} {flow} @{known} update @{merged} {{ {flow} }}",
            f"update @{known} {{ {flow} }} {flow} @{merged} goto {queue_chain(role)}",
        ]
    yield chain(name, [*rules, f"{table.sampling(role)} accept"])
