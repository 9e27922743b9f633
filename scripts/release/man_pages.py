"""A man page for each command, made from its definition, as --help is."""

import inspect
from collections.abc import Iterator

import click

_ONE_LINE = 1000


def pages(context: click.Context, version: str, date: str) -> Iterator[tuple[str, str]]:
    """The name and the roff text of this command's page, and of those of its subcommands."""
    children = _children(context)
    yield _name(context), "\n".join(_lines(context, children, version, date)) + "\n"
    for child in children:
        yield from pages(child, version, date)


def _children(context: click.Context) -> list[click.Context]:
    group = context.command
    if not isinstance(group, click.Group):
        return []
    commands = ((name, group.get_command(context, name)) for name in group.list_commands(context))
    return [
        click.Context(command, context, name)
        for name, command in commands
        if command and not command.hidden
    ]


def _lines(
    context: click.Context, children: list[click.Context], version: str, date: str
) -> Iterator[str]:
    command = context.command
    yield f'.TH {_escape(_name(context).upper())} 1 {date} "warpproxy {version}"'
    yield from (".nh", ".ad l", ".SH NAME")
    yield f"{_escape(_name(context))} \\- {_escape(command.get_short_help_str(_ONE_LINE))}"
    yield from (".SH SYNOPSIS", f".B {_escape(context.command_path)}")
    yield _escape(" ".join(command.collect_usage_pieces(context)))
    yield ".SH DESCRIPTION"
    yield "\n.PP\n".join(map(_paragraph, _paragraphs(command)))
    yield ".SH OPTIONS"
    for parameter in command.get_params(context):
        if record := parameter.get_help_record(context):
            yield _item(*record)
    if children:
        yield ".SH COMMANDS"
        for child in children:
            yield _item(f"{_name(child)}(1)", child.command.get_short_help_str(_ONE_LINE))
    if context.parent:
        yield from (".SH SEE ALSO", f".BR {_escape(_name(context.parent))} (1)")


def _paragraphs(command: click.Command) -> list[str]:
    texts = (
        inspect.cleandoc(text).partition("\f")[0] for text in (command.help, command.epilog) if text
    )
    return [paragraph for text in texts for paragraph in text.split("\n\n")]


def _paragraph(text: str) -> str:
    """click leaves a paragraph as it is if it starts with \\b."""
    lines = "\n".join(map(_escape, text.removeprefix("\b\n").splitlines()))
    return f".nf\n{lines}\n.fi" if text.startswith("\b") else lines


def _item(term: str, text: str) -> str:
    return f".TP\n\\fB{_escape(term)}\\fR\n{_escape(' '.join(text.split()))}".rstrip()


def _name(context: click.Context) -> str:
    return "-".join([*([_name(context.parent)] if context.parent else []), context.info_name or ""])


def _escape(line: str) -> str:
    for plain, roff in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("`", r"\(ga")):
        line = line.replace(plain, roff)
    return r"\&" + line if line.startswith(".") else line
