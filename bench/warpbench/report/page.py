"""The HTML report: one file, with no scripts and no outside assets."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import groupby
from pathlib import Path
from statistics import fmean

from warpbench.contenders import OURS
from warpbench.links.link import INTERVAL_S
from warpbench.report import summary
from warpbench.report.chart import Line, legend, line_chart
from warpbench.results import Results, Run

Points = list[tuple[float, float]]

_SMOOTHING_INTERVALS = 5  # a filled hole is delivered at once, far above the link's rate


def render_page(results: Results) -> str:
    machine = results.machine
    about = (
        f"warpproxy {machine.warpproxy}, Linux {machine.kernel} on {machine.architecture}, "
        f"{machine.cpus} CPUs, {results.link_kind} link"
    ) + (f", {results.started:%Y-%m-%d %H:%M} UTC" if results.started else "")
    body = [
        "<h1>warpbench</h1>",
        f'<p class="about">{escape(about)}</p>',
        *(f'<p class="caveat">{escape(caveat)}</p>' for caveat in summary.caveats(results)),
        _titled(summary.targets_table(results)),
        _titled(summary.worst_table(results)),
        *(_section(results, name) for name in results.scenarios if results.runs_of(name)),
        *map(_titled, summary.verdict_tables(results)),
    ]
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>warpbench</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{style}</style><main>{''.join(body)}</main></html>\n"
    )


def _section(results: Results, name: str) -> str:
    scenario = results.scenarios[name]
    groups = results.runs_of(name).values()
    runs = [
        sorted(group, key=lambda r: r.figures.goodput_mbps or 0)[len(group) // 2]
        for group in groups
    ]
    charts: dict[str, Callable[[Run], Points]] = {
        "Throughput at the receiver over 0.5 s, Mbit/s": _throughput,
        "RTT at the sender, ms": lambda run: [(at.time_s, at.rtt_ms) for at in run.sender],
        "True queue at the bottleneck, ms": _queue,
    }
    lines = {
        title: [line for run in runs for line in _lines(run, points_of(run))]
        for title, points_of in charts.items()
        if any(map(points_of, runs))
    }
    about = f"{scenario}."
    if scenario.rival:
        about += f" Beside a direct {scenario.rival} flow, which the first chart leaves out."
    if any(len(group) > 1 for group in groups):
        about += " The table has medians. The charts show each contender's median run."
    return (
        f'<section><h2>{escape(name)}</h2><p class="about">{escape(about)}</p>'
        + "".join(_table(each, 1) for each in summary.figures_tables(results, [name]) if each.rows)
        + legend([line for chart in lines.values() for line in chart])
        + "".join(line_chart(title, chart, scenario.duration_s) for title, chart in lines.items())
        + "</section>"
    )


def _throughput(run: Run) -> Points:
    streams = [series for name, series in run.goodput_mbps.items() if name != "rival"]
    total = [sum(rates) for rates in zip(*streams, strict=False)]
    return [
        (end * INTERVAL_S, fmean(total[max(end - _SMOOTHING_INTERVALS, 0) : end]))
        for end in range(1, len(total) + 1)
    ]


def _queue(run: Run) -> Points:
    series = run.queue_series
    return [(at.start_s + INTERVAL_S, at.queue_mean_ms) for at in series if at.arrived > at.dropped]


def _lines(run: Run, points: Points) -> Iterator[Line]:
    """Our own line is cut where the verdict changes, and each piece takes its verdict's colour."""
    label = summary.contender_label(run)
    paths = [path for path in run.paths if path.proxy == 0]
    if run.contender not in OURS or not paths:
        yield Line(label, run.contender, points)
        return
    times_s = [path.time_s for path in paths]

    def verdict_at(point: tuple[float, float]) -> str:
        return paths[min(bisect_left(times_s, point[0] - INTERVAL_S / 2), len(paths) - 1)].verdict

    piece: Points = []
    for verdict, group in groupby(points, verdict_at):
        piece = [*piece[-1:], *group]
        yield Line(f"{label}: {verdict}", f"verdict {verdict}", piece)


def _titled(content: summary.Summary) -> str:
    if not content.rows:
        return ""
    return f"<section><h2>{escape(content.title)}</h2>{_table(content)}</section>"


def _table(content: summary.Summary, first_column: int = 0) -> str:
    def row(tag: str, cells: Sequence[str], css_class: str) -> str:
        inner = "".join(
            f'<{tag} class="{"text" if index < content.text_columns else "number"}">'
            f"{escape(cell)}</{tag}>"
            for index, cell in enumerate(cells)
            if index >= first_column
        )
        return f'<tr class="{css_class}">{inner}</tr>'

    rows = "".join(row("td", cells, tone) for cells, tone in content.rows)
    return f'<div class="scroll"><table>{row("th", content.headings, "plain")}{rows}</table></div>'
