"""Four ranks, one of them with a fault, and what their sidecars make of it together."""

import json
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from warpbench.contenders import CONTENDERS
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import ProxyProcess, installed_script
from warpbench.topologies.cluster import Cluster, Host
from warpbench.workloads.ranks import Ranks
from warpbench.workloads.traffic import Route, Traffic

RANKS = 4
BAD_RANK = 2
#: Each fault, and the diagnosis that describes it.
FAULTS = {
    "none": None,
    "loss": "loss",
    "jitter": "jitter",
    "congestion": "congestion",
    "slow-receiver": "slow_receiver",
}
_GOOD_LINK = {"rate": 50, "rtt": 20, "buf": 40}
_BAD_LINKS = {"jitter": {"jitter": 5, "reorder": 1}, "loss": {"loss": 2, "ack_loss": 2}}
_SMALL_BUFFER = "4096 32768 65536"
_RIVAL_PORT = 5401
_PATIENCE_S = 30
# Against one flow the rank keeps most of its rate, and holds nobody up.
_RIVAL_FLOWS = 4


@contextmanager
def faulty_job(fault: str, seed: int, seconds: float) -> Iterator[Cluster]:
    """Yields once an all-reduce has run for that long with the fault. It goes on meanwhile."""
    uplinks = [LinkSpec.parse(_GOOD_LINK)] * RANKS
    uplinks[BAD_RANK] = LinkSpec.parse(_GOOD_LINK | _BAD_LINKS.get(fault, {}))
    job = ["allreduce", "--bytes=16000000", f"--steps={10**9}"]
    with ExitStack() as stack:
        cluster = stack.enter_context(
            Cluster(uplinks, CONTENDERS["auto"], seed, behind_link=BAD_RANK)
        )
        bad = cluster.hosts[BAD_RANK]
        if fault == "slow-receiver":
            make_slow_receiver(bad)
        ranks = stack.enter_context(Ranks(cluster, job))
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


def explain_job(cluster: Cluster) -> dict[str, Any]:
    """What `warpproxy explain` says when it is given every rank's sidecar."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        listeners = [stack.enter_context(cluster.switch.socket()) for _ in cluster.sidecars]
        lines = [_carry_requests(*pair) for pair in zip(listeners, cluster.sidecars, strict=True)]
        file = Path(directory, "proxies")
        file.write_text("\n".join(lines))
        command = [installed_script("warpproxy"), "explain", "--json", f"--admin-file={file}"]
        answer: dict[str, Any] = json.loads(cluster.switch.run(command))
    return answer


def _carry_requests(listener: socket.socket, sidecar: ProxyProcess) -> str:
    """A management network to one sidecar's admin port, which adds nothing to the job's paths."""
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    listener.settimeout(_PATIENCE_S)

    def serve() -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client, client.makefile("rb") as request:
                    route = request.readline().split()[1].decode()
                    while request.readline().strip():
                        pass
                    status, body = sidecar.get(route, _PATIENCE_S)
                    client.sendall(f"HTTP/1.0 {status} -\r\n\r\n{body}".encode())

    threading.Thread(target=serve, daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"
