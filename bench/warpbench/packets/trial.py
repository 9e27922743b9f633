"""One run of one case."""

import secrets
from pathlib import Path

from warpbench.deployments.cases import FAR_HOST_ADDRESS, Host
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.packets.cases import Case
from warpbench.testbed import CLIENT_ADDRESS, SERVER_ADDRESS
from warpbench.topologies import tunnels
from warpbench.topologies.sites import Sites, events
from warpbench.workloads.udp import Figures

PARTNERS: dict[Host, str] = {"near": SERVER_ADDRESS, "far": "10.201.0.1"}


def run(case: Case, seed: int, duration_s: float, *, is_direct: bool) -> Figures:
    with Sites(LinkSpec.parse(case.link), seed) as sites:
        hosts = () if is_direct else case.gateways
        (key_file := sites.directory / "key").write_text(secrets.token_hex(32))
        proxies = [sites.gateway(host, _flags(case, host, key_file)) for host in hosts]
        for proxy in proxies:
            proxy.wait_ready()
        sites.link.start()
        if case.service == "pair" and proxies:
            tunnels.wait_for(lambda: all("paired with" in each.log for each in proxies), "the pair")
        address = FAR_HOST_ADDRESS
        if case.tunnel:
            near, far = sites.hosts["near_host"], sites.hosts["far_host"]
            case.tunnel(tunnels.Ends(near, CLIENT_ADDRESS, far, address, sites.directory))
            address = tunnels.FAR_INNER
        figures = case.workload(sites, address, duration_s)
        report = sites.link.stop()
        # The packet path fails open, so a figure could otherwise be that of plain forwarding.
        if proxies and case.service == "gtp":
            proxies[0].check_relayed(1)
        elif proxies and not events(proxies[0], case.service).get("packets"):
            raise BenchError(f"the gateway saw no packets. Its log ends: {proxies[0].log[-200:]}")
    bottleneck = report.bottlenecks[0]
    return figures | {"drop_pct": bottleneck.drop_pct, "fell_behind": report.fell_behind}


def _flags(case: Case, host: Host, key_file: Path) -> list[str]:
    if case.service != "pair":
        return ["--transit", case.service]
    # TCP is left alone, so that a rival flow is a direct one.
    return ["--pair", PARTNERS[host], "--pair-key-file", str(key_file), "--bypass", ":1-65535"]
