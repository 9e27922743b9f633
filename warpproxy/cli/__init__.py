"""The command line. Each command is the object `command` in the module of its name."""

import importlib
import sys

import click

from warpproxy.errors import WarpproxyError

COMMANDS = [
    "run",
    "check",
    "doctor",
    "drain",
    "cleanup",
    "top",
    "explain",
    "record",
    "replay",
]


class _LazyGroup(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="warpproxy")
def warpproxy() -> None:
    """A transparent TCP performance proxy that tells jitter from congestion."""


def main() -> None:
    """Exits with 2 for a mistake on the command line, and 1 for any other failure."""
    try:
        sys.exit(warpproxy.main(prog_name="warpproxy", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "warpproxy"
        _fail(f"{error.format_message()} See '{command} --help'.", error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except WarpproxyError as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, status: int) -> None:
    one_line = "".join(char if char.isprintable() else " " for char in message)
    click.echo(f"warpproxy: {one_line}", err=True)
    sys.exit(status)
