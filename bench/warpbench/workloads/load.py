"""The workloads that measure what a relay costs, as fast as a wire allows."""

import os
import re
import socket
import struct
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from warpbench.contenders import CONTENDERS
from warpbench.errors import BenchError
from warpbench.stats import quantile
from warpbench.topologies.sites import TwoSites
from warpbench.workloads import _load, usage
from warpbench.workloads.connects import time_connects
from warpbench.workloads.plan import FIRST_PORT
from warpproxy.config import Address
from warpproxy.relay import sockaddr

Figures = dict[str, float]
Pair = tuple[socket.socket, socket.socket]

WARM_UP_S = 0.25
CONCURRENT_CONNECTIONS = 32


class Rig:
    """A listening server, and the relay before it, if there is one."""

    def __init__(self, network: TwoSites) -> None:
        self.client, self.pid = network.client, network.pid
        self.address = network.entry or network.address(), FIRST_PORT
        with network.server.entered():
            listener = socket.create_server((network.address(), FIRST_PORT), backlog=4096)
        self.listener = network.resources.enter_context(listener)
        self.listener.settimeout(10)
        captures = not network.entry and "--bypass" not in network.scenario.proxy_args
        self.gateway = network.proxies[0] if network.proxies and captures else None

    def connect(self) -> Pair:
        with self.client.entered():
            client = socket.create_connection(self.address, 10)
        return client, self.listener.accept()[0]

    def captured_count(self) -> float:
        """A gateway lets connections past its capacity go direct, and those must not count."""
        return self.gateway.metric("warpproxy_flows_opened_total") if self.gateway else 0

    def check_captured(self, count: int) -> None:
        if self.gateway and (captured := self.captured_count()) < count:
            raise BenchError(f"only {captured:g} of {count} flows were captured")

    def cpu_s(self, thread_name: str | None = None) -> float:
        return usage.cpu_s(self.pid, thread_name) if self.pid else 0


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


def throughput(network: TwoSites) -> Figures:
    rig, scenario = Rig(network), network.scenario
    hosts_s = []

    def cpu_s() -> float:
        hosts_s.append(time.process_time())
        return rig.cpu_s()

    with _flows(scenario.connections, rig.connect) as pairs:
        received, used_s = stream(pairs, WARM_UP_S, scenario.duration_s, cpu_s)
    rig.check_captured(scenario.connections)
    return {
        "gbps": received * 8 / scenario.duration_s / 1e9,
        "cpu_s_per_gb": used_s / (received / 1e9),
        # A veth does part of a gateway's receiving on the hosts' time.
        "hosts_cpu_s_per_gb": (hosts_s[1] - hosts_s[0]) / (received / 1e9),
    }


def round_trips(network: TwoSites) -> Figures:
    rig, duration_s = Rig(network), network.scenario.duration_s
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


def connections(network: TwoSites) -> Figures:
    return _connections(Rig(network), network.scenario.duration_s)


def _connections(rig: Rig, duration_s: float) -> Figures:
    front = sockaddr.pack(Address(*rig.address))
    with _answering(rig):
        _load.churn(front, CONCURRENT_CONNECTIONS, _after(WARM_UP_S))
        captured_before, before_s = rig.captured_count(), rig.cpu_s()
        joining_before_s = rig.cpu_s("warp-join")
        completed, failed = _load.churn(front, CONCURRENT_CONNECTIONS, _after(duration_s))
        used_s, joining_s = rig.cpu_s() - before_s, rig.cpu_s("warp-join") - joining_before_s
    counted = min(completed, rig.captured_count() - captured_before) if rig.gateway else completed
    return {
        "connections_per_s": counted / duration_s,
        "connections_failed": failed,
        "connection_cpu_us": used_s * 1e6 / max(counted, 1),
        "joining_cpu_us": joining_s * 1e6 / max(counted, 1),
    }


def connect_time(network: TwoSites) -> Figures:
    """What a gateway adds to a plain router's times, by default at half the rate that it can."""
    gateway, duration_s = Rig(network), network.scenario.duration_s
    plain_trial = replace(network.trial, contender=CONTENDERS["cubic"])
    direct = Rig(TwoSites(plain_trial, network.resources, network.stop_if_cancelled))
    per_s = network.scenario.per_s or _connections(gateway, duration_s)["connections_per_s"] / 2
    if not per_s:
        raise BenchError("the gateway captured no connection")
    with _answering(direct):
        plain = time_connects(direct.address, per_s, duration_s)
    captured_before = gateway.captured_count()
    with _answering(gateway):
        spliced = time_connects(gateway.address, per_s, duration_s)
    if not spliced.connects_s:
        raise BenchError("no connection was made: raise per_s or the duration")
    captured = gateway.captured_count() - captured_before
    return {"captured_pct": 100 * captured / len(spliced.connects_s)} | {
        f"{name}_p{percent}_us": (quantile(ours, percent / 100) - quantile(base, percent / 100))
        * 1e6
        for name, ours, base in zip(("added", "first_bytes"), spliced, plain, strict=True)
        for percent in (50, 99)
    }


def idle(network: TwoSites) -> Figures:
    rig, flows, duration_s = Rig(network), network.scenario.connections, network.scenario.duration_s

    def connect_and_greet() -> Pair:
        client, server = rig.connect()
        for sender, receiver in ((client, server), (server, client)):
            sender.sendall(b"hello")
            receiver.recv(5)
        if rig.gateway:
            time.sleep(0.0005)  # a burst would be shed, and go direct
        return client, server

    def held() -> Figures:
        slab_kb = re.findall(r"^Slab:\s+(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
        return {
            "bytes_per_flow": usage.rss_bytes(rig.pid) if rig.pid else 0,
            "descriptors_per_flow": usage.descriptors(rig.pid) if rig.pid else 0,
            "kernel_bytes_per_flow": 1024 * int(slab_kb[0]),
        }

    with _flows(16, connect_and_greet):
        before = held()
        with _flows(flows, connect_and_greet):
            open_s = rig.cpu_s()
            time.sleep(duration_s)
            figures = {key: (value - before[key]) / flows for key, value in held().items()}
            figures["idle_cpu_pct"] = 100 * (rig.cpu_s() - open_s) / duration_s
    rig.check_captured(flows)
    return figures


def start(network: TwoSites) -> Figures:
    ready_s = time.monotonic() - network.began_s
    return {"ready_s": ready_s, "rss_mb": usage.rss_bytes(network.proxies[0].process.pid) / 1e6}
