"""What a running proxy's rules have seen."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from warpproxy.capture.nftables import shared_nftables
from warpproxy.capture.policy import OVER_RATE
from warpproxy.capture.rules.handshake import MARK_CLASH
from warpproxy.capture.table import table_name
from warpproxy.config import Address
from warpproxy.config.capture import CaptureConfig
from warpproxy.doctor.finding import Finding, Status, some_of

_STATES = {
    "drained": ("is drained", "warpproxy drain --resume"),
    "failing": ("fails on new connections", "see its log"),
    "full": (
        "holds all the SYNs that it may",
        "raise net.core.somaxconn and capture.max_held_syns to 4096, or bypass some traffic",
    ),
    "hindered": ("finds something on this host in its way", "see the other checks, and its log"),
    "unsupported": ("runs on a kernel that lacks a feature", "see the check of the kernel"),
    "unrouted": ("has routing rules that do not work", "free the priorities 1 to 3 in `ip rule`"),
}


def config(status: Mapping[str, Any]) -> CaptureConfig:
    """As far as the status tells. An earlier version tells only the mode."""
    known = {key: status[key] for key in ("mark_mask", "ignore_forward_rules") if key in status}
    return CaptureConfig(gateway=status["gateway"], sidecar=not status["gateway"], **known)


def state(status: Mapping[str, Any]) -> Finding:
    proxy = f"process {status['pid']}"
    if status["state"] in _STATES:
        problem, fix = _STATES[status["state"]]
        return Finding("capture", Status.WARN, f"{proxy} {problem}: connections go direct", fix)
    if not any(status["handshakes"].values()) and not status.get("is_successor"):
        route = f"route traffic through {status['gateway']}, and " if status["gateway"] else ""
        fix = f"{route}check --accelerate and --bypass"
        return Finding("capture", Status.WARN, f"{proxy} has seen no connection to take", fix)
    detail = f"{proxy} has {status['flows']} flows, and captured {status['handshakes']['captured']}"
    return Finding("capture", Status.OK, detail)


def rules(slot: int, status: Mapping[str, Any]) -> Iterator[Finding]:
    hosts: list[str] = []
    services: list[str] = []
    sources: list[str] = []
    matched: Counter[str] = Counter()
    for entry in shared_nftables().listing(f"list table {table_name(slot)}"):
        found, rule = entry.get("set", {}), entry.get("rule", {})
        values = [element["elem"]["val"] for element in found.get("elem", ())]
        if found.get("name", "").startswith("avoided_hosts"):
            hosts += values
        elif found.get("name", "").startswith("avoided_ports"):
            services += (str(Address(*value["concat"])) for value in values)
        elif found.get("name", "").startswith("avoided_sources"):
            sources += values
        elif "comment" in rule:
            counters = (part["counter"] for part in rule["expr"] if "counter" in part)
            matched[rule["comment"]] += sum(counter["packets"] for counter in counters)

    if hosts:
        yield Finding(
            "routes",
            Status.WARN,
            f"asymmetric, and so bypassed for now: {some_of(sorted(hosts))}",
            "route their replies through this host, and route to them by address alone "
            "(see `ip rule`); or list them in --bypass",
        )
    if services:
        yield Finding(
            "routes",
            Status.WARN,
            f"our handshake did not finish, and so bypassed for now: {some_of(sorted(services))}",
            "if they are up, route their replies through this host, and let its firewall accept "
            "lo, established connections and our output; or list them in --bypass",
        )
    if sources:
        detail = f"failed with every server, and so bypassed for now: {some_of(sorted(sources))}"
        yield Finding("routes", Status.WARN, detail, "see the cause in the proxy's log")
    if not hosts and not services and not sources:
        yield Finding("routes", Status.OK, "no destination has lately replied around this host")

    if over := matched.pop(OVER_RATE, 0):
        detail = f"{over} SYNs went direct, being over the rate"
        yield Finding("SYN rate", Status.WARN, detail, "raise capture.max_syns_per_s")
    if clashing := matched.pop(MARK_CLASH, 0):
        detail = f"{clashing} SYNs went direct, for other software had marked them in our bits"
        yield Finding("marks", Status.WARN, detail, "set capture.mark_mask to bits that are free")
    matched.update(status.get("matched_before", ()))
    if unused := [entry for entry, packets in matched.items() if not packets]:
        detail = f"no SYN has matched so far: {some_of(unused)}"
        yield Finding("policy", Status.WARN, detail, "correct or remove them, unless they are idle")
    elif matched:
        yield Finding("policy", Status.OK, "every entry has matched")
