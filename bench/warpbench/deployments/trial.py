"""One iperf3 transfer through one deployment."""

import json
import subprocess
import time
from contextlib import ExitStack

from warpbench.deployments.cases import FAR_HOST_ADDRESS, PORT, Case, Host
from warpbench.errors import BenchError
from warpbench.links.link import Record
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import Namespace, connect
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import CLIENT_ADDRESS, SERVER_ADDRESS, SITE_ADDRESS, Testbed, tune
from warpbench.topologies import router_tunnels as tunnels

_NEAR_WAN_ADDRESS = "10.201.0.1"
_ADDRESSES: dict[Host, str] = {
    "near_host": CLIENT_ADDRESS,
    "near": SITE_ADDRESS,
    "far": SERVER_ADDRESS,
    "far_host": FAR_HOST_ADDRESS,
}


class Figures(Record):
    goodput_mbps: float
    queue_p95_ms: float
    drop_pct: float
    fell_behind: bool


def run(case: Case, link: LinkSpec, seed: int, duration_s: int, congestion: str) -> Figures:
    with ExitStack() as stack:
        testbed = stack.enter_context(Testbed(link, seed))
        hosts = extend(testbed, stack.enter_context(Namespace()))
        if case.tunnel:
            getattr(tunnels, case.tunnel)(
                tunnels.TunnelEnd(hosts["near"], _NEAR_WAN_ADDRESS, "10.200.0.0/24"),
                tunnels.TunnelEnd(hosts["far"], SERVER_ADDRESS, "10.202.0.0/24"),
            )
        proxies = [
            stack.enter_context(ProxyProcess(hosts[host], [*mode, "--congestion", congestion]))
            for host, mode in case.proxies.items()
        ]
        _serve(hosts[case.server])
        for proxy in proxies:
            proxy.wait_ready()
        testbed.link.start()
        command = f"iperf3 -c {_ADDRESSES[case.entry or case.server]} -p {PORT} -t {duration_s}"
        command += " --json -C cubic" + (" --reverse" if case.is_download else "")
        result = json.loads(hosts[case.client].run(command, timeout_s=duration_s + 120))
        report = testbed.link.stop()
        if "error" in result:
            raise BenchError(f"iperf3 failed: {result['error']}")
        for proxy in proxies:
            proxy.check_relayed(result["end"]["sum_received"]["bytes"])
    return Figures(
        goodput_mbps=result["end"]["sum_received"]["bits_per_second"] / 1e6,
        queue_p95_ms=report.bottlenecks[0].queue_p95_ms,
        drop_pct=report.bottlenecks[0].drop_pct,
        fell_behind=report.fell_behind,
    )


def extend(testbed: Testbed, far_host: Namespace) -> dict[Host, Namespace]:
    far = testbed.server
    tune(far_host)
    connect(far, "10.202.0.1/24", far_host, f"{FAR_HOST_ADDRESS}/24", ("lan0", "eth0"))
    far.sysctl({"net.ipv4.ip_forward": 1})
    far_host.ip("route add default via 10.202.0.1")
    testbed.site.ip(f"route add 10.202.0.0/24 via {SERVER_ADDRESS}")
    for host in (far, far_host):
        host.wait_for_devices()
    return {"near_host": testbed.client, "near": testbed.site, "far": far, "far_host": far_host}


def _serve(host: Namespace) -> None:
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = host.spawn(f"iperf3 --server --one-off -p {PORT}", **silent)
    while not host.run(f"ss -Hlt sport {PORT}"):
        if server.poll() is not None:
            raise BenchError(f"the iperf3 server ended with status {server.returncode}")
        time.sleep(0.02)
