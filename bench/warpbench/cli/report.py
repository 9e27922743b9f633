"""`warpbench report`."""

import math
from collections.abc import Iterable
from pathlib import Path

import click

from warpbench.report import summary
from warpbench.report.markdown import comparison_table, render_markdown
from warpbench.report.page import render_page
from warpbench.report.terminal import new_console, print_results, print_table
from warpbench.results import Results, write_whole
from warpproxy.cli.program import printable

markdown_option = click.option("--markdown", is_flag=True, help="Print the tables in Markdown.")


def show_tables(tables: Iterable[summary.Summary], *, markdown: bool) -> None:
    for table in tables:
        if not markdown:
            print_table(new_console(), table)
        elif table.rows:
            click.echo(render_markdown(table))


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
@markdown_option
def command(
    files: tuple[Path, ...], page: Path | None, verdicts: bool, step_s: float | None, markdown: bool
) -> None:
    """Show saved results. Of several FILES, a later one's run replaces an earlier one's."""
    if page and page.resolve() in map(Path.resolve, files):
        raise click.UsageError(f"--html would overwrite the results in {page}.")
    if step_s and math.isnan(step_s):
        raise click.UsageError("--timeline takes a number of seconds.")
    results = Results.load_all(files)
    console = new_console()
    for run in results.runs:
        if step_s:
            print_table(console, summary.timeline_table(run, step_s))
            console.print(printable(" ".join(f"{name}={n}" for name, n in run.counters.items())))
    if markdown:
        show_tables([comparison_table(results), summary.worst_table(results)], markdown=True)
        for caveat in summary.caveats(results):
            click.echo(printable(caveat), err=True)
    else:
        print_results(console, results)
    if verdicts:
        show_tables(summary.verdict_tables(results), markdown=markdown)
    if page:
        write_whole(page, render_page(results))
        click.echo(f"\nReport: {page}")
