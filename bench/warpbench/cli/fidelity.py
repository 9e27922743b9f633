"""`warpbench fidelity`: how far the simulator is from the kernel."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from warpbench.cli.report import markdown_option, show_tables
from warpbench.errors import BenchError
from warpbench.report.saved import output_option, save_tables
from warpbench.report.summary import Summary, contender_label, is_doubtful
from warpbench.results import Figures, Results, Run
from warpbench.sim.trial import Algorithm, simulate
from warpbench.stats import quantile

_MODELLED: dict[str, Algorithm] = {"warp": "warp", "cubic": "cubic", "bbr": "bbr"}


class Pair(NamedTuple):
    run: Run
    simulated: Figures

    @property
    def errors(self) -> tuple[float, float, float]:
        """Simulated less measured: goodput in percent, queue p95 in ms, drops in points."""
        measured, simulated = self.run.figures, self.simulated
        return (
            100 * (simulated.goodput_mbps / measured.goodput_mbps - 1),
            simulated.queue_p95_ms - measured.queue_p95_ms,
            simulated.drop_pct - measured.drop_pct,
        )


@click.command("fidelity")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@markdown_option
@output_option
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
    save_tables(output, [errors_table(pairs)])


def simulated_again(results: Results) -> Iterator[Pair]:
    for name, scenario in results.scenarios.items():
        for contender, runs in results.runs_of(name).items():
            if contender in _MODELLED and not (scenario.download and contender == "warp"):
                for run in (run for run in runs if not run.problems):
                    yield Pair(run, simulate(scenario, _MODELLED[contender], run.seed).figures)


def runs_table(pairs: Sequence[Pair]) -> Summary:
    figures = {"goodput_mbps": "Mbit/s", "queue_p95_ms": "queue p95 ms", "drop_pct": "drops %"}
    headings = [text for heading in figures.values() for text in (heading, "simulated")]
    table = Summary("Each run", ["scenario", "contender", "seed", *headings], text_columns=2)
    for run, simulated in pairs:
        cells = [run.scenario, contender_label(run) + " !" * is_doubtful(run), str(run.seed)]
        cells += [
            f"{getattr(side, key):.1f}" for key in figures for side in (run.figures, simulated)
        ]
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
