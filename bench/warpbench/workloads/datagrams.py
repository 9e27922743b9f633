"""The workload `datagrams`: what the packet path costs while it queues every full-size packet."""

import socket
import statistics
import struct
import time
from contextlib import suppress

from warpbench.topologies.sites import TwoSites, events
from warpbench.workloads.load import Figures

_PORT = 51820
_DATAGRAM_BYTES = 1472
_BURST_PACKETS, _DELAY_SAMPLES = 64, 200
_LOST_AFTER_S = 0.1
_RARE_LOSS = """table ip link { chain c { type filter hook prerouting priority -500;
    udp dport 51820 numgen inc mod 1500 == 700 drop; }; }"""


def _wireguard(counter: int) -> bytes:
    return struct.pack("<IIQ", 4, 1, counter).ljust(_DATAGRAM_BYTES, b"\0")


def play(network: TwoSites) -> Figures:
    proxies, duration_s = network.proxies, network.scenario.duration_s
    service = next(iter(network.scenario.proxies.values()))
    if proxies and service == "pair":
        network.hosts["far"].run("nft -f -", stdin=_RARE_LOSS)  # a clean link queues nothing
    network.start()
    time.sleep(0.5)
    sender = network.resources.enter_context(network.client.socket(kind=socket.SOCK_DGRAM))
    receiver = network.resources.enter_context(network.server.socket(kind=socket.SOCK_DGRAM))
    receiver.bind(("", _PORT))
    receiver.settimeout(_LOST_AFTER_S)
    sender.connect((network.address(), _PORT))
    sent = received = 0

    def exchange(order: range, pause_s: float = 0) -> float:
        nonlocal sent, received
        start_s = time.monotonic()
        for offset in order:
            sender.send(_wireguard(sent + offset))
            if pause_s:
                time.sleep(pause_s)
        with suppress(TimeoutError):
            for _ in order:
                receiver.recv(_DATAGRAM_BYTES)
                received += 1
        sent += len(order)
        return time.monotonic() - start_s

    # Reordering keeps a tunnel queued.
    for _ in range(50):
        exchange(range(1, -1, -1), 0.002)
    delays_s = []
    for _ in range(_DELAY_SAMPLES):
        time.sleep(0.001)
        delays_s.append(exchange(range(1)))

    def used() -> tuple[float, ...]:
        cpu_s = max((proxy.cpu_s() for proxy in proxies), default=time.thread_time())
        seen = events(proxies[0], service)["packets"] if proxies else 0
        return time.monotonic(), sent, seen, cpu_s

    before = used()
    while time.monotonic() < before[0] + duration_s:
        exchange(range(_BURST_PACKETS))
    span_s, packets, queued, cpu_s = (b - a for a, b in zip(before, used(), strict=True))
    return {
        "delay_us": 1e6 * statistics.median(delays_s),
        "packets_per_s": packets / span_s,
        "queued_pct": 100 * queued / packets,
        # With no proxy, that core also sends and receives.
        "packets_per_core_s": packets / cpu_s,
        "lost_packets": sent - received,
    }
