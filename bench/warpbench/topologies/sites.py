"""The topology `sites`: near_host -- near ==link== far -- far_host.

The link's data direction leads to `far`. A scenario says where the client, the server and the
proxies are, and may lay a tunnel between them.
"""

import json
import secrets
import time
from contextlib import ExitStack

from warpbench.contenders import relays
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import Namespace, connect, wait_for
from warpbench.proxy_process import ProxyProcess
from warpbench.scenario import WARMUP_S, Host, Mode
from warpbench.testbed import (
    CLIENT_ADDRESS,
    SERVER_ADDRESS,
    SITE_ADDRESS,
    SITE_WAN_ADDRESS,
    LinkKind,
    Testbed,
    tune,
)
from warpbench.topologies import tunnels
from warpbench.topologies.network import Network
from warpbench.workloads.plan import DIRECT_PORTS, plan_of

ADDRESSES: dict[Host, str] = {
    "near_host": CLIENT_ADDRESS,
    "near": SITE_ADDRESS,
    "far": SERVER_ADDRESS,
    "far_host": "10.202.0.2",
}
_PACKET_MODES = ("wireguard", "esp", "pair")
# On a wire a gateway is held against a plain router, which would have such a firewall too.
_FIREWALL = """table inet firewall {
    chain input {
        type filter hook input priority 0; policy drop
        iif lo accept; ct state established,related accept; iifname lan0 accept
    }
    chain forward {
        type filter hook forward priority 0; policy drop
        ct state established,related accept; iifname lan0 accept
    }
}"""


class Sites(ExitStack):
    """The four hosts and their link. Nothing crosses before `link.start()`."""

    def __init__(
        self, link: LinkSpec, seed: int, kind: LinkKind = "emulator", warmup_s: float = WARMUP_S
    ) -> None:
        super().__init__()
        with ExitStack() as stack:
            bed = stack.enter_context(Testbed(link, seed, kind=kind, warmup_s=warmup_s))
            self.link = bed.link
            self.hosts = _with_far_host(stack, bed.client, bed.site, bed.server)
            self.push(stack.pop_all())


def _with_far_host(
    stack: ExitStack, near_host: Namespace, near: Namespace, far: Namespace
) -> dict[Host, Namespace]:
    tune(far_host := stack.enter_context(Namespace()))
    connect(far, "10.202.0.1/24", far_host, f"{ADDRESSES['far_host']}/24", ("lan0", "eth0"))
    far.sysctl({"net.ipv4.ip_forward": 1})
    far_host.ip("route add default via 10.202.0.1")
    near.ip(f"route add 10.202.0.0/24 via {SERVER_ADDRESS}")
    return {"near_host": near_host, "near": near, "far": far, "far_host": far_host}


def _wired(stack: ExitStack) -> dict[Host, Namespace]:
    """On plain veth pairs. The hosts use CUBIC, which does not pace and so costs the least."""
    near_host, near, far = (stack.enter_context(Namespace()) for _ in range(3))
    connect(near_host, f"{CLIENT_ADDRESS}/24", near, f"{SITE_ADDRESS}/24", ("eth0", "lan0"))
    connect(near, f"{SITE_WAN_ADDRESS}/24", far, f"{SERVER_ADDRESS}/24", ("wan0", "wan0"))
    for host in near_host, near, far:
        tune(host)
    near.sysctl({"net.ipv4.ip_forward": 1})
    for host, router, subnet in (
        (near_host, SITE_ADDRESS, "10.200.0.0/24 dev eth0"),
        (far, SITE_WAN_ADDRESS, "10.201.0.0/24 dev wan0"),
    ):
        host.ip(*(f"route replace {to} congctl cubic" for to in (subnet, f"default via {router}")))
    return _with_far_host(stack, near_host, near, far)


class TwoSites(Network):
    #: The process that relays, whoever's it is.
    pid: int | None = None

    def build(self) -> None:
        trial, scenario = self.trial, self.scenario
        if scenario.wire:
            self.hosts = _wired(self.resources)
        else:
            sites = Sites(scenario.link, trial.seed, trial.link_kind, scenario.warmup_s)
            self.hosts, self.links = self.resources.enter_context(sites).hosts, [sites.link]
        self.client, self.server = self.hosts[scenario.client], self.hosts[scenario.server]
        near, near_mode = self.hosts["near"], scenario.proxies.get("near")
        if scenario.wire and near_mode == "gateway":
            near.run("nft -f -", stdin=_FIREWALL)
        if lay := tunnels.BETWEEN_ROUTERS.get(scenario.tunnel):
            lay(
                tunnels.TunnelEnd(near, SITE_WAN_ADDRESS, "10.200.0.0/24"),
                tunnels.TunnelEnd(self.hosts["far"], SERVER_ADDRESS, "10.202.0.0/24"),
            )
        (self.directory / "key").write_text(secrets.token_hex(32))
        self.began_s = time.monotonic()
        for host, mode in scenario.proxies.items():
            self.add_proxy(self.hosts[host], *self._flags(host, mode))
        if self.proxies:
            self.pid = self.proxies[0].process.pid
        elif trial.contender.name in relays.PROGRAMS:
            self.pid = relays.start(trial, near, self.address(), self.directory)
        if self.pid and near_mode == "forward":
            self.entry = SITE_ADDRESS
        source = self.server if scenario.download else self.client
        self.sender = near if self.pid and near_mode not in (None, *_PACKET_MODES) else source

    def _flags(self, host: Host, mode: Mode) -> list[str]:
        if mode == "forward":
            ports = plan_of(self.scenario, self.trial.seed).by_port
            return [f"--forward={SITE_ADDRESS}:{port}={self.address()}:{port}" for port in ports]
        if mode == "pair":
            partner = SERVER_ADDRESS if host == "near" else SITE_WAN_ADDRESS
            pair = ["--pair", partner, "--pair-key-file", str(self.directory / "key")]
            # TCP is left alone, so that a rival flow is a direct one.
            return ["--gateway", "lan0", *pair, "--bypass", ":1-65535"]
        way = ["--sidecar"] if mode == "sidecar" else ["--gateway", "lan0"]
        way += ["--bypass", DIRECT_PORTS] if self.scenario.rival else []
        return way if mode in ("gateway", "sidecar") else [*way, "--transit", mode]

    def address(self, peer: int = 0) -> str:
        is_inside = self.scenario.tunnel in tunnels.BETWEEN_HOSTS
        return tunnels.FAR_INNER if is_inside else ADDRESSES[self.scenario.server]

    def rivals_route(self) -> tuple[Namespace, str]:
        return self.client, ADDRESSES[self.scenario.server]

    def start(self) -> None:
        super().start()
        scenario = self.scenario
        if "pair" in scenario.proxies.values():
            wait_for(lambda: all("paired with" in each.log for each in self.proxies), "the pair")
        if lay := tunnels.BETWEEN_HOSTS.get(scenario.tunnel):
            near, far = ADDRESSES[scenario.client], ADDRESSES[scenario.server]
            lay(tunnels.Ends(self.client, near, self.server, far, self.directory))
        for link in self.links:
            link.epoch_s = time.monotonic()  # so that the handshakes are not on the workload's time

    def check_carried(self, least_bytes: int) -> None:
        for proxy, mode in zip(self.proxies, self.scenario.proxies.values(), strict=False):
            if mode not in _PACKET_MODES:
                proxy.check_relayed(least_bytes)
            elif proxy is self.proxies[0] and not events(proxy, mode).get("packets"):
                raise BenchError(f"the gateway saw no packets. Its log ends: {proxy.log[-200:]}")

    def figures(self) -> dict[str, float]:
        """The IP bytes that a pair puts on the link, both ways, beyond those of the hosts."""
        if "pair" not in self.scenario.proxies.values():
            return {}
        on_link = sum(ip_bytes(self.hosts[host], "wan0") for host in ("near", "far"))
        by_hosts = sum(ip_bytes(self.hosts[host], "eth0") for host in ("near_host", "far_host"))
        return {"extra_bytes_pct": 100 * (on_link / by_hosts - 1)}


def ip_bytes(host: Namespace, device: str, way: str = "tx") -> int:
    (link,) = json.loads(host.run(f"ip -json -stats link show {device}"))
    counts, header_bytes = link["stats64"][way], 14 * (link["link_type"] == "ether")
    return int(counts["bytes"] - header_bytes * counts["packets"])


def events(proxy: ProxyProcess, service: str) -> dict[str, int]:
    """What one service of a proxy's packet path has counted."""
    prefix = "warpproxy_packets_events_total{"
    rows = (line for line in proxy.get("/metrics", 60)[1].splitlines() if line.startswith(prefix))
    return {
        row.split('"')[1]: int(float(row.split()[-1]))
        for row in rows
        if f'service="{service}"' in row
    }
