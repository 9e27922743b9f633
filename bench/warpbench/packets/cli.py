"""`warpbench packets`."""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import click
from pydantic import Field

from warpbench.cli.measure import default_output
from warpbench.cli.words import parse_seeds
from warpbench.errors import BenchError
from warpbench.links.link import Record
from warpbench.namespaces import isolate_process
from warpbench.packets import trial
from warpbench.packets.cases import CASES
from warpbench.report.summary import Summary, Tone
from warpbench.report.terminal import new_console, print_table
from warpbench.results import Machine, check_writable, write_whole
from warpbench.topologies import tunnels
from warpbench.workloads.udp import Figures

FORMAT_VERSION = 1


class Comparison(Record):
    proxied: Figures
    direct: Figures


class PacketResults(Record):
    version: int = FORMAT_VERSION
    command: list[str]
    machine: Machine
    #: By case, then by seed.
    runs: dict[str, dict[int, Comparison]] = Field(default_factory=dict)


@click.command("packets")
@click.argument("names", nargs=-1, type=click.Choice(list(CASES), case_sensitive=False))
@click.option("--seed", "seeds", multiple=True, metavar="N,N,...", help="Default: 1,2,3.")
@click.option("-d", "--duration", "duration_s", type=click.IntRange(1, 600), default=20)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Default: results/packets-TIME.json.",
)
@click.option("--check", is_flag=True, help="Exit with 1 if a case misses a target.")
def command(
    names: Sequence[str], seeds: Sequence[str], duration_s: int, output: Path | None, check: bool
) -> None:
    """Measure tunnels in transit and a pair. Default: all but those that need ESP in the kernel."""
    names = names or [name for name, case in CASES.items() if case.tunnel is not tunnels.esp]
    results = PacketResults(command=sys.argv[1:], machine=Machine.this())
    output = output or default_output("packets")
    check_writable(output)
    isolate_process()
    try:
        for name in dict.fromkeys(names):
            for seed in parse_seeds(seeds):
                click.echo(f"{name}, seed {seed}", err=True)
                results.runs.setdefault(name, {})[seed] = Comparison(
                    proxied=trial.run(CASES[name], seed, duration_s, is_direct=False),
                    direct=trial.run(CASES[name], seed, duration_s, is_direct=True),
                )
    finally:
        if results.runs:
            write_whole(output, results.model_dump_json(indent=1))
            print_table(new_console(), summarise(results))
            click.echo(f"\nResults: {output}")
    if check and (missed := [row[0] for row, tone in summarise(results).rows if tone == "bad"]):
        raise BenchError(f"these missed their targets: {', '.join(dict.fromkeys(missed))}")


def summarise(results: PacketResults) -> Summary:
    headings = ["case", "figure", "target", "warpproxy", "direct"]
    table = Summary("Medians; * marks a run in which the emulator fell behind", headings, 3)
    for name, runs in results.runs.items():
        case = CASES[name]
        sides = [run.proxied for run in runs.values()], [run.direct for run in runs.values()]
        doubt = "*" if any(figures.get("fell_behind") for side in sides for figures in side) else ""
        proxied, direct = map(_medians, sides)
        if direct.get("goodput_mbps"):
            proxied["of_direct"] = proxied["goodput_mbps"] / direct["goodput_mbps"]
        for figure, value in proxied.items():
            least, most = case.at_least.get(figure), case.at_most.get(figure)
            bounds = [f"{sign} {n:g}" for sign, n in ((">=", least), ("<=", most)) if n is not None]
            is_met = (least is None or value >= least) and (most is None or value <= most)
            tone: Tone = "plain" if not bounds else "good" if is_met else "bad"
            baseline = f"{direct[figure]:.2f}" if figure in direct else ""
            cells = [name + doubt, figure, ", ".join(bounds), f"{value:.2f}", baseline]
            table.rows.append((cells, tone))
    return table


def _medians(runs: Sequence[Figures]) -> Figures:
    names = (name for name in runs[0] if name != "fell_behind")
    return {name: statistics.median(run[name] for run in runs) for name in names}
