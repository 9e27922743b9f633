"""warpproxy top"""

import json
import sys
import time
from typing import TYPE_CHECKING

import click

from warpproxy.cli.admin_options import with_admin_client
from warpproxy.errors import WarpproxyError

if TYPE_CHECKING:
    from warpproxy.admin.client import AdminClient

_ROWS_BESIDE_PATHS = 10


@click.command("top")
@click.option("--json", "as_json", is_flag=True, help="Print one snapshot as JSON.")
@click.option("--once", is_flag=True, help="Print one table. The default outside a terminal.")
@click.option(
    "--interval", "interval_s", type=float, default=1.0, metavar="SECONDS", help="Default: 1."
)
@click.option(
    "--limit",
    type=click.IntRange(1, 1000),
    metavar="COUNT",
    help="Paths to show. Default: what fits the screen, or 100.",
)
@with_admin_client
def command(
    client: "AdminClient", as_json: bool, once: bool, interval_s: float, limit: int | None
) -> None:
    """Watch the paths, worst first. Ctrl-C quits."""
    from rich.console import Console

    from warpproxy.cli.top_screen import render

    if not 0.1 <= interval_s <= 3600:
        raise click.BadParameter("it must be from 0.1 to 3600.", param_hint="--interval")
    if as_json:
        click.echo(json.dumps(client.snapshot(limit), indent=2))
    elif once or not sys.stdout.isatty():
        console = Console(width=None if sys.stdout.isatty() else 160)
        console.print(render(client.snapshot(limit), console.width))
    else:
        _watch(client, interval_s, limit)


def _watch(client: "AdminClient", interval_s: float, limit: int | None) -> None:
    from rich.console import Console, RenderableType
    from rich.live import Live
    from rich.text import Text

    from warpproxy.cli.top_screen import render

    console = Console()

    def screen() -> RenderableType:
        fits = min(max(console.height - _ROWS_BESIDE_PATHS, 1), 1000)
        return render(client.snapshot(limit or fits), console.width)

    try:
        with Live(screen(), console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.refresh()
                time.sleep(interval_s)
                try:
                    live.update(screen())
                except WarpproxyError as error:
                    live.update(Text(f"{error}\nTrying again.", style="red"))
    except KeyboardInterrupt:
        pass
