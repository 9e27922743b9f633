"""`warpbench relay`."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from warpbench.cli.measure import default_output
from warpbench.contenders import relays
from warpbench.contenders.relays import DIRECT, GATEWAY, OURS, PEERS, ROUTERS, TPROXY, Options, Rig
from warpbench.errors import BenchError
from warpbench.namespaces import isolate_process
from warpbench.relaybench.results import ROWS, RelayResults, judge, summarise
from warpbench.report.terminal import new_console, print_table
from warpbench.results import Machine, check_writable, write_whole
from warpbench.workloads import load as workloads
from warpbench.workloads import staleness
from warpbench.workloads.load import Figures
from warpproxy.relay.budget import raise_descriptor_limit

_TIMED: dict[str, Callable[[Rig, float], Figures]] = {
    "bulk-1": partial(workloads.bulk, flows=1),
    "bulk-64": partial(workloads.bulk, flows=64),
    "round-trip": workloads.round_trip,
    "connections": workloads.connections,
}
_WORKLOADS = [*_TIMED, "connect-time", "idle", "staleness", "paths", "start"]
_NEEDED_DESCRIPTORS = 19_000
_LIGHT_PER_S = 300

congestion_option = click.option(
    "--congestion",
    type=click.Choice(["warp", "auto", "bbr", "cubic"], case_sensitive=False),
    default="warp",
    show_default=True,
    help="warpproxy's algorithm.",
)


@click.command("relay")
@click.option(
    "-w",
    "--workload",
    "chosen",
    multiple=True,
    type=click.Choice(_WORKLOADS, case_sensitive=False),
    help="Repeatable. Default: all.",
)
@click.option(
    "--relay",
    "names",
    multiple=True,
    type=click.Choice([OURS, *PEERS, *ROUTERS], case_sensitive=False),
    help="Repeatable. Default: all.",
)
@click.option("--rounds", type=click.IntRange(1, 1000), default=7, show_default=True)
@click.option(
    "-d",
    "--duration",
    "duration_s",
    type=click.FloatRange(0.05, 60),
    default=1.0,
    metavar="SECONDS",
    help="Of each relay's turn in a round. Default: 1.",
)
@congestion_option
@click.option(
    "--pipe-bytes",
    type=click.IntRange(4096, 16 << 20),
    default=Options.pipe_bytes,
    show_default=True,
    help="For warpproxy and HAProxy alike.",
)
@click.option(
    "--proxy-arg",
    "proxy_arguments",
    multiple=True,
    metavar="ARGUMENT",
    help="One more argument for `warpproxy run`.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Default: results/relay-TIME.json.",
)
@click.option("--check", is_flag=True, help="Exit with 1 if a measured row misses its target.")
def command(
    chosen: Sequence[str],
    names: Sequence[str],
    rounds: int,
    duration_s: float,
    congestion: str,
    pipe_bytes: int,
    proxy_arguments: Sequence[str],
    output: Path | None,
    check: bool,
) -> None:
    """Measure what the relay costs on a plain veth link, beside HAProxy and nginx."""
    names = list(dict.fromkeys(names or [OURS, *PEERS, *ROUTERS]))
    if raise_descriptor_limit() < _NEEDED_DESCRIPTORS:
        raise BenchError(f"this needs {_NEEDED_DESCRIPTORS} descriptors: raise `ulimit -Hn`")
    results = RelayResults(
        command=sys.argv[1:],
        machine=Machine.this(),
        versions={name: relays.version_of(name) for name in names if name in (*PEERS, TPROXY)},
        samples={name: {} for name in names},
    )
    output = output or default_output("relay")
    check_writable(output)
    isolate_process()
    options = Options(congestion, pipe_bytes, proxy_arguments)
    try:
        with new_console(stderr=True).status("starting", refresh_per_second=1) as status:
            for name, figures in _measure(chosen or _WORKLOADS, names, options, rounds, duration_s):
                results.add(name, figures)
                status.update(f"{name}: {next(iter(figures))}")
    except OSError as error:
        raise BenchError(f"a workload failed: {error}") from None
    finally:
        write_whole(output, results.model_dump_json())
        print_table(new_console(), summarise(results))
    click.echo(f"Every sample is in {output}.")
    if check and not all(judged[1] for row in ROWS if (judged := judge(results, row))):
        raise BenchError("not every target is met")


def _measure(
    chosen: Sequence[str], names: Sequence[str], options: Options, rounds: int, duration_s: float
) -> Iterator[tuple[str, Figures]]:
    """The relays take short turns in shuffled order, so that they share the machine's noise."""
    chance = random.Random(1)
    for workload in (workload for name, workload in _TIMED.items() if name in chosen):
        with ExitStack() as stack:
            rigs = {name: stack.enter_context(relays.running(name, options)) for name in names}
            for _ in range(rounds):
                for name in chance.sample(names, len(names)):
                    yield name, workload(rigs[name], duration_s)
    if "connect-time" in chosen and GATEWAY in names:
        with relays.running(GATEWAY, options) as gateway, relays.running(DIRECT, options) as direct:
            half_rate = workloads.connections(gateway, duration_s)["connections_per_s"] / 2
            if not half_rate:
                raise BenchError("the gateway captured no connection")
            for _ in range(rounds):
                for kind, per_s in (("connect", half_rate), ("light", _LIGHT_PER_S)):
                    figures = workloads.added_connect_time(gateway, direct, per_s, duration_s)
                    yield GATEWAY, {f"{kind}_{key}": value for key, value in figures.items()}
    if "idle" in chosen:
        for name in (name for name in names if name not in ROUTERS):
            for flows in (900, 9000):
                yield name, workloads.idle(name, options, flows)
    if "staleness" in chosen and GATEWAY in names:
        for rate_mbps in staleness.RATES_MBPS:
            yield GATEWAY, staleness.beside_direct(options, rate_mbps, 6 * duration_s)
    if "paths" in chosen and OURS in names:
        yield OURS, workloads.paths(options, 1000, 8 * duration_s)
    if "start" in chosen and OURS in names:
        for _ in range(rounds):
            yield OURS, workloads.start(options)
