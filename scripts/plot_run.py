"""Draws one run of a results file as SVG: python -m scripts.plot_run FILE ROW > run.svg"""

import re
from html import escape
from itertools import cycle, groupby
from pathlib import Path

import click

from warpbench.report.chart import Line, line_chart
from warpbench.results import Results, Run

_CHART_HEIGHT, _LEFT, _PLOT_WIDTH = 260, 46, 898
_COLOURS = ("#d55e00", "#0072b2", "#cccccc", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE = """text { font: 13px sans-serif; fill: #222 } .value { text-anchor: end }
.time { text-anchor: middle } .grid { stroke: #e4e4e4 } polyline { fill: none; stroke-width: 1.6 }
.truth { stroke: #888 } .ours { stroke: #0072b2 }"""


def _charts(run: Run) -> dict[str, list[Line]]:
    queue = run.queue_series
    interval_s = queue[1].start_s - queue[0].start_s
    return {
        "Mbit/s: what the link carried in grey, and the estimated capacity in blue": [
            Line("rate", "truth", [(i.start_s, i.passed_bytes * 8e-6 / interval_s) for i in queue]),
            Line("capacity", "ours", [(p.time_s, p.capacity_bps / 1e6) for p in run.paths]),
        ],
        "Queue in ms: the link's in grey, and the estimate in blue": [
            Line("true", "truth", [(i.start_s, i.queue_mean_ms) for i in queue if i.arrived]),
            Line("estimate", "ours", [(p.time_s, p.queue_us / 1e3) for p in run.paths]),
        ],
    }


def _modes(run: Run, duration_s: float, top: int) -> str:
    parts, began_s = [], 0.0
    colours = dict(zip(dict.fromkeys(path.state for path in run.paths), cycle(_COLOURS)))
    for mode, samples in groupby(run.paths, key=lambda path: path.state):
        ended_s = min(max(path.time_s for path in samples), duration_s)
        left, width = (_PLOT_WIDTH * s / duration_s for s in (began_s, ended_s - began_s))
        parts.append(
            f'<rect x="{_LEFT + left:.1f}" y="{top}" width="{width:.1f}" height="18" '
            f'fill="{colours[mode]}"/>'
        )
        began_s = ended_s
    for place, mode in enumerate(colours):
        left = _LEFT + 100 * place
        parts.append(
            f'<rect x="{left}" y="{top + 28}" width="12" height="12" fill="{colours[mode]}"/>'
            f'<text x="{left + 17}" y="{top + 39}">{mode}</text>'
        )
    return "".join(parts)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("row")
def main(file: Path, row: str) -> None:
    """The rate, the queue and the modes of the first seed of ROW."""
    results = Results.load(file)
    if not (runs := results.runs_of(row).get("warp")):
        raise click.ClickException(f"{file} has no run of warp on {row}")
    duration_s, parts, top = results.scenarios[row].duration_s, [], 0
    for title, lines in _charts(runs[0]).items():
        chart = re.sub(r".*<svg[^>]*>|</svg>.*", "", line_chart(title, lines, duration_s))
        parts.append(f'<text x="{_LEFT}" y="{top + 18}">{escape(title)}</text>')
        parts.append(f'<g transform="translate(0 {top + 22})">{chart}</g>')
        top += _CHART_HEIGHT
    click.echo(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 {top + 50}">'
        f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(parts)}{_modes(runs[0], duration_s, top)}</svg>"
    )


if __name__ == "__main__":
    main()
