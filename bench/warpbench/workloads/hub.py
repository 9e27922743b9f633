"""The workload `calls`: each site of a hub makes a call, and loses 3% on the way out."""

import os
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from warpbench.namespaces import wait_for
from warpbench.topologies.hub import PUBLIC_ADDRESS, Hub
from warpbench.topologies.sites import ip_bytes
from warpbench.workloads import usage
from warpbench.workloads.dialler import PAIR_PORT, Dialler

_NEXT_PUBLIC, _PORT = "10.9.0.2", 5004
_CALL_INTERVAL_S, _CALL_BYTES = 0.02, 172
_SETTLING_S, _IDLE_S = 2, 3
_SO_RCVBUFFORCE = 33
_LOSS = """table ip loss { chain c { type filter hook forward priority 0;
    oifname uplink numgen random mod 100 < 3 drop; }; }"""


class _Sites:
    def __init__(self, diallers: list[Dialler], exchange: socket.socket) -> None:
        self._diallers, self._exchange = diallers, exchange
        self._selector = selectors.PollSelector()
        self._heard: list[set[bytes]] = [set() for _ in diallers]
        self._selector.register(exchange, selectors.EVENT_READ, self._hear)
        for dialler in diallers:
            self._selector.register(dialler.channel, selectors.EVENT_READ, dialler.listen)

    def run(self, duration_s: float) -> None:
        end_s = time.monotonic() + duration_s
        while True:
            for key, _ in self._selector.select(0.001):
                key.data()
            now_ns = time.monotonic_ns()
            for dialler in self._diallers:
                if dialler.due_ns <= now_ns:
                    dialler.act()
            if now_ns >= end_s * 1e9:
                return

    def run_until(self, condition: Callable[[], bool], what: str) -> None:
        def is_met() -> bool:
            self.run(0.05)
            return condition()

        wait_for(is_met, what)

    def call(self, duration_s: float) -> list[float]:
        """Returns the share of each site's datagrams that was lost."""
        turns, start_s = round(duration_s / _CALL_INTERVAL_S), time.monotonic()
        for turn in range(1, turns + 1):
            for index, dialler in enumerate(self._diallers):
                dialler.speak(bytes([index]) + os.urandom(_CALL_BYTES - 1))
            self.run(start_s + turn * _CALL_INTERVAL_S - time.monotonic())
        self.run(0.5)
        return [1 - len(each) / turns for each in self._heard]

    def _hear(self) -> None:
        with suppress(BlockingIOError):
            while datagram := self._exchange.recv(_CALL_BYTES):
                self._heard[datagram[0]].add(datagram)


def play(network: Hub) -> dict[str, float]:
    inside, carrier, hub, stack = network.client, network.carrier, network.server, network.resources
    proxy, keys, duration_s = network.proxies[0], network.keys, network.scenario.duration_s
    pid, count = proxy.process.pid, len(keys)

    def link_bytes() -> int:
        return ip_bytes(hub, "wan0", "tx") + ip_bytes(hub, "wan0", "rx")

    def to_hub(port: int) -> socket.socket:
        sock = stack.enter_context(inside.socket(kind=socket.SOCK_DGRAM))
        sock.connect((network.address(), port))
        return sock

    def rates(work: Callable[[], object]) -> tuple[float, float]:
        """The hub's share of a core, and the bits a second on its link."""
        before = time.monotonic(), usage.cpu_s(pid), link_bytes()
        work()
        span_s = time.monotonic() - before[0]
        return (usage.cpu_s(pid) - before[1]) / span_s, 8 * (link_bytes() - before[2]) / span_s

    def all_paired_at(address: str) -> bool:
        return proxy.log.count(f"paired with {address} ") >= count

    exchange = stack.enter_context(hub.socket(kind=socket.SOCK_DGRAM))
    exchange.bind(("", _PORT))
    exchange.setblocking(False)
    # Its own overflow would count as loss.
    with suppress(PermissionError):
        exchange.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 16 << 20)
    time.sleep(_SETTLING_S)
    alone_cores, _ = rates(lambda: time.sleep(_IDLE_S))
    alone_bytes = usage.rss_bytes(pid)
    sites = _Sites([Dialler(key, to_hub(PAIR_PORT), to_hub(_PORT)) for key in keys], exchange)
    sites.run_until(lambda: all_paired_at(PUBLIC_ADDRESS), "every site's pair")
    sites.run(_SETTLING_S)
    idle_cores, idle_bps = rates(lambda: sites.run(_IDLE_S))
    paired_bytes = usage.rss_bytes(pid)

    carrier.run("nft -f -", stdin=_LOSS)
    lost: list[float] = []
    call_cores, _ = rates(lambda: lost.extend(sites.call(duration_s)))

    network.translate_to(_NEXT_PUBLIC)
    moved_s = time.monotonic()
    carrier.run("conntrack -F")
    sites.run_until(lambda: all_paired_at(_NEXT_PUBLIC), "the new address")
    return {
        "lost_pct": 100 * sum(lost) / count,
        "worst_site_lost_pct": 100 * max(lost),
        "new_address_s": time.monotonic() - moved_s,
        "idle_site_cpu_pct": 100 * (idle_cores - alone_cores) / count,
        "calling_site_cpu_pct": 100 * (call_cores - alone_cores) / count,
        "kb_per_site": (paired_bytes - alone_bytes) / 1e3 / count,
        "idle_site_kbps": idle_bps / 1e3 / count,
    }
