"""`warpbench simulate`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.progress import track

from warpbench.cli import run
from warpbench.cli.words import parse_seeds
from warpbench.errors import BenchError
from warpbench.report import summary
from warpbench.report.targets import baselines
from warpbench.report.terminal import new_console, print_results, print_table
from warpbench.results import check_writable
from warpbench.scenario import Scenario, Stock
from warpbench.sim import naming
from warpbench.sim.runs import simulated_run
from warpbench.sim.trial import Algorithm

Step = TypeVar("Step")

_AS_IN_RUN = (
    "source",
    "rows",
    "seeds",
    "duration_s",
    "settings",
    "random_count",
    "crowd_count",
    "random_seed",
    "traces",
)
_RIVALS: tuple[Stock, ...] = ("cubic", "bbr")
_SIMULATED = (
    "Simulated: warp is the shipped code, but TCP, CUBIC and BBR are models of the kernel's. "
    "`warpbench run` measures."
)


@click.command("simulate", params=[p for p in run.command.params if p.name in _AS_IN_RUN])
@click.option(
    "--verdicts",
    is_flag=True,
    help="Score the verdicts against the true queue, and time how soon a new one is named.",
)
@click.option(
    "--force-verdict",
    "forced_verdict",
    type=click.Choice(["jitter", "congestion"]),
    help="Take all delay and loss for this, to show what the classifier is worth.",
)
@click.option("--baselines", "all_baselines", is_flag=True, help="Play CUBIC and BBR on every row.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the results, for `warpbench report`.",
)
@click.option("--check", is_flag=True, help="Exit with 1 unless every target is met.")
def command(
    seeds: Sequence[str],
    verdicts: bool,
    forced_verdict: str | None,
    all_baselines: bool,
    output: Path | None,
    check: bool,
    **choice: Any,
) -> None:
    """Play scenarios in the simulator, without a kernel or root.

    SOURCE is a TOML file or a bundled set: scorecard (the default), workloads, messages, recorded,
    transfers or netem.
    """
    chosen_seeds = parse_seeds(seeds)
    results = run.begin_results(link_kind="simulator", **choice)
    results.notes += [
        f"{name} has no warp: the simulator does not model a gateway that receives."
        for name, scenario in results.scenarios.items()
        if scenario.download
    ]
    results.notes += [
        f"{name} is played without near and far_sysctl, which only the kernel has."
        for name, scenario in results.scenarios.items()
        if scenario.near or scenario.far_sysctl
    ]
    if output:
        check_writable(output)
    trials = [
        (name, scenario, algorithm, seed)
        for name, scenario in results.scenarios.items()
        for algorithm in _algorithms(scenario, all_baselines)
        for seed in chosen_seeds
    ]
    results.runs = [simulated_run(*trial, forced_verdict) for trial in _with_progress(trials)]
    results.complete = True
    results.notes.append(_SIMULATED)
    if forced_verdict:
        results.notes.append(f"The verdict is forced to {forced_verdict}.")
    if output:
        results.save(output)

    console = new_console()
    print_results(console, results)
    if verdicts:
        for table in summary.verdict_tables(results):
            print_table(console, table)
        delays_s: dict[str, list[float]] = {}
        for name, scenario, algorithm, seed in _with_progress(trials):
            if algorithm == "warp" and not scenario.second_link:
                delays_s.setdefault(name, []).extend(
                    naming.delays_s(scenario, seed, forced_verdict)
                )
        print_table(console, naming.naming_table(results.scenarios, delays_s))
        if not any(delays_s.values()):
            console.print("\nNo queue lasted five RTTs or 20 ms, so there was none to name.")
    if check and not summary.meets_every_target(results):
        raise BenchError("not every target is met")


def _algorithms(scenario: Scenario, all_baselines: bool) -> list[Algorithm]:
    if scenario.download:
        return [scenario.download]
    return ["warp", *(name for name in _RIVALS if all_baselines or name in baselines(scenario))]


def _with_progress(steps: Sequence[Step]) -> Iterable[Step]:
    console = new_console(stderr=True)
    return track(
        steps, "simulating", console=console, transient=True, disable=not console.is_terminal
    )
