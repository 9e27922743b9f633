"""`warpbench training`."""

import random
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from warpbench.cli.measure import default_output
from warpbench.cli.words import parse_contenders, parse_pairs, parse_seeds, split_words
from warpbench.diagnosis import straggler as faults
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import isolate_process
from warpbench.report.terminal import new_console, print_table
from warpbench.results import Machine, check_writable, write_whole
from warpbench.stats import quantile
from warpbench.training import summary
from warpbench.training.plot import sweep_plot
from warpbench.training.results import Results, Run, Workload
from warpbench.training.trial import NETWORKS, Trial, run_trial
from warpbench.workloads.ranks import require_torch
from warpproxy.cli.program import printable

_HEADLINE_IMPAIRMENT = {"jitter": 5, "reorder": 1, "loss": 0.5}


@click.group("training")
def command() -> None:
    """Time real PyTorch jobs, with a sidecar beside each rank."""


def _trial_options(size_mb: float) -> Callable[[Callable[..., None]], Callable[..., None]]:
    options = [
        click.option(
            "--job", type=click.Choice(["allreduce", "ddp"]), default="allreduce", show_default=True
        ),
        click.option("--ranks", type=click.IntRange(2, 16), default=2, show_default=True),
        click.option(
            "--size-mb",
            type=click.FloatRange(0.001, 1000),
            default=size_mb,
            show_default=True,
            help="Of the tensor or the model.",
        ),
        click.option("--steps", type=click.IntRange(1, 10**6), default=5, show_default=True),
        click.option(
            "--seconds",
            type=click.FloatRange(0, 3600),
            default=0,
            help="An all-reduce adds steps until this time has passed.",
        ),
        click.option(
            "--master-delay",
            "master_delay_s",
            type=click.FloatRange(0, 120),
            default=0,
            metavar="SECONDS",
            help="Start rank 0 this much later than the rest.",
        ),
        click.option(
            "--network", type=click.Choice(list(NETWORKS)), default="cross-cloud", show_default=True
        ),
        click.option(
            "--set",
            "settings",
            multiple=True,
            metavar="KEY=VALUE,...",
            help="Change a key of the link.",
        ),
        click.option(
            "-c",
            "--contender",
            "contenders",
            multiple=True,
            default=["cubic,bbr,warp"],
            metavar="NAME,...",
            help="Default: cubic,bbr,warp.",
        ),
        click.option(
            "-s",
            "--seed",
            "seeds",
            multiple=True,
            default=["1"],
            metavar="N,...",
            help="One repeat for each. Default: 1.",
        ),
        click.option(
            "-o",
            "--output",
            type=click.Path(dir_okay=False, path_type=Path),
            help="Default: results/training-TIME.json.",
        ),
    ]

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


@command.command()
@_trial_options(size_mb=16)
@click.option(
    "--clean/--no-clean", default=True, help="Also run direct on the link without jitter and loss."
)
def run(network: str, settings: Sequence[str], clean: bool, **options: Any) -> None:
    """Compare the contenders on a link with 5 ms of reordering jitter and 0.5% loss."""
    link = LinkSpec.parse(
        NETWORKS[network] | _HEADLINE_IMPAIRMENT | parse_pairs("--set", split_words(settings))
    )
    _measure([link], [summary.without_impairment(link)] if clean else [], **options)


@command.command()
@_trial_options(size_mb=4)
@click.option(
    "--jitter",
    "jitters",
    multiple=True,
    default=["0.02,0.1,0.5,2,5,10"],
    metavar="MS,...",
    help="Default: 0.02,0.1,0.5,2,5,10.",
)
def sweep(network: str, settings: Sequence[str], jitters: Sequence[str], **options: Any) -> None:
    """Compare the contenders at each amount of reordering jitter, with no loss."""
    keys = NETWORKS[network] | {"reorder": 1} | parse_pairs("--set", split_words(settings))
    _measure([LinkSpec.parse(keys | {"jitter": ms}) for ms in split_words(jitters)], [], **options)


@command.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the sweeps as SVG."
)
def report(files: Sequence[Path], plot: Path | None) -> None:
    """Print the table of one results file or several."""
    runs = [run for file in files for run in Results.load(file).runs]
    if plot:
        write_whole(plot, sweep_plot(runs))
    _print(runs)


@command.command()
@click.argument("fault", type=click.Choice(list(faults.FAULTS)))
@click.option("--seconds", type=click.FloatRange(1, 3600), default=10, show_default=True)
@click.option("-s", "--seed", default=1, show_default=True)
def straggler(fault: str, seconds: float, seed: int) -> None:
    """Give one of four ranks a fault, and ask `warpproxy explain` of all their sidecars."""
    require_torch()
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


def _measure(
    links: Sequence[LinkSpec],
    clean_links: Sequence[LinkSpec],
    *,
    size_mb: float,
    contenders: Sequence[str],
    seeds: Sequence[str],
    output: Path | None,
    **workload_options: Any,
) -> None:
    workload = Workload(size_bytes=round(size_mb * 1e6), **workload_options)
    pairs = [(link, name) for link in links for name in parse_contenders(contenders)]
    pairs += [(link, name) for link in clean_links for name in summary.DIRECT]
    pairs = list(dict.fromkeys(pairs))
    trials = [
        Trial(workload, link, name, seed)
        for seed in parse_seeds(seeds)
        for link, name in random.Random(seed).sample(pairs, len(pairs))
    ]
    require_torch()
    output = output or default_output("training")
    check_writable(output)
    isolate_process()
    results = Results(command=sys.argv[1:], machine=Machine.this(), torch=version("torch"))
    try:
        for number, trial in enumerate(trials, 1):
            results.runs.append(run := run_trial(trial))
            results.save(output)
            step = f"{quantile(run.steps_s, 0.5):.3f} s a step"
            click.echo(f"{number}/{len(trials)} {run.link}, {run.contender}: {step}", err=True)
    finally:
        if results.runs:
            click.echo(f"Results: {output}")
            _print(results.runs)


def _print(runs: Sequence[Run]) -> None:
    print_table(new_console(), summary.table(runs))
    for job, digests in summary.final_parameters(runs).items():
        if len(digests) > 1:
            raise BenchError(f"{job}: the runs ended with different parameters")
        click.echo(printable(f"{job}: every run ended with the parameters {digests.pop()[:16]}"))
