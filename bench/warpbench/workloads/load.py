"""Each workload returns its figures by name."""

import os
import socket
import struct
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from warpbench.contenders import relays
from warpbench.contenders.relays import Options, Rig
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.stats import quantile
from warpbench.testbed import CLIENT_ADDRESS, SERVER_ADDRESS, SITE_ADDRESS, Testbed
from warpbench.workloads import _load, usage
from warpbench.workloads.connects import time_connects
from warpproxy.config import Address
from warpproxy.relay import sockaddr

Figures = dict[str, float]
Pair = tuple[socket.socket, socket.socket]

WARM_UP_S = 0.25
CONCURRENT_CONNECTIONS = 32
IDLE_S = 3


def abort(sock: socket.socket) -> None:
    """Close with a reset, which leaves nothing queued for the next workload to wait behind."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


@contextmanager
def _flows(count: int, connect: Callable[[], Pair]) -> Iterator[list[Pair]]:
    pairs: list[Pair] = []
    try:
        while len(pairs) < count:
            pairs.append(connect())
        yield pairs
    finally:
        for client, server in pairs:
            abort(client)
            abort(server)


def _after(seconds: float) -> int:
    return time.monotonic_ns() + int(seconds * 1e9)


def stream(
    pairs: list[Pair], warm_up_s: float, duration_s: float, cpu_s: Callable[[], float]
) -> tuple[int, float]:
    """Send from the first of each pair to the second. Returns bytes and CPU after the warm-up."""
    for pair in pairs:
        for sock in pair:
            sock.setblocking(False)
    senders, receivers = ([pair[side].fileno() for pair in pairs] for side in (0, 1))
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(_load.stream, senders, True, _after(warm_up_s + duration_s))
        _load.stream(receivers, False, _after(warm_up_s))
        before_s = cpu_s()
        received = _load.stream(receivers, False, _after(duration_s))
        used_s = cpu_s() - before_s
        sending.result()
    if not received:
        raise ConnectionError("nothing arrived")
    return received, used_s


def bulk(rig: Rig, duration_s: float, flows: int) -> Figures:
    captured_before = rig.captured_count() if rig.gateway else 0
    with _flows(flows, rig.connect) as pairs:
        received, used_s = stream(pairs, WARM_UP_S, duration_s, lambda: usage.cpu_s(rig.pid))
    if rig.gateway and rig.captured_count() - captured_before < flows:
        raise BenchError("the gateway let some bulk flows go direct")
    return {
        f"bulk_{flows}_gbps": received * 8 / duration_s / 1e9,
        f"bulk_{flows}_cpu_s_per_gb": used_s / (received / 1e9),
    }


def round_trip(rig: Rig, duration_s: float) -> Figures:
    times_ns = array("q", bytes(8 * int(duration_s * 500_000)))
    with ThreadPoolExecutor(1) as pool, _flows(1, rig.connect) as ((client, server),):
        for sock in (client, server):
            sock.setblocking(True)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 5, 0))
        echoing = pool.submit(_load.echo, server.fileno())
        try:
            _load.ping(client.fileno(), _after(WARM_UP_S / 5), times_ns)
            count = _load.ping(client.fileno(), _after(duration_s), times_ns)
        finally:
            with suppress(OSError):
                server.shutdown(socket.SHUT_RD)
            echoing.result()
    return {
        "round_trip_p50_us": quantile(times_ns[:count], 0.5) / 1e3,
        "round_trip_p99_us": quantile(times_ns[:count], 0.99) / 1e3,
    }


@contextmanager
def _answering(rig: Rig) -> Iterator[None]:
    stop_fd = os.eventfd(0)
    with ThreadPoolExecutor(1) as pool, rig.client.entered():
        answering = pool.submit(_load.answer, rig.listener.fileno(), stop_fd)
        try:
            yield
        finally:
            os.eventfd_write(stop_fd, 1)
            answering.result()
            os.close(stop_fd)


def connections(rig: Rig, duration_s: float) -> Figures:
    front = sockaddr.pack(Address(*rig.address))
    with _answering(rig):
        _load.churn(front, CONCURRENT_CONNECTIONS, _after(WARM_UP_S))
        captured_before = rig.captured_count() if rig.gateway else 0
        before_s = usage.cpu_s(rig.pid)
        completed, failed = _load.churn(front, CONCURRENT_CONNECTIONS, _after(duration_s))
        used_s = usage.cpu_s(rig.pid) - before_s
    if rig.gateway:
        completed = min(completed, rig.captured_count() - captured_before)
    return {
        "connections_per_s": completed / duration_s,
        "connections_failed": failed,
        "connection_cpu_us": used_s * 1e6 / max(completed, 1),
    }


def added_connect_time(gateway: Rig, direct: Rig, per_s: float, duration_s: float) -> Figures:
    with _answering(direct):
        plain = time_connects(direct.address, per_s, duration_s)
    captured_before = gateway.captured_count()
    with _answering(gateway):
        spliced = time_connects(gateway.address, per_s, duration_s)
    captured = gateway.captured_count() - captured_before
    return {"captured_pct": 100 * captured / len(spliced.connects_s)} | {
        f"{name}_p{percent}_us": (quantile(ours, percent / 100) - quantile(base, percent / 100))
        * 1e6
        for name, ours, base in zip(("added", "first_bytes"), spliced, plain, strict=True)
        for percent in (50, 99)
    }


def idle(name: str, options: Options, flows: int) -> Figures:
    """On a fresh relay, so that memory left by another workload hides nothing."""
    with relays.running(name, options) as rig:

        def connect_and_greet() -> Pair:
            client, server = rig.connect()
            for sender, receiver in ((client, server), (server, client)):
                sender.sendall(b"hello")
                receiver.recv(5)
            return client, server

        with _flows(16, connect_and_greet):
            rss, descriptors = usage.rss_bytes(rig.pid), usage.descriptors(rig.pid)
            start_s = usage.cpu_s(rig.pid)
            with _flows(flows, connect_and_greet):
                open_s = usage.cpu_s(rig.pid)
                time.sleep(IDLE_S)
                figures = {
                    "cpu_pct": 100 * (usage.cpu_s(rig.pid) - open_s) / IDLE_S,
                    "bytes_per_flow": (usage.rss_bytes(rig.pid) - rss) / flows,
                    "descriptors_per_flow": (usage.descriptors(rig.pid) - descriptors) / flows,
                    "open_cpu_us_per_flow": (open_s - start_s) * 1e6 / flows,
                }
    return {f"idle_{flows}_{key}": value for key, value in figures.items()}


def start(options: Options) -> Figures:
    with relays.running(relays.OURS, options) as rig:
        return {"start_ready_s": rig.ready_after_s, "start_rss_mb": usage.rss_bytes(rig.pid) / 1e6}


def paths(options: Options, count: int, duration_s: float) -> Figures:
    """One bulk flow to each of many addresses, over a 40 ms link so that all are paced."""
    forward = f"{SITE_ADDRESS}:8000={CLIENT_ADDRESS}:8000"
    with (
        Testbed(LinkSpec.parse({"rate": 200, "rtt": 40, "buf": 40})) as bed,
        options.start_proxy(bed.site, "--forward", forward) as proxy,
    ):
        bed.server.ip("route add local 10.202.0.0/16 dev lo")
        bed.site.ip(f"route add 10.202.0.0/16 via {SERVER_ADDRESS}")
        with bed.client.entered():
            origin = socket.create_server((CLIENT_ADDRESS, 8000), backlog=4096)
        origin.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32768)
        origin.settimeout(30)
        proxy.wait_ready()
        bed.link.start()
        peers = [bed.server.socket() for _ in range(count)]
        for number, peer in enumerate(peers):
            peer.bind((f"10.202.{number // 250}.{number % 250 + 1}", 0))
            peer.setblocking(False)
            peer.connect_ex((SITE_ADDRESS, 8000))
        with origin, _flows(count, lambda: (origin.accept()[0], peers.pop())) as pairs:
            pid = proxy.process.pid
            _, used_s = stream(pairs, 4, duration_s, lambda: usage.cpu_s(pid, "warp-control"))
            modelled = proxy.get_json("/api/v1/paths?limit=1")["total"]
        bed.link.stop()
    if not used_s:
        raise BenchError("the proxy's control thread never ran, so there is nothing to measure")
    return {
        "paths_control_cpu_pct": 100 * used_s / duration_s,
        "paths_modelled": modelled,
    }
