"""What every measuring command does: it plays trials behind a progress bar, and keeps the runs."""

import time
from collections.abc import Sequence
from pathlib import Path

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from warpbench.cli.choice import Choice
from warpbench.contenders import JUDGED
from warpbench.errors import BenchError
from warpbench.namespaces import is_real_root, isolate_process
from warpbench.report import summary
from warpbench.report.targets import main_figure
from warpbench.report.terminal import new_console, print_results
from warpbench.results import Results, Run, check_writable
from warpbench.runner import run_trials
from warpbench.trial import Trial
from warpproxy.cli.program import printable

_SAVE_EVERY_S = 60


def default_output(prefix: str) -> Path:
    return Path("results", f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}.json")


def play(
    choice: Choice,
    output: Path | None,
    *,
    jobs: int = 1,
    retries: int = 0,
    resume: bool = False,
    check: bool = False,
    markdown: bool = False,
) -> Results:
    results, trials = choice.begin()
    if resume and output and output.exists():
        earlier = Results.load(output)
        earlier.runs = [run for run in earlier.runs if not run.problems]
        results.absorb(earlier)
    if not choice.simulated:
        isolate(trials)
    try:
        measure(missing(trials, results), results, output, jobs=jobs, retries=retries)
    finally:
        if results.runs:
            print_results(results, markdown=markdown)
            click.echo(f"\nResults: {output}" if output else "", err=markdown)
    if summary.has_failed(results):
        raise BenchError("a run failed: see the lines marked ! above")
    if check:
        check_targets_met(results)
    return results


def check_targets_met(results: Results) -> None:
    if not summary.meets_every_target(results):
        raise BenchError("not every target is met by a valid run")


def missing(trials: Sequence[Trial], results: Results) -> list[Trial]:
    done = {run.key for run in results.runs}
    return [trial for trial in trials if trial.key not in done]


def isolate(trials: Sequence[Trial]) -> None:
    isolate_process()
    if not is_real_root() and any(trial.contender.proxy_congestion == JUDGED for trial in trials):
        raise BenchError("warp needs eBPF, and so root: use sudo, or -c cubic,bbr,auto")


def measure(
    trials: Sequence[Trial],
    results: Results,
    output: Path | None,
    *,
    jobs: int = 1,
    retries: int = 0,
    keeps_series: bool = True,
) -> None:
    """Fills and saves `results`. Finished runs are kept whatever ends the bench."""
    if output:
        check_writable(output)
    console, is_simulated = new_console(stderr=True), results.link_kind == "simulator"
    minutes = sum(trial.estimate_s for trial in trials) / jobs / 60
    progress = Progress(
        TextColumn("simulating" if is_simulated else f"about {minutes:.1f} min", markup=False),
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=console,
        transient=True,
        refresh_per_second=1,
        disable=not console.is_terminal,
    )
    task = progress.add_task("", total=len(trials))
    saved_s, kept_before = time.monotonic(), len(results.runs)

    def keep(run: Run) -> None:
        nonlocal saved_s
        run.commit = results.machine.commit
        if not keeps_series:
            run.drop_series()
        results.runs.append(run)
        progress.advance(task)
        if not is_simulated:
            line = f"{len(results.runs) - kept_before}/{len(trials)} {_one_line(run, results)}"
            console.print(printable(line), style="dim")
        # Saving takes CPU from the runs that go on meanwhile.
        is_alone = jobs == 1 and not is_simulated
        if output and (is_alone or time.monotonic() - saved_s > _SAVE_EVERY_S):
            results.save(output)
            saved_s = time.monotonic()

    try:
        with progress:
            run_trials(trials, keep, jobs=jobs, retries=retries)
        results.complete = True
    finally:
        if output and results.runs:
            results.save(output)


def _one_line(run: Run, results: Results) -> str:
    keys = main_figure(results.scenarios[run.scenario])[0], "queue_p95_ms", "drop_pct"
    figures = [
        f"{summary.heading(key)} {text}" for key in keys if (text := summary.cell([run], key))
    ]
    which = f"{run.scenario}, {summary.contender_label(run)}, seed {run.seed}"
    return f"{which}: {', '.join(figures)}{' !' * summary.is_doubtful(run)}"
