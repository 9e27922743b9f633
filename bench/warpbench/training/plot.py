"""Step time against jitter, as an SVG with a panel for each job and link."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from warpbench.contenders import CONTENDERS
from warpbench.errors import BenchError
from warpbench.training.results import Run
from warpbench.training.summary import Outcome, best_direct_s, pool

_WIDTH, _HEIGHT = 480, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 450, 62, 290
_COLOURS = {"cubic": "#cb2540", "bbr": "#b87400", "warp": "#1f62d9"}
_OTHER_COLOUR = "#6b7686"

Sweep = Mapping[float, Mapping[str, Outcome]]


def sweep_plot(runs: Sequence[Run]) -> str:
    panels: dict[tuple[str, str], dict[float, Mapping[str, Outcome]]] = defaultdict(dict)
    for (job, link), outcomes in pool(runs).items():
        if link.jitter_ms:
            panels[job, str(link.model_copy(update={"jitter_ms": 0}))][link.jitter_ms] = outcomes
    sweeps = {title: sweep for title, sweep in panels.items() if len(sweep) > 1}
    if not sweeps:
        raise BenchError(
            "a plot needs two values of jitter or more: run `warpbench training sweep`"
        )
    width = _WIDTH * len(sweeps)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT + 30}" '
        'font-family="sans-serif" font-size="12" fill="#18202c" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, (title, sweep) in enumerate(sweeps.items()):
        parts += [f'<g transform="translate({index * _WIDTH})">', *_panel(title, sweep), "</g>"]
    note = "Hollow: the CPU or the emulator was a limit. Top row: warp's speed-up."
    return "\n".join([*parts, _text(width / 2, _HEIGHT + 16, note), "</svg>\n"])


def _panel(title: tuple[str, str], sweep: Sweep) -> Iterator[str]:
    times_s = [outcome.p50_s for outcomes in sweep.values() for outcome in outcomes.values()]
    least_s, most_s = min(times_s) / 1.3, max(times_s) * 1.3

    def x(jitter_ms: float) -> float:
        return _scale(jitter_ms, min(sweep), max(sweep), _LEFT + 14, _RIGHT - 14)

    def y(time_s: float) -> float:
        return _scale(time_s, least_s, most_s, _BOTTOM, _TOP)

    middle = (_LEFT + _RIGHT) / 2
    yield _text(middle, 18, title[1], 'font-weight="bold"')
    yield _text(middle, 34, f"{title[0]}: median step time")
    yield _text(middle, _BOTTOM + 36, "jitter, ms")
    for tick_s in (step * 10.0**power for power in range(-4, 4) for step in (1, 2, 5)):
        if least_s <= tick_s <= most_s:
            yield f'<path d="M{_LEFT},{y(tick_s)}H{_RIGHT}" stroke="#e1e5ec"/>'
            yield _text(_LEFT - 6, y(tick_s) + 4, f"{tick_s:g} s", 'text-anchor="end"')
    for jitter_ms, outcomes in sweep.items():
        yield _text(x(jitter_ms), _BOTTOM + 18, f"{jitter_ms:g}")
        if "warp" in outcomes and (direct_s := best_direct_s(outcomes)):
            speed_up = f"{direct_s / outcomes['warp'].p50_s:.2f}x"
            yield _text(x(jitter_ms), _TOP - 8, speed_up, f'fill="{_COLOURS["warp"]}"')
    names = [name for name in CONTENDERS if any(name in outcomes for outcomes in sweep.values())]
    for row, name in enumerate(names):
        colour = _COLOURS.get(name, _OTHER_COLOUR)
        own = {x(at): outcomes[name] for at, outcomes in sorted(sweep.items()) if name in outcomes}
        line = "L".join(f"{at},{y(outcome.p50_s)}" for at, outcome in own.items())
        yield f'<path d="M{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for at, outcome in own.items():
            paint = (
                f'stroke="{colour}" stroke-width="2" fill="{"#fff" if outcome.limits else colour}"'
            )
            yield f'<circle cx="{at}" cy="{y(outcome.p50_s)}" r="3.5" {paint}/>'
        style = f'fill="{colour}" text-anchor="start" font-weight="bold"'
        yield _text(_LEFT + 8, _TOP + 20 + 16 * row, CONTENDERS[name].label, style)


def _scale(value: float, least: float, most: float, start: float, end: float) -> float:
    return round(start + (end - start) * math.log(value / least) / math.log(most / least), 1)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'
