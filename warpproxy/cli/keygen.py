"""warpproxy keygen"""

import os
import secrets
from pathlib import Path

import click

from warpproxy.errors import WarpproxyError


@click.command("keygen")
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
def command(file: Path | None) -> None:
    """Make a key for --pair-key-file. Both gateways need the same one.

    It goes to a new FILE that only you can read, or else to the standard output.
    """
    key = secrets.token_hex(32)
    if file is None:
        click.echo(key)
        return
    try:
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
            stream.write(f"{key}\n")
    except OSError as error:
        raise WarpproxyError(f"cannot make {file} ({error.strerror}): name another file") from None
