"""The command line. Each command is the object `command` in the module that COMMANDS names."""

import signal

import click

from warpproxy.cli.program import LazyGroup, run_program

COMMANDS = {
    "demo": "warpbench.cli.demo",
    "run": "warpbench.cli.run",
    "report": "warpbench.cli.report",
    "figures": "warpbench.cli.figures",
    "simulate": "warpbench.cli.simulate",
    "fidelity": "warpbench.cli.fidelity",
    "control-cost": "warpbench.workloads.crowd",
    "groups": "warpbench.workloads.hosts",
    "relay": "warpbench.relaybench.cli",
    "soak": "warpbench.workloads.soak",
    "training": "warpbench.cli.training",
    "deployments": "warpbench.deployments.cli",
    "scale-out": "warpbench.fleet.scale_out",
    "sizing": "warpbench.fleet.sizing",
    "packet-cost": "warpbench.workloads.datagrams",
    "hub": "warpbench.workloads.hub",
    "packets": "warpbench.packets.cli",
}


@click.group(cls=LazyGroup, modules=COMMANDS)
@click.version_option(package_name="warpproxy")
def warpbench() -> None:
    """Measure warpproxy beside stock TCP on degraded links."""


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)  # clean up as on Ctrl-C
    run_program(warpbench)
