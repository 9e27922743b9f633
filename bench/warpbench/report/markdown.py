"""Tables for the docs, in Markdown."""

from collections.abc import Sequence

from warpbench.contenders import CONTENDERS, JUDGED
from warpbench.report.summary import Summary, cell, heading, is_doubtful, number
from warpbench.report.targets import check_targets, main_figure
from warpbench.results import Results, Run, median_figure
from warpproxy.cli.program import printable

LEGEND = "Each cell: the median (the seeds' range), the queue's p95, and the drops."


def comparison_table(results: Results, title: str = LEGEND) -> Summary:
    """A row for each scenario, with the contenders side by side."""
    present = [name for name in CONTENDERS if any(run.contender == name for run in results.runs)]
    headings = ["scenario", "figure", *(CONTENDERS[name].label for name in present), "targets"]
    table = Summary(title, headings, text_columns=len(headings))
    for name, scenario in results.scenarios.items():
        if runs := results.runs_of(name):
            figure, _ = main_figure(scenario)
            cells = [_outcome(runs.get(contender, []), figure) for contender in present]
            table.rows.append(([name, heading(figure), *cells, _targets(results, name)], "plain"))
    return table


def with_range(runs: Sequence[Run], figure: str) -> str:
    if (middle := median_figure(runs, figure)) is None:
        return "failed" if any(run.problems for run in runs) else ""
    values = [run.figures.get(figure) or 0 for run in runs]
    spread = f" ({number(min(values))}-{number(max(values))})" if len(runs) > 1 else ""
    return f"{number(middle)}{spread}"


def _outcome(runs: Sequence[Run], figure: str) -> str:
    parts = [with_range(runs, figure)]
    for key, form in ("queue_p95_ms", "{:.0f} ms"), ("drop_pct", "{:.1f}%"):
        parts += [] if (value := median_figure(runs, key)) is None else [form.format(value)]
    return ", ".join(parts) + "!" * any(map(is_doubtful, runs))


def _targets(results: Results, name: str) -> str:
    """A share has no column, so it is spelled out even when it is met."""
    runs = results.runs_of(name)
    checks = check_targets(results.scenarios[name], runs)
    if missed := [check for check in checks if not check.met]:
        word = "open" if all(check.lacking for check in missed) else "missed"
        return f"{word}: {', '.join(map(str, missed))}"
    share = cell(runs.get(JUDGED, ()), "share")
    return f"met: share {share}" if checks and share else "met" if checks else ""


def render_markdown(table: Summary) -> str:
    def line(cells: list[str]) -> str:
        texts = (printable(cell).replace("|", "\\|").replace("<", "\\<") for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    numbers = len(table.headings) - table.text_columns
    rule = "|" + "---|" * table.text_columns + "--:|" * numbers + "\n"
    rows = "".join(line(cells) for cells, _ in table.rows)
    title = f"{table.title}\n\n" if table.title else ""
    return f"{title}{line(table.headings)}{rule}{rows}" if rows else ""
