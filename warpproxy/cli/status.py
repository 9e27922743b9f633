"""warpproxy status"""

import json
import textwrap
from collections.abc import Iterator
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any

import click

from warpproxy.cli.admin_options import with_admin_client
from warpproxy.cli.program import printable
from warpproxy.diagnosis.units import duration, percent, rate, size
from warpproxy.errors import WarpproxyError

if TYPE_CHECKING:
    from warpproxy.admin.client import AdminClient

_LABEL_WIDTH = 10
_MOST_REASONS = 4
_UPLINKS = {"full": "Full.", "not_full": "Not full.", "idle": "Idle.", "unknown": "Not known."}


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@with_admin_client
def command(client: "AdminClient", as_json: bool) -> None:
    """Say on one screen whether the proxy is ready, what it carries, and what is wrong."""
    status = client.get("/api/v1/status")
    coverage = client.get("/api/v1/coverage") if "coverage" in status.get("views", ()) else None
    try:
        gain = client.get("/api/v1/gain")
    except WarpproxyError as error:
        gain = {"error": str(error)}
    if as_json:
        overall = {key: value for key, value in gain.items() if not key.startswith("by_")}
        click.echo(json.dumps(status | {"coverage": coverage, "gain": overall}, indent=2))
        return
    rows = {
        "Ready": " ".join(_readiness(status, coverage)),
        "Traffic": f"{rate(status['delivery_rate_bps'])}, in {status['flows']} open flows.",
        "Coverage": " ".join(_coverage(coverage)),
        "Gain": _gain(gain),
        "Uplink": f"{_UPLINKS.get(status['uplink']['state'], '')} {status['uplink']['summary']}",
        "Trouble": _trouble(status["trouble"]),
    }
    if status.get("passive"):
        watched = client.get("/api/v1/packets")
        worst = [
            f"{each['peer']} ({each['kind']}): {each['finding']}" for each in watched["reports"][:1]
        ]
        rows = {
            "Ready": rows["Ready"],
            "Coverage": "Only what connects to a --forward port. No other packet is touched.",
            "Watched": " ".join([watched["summary"], *worst]),
        }
    width = max(get_terminal_size((100, 24)).columns, 40) - _LABEL_WIDTH
    for label, words in rows.items():
        lines = textwrap.wrap(printable(words), width, break_on_hyphens=False)
        heading = click.style(label.ljust(_LABEL_WIDTH), bold=True)
        click.echo(heading + f"\n{' ' * _LABEL_WIDTH}".join(lines))


def _readiness(status: dict[str, Any], coverage: dict[str, Any] | None) -> Iterator[str]:
    if not status["ready"]:
        yield f"No: {status['not_ready_reason']}."
    else:
        yield "Yes, but it captures nothing." if coverage and coverage.get("problem") else "Yes."
    role = "only observes" if status["observe_only"] else f"sends with {status['algorithm']}"
    yield f"warpproxy {status['version']} {role}, and is up for {_uptime(status['uptime_s'])}."
    for key, opening in (
        ("fallback_reason", "eBPF is not in use"),
        ("timestamps_problem", "TCP timestamps"),
        ("reload_problem", "The last reload was refused"),
    ):
        if status.get(key):
            yield f"{opening}: {status[key]}."


def _uptime(seconds: float) -> str:
    for scale, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * scale:
            return f"{seconds // scale:.0f} {unit}"
    return duration(seconds * 1e6)


def _coverage(coverage: dict[str, Any] | None) -> Iterator[str]:
    if coverage is None:
        yield "All that connect to a --forward port. Nothing is captured."
        return
    if coverage.get("problem"):
        yield f"Nothing is captured, and all connections go direct: {coverage['problem']}."
        return
    for noun, amount in (("connections", str), ("bytes", size)):
        carried, direct = coverage[noun]["carried"], coverage[noun]["direct"]
        if not (total := carried + sum(direct.values())):
            yield f"No {noun} have been seen."
            continue
        reasons = sorted((item for item in direct.items() if item[1]), key=lambda item: -item[1])
        named = (f"{name.replace('_', ' ')} {percent(count / total)}" for name, count in reasons)
        rest = f"; direct: {', '.join(list(named)[:_MOST_REASONS])}" if reasons else ""
        counted = f"{amount(carried)} of {amount(total)}"
        yield f"{percent(carried / total)} of {noun} are carried ({counted}){rest}."


def _gain(gain: dict[str, Any]) -> str:
    if "error" in gain:
        return f"Not known: {gain['error']}."
    if gain["measuring"]:
        return str(gain["summary"])
    return " ".join([gain["summary"]] * (gain["ratio"] is not None) + gain["notes"])


def _trouble(trouble: dict[str, Any]) -> str:
    worst = trouble["worst"]
    return f"{trouble['summary']} {worst['finding']}" if worst else str(trouble["summary"])
