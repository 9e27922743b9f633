"""`warpbench control-cost`: what the controller takes at a gateway with thousands of peers."""

import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click

from warpbench.cli.report import markdown_option, show_tables
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import isolate_process
from warpbench.proxy_process import ProxyProcess
from warpbench.report.saved import output_option, save_tables
from warpbench.report.summary import Summary
from warpbench.testbed import CLIENT_ADDRESS, SITE_ADDRESS, Testbed, peer_address
from warpbench.workloads import usage
from warpbench.workloads.load import abort, stream
from warpproxy.relay.budget import raise_descriptor_limit

_LINK = LinkSpec(rate_mbps=200)
_PORT = 8000
_BATCH = 200  # connections at once: fewer than any listener's backlog
_SPARE_DESCRIPTORS = 1500  # the proxy's pipes and reserve, under the same limit
_ORIGIN_BUFFER_BYTES = 32768
_WARM_UP_S = 5
_PATIENCE_S = 60
_MOST_CPU_PCT = 10
_MOST_KB_PER_PATH = 10


class Cost(NamedTuple):
    modelled_paths: int
    cpu_pct: float
    kb_per_path: float
    slowest_answer_ms: float
    goodput_mbps: float
    drop_pct: float


@click.command("control-cost")
@click.option(
    "--peers", type=click.IntRange(1, 60_000), default=9000, metavar="N", help="Default: 9000."
)
@click.option(
    "-d",
    "--duration",
    "duration_s",
    type=click.IntRange(1, 3600),
    default=15,
    metavar="SECONDS",
    help=f"Measured, after {_WARM_UP_S} s of warm-up. Default: 15.",
)
@markdown_option
@output_option
@click.option("--check", is_flag=True, help="Exit with 1 unless every target is met.")
def command(peers: int, duration_s: int, markdown: bool, output: Path | None, check: bool) -> None:
    """Measure the controller's CPU and memory with one bulk flow to each of many peers."""
    if raise_descriptor_limit() < (needed := 2 * peers + _SPARE_DESCRIPTORS):
        raise BenchError(f"{peers} peers need {needed} descriptors: raise `ulimit -Hn`")
    isolate_process()
    table = cost_table(measure(peers, duration_s), peers)
    show_tables([table], markdown=markdown)
    save_tables(output, [table])
    if check and any(tone == "bad" for _, tone in table.rows):
        raise BenchError("not every target is met")


def measure(peers: int, duration_s: float, warm_up_s: float = _WARM_UP_S) -> Cost:
    forward = f"{SITE_ADDRESS}:{_PORT}={CLIENT_ADDRESS}:{_PORT}"
    arguments = ["--forward", forward, "--congestion", "warp", "--drain-timeout", "0"]
    with ExitStack() as stack:
        bed = stack.enter_context(Testbed(_LINK, warmup_s=warm_up_s))
        proxy = stack.enter_context(ProxyProcess(bed.site, arguments))
        proxy.wait_ready()
        proxy.get("/healthz")
        pid = proxy.process.pid
        idle_bytes = usage.rss_bytes(pid)
        bed.link.start()
        pairs = list(_connect(bed, peers, stack))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        streaming = pool.submit(
            stream, pairs, warm_up_s, duration_s, lambda: usage.cpu_s(pid, "warp-control")
        )
        slowest_s = 0.0
        while not streaming.done():
            asked_s = time.monotonic()
            proxy.get("/healthz", _PATIENCE_S)
            slowest_s = max(slowest_s, time.monotonic() - asked_s)
            time.sleep(0.1)
        received_bytes, used_s = streaming.result()
        grown_bytes = usage.rss_bytes(pid) - idle_bytes
        report = bed.link.stop()
        modelled = proxy.get_json("/api/v1/paths?limit=1", _PATIENCE_S)["total"]
    if not used_s or not modelled:
        raise BenchError("the proxy's control thread never ran, so there is nothing to measure")
    return Cost(
        modelled_paths=modelled,
        cpu_pct=100 * used_s / duration_s,
        kb_per_path=grown_bytes / modelled / 1000,
        slowest_answer_ms=1000 * slowest_s,
        goodput_mbps=received_bytes * 8 / duration_s / 1e6,
        drop_pct=report.bottlenecks[0].drop_pct,
    )


def _connect(
    bed: Testbed, peers: int, stack: ExitStack
) -> Iterator[tuple[socket.socket, socket.socket]]:
    """The peers dial the proxy from across the link, and an origin behind it sends to them."""
    with bed.client.entered():
        origin = stack.enter_context(socket.create_server(("", _PORT), backlog=4 * _BATCH))
    origin.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ORIGIN_BUFFER_BYTES)
    origin.settimeout(_PATIENCE_S)
    for first in range(0, peers, _BATCH):
        dialling = []
        for peer in range(first, min(first + _BATCH, peers)):
            dialling.append(sock := bed.server.socket())
            stack.callback(abort, sock)
            sock.bind((peer_address(peer), 0))
            sock.setblocking(False)
            sock.connect_ex((SITE_ADDRESS, _PORT))
        for sock in dialling:
            try:
                accepted = origin.accept()[0]
            except TimeoutError:
                raise BenchError(f"the proxy took only about {first} connections") from None
            stack.callback(abort, accepted)
            yield accepted, sock


def cost_table(cost: Cost, peers: int) -> Summary:
    title = f"One bulk flow to each of {peers} peers, on {_LINK}"
    table = Summary(title, ["figure", "value", "target"], text_columns=1)
    judged = (
        ("paths modelled", cost.modelled_paths, peers, cost.modelled_paths >= peers),
        ("control thread, % of a core", cost.cpu_pct, _MOST_CPU_PCT, cost.cpu_pct <= _MOST_CPU_PCT),
        (
            "memory for a path and its flow, KB",
            cost.kb_per_path,
            _MOST_KB_PER_PATH,
            cost.kb_per_path <= _MOST_KB_PER_PATH,
        ),
    )
    for name, value, target, met in judged:
        cells = [name, f"{round(value, 1):g}", f"{'met' if met else 'missed'} ({target})"]
        table.rows.append((cells, "good" if met else "bad"))
    for name, value in (
        ("slowest answer of the event loop, ms", cost.slowest_answer_ms),
        ("Mbit/s", cost.goodput_mbps),
        ("drops %", cost.drop_pct),
    ):
        table.rows.append(([name, f"{value:.1f}", ""], "plain"))
    return table
