"""The flags that make up a config, for the commands that take one."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from warpproxy.flags import FLAGS


def config_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds --config and every setting's flag, and passes them as `sources`, a ConfigSources."""
    parameters = {f"setting_{index}": flag for index, flag in enumerate(FLAGS)}

    @functools.wraps(function)
    def with_sources(config_file: Path | None, **arguments: Any) -> None:
        from warpproxy.config import ConfigSources

        values = {flag.name: arguments.pop(name) for name, flag in parameters.items()}
        given = {name: value for name, value in values.items() if value not in (None, ())}
        function(sources=ConfigSources(config_file, dict(os.environ), given), **arguments)

    command: Callable[..., None] = click.option(
        "--config",
        "config_file",
        envvar="WARPPROXY_CONFIG",
        metavar="FILE",
        type=click.Path(path_type=Path, readable=False),
        help="A TOML file. Flags override WARPPROXY_* variables, which override the file.",
    )(with_sources)
    for name, flag in reversed(parameters.items()):
        if flag.metavar is None:
            switch = f"{flag.name}/--no-{flag.name[2:]}"
            option = click.option(switch, name, default=None, help=flag.help)
        else:
            text = f"{flag.help} Repeatable." if flag.repeatable else flag.help
            # For a path, the shell completes file names.
            kind = click.Path(readable=False) if flag.metavar in ("FILE", "DIRECTORY") else None
            option = click.option(
                flag.name,
                name,
                type=kind,
                metavar=flag.metavar,
                multiple=flag.repeatable,
                help=text,
            )
        command = option(command)
    return command
