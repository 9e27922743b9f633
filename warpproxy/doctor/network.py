"""Whether this network namespace's settings and firewall let capture work."""

import json
import socket
from collections.abc import Iterator

from warpproxy.capture import host_facts, leftovers
from warpproxy.capture.host_facts import sysctl
from warpproxy.capture.marks import Marks
from warpproxy.capture.nftables import shared_nftables
from warpproxy.config.capture import CaptureConfig, Selector
from warpproxy.doctor.finding import Finding, Status, some_of


def forwarding(lan: str) -> Finding:
    if lan not in (name for _, name in socket.if_nameindex()):
        return Finding("forwarding", Status.FAIL, f"there is no interface {lan}", "see `ip link`")
    switches = {
        "IPv4": ("net.ipv4.ip_forward", sysctl(f"net/ipv4/conf/{lan}/forwarding")),
        "IPv6": ("net.ipv6.conf.all.forwarding", sysctl("net/ipv6/conf/all/forwarding")),
    }
    off = {name: key for name, (key, value) in switches.items() if value == [0]}
    if not off:
        return Finding("forwarding", Status.OK, "on")
    return Finding(
        "forwarding",
        Status.WARN if any(value == [1] for _, value in switches.values()) else Status.FAIL,
        f"this host does not route {' or '.join(off)}",
        f"sysctl -w {' '.join(f'{key}=1' for key in off.values())}",
    )


def settings(config: CaptureConfig) -> Iterator[Finding]:
    count, most = (sysctl(f"net/netfilter/nf_conntrack_{name}") for name in ("count", "max"))
    if count and most:
        detail = f"{count[0]} of {most[0]} entries, two for each captured flow"
        if count[0] > 0.8 * most[0]:
            fix = f"sysctl -w net.netfilter.nf_conntrack_max={2 * most[0]}"
            yield Finding("conntrack", Status.WARN, f"{detail}; a full table drops packets", fix)
        else:
            yield Finding("conntrack", Status.OK, detail)
    for hindrance in host_facts.read(config).hindrances:
        yield Finding(hindrance.topic, Status.FAIL, str(hindrance), hindrance.fix)


def gateway_firewall(marks: Marks) -> Iterator[Finding]:
    """Rules that treat routed packets and this host's own differently. Ours are the latter."""
    listing = shared_nftables().listing("list ruleset")
    findings = []
    for entry in listing:
        rule, chain = entry.get("rule"), entry.get("chain")
        if rule and not rule["table"].startswith("warpproxy_"):
            translates = any("masquerade" in part or "snat" in part for part in rule["expr"])
            if translates and '"key": "iif' in json.dumps(rule["expr"]):
                findings.append(
                    (
                        f"chain {rule['chain']} of table {rule['table']} does source NAT by "
                        "incoming interface, which our SYNs do not have",
                        "match `ip saddr` or `oifname` in place of `iifname`",
                    )
                )
        elif chain and (chain.get("hook"), chain.get("policy")) == ("output", "drop"):
            findings.append(
                (
                    f"chain {chain['name']} of table {chain['table']} drops output by default, "
                    "and captured flows leave as output",
                    f"unless it accepts them, add `{marks.is_any_proxys()} accept`",
                )
            )
    yield from (Finding("firewall", Status.WARN, *finding) for finding in findings)
    if not findings:
        yield Finding("firewall", Status.OK, "no nftables rule is known to get in the way")


def shadowed_entries(config: CaptureConfig) -> Iterator[Finding]:
    shadowed = [
        str(entry)
        for entry in config.accelerate
        if any(_covers(bypass, entry) for bypass in config.bypass)
    ]
    if shadowed:
        detail = f"bypass covers all of accelerate {some_of(shadowed)}"
        yield Finding("policy", Status.WARN, detail, "narrow the bypass: it always wins")


def _covers(outer: Selector, inner: Selector) -> bool:
    (first, last), (inner_first, inner_last) = (each.ports or (1, 65535) for each in (outer, inner))
    has_network = outer.network is None or (
        inner.network is not None
        and inner.network.network_address in outer.network
        and inner.network.prefixlen >= outer.network.prefixlen
    )
    return has_network and first <= inner_first and inner_last <= last


def left_behind() -> Iterator[Finding]:
    if found := leftovers.find():
        yield Finding("leftovers", Status.WARN, some_of(found), "warpproxy cleanup")
