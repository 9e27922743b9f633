"""The topology `fleet`: gateways behind `warpproxy ecmp`, which share one uplink."""

import json
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence

from warpbench.errors import BenchError
from warpbench.links import EmulatedLink
from warpbench.namespaces import stop_process
from warpbench.proxy_process import ProxyProcess, installed_script
from warpbench.topologies.fleet import CLIENTS, LAN, SERVERS, VERSIONS, WAN, Site, gateway_host
from warpbench.topologies.network import Network

ADMIN_PORT = 9470


def start_gateway(site: Site, index: int, *arguments: str, **environment: str) -> ProxyProcess:
    """A proxy whose /readyz the routers can reach. It ends with the site."""
    mode = ["--gateway", "lan0", "--drain-timeout", "0", "--admin", f"0.0.0.0:{ADMIN_PORT}"]
    admin = {"WARPPROXY_ADMIN_TOKEN": secrets.token_hex(16), "WARPPROXY_ADMIN_PUBLIC_METRICS": "1"}
    proxy = ProxyProcess(
        site.gateways[index], [*mode, *arguments], admin | environment, admin=False
    )
    proxy.admin_port = ADMIN_PORT
    return site.enter_context(proxy)


def captured_flows(proxy: ProxyProcess) -> int:
    """Those that it carries now."""
    return int(proxy.metric("warpproxy_flows"))


class Routers:
    def __init__(self, site: Site) -> None:
        self._sides = ((site.inner, LAN, SERVERS), (site.outer, WAN, CLIENTS))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._log = site.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        for router, _, _ in self._sides:
            for version in VERSIONS:
                hashing = f"net.ipv{version}.fib_multipath_hash"
                router.sysctl({f"{hashing}_policy": 3, f"{hashing}_fields": 0x37})
            router.sysctl({"net.netfilter.nf_conntrack_tcp_be_liberal": 1})

    @property
    def log(self) -> str:
        self._log.seek(0)
        return str(self._log.read())

    def start(self, gateways: Sequence[int]) -> None:
        """Also restarts, with another list."""
        self.stop()
        for router, subnet, beyond in self._sides:
            command = [installed_script("warpproxy"), "ecmp"]
            for version in VERSIONS:
                command += ["--route", beyond.cidr(0, version)]
            for host in map(gateway_host, gateways):
                command += ["--via", ",".join(subnet.address(host, v) for v in VERSIONS)]
            self._processes.append(router.spawn(command, stderr=self._log))

    def stop(self) -> None:
        while self._processes:
            stop_process(self._processes.pop())

    def wait_for(self, gateways: Iterable[int], timeout_s: float = 60) -> None:
        """Until both routers hash new connections over exactly these, for both IP versions."""
        hosts = [gateway_host(index) for index in gateways]
        deadline_s = time.monotonic() + timeout_s
        for router, subnet, beyond in self._sides:
            for version in VERSIONS:
                wanted = {subnet.address(host, version) for host in hosts}
                lookup = f"ip -json route get fibmatch {beyond.address(2, version)}"
                while True:
                    try:
                        (found,) = json.loads(router.run(lookup))
                    except BenchError:
                        found = {}
                    if {hop.get("gateway") for hop in found.get("nexthops", [found])} == wanted:
                        break
                    if time.monotonic() > deadline_s:
                        raise BenchError(f"the routes did not follow: {self.log[-300:]}")
                    time.sleep(0.1)


class Fleet(Network):
    def build(self) -> None:
        scenario, indexes = self.scenario, range(self.scenario.gateways)
        site = self.resources.enter_context(Site(scenario.gateways))
        self.client, self.server, self.sender = site.client, site.server, site.gateways[0]
        ends = SERVERS.end(site.outer, "eth0", 1), SERVERS.end(site.server, "eth0", 2)
        link = EmulatedLink(scenario.link, self.trial.seed, *ends, warmup_s=scenario.warmup_s)
        self.links = [site.enter_context(link)]
        site.route_far_end()
        arguments, environment = self.proxy_arguments, self.proxy_environment
        self.proxies = [start_gateway(site, index, *arguments, **environment) for index in indexes]
        routers = Routers(site)
        routers.start(indexes)
        routers.wait_for(indexes)

    def address(self, peer: int = 0) -> str:
        return SERVERS.address(2)

    def check_carried(self, least_bytes: int) -> None:
        if (captured := sum(map(captured_flows, self.proxies))) != self.scenario.flows:
            raise BenchError(f"only {captured} of {self.scenario.flows} flows were captured")

    def figures(self) -> dict[str, float]:
        return {
            f"flows_of_gateway_{number}": proxy.metric("warpproxy_flows_opened_total")
            for number, proxy in enumerate(self.proxies, 1)
        }
