"""The workload `crowd`: what the controller takes with a bulk flow to each of many peers."""

import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from warpbench.errors import BenchError
from warpbench.testbed import peer_address
from warpbench.topologies.sites import TwoSites
from warpbench.workloads import usage
from warpbench.workloads.load import Figures, Pair, Rig, abort, stream

_BATCH = 200  # connections at once: fewer than any listener's backlog
_ORIGIN_BUFFER_BYTES = 32768
_WARM_UP_S = 5
_PATIENCE_S = 60


def play(network: TwoSites) -> Figures:
    rig, proxy, duration_s = Rig(network), network.proxies[0], network.scenario.duration_s
    proxy.get("/healthz")
    idle_bytes = usage.rss_bytes(proxy.process.pid)
    network.start()
    pairs, warm_up_s = list(_connect(network, rig)), min(_WARM_UP_S, duration_s)
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(
            stream, pairs, warm_up_s, duration_s, lambda: rig.cpu_s("warp-control")
        )
        slowest_s = 0.0
        while not streaming.done():
            asked_s = time.monotonic()
            proxy.get("/healthz", _PATIENCE_S)
            slowest_s = max(slowest_s, time.monotonic() - asked_s)
            time.sleep(0.1)
    received_bytes, used_s = streaming.result()
    grown_bytes = usage.rss_bytes(proxy.process.pid) - idle_bytes
    modelled = proxy.get_json("/api/v1/paths?limit=1", _PATIENCE_S)["total"]
    if not used_s or not modelled:
        raise BenchError("the proxy's control thread never ran, so there is nothing to measure")
    return {
        "modelled_pct": 100 * modelled / len(pairs),
        "control_cpu_pct": 100 * used_s / duration_s,
        "kb_per_path": grown_bytes / modelled / 1000,
        "slowest_answer_ms": 1000 * slowest_s,
        "goodput_mbps": received_bytes * 8 / duration_s / 1e6,
    }


def _connect(network: TwoSites, rig: Rig) -> Iterator[Pair]:
    """The peers dial the proxy from across the link, and an origin behind it sends to them."""
    rig.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ORIGIN_BUFFER_BYTES)
    rig.listener.settimeout(_PATIENCE_S)
    peers = network.scenario.connections
    for first in range(0, peers, _BATCH):
        dialling = []
        for peer in range(first, min(first + _BATCH, peers)):
            dialling.append(sock := network.client.socket())
            network.resources.callback(abort, sock)
            sock.bind((peer_address(peer), 0))
            sock.setblocking(False)
            sock.connect_ex(rig.address)
        for sock in dialling:
            try:
                accepted = rig.listener.accept()[0]
            except TimeoutError:
                raise BenchError(f"the proxy took only about {first} connections") from None
            network.resources.callback(abort, accepted)
            yield accepted, sock
