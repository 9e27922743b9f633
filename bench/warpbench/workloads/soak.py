"""`warpbench soak`."""

import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click

from warpbench.contenders.relays import Options
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import isolate_process
from warpbench.proxy_process import ProxyProcess
from warpbench.relaybench.cli import congestion_option
from warpbench.report.saved import output_option, save_tables
from warpbench.report.summary import Summary
from warpbench.testbed import CLIENT_ADDRESS, SERVER_ADDRESS, SITE_ADDRESS, Testbed
from warpbench.workloads import churn, usage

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
    metrics = dict(line.rsplit(" ", 1) for line in proxy.get("/metrics", 30)[1].splitlines())
    return Sample(
        flows=int(float(metrics["warpproxy_flows"])),
        pipes=int(float(metrics["warpproxy_pipes"])),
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


@click.command("soak")
@click.option(
    "-d",
    "--duration",
    "duration_s",
    type=click.FloatRange(1, 7 * 86400),
    default=1200,
    metavar="SECONDS",
    help="Default: 1200.",
)
@click.option(
    "--rate",
    type=click.FloatRange(1, 1000),
    default=100,
    help="The most connections a second. Default: 100.",
)
@congestion_option
@output_option
def command(duration_s: float, rate: float, congestion: str, output: Path | None) -> None:
    """Open, close and reset flows for a long time, and fail if the proxy leaks."""
    isolate_process()
    to_nowhere = ("--forward", f"{SITE_ADDRESS}:8001={CLIENT_ADDRESS}:1", "--log-level", "error")
    options = Options(congestion, proxy_arguments=to_nowhere)
    with (
        Testbed(LinkSpec.parse({"rate": 200, "rtt": 6})) as bed,
        options.start_proxy(
            bed.site, "--forward", f"{SITE_ADDRESS}:8000={CLIENT_ADDRESS}:8000"
        ) as proxy,
    ):
        bed.server.ip("route add local 10.202.0.0/16 dev lo")
        bed.site.ip(f"route add 10.202.0.0/16 via {SERVER_ADDRESS}")
        with bed.client.entered():
            origin = socket.create_server((CLIENT_ADDRESS, 8000))
        threading.Thread(target=churn.serve, args=(origin,), daemon=True).start()
        proxy.wait_ready()
        bed.link.start()
        time.sleep(0.2)
        samples = [take_sample(proxy)]

        def dial(chance: random.Random, refused: bool) -> socket.socket:
            source = (f"10.202.0.{chance.randint(1, PEERS)}", 0)
            return socket.create_connection((SITE_ADDRESS, 8000 + refused), 30, source)

        click.echo("".join(f"{name:>13}" for name in Sample._fields))
        _show(samples[0])
        stop = threading.Event()
        with bed.server.entered(), ThreadPoolExecutor(CLIENTS) as pool:
            try:
                clients = [
                    pool.submit(churn.keep_asking, dial, seed, stop, rate / CLIENTS)
                    for seed in range(CLIENTS)
                ]
                for _ in range(SAMPLES):
                    time.sleep(duration_s / SAMPLES)
                    samples.append(take_sample(proxy))
                    _show(samples[-1])
            finally:
                stop.set()
        counts = sum((client.result() for client in clients), Counter[str]())
        for _ in range(SETTLE_S):
            time.sleep(1)
            found = list(leaks(samples[0], samples[WARM_UP_SAMPLES], last := take_sample(proxy)))
            if not found:
                break
        _show(last)
        origin.shutdown(socket.SHUT_RDWR)
        origin.close()
        bed.link.stop()
    click.echo(f"{counts.total()} flows: {dict(counts)}")
    if counts["wrong"]:
        found.append(f"{counts['wrong']} flows had the wrong bytes or ending")
    title = f"{counts.total():,} flows in {duration_s:g} s: {'; '.join(found) or 'nothing leaked'}"
    table = Summary(title, ["when", *Sample._fields], text_columns=1)
    for when, sample in ("before", samples[0]), ("warm", samples[WARM_UP_SAMPLES]), ("after", last):
        table.rows.append(([when, *(f"{value:,}" for value in sample)], "plain"))
    save_tables(output, [table])
    if found:
        raise BenchError("; ".join(found))
    click.echo("Nothing leaked.")


def _show(sample: Sample) -> None:
    click.echo("".join(f"{value:>13,}" for value in sample))
