"""`warpbench deployments`."""

import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import click
from pydantic import Field

from warpbench.cli.measure import default_output
from warpbench.cli.words import parse_seeds
from warpbench.deployments import trial
from warpbench.deployments.cases import CASES
from warpbench.errors import BenchError
from warpbench.links.link import Record
from warpbench.namespaces import isolate_process
from warpbench.report.summary import Summary, Tone
from warpbench.report.terminal import new_console, print_table
from warpbench.results import Machine, check_writable, write_whole
from warpbench.scenario import load_scenarios

FORMAT_VERSION = 1


class DeploymentResults(Record):
    version: int = FORMAT_VERSION
    command: list[str]
    machine: Machine
    #: By case, then by seed.
    runs: dict[str, dict[int, trial.Figures]] = Field(default_factory=dict)

    def median(self, name: str, figure: str = "goodput_mbps") -> float:
        return float(statistics.median(getattr(run, figure) for run in self.runs[name].values()))


@click.command("deployments")
@click.argument("names", nargs=-1, type=click.Choice(list(CASES), case_sensitive=False))
@click.option("--seed", "seeds", multiple=True, metavar="N,N,...", help="Default: 1,2,3.")
@click.option(
    "-d", "--duration", "duration_s", type=click.IntRange(4, 600), default=20, show_default=True
)
@click.option(
    "--congestion",
    type=click.Choice(["warp", "auto", "bbr", "cubic"], case_sensitive=False),
    default="warp",
    show_default=True,
    help="warpproxy's algorithm.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Default: results/deployments-TIME.json.",
)
@click.option("--check", is_flag=True, help="Exit with 1 if a case misses its target.")
def command(
    names: Sequence[str],
    seeds: Sequence[str],
    duration_s: int,
    congestion: str,
    output: Path | None,
    check: bool,
) -> None:
    """Measure a gateway, a sidecar and tunnels. Default: all but IPsec, which needs ESP."""
    names = names or [name for name, case in CASES.items() if case.tunnel != "ipsec"]
    trials = [(name, seed) for name in dict.fromkeys(names) for seed in parse_seeds(seeds)]
    random.Random(0).shuffle(trials)
    scenarios = load_scenarios("scorecard")
    results = DeploymentResults(command=sys.argv[1:], machine=Machine.this())
    output = output or default_output("deployments")
    check_writable(output)
    isolate_process()
    try:
        for done, (name, seed) in enumerate(trials, 1):
            case = CASES[name]
            figures = trial.run(case, scenarios[case.scenario].link, seed, duration_s, congestion)
            results.runs.setdefault(name, {})[seed] = figures
            line = f"{done}/{len(trials)} {name}, seed {seed}: {figures.goodput_mbps:.1f} Mbit/s"
            click.echo(line, err=True)
    finally:
        if results.runs:
            write_whole(output, results.model_dump_json(indent=1))
            print_table(new_console(), summarise(results))
            click.echo(f"\nResults: {output}")
    if check and (missed := [row[0] for row, tone in summarise(results).rows if tone == "bad"]):
        raise BenchError(f"these missed their targets: {', '.join(missed)}")


def summarise(results: DeploymentResults) -> Summary:
    headings = ["case", "link", "target", "ratio", "goodput Mbit/s", "queue p95 ms", "drops %"]
    table = Summary("Medians; * marks a run in which the emulator fell behind", headings, 3)
    for name, case in CASES.items():
        if name not in results.runs:
            continue
        target = ratio = ""
        tone: Tone = "plain"
        if case.target and case.target[0] in results.runs:
            baseline, multiple = case.target
            reached = results.median(name) / max(results.median(baseline), 1e-9)
            target, ratio = f"{multiple:g}x {baseline}", f"{reached:.2f}"
            tone = "good" if reached >= multiple else "bad"
        doubt = "*" if any(run.fell_behind for run in results.runs[name].values()) else ""
        figures = (
            results.median(name, key) for key in ("goodput_mbps", "queue_p95_ms", "drop_pct")
        )
        cells = [name + doubt, case.scenario, target, ratio, *(f"{n:.1f}" for n in figures)]
        table.rows.append((cells, tone))
    return table
