"""The flags that find a running proxy, for the commands that talk to one."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from warpproxy.errors import WarpproxyError

if TYPE_CHECKING:
    from warpproxy.admin.client import AdminClient

MOST_PROXIES = 4096
_PATH = click.Path(path_type=Path, readable=False)
_token_file_option = click.option(
    "--admin-token-file",
    metavar="FILE",
    type=click.Path(readable=False),
    help="A file that holds its admin token.",
)
_config_option = click.option(
    "--config",
    envvar="WARPPROXY_CONFIG",
    metavar="FILE",
    type=_PATH,
    help="Take the address and the token from the proxy's config.",
)


def with_admin_client(function: Callable[..., None]) -> Callable[..., None]:
    """Adds --admin, --admin-token-file and --config, and passes `client`, an AdminClient."""

    @click.option("--admin", metavar="HOST:PORT", help="The proxy. Default: 127.0.0.1:9470.")
    @_token_file_option
    @_config_option
    @functools.wraps(function)
    def with_client(
        admin: str | None, admin_token_file: str | None, config: Path | None, **arguments: Any
    ) -> None:
        function(client=_client(admin, admin_token_file, config), **arguments)

    return with_client


def with_admin_clients(function: Callable[..., None]) -> Callable[..., None]:
    """Likewise for one proxy or several with one token, which it passes as `clients`."""

    @click.option(
        "--admin",
        metavar="HOST:PORT",
        multiple=True,
        help="A proxy. Repeatable. Default: 127.0.0.1:9470.",
    )
    @click.option("--admin-file", metavar="FILE", type=_PATH, help="More proxies, one on a line.")
    @_token_file_option
    @_config_option
    @functools.wraps(function)
    def with_clients(
        admin: Sequence[str],
        admin_file: Path | None,
        admin_token_file: str | None,
        config: Path | None,
        **arguments: Any,
    ) -> None:
        addresses: list[str | None] = [*admin, *(_read_addresses(admin_file) if admin_file else ())]
        if len(addresses) > MOST_PROXIES:
            raise WarpproxyError(f"that is over the limit of {MOST_PROXIES} proxies: name fewer")
        clients = (_client(address, admin_token_file, config) for address in addresses or [None])
        function(clients=list(dict.fromkeys(clients)), **arguments)

    return with_clients


def _client(admin: str | None, token_file: str | None, config: Path | None) -> "AdminClient":
    from warpproxy.admin.client import AdminClient
    from warpproxy.config import ConfigSources

    flags = {"--admin": admin, "--admin-token-file": token_file}
    given = {name: value for name, value in flags.items() if value is not None}
    settings = ConfigSources(config, dict(os.environ), given).load().admin
    if settings.listen is None or settings.listen.port == 0:
        raise WarpproxyError(
            f"the admin address is {settings.listen or 'off'}: "
            "give --admin the one that the proxy logged at its start"
        )
    return AdminClient(settings.listen, settings.read_token())


def _read_addresses(file: Path) -> list[str]:
    from warpproxy.config.limited import read_limited

    lines = read_limited(file, str(file)).decode("utf-8-sig", "replace").splitlines()
    addresses = [address for line in lines if (address := line.partition("#")[0].strip())]
    if not addresses:
        raise WarpproxyError(f"{file} names no proxy: put one HOST:PORT on each line")
    return addresses
