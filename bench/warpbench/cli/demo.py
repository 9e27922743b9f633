"""`warpbench demo`."""

import sys
from pathlib import Path

import click

from warpbench.cli import options
from warpbench.cli.measure import default_output, measure
from warpbench.contenders import CONTENDERS, JUDGED
from warpbench.errors import BenchError
from warpbench.namespaces import Namespace, is_real_root, isolate_process
from warpbench.proxy_process import ProxyProcess
from warpbench.report.page import render_page
from warpbench.report.summary import headlines
from warpbench.report.terminal import print_results
from warpbench.results import Results, write_whole
from warpbench.runner import shuffled
from warpbench.scenario import Scenario, load_scenarios
from warpbench.testbed import LinkKind
from warpbench.trial import Trial
from warpbench.workloads.interruption import interrupt_transfer
from warpbench.workloads.traffic import set_algorithm

# A jittery link to fill, a congested one to back off on, and a crowd on one uplink.
# Baselines that repeat are left out.
_BASELINES = {
    "reorder-loss": ("cubic", "bbr", "proxy-cubic", "proxy-bbr"),
    "bloat": ("cubic", "bbr"),
    "eight-peers": ("cubic", "bbr"),
}
_SEED = 1


@click.command("demo")
@options.number("-d --duration duration_s", 0.5, 3600, 7, "Seconds of each of the eleven runs.")
@options.link_kind
@options.output
def command(duration_s: float, link_kind: LinkKind, output: Path | None) -> None:
    """Compare a gateway with CUBIC and BBR, and then stop it in the middle of a transfer."""
    output = output or default_output("demo")
    if output.suffix.lower() == ".html":
        output = output.with_suffix(".json")
    scorecard = load_scenarios("scorecard")
    scenarios = {
        name: Scenario(link=scorecard[name].link, peers=scorecard[name].peers).changed(
            {"duration_s": str(duration_s)}
        )
        for name in _BASELINES
    }
    results = Results.begin(sys.argv[1:], link_kind, scenarios)
    isolate_process()
    with Namespace() as namespace:
        ours = _our_contender(namespace, results.notes)
        has_bbr = _has_bbr(namespace, results.notes)
    has_ebpf = ours == JUDGED
    trials = shuffled(
        Trial(
            name, scenarios[name], CONTENDERS[contender], _SEED, link_kind, prefers_gateway=has_ebpf
        )
        for name, baselines in _BASELINES.items()
        for contender in (*baselines, ours)
        if has_bbr or "bbr" not in contender
    )
    for name, scenario in scenarios.items():
        click.echo(f"{name}: {scenario}", err=True)
    measure(trials, results, output)
    print_results(results)
    page = output.with_suffix(".html")
    write_whole(page, render_page(results))
    click.echo(f"\nResults: {output}\nReport:  {page}\n")
    for headline in headlines(results):
        click.echo(headline)
    if any(run.problems for run in results.runs):
        raise BenchError("a run failed: see the lines marked ! above")
    if has_ebpf:
        click.echo(f"\n{interrupt_transfer(link_kind)}")


def _our_contender(namespace: Namespace, notes: list[str]) -> str:
    """Asks the proxy itself whether it can load its eBPF program here."""
    arguments = ["--congestion", "auto", "--forward", "127.0.0.1:1=127.0.0.1:2"]
    with ProxyProcess(namespace, arguments) as proxy:
        proxy.wait_ready()
        status = proxy.get_json("/api/v1/status")
    if not status["fallback_reason"]:
        return JUDGED
    fix = "`warpproxy doctor` names the fix" if is_real_root() else "Run it with sudo to see warp"
    notes.append(
        f"Missing: the eBPF congestion control, which gives the gain over BBR. The proxy fell back "
        f"to {status['algorithm']} ({status['fallback_reason']}). {fix}."
    )
    return "auto"


def _has_bbr(namespace: Namespace, notes: list[str]) -> bool:
    try:
        with namespace.socket() as probe:
            set_algorithm(probe, "bbr")
    except BenchError as error:
        notes.append(f"Missing: the BBR baselines, since {error}.")
        return False
    return True
