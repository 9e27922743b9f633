"""Reports on a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warpbench.report import summary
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


def print_results(console: Console, results: Results) -> None:
    print_table(console, summary.figures_table(results, list(results.scenarios)))
    print_table(console, summary.worst_table(results))
    print_table(console, summary.targets_table(results))
    if caveats := list(summary.caveats(results)):
        console.print()
    for caveat in caveats:
        console.print(printable(caveat), style="yellow")
