"""Finds the host's forward rules that must see every packet of a flow, such as a rate limit.

A captured flow would escape them, so what they cover is left direct. This follows an established
TCP packet through the text of the ruleset. Where it cannot tell, it takes a rule to apply.
"""

import contextlib
import re
import subprocess
import sys
from collections.abc import Generator, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_network

from warpproxy.capture.host_facts import Hindrance
from warpproxy.capture.netlink import DUMP, NETLINK_NETFILTER, Netlink, attributes

_LISTER = (
    "import sys; from warpproxy.capture.nftables import Nftables; "
    "sys.stdout.buffer.write(Nftables().rules_as_text().encode())"
)
_LISTING_TIMEOUT_S = 60
_Network = IPv4Network | IPv6Network | None
_GET_CHAIN, _GET_GENERATION = 10 << 8 | 4, 10 << 8 | 16
_CHAIN_TABLE, _CHAIN_HOOK, _HOOK_NUMBER, _GENERATION_ID = 1, 4, 1, 1
_FORWARD, _POSTROUTING = 2, 4
_EVERYTHING: dict[str, _Network] = {
    "inet": None,
    "ip": IPv4Network((0, 0)),
    "ip6": IPv6Network((0, 0)),
}
_MOST_JUMPS = 16
_MOST_NAMED = 64
_FIX = "put it after `ct state established accept`, or set capture.ignore_forward_rules"

_REMARK = re.compile(r'\b(?:comment|prefix) "[^"]*"|\bcounter(?: packets \d+ bytes \d+| name \S+)?')
_LIST = r"(\{[^}]*\}|\S+)"
_PROTOCOL = re.compile(rf"\b(?:meta l4proto|ip protocol|ip6 nexthdr) (?!!=){_LIST}")
_OTHER_HEADER = re.compile(r"(?:^| )(?:udp|udplite|icmp|icmpv6|esp|ah|sctp|dccp) [a-z]")
_STATE = re.compile(rf"\bct state (?!!|vmap|&){_LIST}")
_HANDSHAKE_FLAGS = re.compile(r"tcp flags (?:& \([^)]*\) == |& \S+ == )?(?:syn|rst)\b(?!,| [|] )")
_ACCEPTS_ALL = re.compile(
    r"(?:meta l4proto tcp |ip protocol tcp )?"
    r"(?:(?:ct state (?:\{[^}]*established[^}]*\}|\S*established\S*) )?accept"
    r"|ct state vmap \{[^}]*established : accept[^}]*\})"
)
_PER_PACKET = re.compile(
    r"\b(?:limit|quota|queue|meter|numgen|dup|length|meta (?:time|hour|day|random|priority set)"
    r"|ct (?:original |reply )?(?:bytes|packets|avgpkt))(?: |$)|@(?:th|ih),"
    # What iptables added, and nftables cannot translate.
    r"|(?:xt match \"?|# ?)(?:string|u32|bpf|time|quota|connbytes|hashlimit|statistic)\b"
    r"|\b(?:NFQUEUE|TEE|CLASSIFY)\b"
)
_ACTS = re.compile(r"\b(?:accept|drop|reject|jump|goto|return|set|queue|dup|vmap|[A-Z]{3,})\b")
_JUMP = re.compile(r"\b(?:jump|goto) ([^\s,}]+)")
_ADDRESS = re.compile(r"\bip6? [sd]addr ([0-9a-f.:]+(?:/\d+)?)(?: |$)(?!\. )")
_INTERFACE = re.compile(r'\b([io])if(?:name)? "([^"*]+)"')


def generation() -> bytes:
    """Changes whenever any table does."""
    with contextlib.closing(Netlink(NETLINK_NETFILTER)) as connection:
        (reply,) = connection.request(_GET_GENERATION, bytes(4))
    return attributes(reply[4:])[_GENERATION_ID]


def read(lan: str) -> list[Hindrance]:
    """Blocks. Another process lists the rules, which may take longer than the lease lasts.

    Raises OSError, or subprocess.SubprocessError.
    """
    if not _are_present():
        return []
    command = [sys.executable, "-P", "-c", _LISTER]
    listed = subprocess.run(command, capture_output=True, check=True, timeout=_LISTING_TIMEOUT_S)
    return hindrances(listed.stdout.decode(errors="replace"), lan)


def _are_present() -> bool:
    """Whether other software has a chain on a forwarded packet's way. Quicker than a listing."""
    with contextlib.closing(Netlink(NETLINK_NETFILTER)) as connection:
        chains = [attributes(reply[4:]) for reply in connection.request(_GET_CHAIN, bytes(4), DUMP)]
    return any(
        int.from_bytes(attributes(chain[_CHAIN_HOOK])[_HOOK_NUMBER]) in (_FORWARD, _POSTROUTING)
        for chain in chains
        if _CHAIN_HOOK in chain and not chain[_CHAIN_TABLE].startswith(b"warpproxy_")
    )


def hindrances(listing: str, lan: str) -> list[Hindrance]:
    found: dict[_Network, Hindrance] = {}
    for (family, table), chains in foreign_tables(listing).items():
        for name, rules in chains.items():
            hook = re.match(r"type filter hook (forward|postrouting)\b", rules[0] if rules else "")
            if hook and family in _EVERYTHING:
                # Our own packets pass postrouting too, but have no incoming interface.
                walk = _Walk(chains, lan, needs_iif=hook[1] == "postrouting")
                for chain, rule, network in walk.through(name, _EVERYTHING[family]):
                    cause = f"`{rule[:160]}` in chain {chain} of table {table} must see each packet"
                    found.setdefault(network, Hindrance(cause, _FIX, network))
    if len(found) > _MOST_NAMED:
        found[None] = Hindrance(next(iter(found.values())).cause, _FIX)
    return [found[None]] if None in found else list(found.values())


def foreign_tables(listing: str) -> dict[tuple[str, str], dict[str, list[str]]]:
    """The lines of each chain, by the family and name of its table. Ours are left out."""
    tables: dict[tuple[str, str], dict[str, list[str]]] = {}
    chains: dict[str, list[str]] = {}
    rules: list[str] = []
    for line in listing.splitlines():
        if match := re.match(r"table (\S+) (\S+) \{", line):
            chains = {}
            if not match[2].startswith("warpproxy_"):
                tables[match[1], match[2]] = chains
        elif match := re.match(r"\tchain (\S+) \{", line):
            rules = chains[match[1]] = []
        elif not line.startswith("\t\t"):
            rules = []
        elif rule := " ".join(_REMARK.sub("", line).split()):
            rules.append(rule)
    return tables


class _Walk:
    def __init__(self, chains: dict[str, list[str]], lan: str, *, needs_iif: bool) -> None:
        self._chains = chains
        self._lan = lan
        self._needs_iif = needs_iif
        self._accepts_all: dict[tuple[str, _Network], bool] = {}

    def through(
        self, chain: str, network: _Network, depth: int = 0
    ) -> Generator[tuple[str, str, _Network], None, bool]:
        """Yields the rules that matter. Returns whether every such packet has been accepted."""
        if (chain, network) not in self._accepts_all and depth <= _MOST_JUMPS:
            self._accepts_all[chain, network] = False
            self._accepts_all[chain, network] = yield from self._rules(chain, network, depth)
        return self._accepts_all.get((chain, network), False)

    def _rules(
        self, chain: str, network: _Network, depth: int
    ) -> Generator[tuple[str, str, _Network], None, bool]:
        may_have_left = False
        for rule in self._chains.get(chain, ()):
            words = re.sub(r'(?<!match )(?<!target )"[^"]*"', '""', rule)
            if rule.startswith("type ") or self._cannot_match(rule, words):
                continue
            if _ACCEPTS_ALL.fullmatch(words):
                return not may_have_left
            covered = next(_networks(words), network)
            is_escaped = "iif" in words or depth > 0 or not self._needs_iif
            if is_escaped and _PER_PACKET.search(words) and _ACTS.search(words):
                yield chain, rule, covered
            for target in _JUMP.findall(words) if is_escaped else ():
                accepts_all = yield from self.through(target, covered, depth + 1)
                if accepts_all and _JUMP.fullmatch(words):
                    return not may_have_left
            may_have_left |= bool(re.search(r"\b(?:return|goto)\b", words))
        return False

    def _cannot_match(self, rule: str, words: str) -> bool:
        protocol, state = _PROTOCOL.search(words), _STATE.search(words)
        interfaces = dict(_INTERFACE.findall(rule))
        return bool(
            (protocol and not re.search(r"tcp|\b6\b|[@.]|vmap", protocol[1]))
            or (state and "established" not in state[1])
            or _OTHER_HEADER.search(_PROTOCOL.sub("", words).partition(" reject")[0])
            or _HANDSHAKE_FLAGS.search(words)
            or (len(interfaces) == 2 and self._lan not in interfaces.values())
        )


def _networks(words: str) -> Iterator[IPv4Network | IPv6Network]:
    for text in _ADDRESS.findall(words):
        with contextlib.suppress(ValueError):
            yield ip_network(text)
