"""`warpbench hub`: many sites -- a carrier's NAT -- one hub, on plain veths.

The hub is a real proxy. The sites share one private and one public address, and each has a key.
"""

import os
import secrets
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from warpbench.namespaces import Namespace, connect, isolate_process
from warpbench.proxy_process import ProxyProcess
from warpbench.report.saved import output_option, save_tables
from warpbench.report.summary import Summary
from warpbench.report.terminal import new_console, print_table
from warpbench.topologies.tunnels import wait_for
from warpbench.workloads import usage
from warpbench.workloads.dialler import PAIR_PORT, Dialler
from warpproxy.config.pair_keys import PairKey

_HUB, _PUBLIC, _NEXT_PUBLIC, _PORT = "10.3.0.2", "10.9.0.1", "10.9.0.2", 5004
_CALL_INTERVAL_S, _CALL_BYTES = 0.02, 172
_SETTLING_S, _IDLE_S = 2, 3
_SO_RCVBUFFORCE = 33
_LOSS = """table ip loss { chain c { type filter hook forward priority 0;
    oifname uplink numgen random mod 100 < 3 drop; }; }"""


def _nat(address: str) -> str:
    return f"""table ip nat {{}}\ndelete table ip nat
    table ip nat {{ chain c {{ type nat hook postrouting priority 100;
        oifname uplink snat to {address} fully-random; }}; }}"""


@click.command("hub")
@click.option("--sites", "count", type=click.IntRange(1, 250), default=50)
@click.option("-d", "--duration", "duration_s", type=click.IntRange(1, 600), default=10)
@output_option
def command(count: int, duration_s: int, output: Path | None) -> None:
    """Measure one hub whose sites each make a call, and lose 3% on the way out."""
    isolate_process()
    table = Summary(f"{count} sites on one hub", ["figure", "target", "measured"], 2)
    with ExitStack() as stack:
        for name, value, most in _measure(stack, count, duration_s):
            cells = [name, "" if most is None else f"<= {most:g}", f"{value:.2f}"]
            table.rows.append(
                (cells, "plain" if most is None else "good" if value <= most else "bad")
            )
    print_table(new_console(), table)
    save_tables(output, [table])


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


def _measure(
    stack: ExitStack, count: int, duration_s: float
) -> list[tuple[str, float, float | None]]:
    inside, carrier, hub = (stack.enter_context(Namespace()) for _ in range(3))
    connect(inside, "192.168.0.2/24", carrier, "192.168.0.1/24")
    connect(carrier, "10.3.0.1/24", hub, f"{_HUB}/24", ("uplink", "wan0"))
    for host, router in (inside, "192.168.0.1"), (hub, "10.3.0.1"):
        host.ip(f"route add default via {router}")
    for router_host in (carrier, hub):
        router_host.sysctl({"net.ipv4.ip_forward": 1})
    carrier.run("nft -f -", stdin=_nat(_PUBLIC))
    keys = [PairKey(secrets.token_bytes(32)) for _ in range(count)]
    key_file = Path(stack.enter_context(TemporaryDirectory()), "keys")
    key_file.write_text("".join(f"{key.secret.hex()} s{n}\n" for n, key in enumerate(keys)))
    flags = ["--gateway", "wan0", "--pair", "any", "--pair-key-file", str(key_file)]
    proxy = stack.enter_context(ProxyProcess(hub, flags))
    proxy.wait_ready()
    pid = proxy.process.pid

    def to_hub(port: int) -> socket.socket:
        sock = stack.enter_context(inside.socket(kind=socket.SOCK_DGRAM))
        sock.connect((_HUB, port))
        return sock

    def rates(work: Callable[[], object]) -> tuple[float, float]:
        """The hub's share of a core, and the bits a second on its link."""
        before = time.monotonic(), usage.cpu_s(pid), _link_bytes(hub)
        work()
        span_s = time.monotonic() - before[0]
        return (usage.cpu_s(pid) - before[1]) / span_s, 8 * (_link_bytes(hub) - before[2]) / span_s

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
    sites.run_until(lambda: all_paired_at(_PUBLIC), "every site's pair")
    sites.run(_SETTLING_S)
    idle_cores, idle_bps = rates(lambda: sites.run(_IDLE_S))
    paired_bytes = usage.rss_bytes(pid)

    carrier.run("nft -f -", stdin=_LOSS)
    lost: list[float] = []
    call_cores, _ = rates(lambda: lost.extend(sites.call(duration_s)))

    carrier.run("nft -f -", stdin=_nat(_NEXT_PUBLIC))
    moved_s = time.monotonic()
    carrier.run("conntrack -F")
    sites.run_until(lambda: all_paired_at(_NEXT_PUBLIC), "the new address")
    return [
        ("datagrams lost %, of all sites", 100 * sum(lost) / count, 0.5),
        ("datagrams lost %, of the worst site", 100 * max(lost), None),
        ("s to follow every site to a new address", time.monotonic() - moved_s, 2),
        ("hub's % of a core for an idle site", 100 * (idle_cores - alone_cores) / count, None),
        (
            "hub's % of a core for a site with a call",
            100 * (call_cores - alone_cores) / count,
            None,
        ),
        ("hub's kB of memory for a site", (paired_bytes - alone_bytes) / 1e3 / count, None),
        ("kbit/s for an idle site, both ways", idle_bps / 1e3 / count, None),
    ]


def _link_bytes(host: Namespace) -> int:
    """Of IP, both ways."""
    with host.entered():
        rows = Path("/proc/thread-self/net/dev").read_text().splitlines()
    counts = next(row for row in rows if "wan0:" in row).partition(":")[2].split()
    return sum(int(counts[at]) - 14 * int(counts[at + 1]) for at in (0, 8))
