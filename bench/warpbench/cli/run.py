"""`warpbench run`."""

import sys
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import click

from warpbench.cli.measure import default_output, link_option, measure
from warpbench.cli.words import parse_contenders, parse_pairs, parse_seeds, split_words
from warpbench.contenders import CONTENDERS, JUDGED, kcptun
from warpbench.errors import BenchError, unknown
from warpbench.links.netem import beyond_netem
from warpbench.links.random_links import random_crowds, random_scenarios
from warpbench.linkspec import MTU_BYTES, read_delays, read_trace
from warpbench.namespaces import is_real_root, isolate_process
from warpbench.report.summary import meets_every_target
from warpbench.report.targets import baselines
from warpbench.results import Results
from warpbench.runner import shuffled
from warpbench.scenario import Scenario, load_scenarios
from warpbench.testbed import LinkKind
from warpbench.trial import Trial

_EMULATOR_ONLY = ("second_delay_line", "second_link", "far_link", "peer_rtts", "near")


@click.command("run")
@click.argument("source", required=False)
@click.option(
    "-r",
    "--row",
    "rows",
    multiple=True,
    metavar="NAME,...",
    help="Only these scenarios. Wildcards work.",
)
@click.option(
    "-c",
    "--contender",
    "contenders",
    multiple=True,
    metavar="NAME,...",
    help=f"Of {', '.join(CONTENDERS)}. Default: all but auto and kcptun.",
)
@click.option(
    "--minimal", is_flag=True, help="Only warp, and the baselines that a scenario's targets name."
)
@click.option(
    "-s",
    "--seed",
    "seeds",
    multiple=True,
    metavar="N,...",
    help="One repeat for each. Default: 1,2,3.",
)
@click.option(
    "-d",
    "--duration",
    "duration_s",
    type=click.FloatRange(0.5, 3600),
    metavar="SECONDS",
    help="Of each run. Default: the scenario's.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE,...",
    help="Change a link or scenario key. Alone, it makes a link of its own.",
)
@click.option(
    "--random",
    "random_count",
    type=click.IntRange(1, 10_000),
    metavar="COUNT",
    help="Draw this many random links in place of SOURCE.",
)
@click.option(
    "--crowds",
    "crowd_count",
    type=click.IntRange(1, 10_000),
    metavar="COUNT",
    help="Draw this many crowds of peers and proxies in place of SOURCE.",
)
@click.option("--random-seed", default=1, metavar="N", help="Which links or crowds. Default: 1.")
@click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where the links' trace files are.",
)
@link_option
@click.option("--gateway", is_flag=True, help="Upload through a gateway, not through --forward.")
@click.option(
    "--proxy-arg",
    "proxy_arguments",
    multiple=True,
    metavar="ARGUMENT",
    help="One more argument for `warpproxy run`.",
)
@click.option(
    "--proxy-env",
    "proxy_environment",
    multiple=True,
    metavar="NAME=VALUE",
    help="One more variable for it.",
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 64),
    default=1,
    metavar="N",
    help="Runs at once. Default: 1.",
)
@click.option(
    "--retries",
    type=click.IntRange(0, 10),
    default=0,
    metavar="N",
    help="Repeats of a run in which the emulator fell behind. Default: 0.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Default: results/run-TIME.json.",
)
@click.option("--resume", is_flag=True, help="Keep the runs that --output has, and add the rest.")
@click.option("--check", is_flag=True, help="Exit with 1 unless every target is met.")
def command(
    source: str | None,
    rows: Sequence[str],
    contenders: Sequence[str],
    minimal: bool,
    seeds: Sequence[str],
    duration_s: float | None,
    settings: Sequence[str],
    random_count: int | None,
    crowd_count: int | None,
    random_seed: int,
    traces: Path | None,
    link_kind: LinkKind,
    gateway: bool,
    proxy_arguments: Sequence[str],
    proxy_environment: Sequence[str],
    jobs: int,
    retries: int,
    output: Path | None,
    resume: bool,
    check: bool,
) -> None:
    """Run scenarios and hold them against their targets.

    SOURCE is a TOML file or a bundled set: scorecard (the default), workloads, messages, recorded,
    transfers or netem.
    """
    if minimal and contenders:
        raise click.UsageError("Give --minimal or --contender, not both.")
    if resume and not output:
        raise click.UsageError("--resume needs --output.")
    results = begin_results(
        source,
        rows,
        duration_s,
        settings,
        random_count,
        crowd_count,
        random_seed,
        traces,
        link_kind,
    )
    chosen = parse_contenders(contenders)
    environment = parse_pairs("--proxy-env", proxy_environment)
    trials = shuffled(
        Trial(
            name,
            scenario,
            CONTENDERS[contender],
            seed,
            link_kind,
            proxy_arguments,
            environment,
            gateway,
        )
        for seed in parse_seeds(seeds)
        for name, scenario in results.scenarios.items()
        for contender in ([JUDGED, *sorted(baselines(scenario))] if minimal else chosen)
        if contender != "kcptun" or kcptun.carries(scenario)
    )
    if "kcptun" in chosen:
        kcptun.check_installed()
        results.notes += [
            f"Skipped kcptun on {name}: its tunnel carries one upload here."
            for name, scenario in results.scenarios.items()
            if not kcptun.carries(scenario)
        ]
    if not trials:
        raise BenchError(f"nothing to run. {results.notes[-1]}")
    if resume and output and output.exists():
        earlier = Results.load(output)
        earlier.runs = [run for run in earlier.runs if not run.problems]
        results.absorb(earlier)
        done = {(run.scenario, run.contender, run.seed) for run in results.runs}
        trials = [t for t in trials if (t.name, t.contender.name, t.seed) not in done]
    isolate_process()
    if not is_real_root() and any(trial.contender.name == JUDGED for trial in trials):
        raise BenchError("warp needs eBPF, and so root: use sudo, or -c cubic,bbr,auto")
    measure(trials, results, output or default_output("run"), jobs=jobs, retries=retries)
    if any(run.problems for run in results.runs):
        raise BenchError("a run failed: see the lines marked ! above")
    if check and not meets_every_target(results):
        raise BenchError("not every target is met by a valid run")


def begin_results(
    source: str | None,
    rows: Sequence[str],
    duration_s: float | None,
    settings: Sequence[str],
    random_count: int | None,
    crowd_count: int | None,
    random_seed: int,
    traces: Path | None,
    link_kind: str,
) -> Results:
    """Results without runs: the scenarios that the flags choose, and a note on each skipped one."""
    if sum(map(bool, (source, random_count, crowd_count))) > 1:
        raise click.UsageError("Give only one of SOURCE, --random and --crowds.")
    if random_count:
        scenarios = random_scenarios(random_count, random_seed)
    elif crowd_count:
        scenarios = random_crowds(crowd_count, random_seed)
    elif settings and not source and not rows:
        scenarios = {"custom": Scenario()}
    else:
        scenarios = load_scenarios(source or "scorecard")
    changes = parse_pairs("--set", split_words(settings))
    if duration_s is not None:
        changes["duration_s"] = str(duration_s)
    scenarios = {name: scenarios[name].changed(changes) for name in _select(scenarios, rows)}
    if traces:
        scenarios = {name: scenario.with_traces(traces) for name, scenario in scenarios.items()}
    results = Results.begin(sys.argv[1:], link_kind, {})
    for name, scenario in scenarios.items():
        if obstacle := _obstacle(
            scenario, link_kind, has_traces=bool(traces or changes.keys() & {"trace", "delays"})
        ):
            results.notes.append(f"Skipped {name}: {obstacle}.")
        else:
            results.scenarios[name] = scenario
    if not results.scenarios:
        raise BenchError(f"nothing to run. {results.notes[0]}")
    return results


def _select(names: Collection[str], rows: Sequence[str]) -> list[str]:
    selected = []
    for pattern in split_words(rows) or ["*"]:
        if not (found := [name for name in names if name == pattern or fnmatchcase(name, pattern)]):
            raise BenchError(unknown("scenario", pattern, names))
        selected += found
    return selected


def _obstacle(scenario: Scenario, link_kind: str, *, has_traces: bool) -> str | None:
    if link_kind == "netem":
        split = [key for key in _EMULATOR_ONLY if getattr(scenario, key)]
        split += ["mtu"] if scenario.mtu != MTU_BYTES else []
        if options := beyond_netem(scenario.link) + split:
            return f"netem cannot do {', '.join(options)}"
    for trace in scenario.traces:
        if not has_traces and not Path(trace).exists():
            return f"give --traces DIRECTORY, which must hold {trace}"
    for link in scenario.links:
        if link.trace:
            read_trace(link.trace)
        if link.delays:
            read_delays(link.delays)
    return None
