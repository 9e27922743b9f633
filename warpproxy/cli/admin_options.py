"""The flags that find a running proxy, for the commands that talk to one."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from warpproxy.errors import WarpproxyError


def with_admin_client(function: Callable[..., None]) -> Callable[..., None]:
    """Adds --admin, --admin-token-file and --config, and passes `client`, an AdminClient."""

    @click.option("--admin", metavar="HOST:PORT", help="The proxy. Default: 127.0.0.1:9470.")
    @click.option("--admin-token-file", metavar="FILE", help="A file that holds its admin token.")
    @click.option(
        "--config",
        envvar="WARPPROXY_CONFIG",
        metavar="FILE",
        type=click.Path(path_type=Path, readable=False),
        help="Take the address and the token from the proxy's config.",
    )
    @functools.wraps(function)
    def with_client(
        admin: str | None, admin_token_file: str | None, config: Path | None, **arguments: Any
    ) -> None:
        from warpproxy.admin.client import AdminClient
        from warpproxy.config import ConfigSources

        flags = {"--admin": admin, "--admin-token-file": admin_token_file}
        given = {name: value for name, value in flags.items() if value is not None}
        settings = ConfigSources(config, dict(os.environ), given).load().admin
        if settings.listen is None or settings.listen.port == 0:
            raise WarpproxyError(
                f"the admin address is {settings.listen or 'off'}: "
                "give --admin the one that the proxy logged at its start"
            )
        function(client=AdminClient(settings.listen, settings.read_token()), **arguments)

    return with_client
