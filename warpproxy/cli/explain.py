"""warpproxy explain"""

import json
from typing import TYPE_CHECKING, Any

import click

from warpproxy.cli.admin_options import with_admin_client

if TYPE_CHECKING:
    from warpproxy.admin.client import AdminClient

_MOST_PATHS = 5
_ROLES = {"local": "this host", "straggler": "the straggler"}
_UNTROUBLED = ("idle", "healthy")


@click.command("explain")
@click.argument("peer", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the paths as JSON.")
@with_admin_client
def command(client: "AdminClient", peer: str | None, as_json: bool) -> None:
    """Say what is wrong with a path, and what is done about it.

    PEER is an address or a name. Without it, the worst paths are explained.
    """
    reports = client.packet_reports(peer)[:_MOST_PATHS]
    if peer is None:
        page = client.get("/api/v1/paths", limit=_MOST_PATHS)
        paths = [path for path in page["paths"] if path["diagnosis"] not in _UNTROUBLED]
        paths = paths or page["paths"][:1]
    else:
        paths = client.paths_to(peer, may_be_none=bool(reports))
    if as_json:
        straggler = next((path["peer"] for path in paths if path["straggler"]), None)
        click.echo(
            json.dumps({"straggler": straggler, "paths": paths, "packets": reports}, indent=2)
        )
    elif paths or reports:
        # A download leaves our own sender idle, which is beside the point.
        paths = [path for path in paths if not reports or path["diagnosis"] != "idle"]
        click.echo("\n".join([*map(_in_words, paths), *map(_report_in_words, reports)]))
    else:
        click.echo("No paths yet: one appears for each peer that the proxy sends data to.")


def _in_words(path: dict[str, Any]) -> str:
    roles = ", ".join(role for key, role in _ROLES.items() if path[key])
    name = click.style(path["peer"], bold=True) + (f" ({roles})" if roles else "")
    return f"{name}: {path['finding']} {path['action']}"


def _report_in_words(report: dict[str, Any]) -> str:
    name = click.style(report["peer"], bold=True)
    return f"{name} ({report['kind']}): {report['finding']} {report['action']}"
