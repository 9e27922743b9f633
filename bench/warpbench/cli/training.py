"""`warpbench training`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from warpbench.cli import options, report
from warpbench.cli.choice import Choice
from warpbench.cli.measure import default_output, play
from warpbench.contenders import DIRECT, JUDGED
from warpbench.diagnosis import straggler as faults
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import isolate_process
from warpbench.scenario import TRAINING, Scenario
from warpbench.workloads.ranks import torch_obstacle

_NETWORKS: dict[str, dict[str, object]] = {
    "cross-cloud": {"rate": 100, "rtt": 20, "buf": 40},
    "data-centre": {"rate": 250, "rtt": 0.5, "buf": 10},
}
_HEADLINE_IMPAIRMENT = {"jitter": 5, "reorder": 1, "loss": 0.5}


@click.group("training")
def command() -> None:
    """Time real PyTorch jobs, with a sidecar beside each rank."""


command.add_command(report.command)


def _job_options(size_mb: float) -> options.Decorator:
    return options.combined(
        click.option("--job", "workload", type=click.Choice(TRAINING), default="allreduce"),
        options.number("--ranks", 2, 16, 2, "Each has a host and an uplink."),
        options.number("--size-mb step_mb", 0.001, 1000, size_mb, "Of the tensor or the model."),
        options.number("--steps", 1, 10**6, 5, "At least."),
        options.number("--seconds", 0.0, 3600, 0, "An all-reduce goes on for at least so long."),
        options.number("--master-delay master_delay_s", 0.0, 120, 0, "Rank 0 starts so late."),
        click.option("--network", type=click.Choice(list(_NETWORKS)), default="cross-cloud"),
        *(options.settings, options.contenders, options.seeds, options.output),
    )


@command.command()
@_job_options(size_mb=16)
@click.option("--clean/--no-clean", default=True, help="Also run direct without jitter and loss.")
def run(clean: bool, **flags: Any) -> None:
    """Compare the contenders on a link with 5 ms of reordering jitter and 0.5% loss."""
    _play([_HEADLINE_IMPAIRMENT], adds_clean=clean, **flags)


@command.command()
@_job_options(size_mb=4)
@options.repeatable("--jitter", "jitters", "MS,...", "Default: 0.02,0.1,0.5,2,5,10.")
def sweep(jitters: Sequence[str], **flags: Any) -> None:
    """Compare the contenders at each amount of reordering jitter, with no loss."""
    jitters = options.split_words(jitters or ["0.02,0.1,0.5,2,5,10"])
    _play([{"reorder": 1, "jitter": ms} for ms in jitters], adds_clean=False, **flags)


@command.command()
@click.argument("fault", type=click.Choice(list(faults.FAULTS)))
@click.option("--seconds", type=click.FloatRange(1, 3600), default=10, show_default=True)
@click.option("-s", "--seed", default=1, show_default=True)
def straggler(fault: str, seconds: float, seed: int) -> None:
    """Give one of four ranks a fault, and ask `warpproxy explain` of all their sidecars."""
    if obstacle := torch_obstacle():
        raise BenchError(obstacle)
    isolate_process()
    with faults.faulty_job(fault, seed, seconds) as cluster:
        answer = faults.explain_job(cluster)
    diagnosis, address = faults.FAULTS[fault], cluster.hosts[faults.BAD_RANK].address
    if diagnosis:
        click.echo(f"Rank {faults.BAD_RANK} ({address}) has the fault: {fault}.")
    click.echo(answer["summary"])
    for path in answer["paths"]:
        click.echo(f"{path['source']} to {path['target']}: {path['finding']}")
    if answer["hosts"] != ([address] if diagnosis else []):
        raise BenchError(f"it should have named {address if diagnosis else 'no host'}")
    if diagnosis and answer["diagnosis"] != diagnosis:
        raise BenchError(f"the diagnosis is not {fault}")


def _play(
    impairments: Sequence[Mapping[str, object]],
    *,
    adds_clean: bool,
    network: str,
    settings: Sequence[str],
    contenders: Sequence[str],
    seeds: Sequence[str],
    output: Path | None,
    seconds: float,
    **job: Any,
) -> None:
    names = options.parse_contenders(contenders) or (*DIRECT, JUDGED)
    link = LinkSpec.parse(_NETWORKS[network])
    base = Scenario(topology="cluster", link=link, workload="allreduce").changed(
        {"contenders": names, **job}
    )
    changes = {
        "seconds": max(seconds, 0.05),
        **options.parse_pairs("--set", options.split_words(settings)),
    }
    rows = [base.changed({**impairment, **changes}) for impairment in impairments]
    if adds_clean:
        clean = rows[0].link.model_dump(by_alias=True, include={"rate_mbps", "rtt_ms", "buffer_ms"})
        rows.insert(0, rows[0].changed({"link": clean, "contenders": DIRECT}))
    play(
        Choice({str(row): row for row in rows}, seeds=seeds or ["1"]),
        output or default_output("training"),
    )
