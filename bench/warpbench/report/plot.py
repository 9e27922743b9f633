"""One SVG: for each scenario, how each contender did beside the queue that it built."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from statistics import median

from warpbench.contenders import CONTENDERS, DIRECT, JUDGED
from warpbench.errors import BenchError
from warpbench.report.summary import is_doubtful
from warpbench.report.targets import main_figure
from warpbench.results import Results, Run, median_figure

_PANEL, _GAP, _ROW, _TOP, _CHARACTER = 330, 40, 34, 78, 7
_COLOURS = {"cubic": "#8a94a3", "bbr": "#d98200", JUDGED: "#1f62d9"}

#: By scenario and contender: each seed's value, and whether one of them is doubtful.
Marks = dict[tuple[str, str], tuple[list[float], bool]]


def render_plot(results: Results) -> str:
    speeds: Marks = {}
    queues: Marks = {}
    for name in results.scenarios:
        runs = {key: group for key, group in results.runs_of(name).items() if key in _COLOURS}
        figure, more_is_better = main_figure(results.scenarios[name])
        power = 1 if more_is_better else -1
        direct = (median_figure(runs.get(key, ()), figure) for key in DIRECT)
        best = max((value**power for value in direct if value), default=0)
        for key, group in runs.items() if best else ():
            doubt = any(map(is_doubtful, group))
            speeds[name, key] = [value**power / best for value in _values(group, figure)], doubt
            queues[name, key] = [max(ms, 1) for ms in _values(group, "queue_p95_ms", 0)], doubt
    if not (names := list(dict.fromkeys(name for name, _ in speeds))):
        raise BenchError("a plot needs runs of direct CUBIC or BBR: add -c cubic,bbr,warp")
    left, height = _CHARACTER * max(map(len, names)) + 30, _TOP + _ROW * len(names) + 34
    width = left + 2 * _PANEL + 2 * _GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13" fill="#18202c" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for row, name in enumerate(names):
        top, shade = _TOP + row * _ROW, "#fff" if row % 2 else "#f3f5f8"
        parts.append(f'<rect y="{top}" width="100%" height="{_ROW}" fill="{shade}"/>')
        parts.append(_text(left - 18, top + 21, name, 'text-anchor="end"'))
    for index, (key, colour) in enumerate(_COLOURS.items()):
        style = f'fill="{colour}" font-weight="bold"'
        parts.append(_text(width / 2 + 130 * (index - 1), 22, f"● {CONTENDERS[key].label}", style))
    parts += _panel(speeds, names, left, "Speed, as a multiple of the better direct sender", "x")
    parts += _panel(queues, names, left + _PANEL + _GAP, "Queue at the bottleneck, p95", " ms")
    note = "Dots are medians, and bars span the seeds. Hollow: a run was marked as doubtful."
    return "\n".join([*parts, _text(width / 2, height - 10, note, 'fill="#5b6575"'), "</svg>\n"])


def _values(runs: Sequence[Run], figure: str, least: float = 1e-9) -> list[float]:
    return [
        value for run in runs if (value := run.figures.get(figure)) is not None and value >= least
    ]


def _panel(marks: Marks, names: Sequence[str], left: int, title: str, unit: str) -> Iterator[str]:
    """Times have a logarithmic axis, and multiples a linear one."""
    every = [value for values, _ in marks.values() for value in values] or [1]
    is_time, most = unit == " ms", max(every) * 1.1
    scale, least = (math.log, min(every) / 1.2) if is_time else (float, 0)

    def x(value: float) -> float:
        part = (scale(value) - scale(least)) / (scale(most) - scale(least))
        return round(left + _PANEL * part, 1)

    yield _text(left + _PANEL / 2, _TOP - 28, title, 'font-weight="bold"')
    step = 0.25 if most < 2 else math.ceil(most / 5) / 2
    for tick in (10**n if is_time else step * n for n in range(11)):
        if least <= tick <= most:
            yield f'<path d="M{x(tick)},{_TOP}v{_ROW * len(names)}" stroke="#d5dae2"/>'
            yield _text(x(tick), _TOP - 6, f"{tick:g}{unit}", 'font-size="11"')
    for (name, key), (values, is_in_doubt) in marks.items():
        y, colour = (
            _TOP + names.index(name) * _ROW + 8 + 9 * list(_COLOURS).index(key),
            _COLOURS[key],
        )
        if values:
            stroke, fill = f'stroke="{colour}" stroke-width="2"', "#fff" if is_in_doubt else colour
            yield f'<path d="M{x(min(values))},{y}H{x(max(values))}" {stroke}/>'
            yield f'<circle cx="{x(median(values))}" cy="{y}" r="3.5" {stroke} fill="{fill}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'
