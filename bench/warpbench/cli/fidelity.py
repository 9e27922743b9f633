"""`warpbench fidelity`: how far the simulator is from the kernel."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from warpbench.cli import options
from warpbench.errors import BenchError
from warpbench.report.summary import Summary, cell, contender_label, is_doubtful
from warpbench.report.terminal import show_tables
from warpbench.results import Results, Run
from warpbench.sim.runs import simulated_run
from warpbench.sim.trial import Algorithm
from warpbench.stats import quantile

_FIGURES = {"goodput_mbps": "Mbit/s", "queue_p95_ms": "queue p95 ms", "drop_pct": "drops %"}
_MODELLED: dict[str, Algorithm] = {"warp": "warp", "cubic": "cubic", "bbr": "bbr"}


class Pair(NamedTuple):
    run: Run
    simulated: Run

    @property
    def errors(self) -> tuple[float, float, float]:
        """Simulated less measured: goodput in percent, queue p95 in ms, drops in points."""
        rates, queues, drops = ([run.figures.get(key) or 0 for run in self] for key in _FIGURES)
        return 100 * (rates[1] / rates[0] - 1), queues[1] - queues[0], drops[1] - drops[0]


@click.command("fidelity")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.markdown
@options.output
def command(files: tuple[Path, ...], markdown: bool, output: Path | None) -> None:
    """Play the runs of `warpbench run` again in the simulator, and give its error.

    Use the build that measured them.
    """
    results = Results.load_all(files)
    if results.link_kind == "simulator":
        raise BenchError("these results are simulated: give a file from `warpbench run`")
    if not (pairs := list(simulated_again(results))):
        raise BenchError(f"no run can be simulated: that takes {', '.join(_MODELLED)} and data")
    show_tables([runs_table(pairs), errors_table(pairs)], markdown=markdown)
    if output:
        results.runs, results.link_kind = [pair.simulated for pair in pairs], "simulator"
        results.save(output)


def simulated_again(results: Results) -> Iterator[Pair]:
    for name, scenario in results.scenarios.items():
        for contender, runs in results.runs_of(name).items() if scenario.topology == "site" else ():
            if contender in _MODELLED and not (scenario.download and contender == "warp"):
                for run in (run for run in runs if not run.problems):
                    yield Pair(run, simulated_run(name, scenario, _MODELLED[contender], run.seed))


def runs_table(pairs: Sequence[Pair]) -> Summary:
    headings = [text for heading in _FIGURES.values() for text in (heading, "simulated")]
    table = Summary("Each run", ["scenario", "contender", "seed", *headings], text_columns=2)
    for run, simulated in pairs:
        cells = [run.scenario, contender_label(run) + " !" * is_doubtful(run), str(run.seed)]
        cells += [cell([side], key) for key in _FIGURES for side in (run, simulated)]
        table.rows.append((cells, "plain"))
    return table


def errors_table(pairs: Sequence[Pair]) -> Summary:
    table = Summary(
        "The simulator's error: the median with its sign, and the median and p90 of its size",
        ["contender", "runs"],
        text_columns=1,
    )
    for heading in ("goodput %", "queue p95 ms", "drops, points"):
        table.headings += [heading, "size", "p90"]
    for contender in _MODELLED:
        if group := [pair for pair in pairs if pair.run.contender == contender]:
            cells = [contender_label(group[0].run), str(len(group))]
            for errors in zip(*(pair.errors for pair in group), strict=True):
                sizes = [abs(error) for error in errors]
                cells += [f"{median(errors):+.1f}", f"{median(sizes):.1f}"]
                cells.append(f"{quantile(sizes, 0.9):.1f}")
            table.rows.append((cells, "plain"))
    return table
