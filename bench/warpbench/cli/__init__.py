"""The command line. Each command is the object `command` in the module that COMMANDS names."""

import importlib
import signal
import sys

import click

from warpproxy.errors import WarpproxyError

COMMANDS = {
    "demo": "warpbench.cli.demo",
    "run": "warpbench.cli.run",
    "report": "warpbench.cli.report",
    "relay": "warpbench.relaybench.cli",
    "soak": "warpbench.relaybench.soak",
    "training": "warpbench.training.cli",
    "deployments": "warpbench.deployments.cli",
}


class _LazyGroup(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(COMMANDS[cmd_name]).command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="warpproxy")
def warpbench() -> None:
    """Measure warpproxy beside stock TCP on degraded links."""


def main() -> None:
    """Exits with 2 for a mistake on the command line, and 1 for any other failure."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)  # clean up as on Ctrl-C
    try:
        sys.exit(warpbench.main(prog_name="warpbench", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "warpbench"
        _fail(f"{error.format_message()} See '{command} --help'.", error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except WarpproxyError as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, status: int) -> None:
    one_line = "".join(char if char.isprintable() else " " for char in message)
    click.echo(f"warpbench: {one_line}", err=True)
    sys.exit(status)
