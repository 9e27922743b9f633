"""Commands that are `warpbench run` on a bundled set, with flags for that set's own keys."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from warpbench.cli import options
from warpbench.cli.choice import Choice, select
from warpbench.cli.measure import default_output, play
from warpbench.contenders import BY_CONGESTION, JUDGED
from warpbench.contenders.relays import PIPE_VARIABLE
from warpbench.errors import BenchError
from warpbench.migration import RELAYS
from warpbench.report.sizing import SIZING_ROWS, sizing_table
from warpbench.report.terminal import show_tables
from warpbench.results import Results
from warpbench.scenario import Scenario, load_scenarios

_RELAY_WORKLOADS = "bulk-1 bulk-64 round-trip connections connect-time idle staleness paths start"
_congestion = click.option(
    "--congestion",
    type=click.Choice(list(BY_CONGESTION), case_sensitive=False),
    default="warp",
    show_default=True,
    help="warpproxy's algorithm.",
)
_rounds = options.number("--rounds", 1, 1000, 3, "Repeats.")


def _shortcut(name: str) -> options.Decorator:
    common = options.seeds, options.duration, options.markdown, options.output, options.check
    return options.combined(click.command(name), *common)


def _play(
    scenarios: Mapping[str, Scenario],
    changes: Mapping[str, object] | None = None,
    *,
    repeats: int = 3,
    congestion: str = "warp",
    seeds: Sequence[str],
    output: Path | None,
    check: bool,
    markdown: bool,
    **choice: Any,
) -> Results:
    def changed(scenario: Scenario) -> Scenario:
        names = [BY_CONGESTION[congestion] if n == JUDGED else n for n in scenario.contenders]
        return scenario.changed({"contenders": names, **(changes or {})})

    source = {name: changed(scenario) for name, scenario in scenarios.items()}
    seeds = seeds or [str(1 + repeat) for repeat in range(repeats)]
    output = output or default_output(str(click.get_current_context().info_name))
    return play(Choice(source, seeds=seeds, **choice), output, check=check, markdown=markdown)


def _rows(bundled: str, *names: str) -> dict[str, Scenario]:
    """The rows that need a kernel with ESP are played only by name."""
    rows = load_scenarios(bundled) | (load_scenarios("ipsec") if names else {})
    return {name: rows[name] for name in select(rows, names)}


@_shortcut("deployments")
@click.argument("names", nargs=-1)
@_congestion
def deployments(names: Sequence[str], **common: Any) -> None:
    """Measure a gateway, a sidecar and tunnels. IPsec needs ESP, and runs only by name."""
    _play(_rows("deployments", *(name.removesuffix("-direct") for name in names)), **common)


@_shortcut("packets")
@click.argument("names", nargs=-1)
def packets(names: Sequence[str], **common: Any) -> None:
    """Measure tunnels in transit and a pair. Those with ESP run only by name."""
    _play(_rows("packets", *names), **common)


@_shortcut("packet-cost")
def packet_cost(**common: Any) -> None:
    """Measure what the packet path costs a full-size packet while it queues every one."""
    _play(_rows("costs", "*-cost"), repeats=1, **common)


@_shortcut("groups")
@click.argument("link", nargs=-1)
@options.repeatable("--case", "names", "NAME", "Default: all.")
def groups(link: Sequence[str], names: Sequence[str], **common: Any) -> None:
    """Measure caps, weights and guarantees through a gateway, on a LINK of KEY=VALUE words."""
    if "rate" in (changes := options.parse_pairs("LINK", link)):
        raise BenchError("the cases are made for 50 Mbit/s: leave rate out")
    _play(_rows("groups", *names), changes, repeats=1, **common)


@_shortcut("scale-out")
@options.number("--gateways", 1, 16, 3, "That share the uplink.")
def scale_out(gateways: int, **common: Any) -> None:
    """Measure gateways that share an uplink behind `warpproxy ecmp`."""
    _play(_rows("scale-out"), {"gateways": gateways}, **common)


@_shortcut("control-cost")
@options.number("--peers", 1, 60_000, 9000, "Each gets one bulk flow.")
def control_cost(peers: int, **common: Any) -> None:
    """Measure the controller's CPU and memory with many peers."""
    _play(_rows("costs", "control"), {"connections": peers}, repeats=1, **common)


@_shortcut("hub")
@options.number("--sites", 1, 250, 50, "That dial the hub.")
def hub(sites: int, **common: Any) -> None:
    """Measure one hub whose sites each make a call, and lose 3% on the way out."""
    _play(_rows("costs", "hub"), {"connections": sites}, repeats=1, **common)


@_shortcut("soak")
@options.number("--rate", 1.0, 1000, 100, "The most connections a second.")
@_congestion
def soak(rate: float, **common: Any) -> None:
    """Open, close and reset flows for 20 minutes, and fail if the proxy leaks."""
    _play(_rows("costs", "soak"), {"per_s": rate}, repeats=1, **common)
    click.echo("Nothing leaked.")


@_shortcut("sizing")
@_rounds
def sizing(rounds: int, **common: Any) -> None:
    """Measure a gateway's costs, and compute how many gateways a load needs."""
    rows = _rows("relay", *SIZING_ROWS)
    results = _play(rows, repeats=rounds, contenders=(JUDGED, "cubic"), **common)
    show_tables([sizing_table(results)], markdown=common["markdown"])


@_shortcut("relay")
@click.option(
    "-w",
    "--workload",
    "workloads",
    multiple=True,
    type=click.Choice(_RELAY_WORKLOADS.split(), case_sensitive=False),
    help="Repeatable. Default: all.",
)
@click.option(
    "--relay",
    "relays",
    multiple=True,
    type=click.Choice(list(RELAYS), case_sensitive=False),
    help="Repeatable. Default: all.",
)
@_rounds
@_congestion
@options.number("--pipe-bytes", 4096, 16 << 20, None, "For warpproxy and HAProxy alike.")
@options.proxy_arguments
def relay(
    workloads: Sequence[str],
    relays: Sequence[str],
    rounds: int,
    duration_s: float | None,
    pipe_bytes: int | None,
    **common: Any,
) -> None:
    """Measure what the relay costs on plain veth pairs, beside HAProxy and nginx."""
    wanted, chosen = {RELAYS[name] for name in relays or RELAYS}, {}
    for name, row in _rows("relay", *(f"{workload}*" for workload in workloads)).items():
        kind = "bypassed" if row.proxy_args else row.proxies["near"]
        if contenders := [
            each for each in row.contenders if {(kind, each), ("any", each)} & wanted
        ]:
            seconds = row.duration_s * (duration_s or 1)
            chosen[name] = row.changed({"contenders": contenders, "seconds": seconds})
    if not chosen:
        raise click.UsageError("No --relay that is given plays such a --workload.")
    environment = [f"{PIPE_VARIABLE}={pipe_bytes}"] if pipe_bytes else []
    _play(chosen, repeats=rounds, proxy_environment=environment, **common)


COMMANDS = (
    deployments,
    packets,
    packet_cost,
    groups,
    scale_out,
    control_cost,
    hub,
    soak,
    sizing,
    relay,
)
