"""`warpbench groups`: whether a gateway divides its uplink as its config says."""

import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click

from warpbench.cli.report import markdown_option, show_tables
from warpbench.errors import BenchError
from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.namespaces import Namespace, isolate_process
from warpbench.proxy_process import ProxyProcess
from warpbench.report.saved import output_option, save_tables
from warpbench.report.summary import Summary
from warpbench.testbed import CLIENT_ADDRESS, Testbed, peer_address
from warpbench.workloads import _load
from warpbench.workloads.load import abort

_LINK_MBPS = 50
_PAYLOAD_MBPS = _LINK_MBPS * 1448 / MTU_BYTES
_WARM_UP_S = 3
_HOSTS = CLIENT_ADDRESS, "10.200.0.3"
_PORTS = 8000, 8001
_PEERS_EACH = 4
#: The first host, by each of the three things that a group can match.
_BY_LAN, _BY_FAR, _BY_PORT = f'lan = "{_HOSTS[0]}"', 'far = "10.203.1.0/24"', f"ports = {_PORTS[0]}"


class Target(NamedTuple):
    name: str
    #: Of the two hosts' goodputs in Mbit/s.
    figure: Callable[[float, float], float]
    least: float
    most: float = float("inf")


class Case(NamedTuple):
    """Two LAN hosts upload, each to a port and up to four peers of its own."""

    config: str
    flows: tuple[int, int]
    targets: Sequence[Target]
    #: What the first host's application sends, if not all that it can.
    offered_mbps: float | None = None


def _first(mbps: float, tolerance: float = 0.05) -> Target:
    return Target("first, Mbit/s", lambda a, _: a, mbps * (1 - tolerance), mbps * (1 + tolerance))


def _ratio(ratio: float) -> Target:
    return Target("first / second", lambda a, b: a / b, ratio * 0.9, ratio * 1.1)


def _group(match: str, terms: str) -> str:
    return f'[[group]]\nname = "first"\n{match}\n{terms}\n'


_FULL = Target("both, Mbit/s", lambda a, b: a + b, 0.9 * _PAYLOAD_MBPS)
_GUARANTEE = _group(_BY_LAN, 'guarantee = "35 Mbit/s"')
CASES = {
    "no-groups": Case("", (1, 8), [_FULL]),
    "cap-alone": Case(_group(_BY_FAR, 'cap = "2 Mbit/s"'), (4, 0), [_first(2)]),
    "cap": Case(_group(_BY_LAN, 'cap = "10 Mbit/s"'), (8, 1), [_first(10), _FULL]),
    "weight": Case(_group(_BY_PORT, "weight = 3"), (1, 8), [_ratio(3), _FULL]),
    "guarantee": Case(_GUARANTEE, (1, 8), [_first(35), _FULL]),
    "unused": Case(_GUARANTEE, (1, 8), [_first(5), _FULL], offered_mbps=5),
    "hosts": Case('[uplink]\nfairness = "host"', (1, 8), [_ratio(1), _FULL]),
    "uplink": Case(
        '[uplink]\nrate = "30 Mbit/s"\n' + _group(_BY_LAN, "weight = 2"),
        (1, 8),
        [_ratio(2), Target("both, Mbit/s", lambda a, b: a + b, 0.95 * 30, 1.05 * 30)],
    ),
}


@click.command("groups")
@click.argument("link", nargs=-1)
@click.option(
    "--case", "names", type=click.Choice(list(CASES)), multiple=True, help="Default: all."
)
@click.option(
    "-d",
    "--duration",
    "duration_s",
    type=click.IntRange(1, 3600),
    default=8,
    metavar="SECONDS",
    help=f"Measured in each case, after {_WARM_UP_S} s of warm-up. Default: 8.",
)
@markdown_option
@output_option
@click.option("--check", is_flag=True, help="Exit with 1 unless every target is met.")
def command(
    link: tuple[str, ...],
    names: tuple[str, ...],
    duration_s: int,
    markdown: bool,
    output: Path | None,
    check: bool,
) -> None:
    """Measure caps, weights and guarantees through a gateway, on a LINK of KEY=VALUE words."""
    options = dict(word.partition("=")[::2] for word in link)
    if "rate" in options:
        raise BenchError(f"the cases are made for {_LINK_MBPS} Mbit/s: leave rate out")
    spec = LinkSpec.parse({"rate": _LINK_MBPS, **options})
    isolate_process()
    columns = ["case", "figure", "flows", "Mbit/s", "value", "target"]
    table = Summary(f"Two LAN hosts upload through a gateway, on {spec}", columns, text_columns=2)
    for name in names or CASES:
        case = CASES[name]
        rates_mbps = measure(case, spec, duration_s)
        given = ["{} + {}".format(*case.flows), "{:.2f} + {:.2f}".format(*rates_mbps)]
        for target in case.targets:
            value = target.figure(*rates_mbps)
            is_met = target.least <= value <= target.most
            bounds = f"{target.least:.3g} to {target.most:.3g}".replace("to inf", "or more")
            verdict = f"{'met' if is_met else 'missed'} ({bounds})"
            cells = [name, target.name, *given, f"{value:.2f}", verdict]
            table.rows.append((cells, "good" if is_met else "bad"))
    show_tables([table], markdown=markdown)
    save_tables(output, [table])
    if check and any(tone == "bad" for _, tone in table.rows):
        raise BenchError("not every target is met")


def measure(case: Case, spec: LinkSpec, duration_s: float) -> list[float]:
    """What the far applications read from each host, in Mbit/s."""
    with ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "groups.toml")
        config.write_text(case.config)
        bed = stack.enter_context(Testbed(spec, warmup_s=_WARM_UP_S))
        bed.client.ip(f"address add {_HOSTS[1]}/24 dev eth0")
        arguments = ["--gateway", "lan0", "--congestion", "warp", "--drain-timeout", "0"]
        proxy = stack.enter_context(ProxyProcess(bed.site, [*arguments, "--config", str(config)]))
        proxy.wait_ready()
        bed.link.start()
        hosts = [_connect(bed, host, count, stack) for host, count in enumerate(case.flows)]
        pool = stack.enter_context(ThreadPoolExecutor(2 * len(hosts)))
        from_ns = time.monotonic_ns() + _WARM_UP_S * 10**9
        until_ns = from_ns + round(duration_s * 1e9)
        sending = [
            pool.submit(_send, senders, offered_mbps, until_ns)
            for (senders, _), offered_mbps in zip(hosts, (case.offered_mbps, None), strict=True)
        ]
        reading = [pool.submit(_read, receivers, from_ns, until_ns) for _, receivers in hosts]
        received_bytes = [each.result() for each in reading]
        for each in sending:
            each.result()
        proxy.check_relayed(sum(received_bytes))
    return [count * 8 / duration_s / 1e6 for count in received_bytes]


def _connect(
    bed: Testbed, host: int, count: int, stack: ExitStack
) -> tuple[list[socket.socket], list[socket.socket]]:
    def opened(namespace: Namespace, address: str, port: int) -> socket.socket:
        sock = namespace.socket()
        stack.callback(abort, sock)
        sock.settimeout(10)
        sock.bind((address, port))
        return sock

    listener = opened(bed.server, "", _PORTS[host])
    listener.listen()
    senders, receivers = [], []
    for flow in range(count):
        senders.append(opened(bed.client, _HOSTS[host], 0))
        senders[-1].connect((peer_address(256 * (host + 1) + flow % _PEERS_EACH), _PORTS[host]))
        receivers.append(listener.accept()[0])
        stack.callback(abort, receivers[-1])
    return senders, receivers


def _descriptors(socks: Sequence[socket.socket]) -> list[int]:
    for sock in socks:
        sock.setblocking(False)
    return [sock.fileno() for sock in socks]


def _send(socks: Sequence[socket.socket], offered_mbps: float | None, until_ns: int) -> None:
    if offered_mbps is None:
        _load.stream(_descriptors(socks), True, until_ns)
        return
    step_ns = 20_000_000
    for due_ns in range(time.monotonic_ns(), until_ns, step_ns):
        time.sleep(max(due_ns - time.monotonic_ns(), 0) / 1e9)
        socks[0].sendall(bytes(round(offered_mbps * step_ns / 8000)))


def _read(socks: Sequence[socket.socket], from_ns: int, until_ns: int) -> int:
    _load.stream(_descriptors(socks), False, from_ns)
    return _load.stream(_descriptors(socks), False, until_ns)
