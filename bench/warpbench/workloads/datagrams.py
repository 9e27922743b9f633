"""`warpbench packet-cost`: sender -- near -- far -- receiver, on plain veths."""

import secrets
import socket
import statistics
import struct
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from warpbench.namespaces import Namespace, connect, isolate_process
from warpbench.proxy_process import ProxyProcess
from warpbench.report.saved import output_option, save_tables
from warpbench.report.summary import Summary
from warpbench.report.terminal import new_console, print_table
from warpbench.topologies.sites import events
from warpbench.topologies.tunnels import wait_for

_TARGET = "10.3.0.2", 51820
_DATAGRAM_BYTES = 1472
_BURST_PACKETS, _DELAY_SAMPLES = 64, 200
_LOST_AFTER_S = 0.1
_RARE_LOSS = """table ip link { chain c { type filter hook prerouting priority -500;
    udp dport 51820 numgen inc mod 1500 == 700 drop; }; }"""


def _wireguard(counter: int) -> bytes:
    return struct.pack("<IIQ", 4, 1, counter).ljust(_DATAGRAM_BYTES, b"\0")


@click.command("packet-cost")
@click.option("-d", "--duration", "duration_s", type=click.IntRange(1, 60), default=3)
@output_option
def command(duration_s: int, output: Path | None) -> None:
    """Measure what the packet path costs a full-size packet while it queues every one."""
    isolate_process()
    headings = ["service", "delay us", "packets/s", "queued %", "packets/s for one core", "lost"]
    table = Summary(
        "Plain forwarding's core also sends and receives; the others' is the proxy's", headings, 1
    )
    for service in ("plain", "wireguard", "pair"):
        with ExitStack() as stack:
            figures = _measure(stack, service, duration_s)
        table.rows.append(([service, *(f"{figure:,.0f}" for figure in figures)], "plain"))
    print_table(new_console(), table)
    save_tables(output, [table])


def _measure(stack: ExitStack, service: str, duration_s: float) -> tuple[float, ...]:
    source, near, far, sink = (stack.enter_context(Namespace()) for _ in range(4))
    connect(source, "10.1.0.2/24", near, "10.1.0.1/24", ("eth0", "lan0"))
    connect(near, "10.2.0.1/24", far, "10.2.0.2/24", ("wan0", "wan0"))
    connect(far, "10.3.0.1/24", sink, "10.3.0.2/24", ("lan0", "eth0"))
    for host, gateway in (source, "1.0.1"), (near, "2.0.2"), (far, "2.0.1"), (sink, "3.0.1"):
        host.sysctl({"net.ipv4.ip_forward": 1})
        host.ip(f"route add default via 10.{gateway}")
    proxies = _start(stack, service, near, far)
    sender = stack.enter_context(source.socket(kind=socket.SOCK_DGRAM))
    receiver = stack.enter_context(sink.socket(kind=socket.SOCK_DGRAM))
    receiver.bind(_TARGET)
    receiver.settimeout(_LOST_AFTER_S)
    sender.connect(_TARGET)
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
    delay_us = 1e6 * statistics.median(delays_s)
    return delay_us, packets / span_s, 100 * queued / packets, packets / cpu_s, sent - received


def _start(stack: ExitStack, service: str, near: Namespace, far: Namespace) -> list[ProxyProcess]:
    flags = {far: ["--transit", service]} if service != "plain" else {}
    if service == "pair":
        key = Path(stack.enter_context(TemporaryDirectory()), "key")
        key.write_text(secrets.token_hex(32))
        # On a clean link no packet would be queued.
        far.run("nft -f -", stdin=_RARE_LOSS)
        partners = {near: "10.2.0.2", far: "10.2.0.1"}
        flags = {host: ["--pair", at, "--pair-key-file", str(key)] for host, at in partners.items()}
    proxies = [
        stack.enter_context(ProxyProcess(host, ["--gateway", "lan0", *words]))
        for host, words in flags.items()
    ]
    for proxy in proxies:
        proxy.wait_ready()
    wait_for(lambda: service != "pair" or all("paired with" in p.log for p in proxies), "the pair")
    time.sleep(0.5)
    return proxies
