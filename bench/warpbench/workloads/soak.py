"""The workload `soak`: flows open, close and reset for a long time, and the proxy must not leak."""

import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from warpbench.proxy_process import ProxyProcess
from warpbench.results import Run
from warpbench.testbed import peer_address
from warpbench.topologies.sites import TwoSites
from warpbench.workloads import churn, usage
from warpbench.workloads.plan import FIRST_PORT, SIDE_PORT

PEERS = 64
CLIENTS = 16
SAMPLES = 10
#: Allocators and the paths' histories fill up in the first part of a run.
WARM_UP_SAMPLES = 2
RSS_SLACK_BYTES = 2_000_000
SETTLE_S = 10


class Sample(NamedTuple):
    flows: int
    pipes: int
    descriptors: int
    paths: int
    bpf_bytes: int
    rss_bytes: int


def take_sample(proxy: ProxyProcess) -> Sample:
    pid = proxy.process.pid
    descriptors = usage.descriptors(pid)  # before our requests add their own
    return Sample(
        flows=int(proxy.metric("warpproxy_flows")),
        pipes=int(proxy.metric("warpproxy_pipes")),
        descriptors=descriptors,
        paths=proxy.get_json("/api/v1/paths?limit=1", 30)["total"],
        bpf_bytes=usage.bpf_map_bytes(pid),
        rss_bytes=usage.rss_bytes(pid),
    )


def leaks(before: Sample, warm: Sample, after: Sample) -> Iterator[str]:
    if after.flows or after.pipes:
        yield f"{after.flows} flows and {after.pipes} pipes are left"
    if after.descriptors > before.descriptors:
        yield f"{after.descriptors - before.descriptors} descriptors are left"
    # A path takes a BPF map entry. The origin is a peer too, and a peer may have two paths.
    if after.paths > 2 * (PEERS + 1):
        yield f"{after.paths} paths are left, for {PEERS + 1} peers"
    if after.bpf_bytes > before.bpf_bytes:
        yield f"the BPF maps grew by {after.bpf_bytes - before.bpf_bytes} bytes"
    if after.rss_bytes > warm.rss_bytes + RSS_SLACK_BYTES:
        yield f"RSS grew by {after.rss_bytes - warm.rss_bytes} bytes after the warm-up"


def play(network: TwoSites) -> Run:
    scenario, proxy = network.scenario, network.proxies[0]
    with network.server.entered():
        origin = network.resources.enter_context(socket.create_server(("", FIRST_PORT)))
    network.resources.callback(origin.shutdown, socket.SHUT_RDWR)
    threading.Thread(target=churn.serve, args=(origin,), daemon=True).start()
    network.start()
    time.sleep(0.2)
    samples = [take_sample(proxy)]

    def dial(chance: random.Random, refused: bool) -> socket.socket:
        target = network.entry or network.address(), SIDE_PORT if refused else FIRST_PORT
        return socket.create_connection(target, 30, (peer_address(chance.randint(1, PEERS)), 0))

    stop = threading.Event()
    with network.client.entered(), ThreadPoolExecutor(CLIENTS) as pool:
        try:
            clients = [
                pool.submit(churn.keep_asking, dial, seed, stop, scenario.per_s / CLIENTS)
                for seed in range(CLIENTS)
            ]
            for _ in range(SAMPLES):
                network.stop_if_cancelled()
                time.sleep(scenario.duration_s / SAMPLES)
                samples.append(take_sample(proxy))
        finally:
            stop.set()
    counts = sum((client.result() for client in clients), Counter[str]())
    before, warm = samples[0], samples[WARM_UP_SAMPLES]
    for _ in range(SETTLE_S):
        time.sleep(1)
        if not (found := list(leaks(before, warm, after := take_sample(proxy)))):
            break
    if counts["wrong"]:
        found.append(f"{counts['wrong']} flows had the wrong bytes or ending")
    figures = {"flows": counts.total(), "faults": len(found), "warm_rss_bytes": warm.rss_bytes}
    figures |= {f"{key}_after": value for key, value in after._asdict().items()}
    run = network.trial.result(figures)
    run.problems = found
    return run
