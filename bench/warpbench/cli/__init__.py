"""The command line."""

import signal

import click

from warpbench.cli import demo, fidelity, figures, report, run, shortcuts, simulate, training
from warpproxy.cli.program import run_program


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="warpproxy")
def warpbench() -> None:
    """Measure warpproxy beside stock TCP on degraded links."""


for module in demo, run, simulate, report, figures, fidelity, training:
    warpbench.add_command(module.command)
for shortcut in shortcuts.COMMANDS:
    warpbench.add_command(shortcut)


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)  # clean up as on Ctrl-C
    run_program(warpbench)
