"""Tables for the docs, in Markdown."""

from warpbench.contenders import JUDGED
from warpbench.report.summary import COLUMNS, Summary, is_doubtful
from warpbench.report.targets import check_targets
from warpbench.results import Results, Run, median_figure
from warpproxy.cli.program import printable

_COSTS = ("queue_p95_ms", "drop_pct")
# Contender: its name in a heading, and its figures after the goodput.
_CONTENDERS = {
    JUDGED: ("warp", _COSTS),
    "auto": ("auto", _COSTS),
    "bbr": ("BBR", _COSTS),
    "cubic": ("CUBIC", _COSTS),
    "proxy-bbr": ("proxied BBR", ()),
    "proxy-cubic": ("proxied CUBIC", ()),
    "kcptun": ("kcptun", (*_COSTS, "overhead_pct")),
}


def comparison_table(results: Results) -> Summary:
    """A row for each scenario, with the contenders side by side."""
    present = [name for name in _CONTENDERS if any(run.contender == name for run in results.runs)]
    has_range = len({run.seed for run in results.runs if run.contender == JUDGED}) > 1
    headings = ["scenario", "targets"]
    for contender in present:
        label, figures = _CONTENDERS[contender]
        headings += [f"{label} Mbit/s", *(["range"] if has_range and contender == JUDGED else [])]
        headings += [COLUMNS[figure][0] for figure in figures]
    table = Summary("Medians of the seeds", headings, text_columns=2)
    for name in results.scenarios:
        runs = results.runs_of(name)
        cells = [name, targets_cell(results, name)]
        for contender in present:
            group = runs.get(contender, [])
            cells.append(_cell(group, "goodput_mbps") + " !" * any(map(is_doubtful, group)))
            if has_range and contender == JUDGED:
                rates = [run.figures.goodput_mbps for run in group]
                cells.append(f"{min(rates):.1f}-{max(rates):.1f}" if rates else "")
            cells += [_cell(group, figure) for figure in _CONTENDERS[contender][1]]
        table.rows.append((cells, "plain"))
    return table


def _cell(runs: list[Run], figure: str) -> str:
    value = median_figure(runs, figure)
    return "" if value is None else format(value, COLUMNS[figure][1])


def targets_cell(results: Results, name: str) -> str:
    """A target whose figure has no column is spelled out even when it is met."""
    checks = check_targets(results.scenarios[name], results.runs_of(name))
    if missed := [check for check in checks if not check.met]:
        word = "open" if all(check.lacking for check in missed) else "missed"
        return f"{word}: {', '.join(map(str, missed))}"
    unseen = ", ".join(str(check) for check in checks if check.key not in ("goodput", *_COSTS))
    return f"met: {unseen}" if unseen else "met" if checks else ""


def render_markdown(table: Summary) -> str:
    def line(cells: list[str]) -> str:
        texts = (printable(cell).replace("|", "\\|").replace("<", "\\<") for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    numbers = len(table.headings) - table.text_columns
    rule = "|" + "---|" * table.text_columns + "--:|" * numbers + "\n"
    rows = "".join(line(cells) for cells, _ in table.rows)
    title = f"{table.title}\n\n" if table.title else ""
    return f"{title}{line(table.headings)}{rule}{rows}" if rows else ""
