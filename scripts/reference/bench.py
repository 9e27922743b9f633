"""The names of warpbench's commands and flags, from click."""

from collections.abc import Iterator

import click

from scripts.reference.text import bullets
from warpbench.cli import warpbench


def section() -> Iterator[str]:
    yield "## warpbench"
    yield (
        "[warpbench](warpbench.md) describes the bench, and `warpbench COMMAND --help` each flag. "
        "Commands with the same flags share a line."
    )
    by_flags: dict[str, list[str]] = {}
    for name, command in _commands(warpbench):
        options = (each for each in command.params if isinstance(each, click.Option))
        flags = " ".join(max(each.opts, key=len) for each in options if not each.hidden)
        by_flags.setdefault(flags, []).append(f"`{name}`")
    yield bullets(
        ", ".join(names) + (flags and f": `{flags}`") for flags, names in by_flags.items()
    )


def _commands(group: click.Group) -> Iterator[tuple[str, click.Command]]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from ((f"{name} {inner}", each) for inner, each in _commands(command))
        elif command and not command.hidden:
            yield name, command
