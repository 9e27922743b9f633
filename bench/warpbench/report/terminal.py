"""Reports on a terminal."""

from collections.abc import Iterable

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warpbench.report import summary
from warpbench.report.markdown import comparison_table, render_markdown
from warpbench.results import Results
from warpproxy.cli.program import printable

_STYLES = {"plain": "", "strong": "bold", "good": "green", "bad": "red"}
_PIPE_WIDTH = 240


def new_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def print_table(console: Console, content: summary.Summary) -> None:
    if not content.rows:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(content.headings):
        is_text = index < content.text_columns
        # A heading wraps, so that a number's column is no wider than it must be.
        stacked = heading if is_text else heading.replace(" ", "\n", 1)
        table.add_column(stacked, justify="left" if is_text else "right", overflow="fold")
    for cells, tone in content.rows:
        table.add_row(*(Text(printable(cell)) for cell in cells), style=_STYLES[tone])
    console.print()
    console.print(printable(content.title), style="bold")
    console.print(table)


def show_tables(tables: Iterable[summary.Summary], *, markdown: bool = False) -> None:
    for table in tables:
        if not markdown:
            print_table(new_console(), table)
        elif table.rows:
            click.echo(render_markdown(table))


def print_results(results: Results, *, markdown: bool = False) -> None:
    """With `markdown` the notes go to stderr."""
    flows, others = summary.figures_tables(results, list(results.scenarios))
    worst, targets = summary.worst_table(results), summary.targets_table(results)
    tables = (
        [comparison_table(results), others, worst] if markdown else [flows, others, worst, targets]
    )
    show_tables(tables, markdown=markdown)
    if caveats := "\n".join(map(printable, summary.caveats(results))):
        new_console(stderr=markdown).print(f"\n{caveats}", style="yellow", soft_wrap=True)
