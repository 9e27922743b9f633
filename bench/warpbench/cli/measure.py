"""What `run` and `demo` share: running trials behind a progress bar, and keeping the results."""

import time
from collections.abc import Sequence
from pathlib import Path

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from warpbench.report.summary import contender_label, is_doubtful
from warpbench.report.terminal import new_console, print_results
from warpbench.results import Results, Run, check_writable
from warpbench.runner import run_trials
from warpbench.trial import Trial
from warpproxy.cli.program import printable

_SAVE_EVERY_S = 60

link_option = click.option(
    "--link",
    "link_kind",
    type=click.Choice(["emulator", "netem"]),
    default="emulator",
    show_default=True,
    help="What degrades the link. netem needs that kernel module, and has fewer options.",
)


def default_output(prefix: str) -> Path:
    return Path("results", f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}.json")


def measure(
    trials: Sequence[Trial], results: Results, output: Path, *, jobs: int = 1, retries: int = 0
) -> None:
    """Fills, saves and prints `results`. Finished runs are kept whatever ends the bench."""
    check_writable(output)
    console = new_console(stderr=True)
    minutes = sum(trial.scenario.duration_s + 1 for trial in trials) / jobs / 60
    progress = Progress(
        TextColumn(f"about {minutes:.1f} min", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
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
        results.runs.append(run)
        progress.advance(task)
        done = len(results.runs) - kept_before
        console.print(printable(_one_line(run, done, len(trials))), style="dim")
        # Saving takes CPU from the links that are running meanwhile.
        if jobs == 1 or time.monotonic() - saved_s > _SAVE_EVERY_S:
            results.save(output)
            saved_s = time.monotonic()

    try:
        with progress:
            run_trials(trials, keep, jobs=jobs, retries=retries)
        results.complete = True
    finally:
        if results.runs:
            results.save(output)
            print_results(new_console(), results)
            click.echo(f"\nResults: {output}")


def _one_line(run: Run, done: int, total: int) -> str:
    figures = run.figures
    return (
        f"{done}/{total} {run.scenario}, {contender_label(run)}, seed {run.seed}: "
        f"{figures.goodput_mbps:.1f} Mbit/s, queue p95 {figures.queue_p95_ms:.1f} ms, "
        f"drops {figures.drop_pct:.2f}%{' !' if is_doubtful(run) else ''}"
    )
