"""`warpbench scale-out`: the `eight-proxies` scenario, through gateways behind ECMP."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import click
from pydantic import Field

from warpbench.cli.measure import default_output
from warpbench.cli.words import parse_seeds
from warpbench.errors import BenchError
from warpbench.links import EmulatedLink
from warpbench.links.link import Record
from warpbench.namespaces import isolate_process
from warpbench.report.targets import Check
from warpbench.results import Machine, check_writable, write_whole
from warpbench.scenario import Scenario, load_scenarios
from warpbench.stats import jain_index
from warpbench.topologies.ecmp import Routers, captured_flows, start_gateway
from warpbench.topologies.fleet import SERVERS, Site
from warpbench.workloads.traffic import Route, Traffic

FORMAT_VERSION = 1
_PORT = 8000


class Run(Record):
    goodput_mbps: float
    jain: float
    drop_pct: float
    queue_p95_ms: float
    flows_by_gateway: list[int]
    fell_behind: bool


class ScaleOutResults(Record):
    version: int = FORMAT_VERSION
    command: list[str]
    machine: Machine
    #: By seed.
    runs: dict[int, Run] = Field(default_factory=dict)


@click.command("scale-out")
@click.option("--gateways", type=click.IntRange(1, 16), default=3, show_default=True)
@click.option("--seed", "seeds", multiple=True, metavar="N,N,...", help="Default: 1,2,3.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Default: results/scale-out-TIME.json.",
)
@click.option("--check", is_flag=True, help="Exit with 1 if a target is missed.")
def command(gateways: int, seeds: Sequence[str], output: Path | None, check: bool) -> None:
    """Measure gateways that share an uplink behind `warpproxy ecmp`."""
    scenario = load_scenarios("scorecard")["eight-proxies"]
    results = ScaleOutResults(command=sys.argv[1:], machine=Machine.this())
    output = output or default_output("scale-out")
    check_writable(output)
    isolate_process()
    for seed in parse_seeds(seeds):
        results.runs[seed] = run = _run(scenario, gateways, seed)
        write_whole(output, results.model_dump_json(indent=1))
        click.echo(
            f"seed {seed}: flows {run.flows_by_gateway}, {run.goodput_mbps:.1f} Mbit/s, "
            f"Jain {run.jain:.2f}, drops {run.drop_pct:.2f}%, queue p95 {run.queue_p95_ms:.0f} ms"
            + (" (the emulator fell behind)" if run.fell_behind else "")
        )
    runs = results.runs.values()
    assert scenario.goodput is not None
    assert scenario.jain is not None
    assert scenario.drop_pct is not None
    checks = [
        Check("goodput", median(run.goodput_mbps for run in runs), least=scenario.goodput),
        Check("jain", median(run.jain for run in runs), least=scenario.jain),
        Check("drop_pct", median(run.drop_pct for run in runs), most=scenario.drop_pct),
    ]
    click.echo(f"Medians: {', '.join(map(str, checks))}\nResults: {output}")
    if check and (missed := [each.key for each in checks if not each.met]):
        raise BenchError(f"these missed their targets: {', '.join(missed)}")


def _run(scenario: Scenario, gateways: int, seed: int) -> Run:
    flows = scenario.senders * scenario.flows
    with Site(gateways) as site:
        ends = SERVERS.end(site.outer, "eth0", 1), SERVERS.end(site.server, "eth0", 2)
        link = site.enter_context(EmulatedLink(scenario.link, seed, *ends))
        site.route_far_end()
        proxies = [start_gateway(site, index, "--congestion", "warp") for index in range(gateways)]
        for proxy in proxies:
            proxy.wait_ready()
        routers = Routers(site)
        routers.start(range(gateways))
        routers.wait_for(range(gateways))
        link.start()
        with Traffic(link, seed) as traffic:
            received = traffic.receive(site.server, _PORT)
            for _ in range(flows):
                traffic.upload(Route(site.client, SERVERS.address(2), _PORT, "cubic"))
            time.sleep(scenario.duration_s - link.elapsed_s())
            rates_mbps = [each.total_bytes * 8 / link.elapsed_s() / 1e6 for each in received]
            report = link.stop()
            spread = [captured_flows(proxy) for proxy in proxies]
            if traffic.problems:
                raise BenchError(f"a transfer failed: {traffic.problems[0]}")
    if sum(spread) != flows:
        raise BenchError(f"only {sum(spread)} of {flows} flows were captured")
    return Run(
        goodput_mbps=sum(rates_mbps),
        jain=jain_index(rates_mbps),
        drop_pct=report.bottlenecks[0].drop_pct,
        queue_p95_ms=report.bottlenecks[0].queue_p95_ms,
        flows_by_gateway=spread,
        fell_behind=report.fell_behind,
    )
