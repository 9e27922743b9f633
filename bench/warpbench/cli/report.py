"""`warpbench report`."""

import math
from pathlib import Path

import click

from warpbench.cli import options
from warpbench.errors import BenchError
from warpbench.report import summary
from warpbench.report.page import render_page
from warpbench.report.plot import render_plot
from warpbench.report.terminal import print_results, show_tables
from warpbench.results import Results, write_whole
from warpproxy.cli.program import printable


@click.command("report")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--html", "page", type=options.FILE, help="Write a report with charts to this file.")
@click.option("--plot", type=options.FILE, help="Draw each contender's speed and queue as SVG.")
@click.option("--verdicts", is_flag=True, help="Score the verdicts against the true queue.")
@options.number("--timeline step_s", 0.1, 3600, None, "Print each run in steps of so many seconds.")
@options.markdown
def command(
    files: tuple[Path, ...],
    page: Path | None,
    plot: Path | None,
    verdicts: bool,
    step_s: float | None,
    markdown: bool,
) -> None:
    """Show saved results. Of several FILES, a later one's run replaces an earlier one's."""
    for flag, path in ("--html", page), ("--plot", plot):
        if path and path.resolve() in map(Path.resolve, files):
            raise click.UsageError(f"{flag} would overwrite the results in {path}.")
    if step_s and math.isnan(step_s):
        raise click.UsageError("--timeline takes a number of seconds.")
    results = Results.load_all(files)
    for run in results.runs:
        if step_s:
            show_tables([summary.timeline_table(run, step_s)])
            click.echo(printable(" ".join(f"{name}={n}" for name, n in run.counters.items())))
    print_results(results, markdown=markdown)
    if verdicts:
        show_tables(summary.verdict_tables(results), markdown=markdown)
    for path, render in (page, render_page), (plot, render_plot):
        if path:
            write_whole(path, render(results))
            click.echo(f"\nReport: {path}")
    for disagreement in summary.disagreements(results):
        raise BenchError(disagreement)
