"""One run of one case."""

from warpbench.deployments.cases import FAR_HOST_ADDRESS
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.packets import tunnels
from warpbench.packets.cases import Case
from warpbench.packets.sites import Sites, events
from warpbench.packets.workloads import Figures
from warpbench.testbed import CLIENT_ADDRESS


def run(case: Case, seed: int, duration_s: float, *, is_direct: bool) -> Figures:
    with Sites(LinkSpec.parse(case.link), seed) as sites:
        hosts = () if is_direct else case.gateways
        proxies = [sites.gateway(host, ["--transit", case.service]) for host in hosts]
        for proxy in proxies:
            proxy.wait_ready()
        sites.link.start()
        address = FAR_HOST_ADDRESS
        if case.tunnel:
            near, far = sites.hosts["near_host"], sites.hosts["far_host"]
            case.tunnel(tunnels.Ends(near, CLIENT_ADDRESS, far, address, sites.directory))
            address = tunnels.FAR_INNER
        figures = case.workload(sites, address, duration_s)
        report = sites.link.stop()
        for proxy in proxies:
            # The packet path fails open, so a figure could otherwise be that of plain forwarding.
            if not events(proxy, case.service).get("packets"):
                raise BenchError(f"a gateway saw no packets. Its log ends: {proxy.log[-200:]}")
    bottleneck = report.bottlenecks[0]
    return figures | {"drop_pct": bottleneck.drop_pct, "fell_behind": report.fell_behind}
