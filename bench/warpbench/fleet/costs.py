"""What a gateway spends on a flow, a connection and a gigabit, measured on plain veths."""

import re
import socket
import time
from contextlib import ExitStack
from pathlib import Path

from warpbench.errors import BenchError
from warpbench.links.link import Record
from warpbench.topologies.ecmp import captured_flows, start_gateway
from warpbench.topologies.fleet import CLIENTS, LAN, SERVERS, WAN, Site, gateway_host, route
from warpbench.workloads import usage
from warpbench.workloads.load import WARM_UP_S, Pair, abort, stream

_IDLE_FLOWS = 3000
_BULK_FLOWS = 16
_BULK_S = 3
_IDLE_PORT, _BULK_PORT, _DIRECT_PORT = 8000, 8001, 8002


class Costs(Record):
    #: The proxy's resident memory, and the kernel's objects beyond a direct connection's.
    idle_flow_bytes: float
    #: To open, greet and reset one: on all of the proxy's threads, and on the joining one alone.
    connection_cpu_us: float
    connection_loop_us: float
    #: The proxy's own threads.
    proxy_cores_per_gbps: float
    #: With the two hosts and the routers, on whose time a veth does the gateway's receiving.
    all_cores_per_gbps: float


class _Rig:
    def __init__(self, site: Site) -> None:
        self._site = site
        site.wire_server()
        route(site.inner, SERVERS, LAN, gateway_host(0))
        route(site.outer, CLIENTS, WAN, gateway_host(0))
        self.proxy = start_gateway(site, 0, "--congestion", "warp", "--bypass", f":{_DIRECT_PORT}")
        self.proxy.wait_ready()
        self.pid = self.proxy.process.pid

    def open_flows(self, stack: ExitStack, count: int, port: int) -> list[Pair]:
        address = (SERVERS.address(2), port)
        with self._site.server.entered():
            listener = socket.create_server(address)
        listener.settimeout(10)
        pairs = []
        with listener, self._site.client.entered():
            for _ in range(count):
                stack.callback(abort, client := socket.create_connection(address, 10))
                stack.callback(abort, server := listener.accept()[0])
                for sender, receiver in ((client, server), (server, client)):
                    sender.sendall(b"hello")
                    receiver.recv(5)
                pairs.append((client, server))
                time.sleep(0.0005)  # A burst would be shed, and go direct.
        if port != _DIRECT_PORT and (captured := captured_flows(self.proxy)) != count:
            raise BenchError(f"only {captured} of {count} flows were captured: try a quiet machine")
        return pairs

    def memory_bytes(self) -> int:
        slab = re.search(r"^Slab:\s+(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
        assert slab
        return int(slab[1]) * 1024 + usage.rss_bytes(self.pid)

    def cpu_s(self) -> tuple[float, float]:
        return usage.cpu_s(self.pid), usage.cpu_s(self.pid, "warp-join")


def measure() -> Costs:
    with Site(1) as site:
        rig = _Rig(site)
        with ExitStack() as flows:
            empty_bytes = rig.memory_bytes()
            rig.open_flows(flows, _IDLE_FLOWS, _DIRECT_PORT)
            direct_bytes, before_s = rig.memory_bytes(), rig.cpu_s()
            rig.open_flows(flows, _IDLE_FLOWS, _IDLE_PORT)
            extra_bytes = (rig.memory_bytes() - direct_bytes) - (direct_bytes - empty_bytes)
        time.sleep(0.5)
        cpu_s, loop_s = (now - then for now, then in zip(rig.cpu_s(), before_s, strict=True))

        proxy_s: list[float] = []

        def all_cpu_s() -> float:
            proxy_s.append(usage.cpu_s(rig.pid))
            return proxy_s[-1] + time.process_time()

        with ExitStack() as flows:
            pairs = rig.open_flows(flows, _BULK_FLOWS, _BULK_PORT)
            received_bytes, all_s = stream(pairs, 4 * WARM_UP_S, _BULK_S, all_cpu_s)
    gigabits = received_bytes * 8 / 1e9
    return Costs(
        idle_flow_bytes=extra_bytes / _IDLE_FLOWS,
        connection_cpu_us=cpu_s * 1e6 / _IDLE_FLOWS,
        connection_loop_us=loop_s * 1e6 / _IDLE_FLOWS,
        proxy_cores_per_gbps=(proxy_s[-1] - proxy_s[0]) / gigabits,
        all_cores_per_gbps=all_s / gigabits,
    )
