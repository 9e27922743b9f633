"""The report as one HTML file, with no script and nothing loaded from elsewhere."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from warpproxy.diagnosis.units import factor, size
from warpproxy.gain import tables

_HEADLINES = {
    "faster": "Transfers are {} as fast through warpproxy",
    "slower": "Transfers are slower through warpproxy, at {} the speed",
    "no_gain": "warpproxy makes no measurable difference to speed",
    "too_few_samples": "It is too early to say whether warpproxy helps",
}
#: The plots run from the inverse of this ratio to this ratio.
_PLOT_RANGE = 16


def render(report: dict[str, Any], peers: Sequence[dict[str, Any]], now: datetime) -> str:
    sections = [
        _table(
            f"By {title[0].lower()}{title[1:]}",
            (title, *tables.GAIN_HEADINGS, "Slower | faster"),
            (_row(tables.gain_cells(row), _plot(row)) for row in rows),
        )
        for title, rows in tables.breakdowns(report)
    ]
    if peers:
        rows = (_row(tables.peer_cells(peer)) for peer in peers)
        sections.append(_table("The busiest peers", tables.PEER_HEADINGS, rows))
    notes = [*report["notes"], *tables.bypass_notes(report)]
    measured = report["proxied_samples"] + report["direct_samples"]
    scope = f"{measured:,} connections and {size(report['bytes'])}"
    scope += f" with {report['peer']}" if report["peer"] else ""
    scope += " today" if report["days"] == 1 else f" in the last {report['days']} days"
    return Template((files(__package__) / "page.html").read_text()).substitute(
        verdict=escape(report["verdict"]),
        headline=_HEADLINES[report["verdict"]].format(factor(report["ratio"] or 0)),
        summary=escape(report["summary"]),
        scope=escape(f"Measured on {scope}, as of {now:%Y-%m-%d %H:%M} UTC."),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        sections="\n".join(sections),
        legend=escape(tables.LEGEND),
    )


def _table(title: str, headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    return f"<h2>{escape(title)}</h2><div><table><tr>{head}</tr>{''.join(rows)}</table></div>"


def _row(cells: Iterable[str], *markup: str) -> str:
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in (*map(escape, cells), *markup)) + "</tr>"


def _plot(row: dict[str, Any]) -> str:
    """The estimate and its interval, beside a line at 1."""
    if row["ratio"] is None:
        return ""
    low, middle, high = (
        60 + 55 * min(max(math.log(row[key] or 1e-9, _PLOT_RANGE), -1), 1)
        for key in ("low", "ratio", "high")
    )
    return (
        f'<svg class="{escape(row["verdict"])}" width="120" height="16" aria-hidden="true">'
        f'<path class="even" d="M60 0V16"/><path d="M{low:.1f} 8H{high:.1f}"/>'
        f'<circle cx="{middle:.1f}" cy="8" r="3"/></svg>'
    )
