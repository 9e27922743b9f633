"""The commands and their flags, from click."""

from collections.abc import Iterator

import click

from scripts.reference.text import bullets, first_paragraph
from warpproxy.cli import warpproxy
from warpproxy.flags import FLAGS

_SETTINGS = {"--config", *(flag.name for flag in FLAGS)}
_ADMIN = {"--admin", "--admin-token-file", "--config"}


def section() -> Iterator[str]:
    yield "## Commands"
    yield (
        "`warpproxy COMMAND --help` explains each flag. `SETTINGS` stands for `--config FILE` and "
        "the flags under [Settings](#settings). `ADMIN` stands for `--admin`, `--admin-token-file` "
        "and `--config`, which find a running proxy. A failure exits with 1, and a usage error "
        "with 2."
    )
    context = click.Context(warpproxy)
    commands = {
        name: warpproxy.get_command(context, name) for name in warpproxy.list_commands(context)
    }
    yield bullets(
        f"`{' '.join([name, *_synopsis(command, context)])}`: {first_paragraph(command.help)}"
        for name, command in commands.items()
        if command and not command.hidden
    )


def _synopsis(command: click.Command, context: click.Context) -> Iterator[str]:
    names = {parameter.opts[0] for parameter in command.params}
    shared = _SETTINGS if names >= _SETTINGS else _ADMIN if names >= _ADMIN else set()
    for parameter in command.params:
        if not isinstance(parameter, click.Option):
            yield parameter.make_metavar(context)
        elif parameter.opts[0] not in shared and not parameter.hidden:
            usage = "|".join(parameter.opts)
            if not parameter.is_flag:
                usage += f" {parameter.make_metavar(context).removesuffix(' RANGE')}"
            yield (usage if parameter.required else f"[{usage}]") + "..." * parameter.multiple
    if shared:
        yield "[SETTINGS]" if shared is _SETTINGS else "[ADMIN]"
