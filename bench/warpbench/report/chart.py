"""Line charts as inline SVG. Colours come from the page's style sheet, by class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT = 960, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 16, 10, 24


@dataclass(frozen=True)
class Line:
    label: str
    css_class: str
    points: Sequence[tuple[float, float]]


def line_chart(title: str, lines: Sequence[Line], duration_s: float) -> str:
    """Time runs along, and the values' axis starts at zero. Later lines are drawn on top."""
    highest = max((value for line in lines for _, value in line.points), default=0) or 1
    value_step, time_step_s = _round_step(highest / 5), _round_step(duration_s / 10)
    steps = math.ceil(highest / value_step)

    def x(time_s: float) -> str:
        return f"{_LEFT + min(time_s / duration_s, 1) * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (1 - value / (steps * value_step)) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = []
    for value in (step * value_step for step in range(steps + 1)):
        parts.append(f'<path class="grid" d="M{x(0)} {y(value)}H{x(duration_s)}"/>')
        parts.append(f'<text class="value" x="{_LEFT - 8}" y="{y(value)}">{value:g}</text>')
    for time_s in (step * time_step_s for step in range(int(duration_s / time_step_s) + 1)):
        parts.append(f'<text class="time" x="{x(time_s)}" y="{_HEIGHT - 4}">{time_s:g} s</text>')
    for line in lines:
        points = " ".join(f"{x(time_s)},{y(value)}" for time_s, value in line.points)
        parts.append(
            f'<polyline class="{escape(line.css_class)}" points="{points}">'
            f"<title>{escape(line.label)}</title></polyline>"
        )
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def legend(lines: Sequence[Line]) -> str:
    entries = {line.css_class: line.label for line in lines}
    items = "".join(
        f'<li><svg viewBox="0 0 28 8"><polyline class="{escape(css_class)}" points="0,4 28,4"/>'
        f"</svg>{escape(label)}</li>"
        for css_class, label in entries.items()
    )
    return f'<ul class="legend">{items}</ul>'


def _round_step(least: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(least))
    return next(size * magnitude for size in (1, 2, 5, 10, 20) if size * magnitude >= least)
