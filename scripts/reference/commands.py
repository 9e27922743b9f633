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
        "`warpproxy COMMAND --help` says more. `SETTINGS` stands for `--config FILE` and "
        "the flags under [Settings](#settings). `ADMIN` stands for `--admin`, `--admin-token-file` "
        "and `--config`, which find a running proxy. A failure exits with 1, and a usage error "
        "with 2."
    )
    context = click.Context(warpproxy)
    commands = {
        name: warpproxy.get_command(context, name) for name in warpproxy.list_commands(context)
    }
    yield bullets(
        _entry(name, command, context)
        for name, command in commands.items()
        if command and not command.hidden
    )


def _entry(name: str, command: click.Command, context: click.Context) -> str:
    names = {parameter.opts[0] for parameter in command.params}
    shared = _SETTINGS if names >= _SETTINGS else _ADMIN if names >= _ADMIN else set()
    synopsis, flags = [name], []
    for parameter in command.params:
        if not isinstance(parameter, click.Option):
            synopsis.append(parameter.make_metavar(context))
        elif parameter.opts == ["--json"]:
            synopsis.append("[--json]")
        elif parameter.opts[0] not in shared and not parameter.hidden:
            flags.append(_flag(parameter, context))
    if shared:
        synopsis.append("[SETTINGS]" if shared is _SETTINGS else "[ADMIN]")
    return "\n  - ".join([f"`{' '.join(synopsis)}`: {first_paragraph(command.help)}", *flags])


def _flag(option: click.Option, context: click.Context) -> str:
    usage = ", ".join(option.opts)
    if not option.is_flag:
        usage += f" {option.make_metavar(context).removesuffix(' RANGE')}"
    text = f"`{usage}`{' (required)' if option.required else ''}: {option.help}"
    if option.show_default:
        text += f" Default: {option.default}."
    return text
