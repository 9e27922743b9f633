"""warpproxy run"""

from typing import TYPE_CHECKING

import click

from warpproxy.cli.settings import config_options

if TYPE_CHECKING:
    from warpproxy.config import ConfigSources


@click.command("run")
@config_options
def command(sources: "ConfigSources") -> None:
    """Run the proxy.

    SIGHUP reloads the config. SIGTERM lets flows finish, and a second one resets them.
    """
    from warpproxy import app

    app.run(sources)
