"""`warpbench report`."""

import math
from pathlib import Path

import click

from warpbench.report import summary
from warpbench.report.page import render_page
from warpbench.report.terminal import new_console, print_results, print_table
from warpbench.results import Results, write_whole
from warpproxy.cli.program import printable


@click.command("report")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a report with charts to this file.",
)
@click.option("--verdicts", is_flag=True, help="Score the verdicts against the true queue.")
@click.option(
    "--timeline",
    "step_s",
    type=click.FloatRange(0.1, 3600),
    metavar="SECONDS",
    help="Print each run's series, a row for every SECONDS.",
)
def command(
    files: tuple[Path, ...], page: Path | None, verdicts: bool, step_s: float | None
) -> None:
    """Show saved results. Of several FILES, a later one's run replaces an earlier one's."""
    if page and page.resolve() in map(Path.resolve, files):
        raise click.UsageError(f"--html would overwrite the results in {page}.")
    if step_s and math.isnan(step_s):
        raise click.UsageError("--timeline takes a number of seconds.")
    results = Results.load(files[0])
    for path in files[1:]:
        results.absorb(Results.load(path))
    console = new_console()
    for run in results.runs:
        if step_s:
            print_table(console, summary.timeline_table(run, step_s))
            console.print(printable(" ".join(f"{name}={n}" for name, n in run.counters.items())))
    print_results(console, results)
    if verdicts:
        print_table(console, summary.verdicts_table(results))
    if page:
        write_whole(page, render_page(results))
        click.echo(f"\nReport: {page}")
