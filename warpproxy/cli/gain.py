"""warpproxy gain"""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from warpproxy.cli.admin_options import with_admin_client
from warpproxy.errors import WarpproxyError

if TYPE_CHECKING:
    from warpproxy.admin.client import AdminClient

_PRINTED_ROWS = 10
_PEERS_IN_PAGE = 25
# The terminal's width from which each column is shown.
_LEAST_WIDTHS = (0, 0, 0, 0, 116, 116, 0, 90, 128)


@click.command("gain")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option(
    "--html",
    "page_file",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Write a report that needs nothing but a browser.",
)
@click.option(
    "--days", type=click.IntRange(1, 30), metavar="COUNT", help="1 is today, in UTC. Default: 30."
)
@click.option("--peer", metavar="ADDRESS", help="Only the connections with this far end.")
@with_admin_client
def command(
    client: "AdminClient", as_json: bool, page_file: Path | None, days: int | None, peer: str | None
) -> None:
    """Say how much faster proxied transfers are than those that --holdout sends direct."""
    report = client.get("/api/v1/gain", days=days, peer=peer)
    if page_file:
        from warpproxy.gain.page import render

        peers = client.get("/api/v1/peers", days=days, peer=peer, limit=_PEERS_IN_PAGE)["peers"]
        try:
            page_file.write_text(render(report, peers, datetime.now(UTC)), encoding="utf-8")
        except OSError as error:
            raise WarpproxyError(f"cannot write {page_file}: {error.strerror}") from None
    if as_json:
        click.echo(json.dumps(report, indent=2))
    elif page_file:
        click.echo(f"{page_file}: {report['summary']}")
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    from warpproxy.gain import tables

    click.secho(report["summary"], bold=True)
    for note in (*report["notes"], *tables.bypass_notes(report)):
        click.echo(note)
    console = Console(width=None if sys.stdout.isatty() else 160, markup=False, highlight=False)
    shown = [index for index, least in enumerate(_LEAST_WIDTHS) if console.width >= least]
    table = Table(box=None, pad_edge=False, show_header=False)
    for index in shown:
        table.add_column(justify="right" if index > 1 else "left", overflow="fold")
    for title, rows in tables.breakdowns(report):
        headings = (title, *tables.GAIN_HEADINGS)
        table.add_row()
        table.add_row(*(headings[index].upper() for index in shown), style="bold")
        is_by_day = title == tables.BREAKDOWNS["by_day"]
        for row in rows[-_PRINTED_ROWS:] if is_by_day else rows[:_PRINTED_ROWS]:
            cells = tables.gain_cells(row)
            table.add_row(*(cells[index] for index in shown))
    if table.row_count:
        console.print(table)
        click.echo(f"\n{tables.LEGEND}")
        if report["history_file"] is None:
            click.echo("These figures end with the process: give it --state-dir to keep them.")
