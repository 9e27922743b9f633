"""Whether what other software has set up in this network namespace gets in the way of capture."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from ipaddress import ip_address
from pathlib import Path

from warpproxy.capture import forward_rules
from warpproxy.capture.marks import Kind, Marks
from warpproxy.capture.routes import Routes
from warpproxy.capture.session import usable_versions
from warpproxy.config.capture import CaptureConfig
from warpproxy.doctor.finding import Finding, Status, some_of

_MARK_TEST = re.compile(r"\bmeta mark & (0x[0-9a-f]+) == (0x[0-9a-f]+)")
_MARK_PREFIX_TEST = re.compile(r"\bmeta mark (0x[0-9a-f]+)/(\d+)")


def per_packet_rules(listing: str, lan: str, config: CaptureConfig) -> Iterator[Finding]:
    for hindrance in forward_rules.hindrances(listing, lan):
        if config.ignore_forward_rules:
            detail = f"captured flows escape a rule: {hindrance.cause}"
            yield Finding("forward", Status.WARN, detail, "list what it covers in --bypass")
        else:
            yield Finding("forward", Status.WARN, str(hindrance), hindrance.fix)
    for name in ("ip_tables_names", "ip6_tables_names"):
        with contextlib.suppress(OSError):
            if "filter" in Path("/proc/thread-self/net", name).read_text().split():
                yield Finding(
                    "forward",
                    Status.WARN,
                    "iptables-legacy is in use, and captured flows escape any limit or quota there",
                    "move to iptables-nft, or list what such rules cover in --bypass",
                )
                return


def mark_clashes(listing: str, mark_mask: int) -> Iterator[Finding]:
    """Rules that take our marks for their own, now or in the slot that an upgrade takes."""
    layout = Marks(0, mark_mask)
    legs = [
        Marks(slot, mark_mask).of(kind) for slot in (0, 1) for kind in Kind if kind < Kind.DIVERTED
    ]
    tests = {
        (mask, value, f"table {table}")
        for (_, table), chains in forward_rules.foreign_tables(listing).items()
        for rules in chains.values()
        for rule in rules
        for mask, value in _mark_tests(rule)
    }
    with contextlib.closing(Routes()) as routes:
        for version in usable_versions():
            tests |= {(*test, "`ip rule`") for test in routes.foreign_mark_tests(version)}
    clashes = {
        f"{value:#x}/{mask:#x} in {where}"
        for mask, value, where in tests
        # A test of our whole prefix is one that the operator has written for us.
        if value and mask & layout.prefix_mask != layout.prefix_mask
        if any(leg & mask == value for leg in legs)
    }
    if clashes:
        yield Finding(
            "marks",
            Status.WARN,
            f"our marks match other software's {some_of(sorted(clashes))}",
            "set capture.mark_mask to bits that nothing else uses, such as 0x3fff beside Calico",
        )


def _mark_tests(rule: str) -> Iterator[tuple[int, int]]:
    for mask, value in _MARK_TEST.findall(rule):
        yield int(mask, 16), int(value, 16)
    for value, length in _MARK_PREFIX_TEST.findall(rule):
        yield 0xFFFF_FFFF << 32 - int(length) & 0xFFFF_FFFF, int(value, 16)


def route_algorithms() -> Iterator[Finding]:
    with contextlib.closing(Routes()) as routes:
        found = [
            f"{route.network} ({route.algorithm})"
            for version in usable_versions()
            for route in routes.unicast(version)
            if route.algorithm
        ]
    if found:
        yield Finding(
            "congctl",
            Status.WARN,
            f"the `congctl` of a route replaces ours for --forward, and for captured flows if it "
            f"is locked: {some_of(found)}",
            "remove `congctl` from the route",
        )


def cluster_ips(
    config: CaptureConfig, environment: Mapping[str, str] = os.environ
) -> Iterator[Finding]:
    """In a pod, a connection to a Service has the ClusterIP. The node translates it later."""
    services = set()
    for name, value in environment.items():
        with contextlib.suppress(ValueError):
            if name.endswith("_SERVICE_HOST"):
                services.add(ip_address(value))
    networks = [selector.network for selector in config.accelerate]
    is_covered = any(each is None or ip in each for each in networks for ip in services)
    if config.sidecar and services and networks and not is_covered:
        yield Finding(
            "ClusterIP",
            Status.WARN,
            "a connection to a Service has its ClusterIP here, not the pod's address, and "
            f"--accelerate covers none such as {some_of(sorted(map(str, services)))}",
            "add the cluster's service range to --accelerate, or use a headless Service",
        )
