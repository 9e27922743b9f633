"""warpproxy record"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from warpproxy.cli.admin_options import with_admin_client
from warpproxy.errors import WarpproxyError
from warpproxy.recording.jsonl import MAX_DURATION_S, RecordingReader

if TYPE_CHECKING:
    from warpproxy.admin.client import AdminClient


@click.command("record")
@click.argument("peer", required=False)
@click.option(
    "--output",
    "-o",
    required=True,
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Where to save it. An existing file is never replaced.",
)
@click.option(
    "--duration",
    "duration_s",
    type=click.IntRange(1, MAX_DURATION_S),
    default=10,
    metavar="SECONDS",
    help="Default: 10.",
)
@click.option(
    "--path",
    "path_id",
    type=click.IntRange(0, 10**18 - 1),
    metavar="ID",
    help="A path's id, in place of PEER.",
)
@with_admin_client
def command(
    client: "AdminClient", peer: str | None, output: Path, duration_s: int, path_id: int | None
) -> None:
    """Save a path's ACK reports, for `warpproxy replay`.

    PEER is an address or a name. Without it, the worst path is recorded. Ctrl-C stops early.
    """
    if peer is not None and path_id is not None:
        raise click.UsageError("Give PEER or --path, not both.")
    if path_id is None:
        paths = client.paths_to(peer) if peer else client.get("/api/v1/paths", limit=1)["paths"]
        if not paths:
            raise WarpproxyError("there is no path to record: send data through the proxy first")
        path_id = paths[0]["id"]
    route = f"/api/v1/paths/{path_id}/recording"
    try:
        _save(client.stream(route, duration_s, seconds=duration_s), output)
        with output.open("rb") as file:
            reader = RecordingReader(file, str(output))
            reports = sum(1 for _ in reader.rows())
    except FileExistsError:
        raise WarpproxyError(f"{output} exists: remove it, or choose another name") from None
    except OSError as error:
        raise WarpproxyError(f"cannot write {output}: {error.strerror}") from None
    click.echo(f"{output}: {reports} reports of the path to {reader.header.peer}")
    if reader.damage:
        raise WarpproxyError(f"{output} is incomplete ({reader.damage}), and can still be replayed")


def _save(chunks: Iterator[bytes], output: Path) -> None:
    # The first chunk comes before the file is made, so that a refusal leaves nothing behind.
    chunk = next(chunks, b"")
    with output.open("xb") as file, contextlib.suppress(WarpproxyError, KeyboardInterrupt):
        while chunk:
            file.write(chunk)
            file.flush()
            chunk = next(chunks, b"")
