"""What crosses the link, from near_host to far_host. Each returns its figures."""

import time
from collections.abc import Callable

from warpbench.errors import BenchError
from warpbench.packets.sites import Sites
from warpbench.traffic import Route, Traffic

Figures = dict[str, float]
#: Takes far_host's address, inside the tunnel if there is one, and the seconds to run for.
Workload = Callable[[Sites, str, float], Figures]

_PORT = 5201


def bulk(sites: Sites, address: str, duration_s: float) -> Figures:
    """One CUBIC flow."""
    (goodput_mbps,) = _cubic_flows(sites, [address], duration_s)
    return {"goodput_mbps": goodput_mbps}


def _cubic_flows(sites: Sites, addresses: list[str], duration_s: float) -> list[float]:
    with Traffic(sites.link, seed=1) as traffic:
        flows = []
        for port, address in enumerate(addresses, _PORT):
            flows.append(traffic.receive(sites.hosts["far_host"], port))
            traffic.upload(Route(sites.hosts["near_host"], address, port, "cubic"))
        time.sleep(duration_s)
        if traffic.problems:
            raise BenchError(f"the transfer failed: {traffic.problems[0]}")
        return [sum(each.total_bytes for each in flow) * 8e-6 / duration_s for flow in flows]
