"""Four ranks, one of them with a fault, and what each sidecar makes of it."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from warpbench.contenders import CONTENDERS
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import ProxyProcess, installed_script
from warpbench.traffic import Route, Traffic
from warpbench.training.cluster import Cluster, Host
from warpbench.training.ranks import Ranks
from warpbench.training.results import Workload

RANKS = 4
BAD_RANK = 2
#: Each fault, and the diagnoses that describe it.
FAULTS = {
    "jitter": ("jitter",),
    "congestion": ("congestion", "both"),
    "slow-receiver": ("slow_receiver",),
}
_GOOD_LINK = {"rate": 50, "rtt": 20, "buf": 40}
_JITTER = {"jitter": 5, "reorder": 1}
_SMALL_BUFFER = "4096 32768 65536"
_RIVAL_PORT = 5401
# Against one flow the rank keeps most of its rate, and holds nobody up.
_RIVAL_FLOWS = 4


@contextmanager
def faulty_job(fault: str, seed: int, seconds: float) -> Iterator[Cluster]:
    """Yields once an all-reduce has run for that long with the fault. It goes on meanwhile."""
    uplinks = [LinkSpec.parse(_GOOD_LINK)] * RANKS
    if fault == "jitter":
        uplinks[BAD_RANK] = LinkSpec.parse(_GOOD_LINK | _JITTER)
    workload = Workload(job="allreduce", ranks=RANKS, size_bytes=16_000_000, steps=10**9)
    with ExitStack() as stack:
        cluster = stack.enter_context(
            Cluster(uplinks, CONTENDERS["auto"], seed, behind_link=BAD_RANK)
        )
        bad = cluster.hosts[BAD_RANK]
        if fault == "slow-receiver":
            make_slow_receiver(bad)
        ranks = stack.enter_context(Ranks(cluster, workload.arguments()))
        ranks.wait(lambda: ranks.reports(0))
        if fault == "congestion":
            # A neighbour's downloads, over the same link.
            traffic = stack.enter_context(Traffic(cluster.links[BAD_RANK], seed))
            traffic.receive(bad.router, _RIVAL_PORT)
            for _ in range(_RIVAL_FLOWS):
                traffic.upload(Route(cluster.switch, bad.router_address, _RIVAL_PORT, "cubic"))
        until_s = time.monotonic() + seconds
        ranks.wait(lambda: time.monotonic() >= until_s)
        yield cluster


def make_slow_receiver(host: Host) -> None:
    host.namespace.sysctl({"net.ipv4.tcp_rmem": _SMALL_BUFFER})
    # Its sidecar sizes its own buffers, and would cure the fault.
    host.namespace.run([installed_script("warpproxy"), "drain"])


def named_straggler(sidecar: ProxyProcess) -> dict[str, Any] | None:
    """The path that `warpproxy explain` calls the straggler."""
    admin = f"--admin=127.0.0.1:{sidecar.admin_port}"
    answer = sidecar.namespace.run([installed_script("warpproxy"), "explain", "--json", admin])
    return next((path for path in json.loads(answer)["paths"] if path["straggler"]), None)
