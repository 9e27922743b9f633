"""A router's routes, rules and nftables table, set through `ip` and `nft`.

A multipath route picks the gateway for a connection's first packet. After that the connection is
pinned: conntrack remembers which gateway its packets come from, and its packets the other way go
back through that one. So the two routers need not agree, and changing the route moves no flow.

All state is in the kernel, so traffic goes on without this process, and a restart changes nothing.
"""

import json
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ipaddress import ip_address, ip_network
from itertools import count
from typing import Any

from warpproxy.ecmp.gateways import Choice, Gateway, Network
from warpproxy.errors import WarpproxyError

#: Of the packet mark and the conntrack mark. It holds a gateway's pin, from 1 up.
PIN_MASK = 0xFF
#: Holds the multipath routes. The table of each pin follows it.
FIRST_TABLE = 948000
#: Tags our routes and rules.
PROTOCOL = 147
NFT_TABLE = "inet warpproxy_ecmp"
_PIN_PRIORITY, _NARROWER_PRIORITY, _HASH_PRIORITY = 32000, 32001, 32002
_VERSIONS = (4, 6)


class Router:
    def __init__(self, networks: Sequence[Network], gateways: Sequence[Gateway]) -> None:
        self._networks = networks
        self._versions = sorted({network.version for network in networks})
        for gateway in gateways:
            _check_on_link(gateway)
        self._pins = _assign_pins(gateways)
        self._macs: dict[Gateway, str] = {}
        self._loaded_macs: dict[Gateway, str] | None = None

    def apply(self, choice: Choice) -> None:
        """Safe to repeat, which also puts back what a network manager has removed."""
        self._learn_macs()
        if self._macs != self._loaded_macs or not _has_nft_table():
            _run("nft", "-f", "-", stdin=self._ruleset())
            self._loaded_macs = dict(self._macs)
        problems = []
        for version in _VERSIONS:
            used = version in self._versions
            try:
                _set_routes(version, dict(self._routes(version, choice)) if used else {})
                _set_rules(version, set(self._rules(version)) if used else set())
            except WarpproxyError as error:
                problems.append(error)
        if problems:
            raise problems[0]

    def _learn_macs(self) -> None:
        neighbours = {
            ip_address(entry["dst"]): entry["lladdr"]
            for entry in _ip("neighbour", "show")
            if "lladdr" in entry
        }
        for gateway in self._pins:
            if mac := neighbours.get(gateway.addresses[0]):
                self._macs[gateway] = mac

    def _routes(self, version: int, choice: Choice) -> Iterator[tuple[tuple[int, Network], str]]:
        hops = " ".join(f"nexthop via {gateway.address(version)}" for gateway in choice.for_new)
        for network in self._networks:
            if network.version == version:
                yield (FIRST_TABLE, network), hops
        for gateway in choice.keeping:
            table = FIRST_TABLE + self._pins[gateway]
            yield (table, _everything(version)), f"via {gateway.address(version)}"

    def _rules(self, version: int) -> Iterator[str]:
        for pin in self._pins.values():
            yield _rule(_PIN_PRIORITY, _everything(version), FIRST_TABLE + pin, pin=pin)
        for network in self._networks:
            if network.version == version:
                # The router's own narrower routes, such as those to its subnets, still win.
                yield _rule(_NARROWER_PRIORITY, network, "main", longer_than=network.prefixlen)
        yield _rule(_HASH_PRIORITY, _everything(version), FIRST_TABLE)

    def _ruleset(self) -> str:
        others = f"{~PIN_MASK & 0xFFFF_FFFF:#x}"
        learning = (
            f"ether saddr {mac} ct mark set ct mark & {others} | {self._pins[gateway]} accept"
            for gateway, mac in self._macs.items()
        )
        following = (
            f"ct mark & {PIN_MASK} == {pin} meta mark set meta mark & {others} | {pin} accept"
            for pin in self._pins.values()
        )
        hook = "type filter hook prerouting priority mangle"
        chain = "\n".join(["chain pins {", hook, *learning, *following, "}"])
        return f"{_DELETE_NFT_TABLE}table {NFT_TABLE} {{\n{chain}\n}}\n"


_DELETE_NFT_TABLE = f"table {NFT_TABLE}\ndelete table {NFT_TABLE}\n"


def remove() -> None:
    for version in _VERSIONS:
        _set_rules(version, set())
        _set_routes(version, {})
    _run("nft", "-f", "-", stdin=_DELETE_NFT_TABLE)


def _check_on_link(gateway: Gateway) -> None:
    for address in gateway.addresses:
        routes = _ip(f"-{address.version}", "route", "show", "match", str(address))
        if not any("dev" in route and "gateway" not in route for route in routes):
            raise WarpproxyError(
                f"{address} is on none of this router's subnets: "
                "give the gateway's address on the link between the two"
            )


def _assign_pins(gateways: Iterable[Gateway]) -> dict[Gateway, int]:
    """Live connections carry their pins, so a gateway keeps the one that an earlier run gave it."""
    earlier = {
        ip_address(route["gateway"]): int(route["table"]) - FIRST_TABLE
        for version in _VERSIONS
        for route in _our_routes(version)
        if int(route["table"]) != FIRST_TABLE
    }
    free = (pin for pin in count(1) if pin not in earlier.values())
    return {
        gateway: next((earlier[a] for a in gateway.addresses if a in earlier), None) or next(free)
        for gateway in gateways
    }


def _everything(version: int) -> Network:
    return ip_network("0.0.0.0/0" if version == 4 else "::/0")


def _our_routes(version: int) -> list[dict[str, Any]]:
    return _ip(f"-{version}", "route", "show", "table", "all", "protocol", str(PROTOCOL))


def _set_routes(version: int, hops: Mapping[tuple[int, Network], str]) -> None:
    present = {
        (int(r["table"]), _everything(version) if r["dst"] == "default" else ip_network(r["dst"]))
        for r in _our_routes(version)
    }
    _batch(
        version,
        *(f"route replace {to} table {n} proto {PROTOCOL} {via}" for (n, to), via in hops.items()),
        *(f"route delete {to} table {n} proto {PROTOCOL}" for n, to in present - hops.keys()),
    )


def _rule(
    priority: int, to: Network, table: int | str, pin: int = 0, longer_than: int | None = None
) -> str:
    words = [f"priority {priority} table {table} protocol {PROTOCOL}"]
    if to.prefixlen:
        words.append(f"to {to}")
    if pin:
        words.append(f"fwmark {pin}/{PIN_MASK}")
    if longer_than is not None:
        words.append(f"suppress_prefixlength {longer_than}")
    return " ".join(words)


def _set_rules(version: int, wanted: set[str]) -> None:
    present = set()
    for rule in _ip(f"-{version}", "-details", "rule", "show"):
        if rule.get("protocol") != str(PROTOCOL):
            continue
        to = ip_network(rule.get("dst") or _everything(version))
        to = to.supernet(new_prefix=rule.get("dstlen", to.prefixlen))
        table = "main" if rule["priority"] == _NARROWER_PRIORITY else rule["table"]
        pin = int(rule.get("fwmark", "0"), 0)
        present.add(_rule(rule["priority"], to, table, pin, rule.get("suppress_prefixlen")))
    _batch(
        version,
        *(f"rule add {rule}" for rule in sorted(wanted - present)),
        *(f"rule delete {rule}" for rule in present - wanted),
    )


def _has_nft_table() -> bool:
    return f"table {NFT_TABLE}" in _run("nft", "list", "tables").splitlines()


def _batch(version: int, *commands: str) -> None:
    """One that fails, as a route over a link that is down does, does not hold up the others."""
    if commands:
        _run("ip", f"-{version}", "-force", "-batch", "-", stdin="\n".join(commands) + "\n")


def _ip(*words: str) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = json.loads(_run("ip", "-json", "-Numeric", *words))
    return entries


def _run(*command: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    except FileNotFoundError:
        raise WarpproxyError(
            f"{command[0]} is not on the PATH: install iproute2 and nftables, and run as root"
        ) from None
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        fix = ": run as root, or with CAP_NET_ADMIN" if "not permitted" in cause else ""
        raise WarpproxyError(f"{command[0]} failed ({cause}){fix}")
    return done.stdout
