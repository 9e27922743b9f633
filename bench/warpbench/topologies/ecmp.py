"""A site whose routers spread connections with `warpproxy ecmp`, as docs/scaling.md sets it up."""

import json
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence

from warpbench.errors import BenchError
from warpbench.namespaces import stop_process
from warpbench.proxy_process import ProxyProcess, installed_script
from warpbench.topologies.fleet import CLIENTS, LAN, SERVERS, VERSIONS, WAN, Site, gateway_host

ADMIN_PORT = 9470


def start_gateway(site: Site, index: int, *arguments: str) -> ProxyProcess:
    """A proxy whose /readyz the routers can reach. It ends with the site."""
    mode = ["--gateway", "lan0", "--drain-timeout", "0", "--admin", f"0.0.0.0:{ADMIN_PORT}"]
    admin = {"WARPPROXY_ADMIN_TOKEN": secrets.token_hex(16), "WARPPROXY_ADMIN_PUBLIC_METRICS": "1"}
    proxy = ProxyProcess(site.gateways[index], [*mode, *arguments], admin, admin=False)
    proxy.admin_port = ADMIN_PORT
    return site.enter_context(proxy)


def captured_flows(proxy: ProxyProcess) -> int:
    """Those that it carries now."""
    lines = proxy.get("/metrics", timeout_s=60)[1].splitlines()
    (count,) = (line.split()[1] for line in lines if line.startswith("warpproxy_flows "))
    return int(float(count))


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
