"""From the flags of a command to the trials that it plays."""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import click

from warpbench.cli.options import parse_contenders, parse_pairs, parse_seeds, split_words
from warpbench.contenders import CONTENDERS, DEFAULT_CONTENDERS, DIRECT, JUDGED
from warpbench.errors import BenchError, unknown
from warpbench.links.random_links import random_crowds, random_scenarios
from warpbench.linkspec import read_delays, read_trace
from warpbench.report.targets import baselines
from warpbench.results import Results
from warpbench.runner import contenders_obstacle, obstacle, shuffled
from warpbench.scenario import Scenario, load_scenarios
from warpbench.testbed import LinkKind
from warpbench.trial import Trial

_SIMULATED = (
    "Simulated: warp is the shipped code, but TCP, CUBIC and BBR are models of the kernel's. "
    "`warpbench run` measures."
)


@dataclass(frozen=True)
class Choice:
    """Each field is an option of `run` or `simulate`, as it was typed."""

    #: A file, a bundled set, or the scenarios themselves.
    source: str | dict[str, Scenario] | None = None
    rows: Sequence[str] = ()
    contenders: Sequence[str] = ()
    minimal: bool = False
    seeds: Sequence[str] = ()
    duration_s: float | None = None
    settings: Sequence[str] = ()
    random_count: int | None = None
    crowd_count: int | None = None
    random_seed: int = 1
    traces: Path | None = None
    link_kind: LinkKind = "emulator"
    gateway: bool = False
    proxy_arguments: Sequence[str] = ()
    proxy_environment: Sequence[str] = ()
    simulated: bool = False
    forced_verdict: str | None = None

    def begin(self) -> tuple[Results, list[Trial]]:
        """Results without runs, with a note on all that is skipped, and the trials to play."""
        if self.minimal and self.contenders:
            raise click.UsageError("Give --minimal or --contender, not both.")
        kind = "simulator" if self.simulated else self.link_kind
        results, pairs = Results.begin(sys.argv[1:], kind, {}), []
        for name, scenario in self._scenarios().items():
            if reason := obstacle(scenario, kind) or self._missing_trace(scenario):
                results.notes.append(f"Skipped {name}: {reason}.")
                continue
            results.scenarios[name] = scenario
            for contender in map(CONTENDERS.__getitem__, self._contenders(scenario)):
                if reason := contenders_obstacle(contender, scenario):
                    results.notes.append(f"Skipped {contender.name} on {name}: {reason}.")
                else:
                    pairs.append((name, scenario, contender))
        if not pairs:
            raise BenchError(f"nothing to run. {''.join(results.notes[:1])}")
        results.notes += self._simulators_notes(results) if self.simulated else ()
        trial = partial(
            Trial,
            link_kind=self.link_kind,
            proxy_arguments=self.proxy_arguments,
            proxy_environment=parse_pairs("--proxy-env", self.proxy_environment),
            prefers_gateway=self.gateway,
            is_simulated=self.simulated,
            forced_verdict=self.forced_verdict,
        )
        seeds = parse_seeds(self.seeds)
        return results, shuffled(trial(*pair, seed) for seed in seeds for pair in pairs)

    def _scenarios(self) -> dict[str, Scenario]:
        if sum(map(bool, (self.source, self.random_count, self.crowd_count))) > 1:
            raise click.UsageError("Give only one of SOURCE, --random and --crowds.")
        if self.random_count:
            scenarios = random_scenarios(self.random_count, self.random_seed)
        elif self.crowd_count:
            scenarios = random_crowds(self.crowd_count, self.random_seed)
        elif isinstance(self.source, dict):
            scenarios = self.source
        elif self.settings and not self.source and not self.rows:
            scenarios = {"custom": Scenario()}
        else:
            scenarios = load_scenarios(self.source or "scorecard")
        changes = parse_pairs("--set", split_words(self.settings))
        if self.duration_s is not None:
            changes["duration_s"] = str(self.duration_s)
        chosen = {name: scenarios[name].changed(changes) for name in select(scenarios, self.rows)}
        return {n: s.with_traces(self.traces) for n, s in chosen.items()} if self.traces else chosen

    def _missing_trace(self, scenario: Scenario) -> str | None:
        """A file that the user named must be there. One that only a scenario names need not."""
        is_named = (
            self.traces or {"trace", "delays"} & parse_pairs("", split_words(self.settings)).keys()
        )
        for trace in scenario.traces:
            if not is_named and not Path(trace).exists():
                return f"give --traces DIRECTORY, which must hold {trace}"
        for link in scenario.links:
            if link.trace:
                read_trace(link.trace)
            if link.delays:
                read_delays(link.delays)
        return None

    def _contenders(self, scenario: Scenario) -> Sequence[str]:
        if self.simulated and scenario.download:
            return [scenario.download]
        if self.minimal:
            needed = baselines(scenario)
            return [JUDGED, *sorted(needed & {*DIRECT} if self.simulated else needed)]
        return parse_contenders(self.contenders) or scenario.contenders or DEFAULT_CONTENDERS

    def _simulators_notes(self, results: Results) -> Iterator[str]:
        for name, scenario in results.scenarios.items():
            if scenario.download:
                yield f"{name} has no warp: the simulator does not model a gateway that receives."
            if scenario.near or scenario.far_sysctl or scenario.config or scenario.proxy_args:
                yield f"{name} is simulated without near, far_sysctl, config and proxy_args."
        yield _SIMULATED
        if self.forced_verdict:
            yield f"The verdict is forced to {self.forced_verdict}."


def select(names: Collection[str], rows: Sequence[str]) -> list[str]:
    selected = []
    for pattern in split_words(rows) or ["*"]:
        if not (found := [name for name in names if name == pattern or fnmatchcase(name, pattern)]):
            raise BenchError(unknown("scenario", pattern, names))
        selected += found
    return selected
