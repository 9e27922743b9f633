"""`warpbench figures`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from warpbench.cli import options
from warpbench.cli.choice import Choice
from warpbench.cli.measure import isolate, measure, missing
from warpbench.errors import BenchError, unknown
from warpbench.report import manual
from warpbench.report.summary import caveats, has_failed
from warpbench.results import Results
from warpbench.trial import Trial
from warpproxy.cli.program import printable


@dataclass(frozen=True)
class Section:
    choice: Choice
    keeps_series: bool = False


def _of(bundled: str, rows: str, duration_s: float | None = None) -> Choice:
    return Choice(bundled, rows.split(), ["cubic,bbr,warp"], duration_s=duration_s, gateway=True)


_RECORDED = "starlink private-5g mmwave-uplink wifi-* lte-*"
_STRESS = "reorder-loss clean cross-bursts"
_PACKETS = "pair-wireguard pair-quic"
_RELAY = "bulk-1 bulk-1-captured round-trip connections connections-captured"
# A draw that must never be used in tuning. Its links are the repeats, so each has one seed.
_FRESH = Choice(contenders=["cubic,bbr,warp"], seeds=["1"], duration_s=10, random_seed=307)
#: In the order of measuring: the README's rows come first.
SECTIONS = {
    "recorded": Section(_of("recorded", _RECORDED)),
    "workloads": Section(_of("messages", "bursts-clean bursts-shallow mix-jitter calls-loss")),
    "training": Section(_of("training", "allreduce-clean allreduce-wander")),
    "scorecard": Section(_of("scorecard", _STRESS, 12)),
    "downloads": Section(Choice("downloads", ["calls-beside-cubic"], ["cubic,warp"])),
    "random": Section(replace(_FRESH, random_count=6)),
    "crowds": Section(replace(_FRESH, crowd_count=3)),
    "packets": Section(Choice("packets", _PACKETS.split(), duration_s=12)),
    "relay": Section(Choice("relay", _RELAY.split())),
    # For scripts/plot_run.py.
    "controller": Section(Choice(None, ["jitter-and-steps"], ["warp"], seeds=["1"]), True),
}


@click.command("figures", epilog=f"Sections: {', '.join(SECTIONS)}.")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, metavar="[SECTION]...")
@click.option("--measure", "measures", is_flag=True, help="First measure what this build lacks.")
@click.option("--dry-run", is_flag=True, help="Only say how long that would take.")
@options.traces
@options.duration
@options.seeds
def command(
    directory: Path,
    names: Sequence[str],
    measures: bool,
    dry_run: bool,
    traces: Path | None,
    duration_s: float | None,
    seeds: Sequence[str],
) -> None:
    """Rewrite the manual's tables and plot from the results in DIRECTORY/SECTION/.

    Run it at the top of a checkout. A table without results stays as it is.
    """
    for name in names:
        if name not in SECTIONS:
            raise BenchError(unknown("section", name, SECTIONS))
    manual.read_pages(Path())  # fails before the measuring, not after
    work = {}
    for name in (names or SECTIONS) if measures or dry_run else ():
        choice = SECTIONS[name].choice
        choice = replace(choice, duration_s=duration_s or choice.duration_s, traces=traces)
        try:
            work[name] = _begin(
                replace(choice, seeds=seeds or choice.seeds), _file(directory, name)
            )
        except BenchError as error:
            click.echo(f"{name:<11} cannot be measured: {error}")
    _announce(work)
    if dry_run:
        return
    for name, (results, trials) in work.items():
        if trials:
            isolate(trials)
            section, file = SECTIONS[name], _file(directory, name)
            measure(
                trials,
                results,
                file,
                retries=1,
                keeps_series=section.keeps_series,
            )
            _rewrite(directory)
        for caveat in caveats(results):
            click.echo(printable(caveat), err=True)
    click.echo(f"Written: {', '.join(_rewrite(directory))}")
    lacking = [n for n in names or SECTIONS if n not in work or has_failed(work[n][0])]
    if measures and lacking:
        raise BenchError(f"these are not measured whole: {', '.join(lacking)}. See above for why")


def _file(directory: Path, section: str) -> Path:
    return directory / section / "runs.json.gz"


def _begin(choice: Choice, file: Path) -> tuple[Results, list[Trial]]:
    """Keeps the sound runs that this build has made of the same scenarios."""
    results, trials = choice.begin()
    # The file is published, so it holds none of this machine's paths.
    results.command = ["figures", "--measure"]
    results.scenarios = {name: row.with_traces(None) for name, row in results.scenarios.items()}
    if file.exists():
        earlier, wanted = Results.load(file), {trial.key for trial in trials}
        results.runs = [
            run
            for run in earlier.runs
            if run.key in wanted
            and run.commit == results.machine.commit
            and earlier.scenarios[run.scenario] == results.scenarios[run.scenario]
            and not run.problems
        ]
    trials = missing(trials, results)
    results.complete = not trials
    return results, trials


def _announce(work: dict[str, tuple[Results, list[Trial]]]) -> None:
    total_s = 0.0
    for name, (results, trials) in work.items():
        total_s += (seconds := sum(trial.estimate_s for trial in trials))
        times = f"{seconds / 60:4.1f} min, done after {total_s / 60:4.1f} min"
        click.echo(f"{name:<11} {len(trials):3} runs, {times}. {' '.join(results.notes)}".rstrip())


def _rewrite(directory: Path) -> list[str]:
    files = {name: sorted((directory / name).rglob("[!.]*.json*")) for name in SECTIONS}
    sections = {name: Results.load_all(paths) for name, paths in files.items() if paths}
    if not sections:
        raise BenchError(f"{directory} holds no results for a table: add --measure")
    return manual.rewrite(Path(), sections)
