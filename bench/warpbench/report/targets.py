"""Holds a scenario's runs against its targets."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from warpbench.contenders import DIRECT, JUDGED
from warpbench.results import Results, Run, median_figure
from warpbench.scenario import BOUNDED, FLOWS, Scenario


@dataclass(frozen=True)
class _Kind:
    figure: str
    is_ceiling: bool = False
    baseline: str | None = None
    is_difference: bool = False


_DOWNLOADS_OWN = "the algorithm that `download` names"
# By the target's key in a scenario file.
_KINDS = {
    "goodput": _Kind("goodput_mbps"),
    "of_bbr": _Kind("goodput_mbps", baseline="bbr"),
    "of_cubic": _Kind("goodput_mbps", baseline="cubic"),
    "of_direct": _Kind("goodput_mbps", baseline=_DOWNLOADS_OWN),
    "queue_p95_ms": _Kind("queue_p95_ms", is_ceiling=True),
    "queue_of_bbr": _Kind("queue_p95_ms", is_ceiling=True, baseline="bbr"),
    "share": _Kind("share"),
    "jain": _Kind("jain"),
    "fill": _Kind("fill"),
    "transfer_of_bbr": _Kind("transfer_ms", is_ceiling=True, baseline="bbr"),
    "transfer_of_cubic": _Kind("transfer_ms", is_ceiling=True, baseline="cubic"),
    "transfer_p95_of_bbr": _Kind("transfer_p95_ms", is_ceiling=True, baseline="bbr"),
    "transfer_p95_of_cubic": _Kind("transfer_p95_ms", is_ceiling=True, baseline="cubic"),
    "request_p99_ms": _Kind("request_p99_ms", is_ceiling=True),
    "recovery_s": _Kind("recovery_s", is_ceiling=True),
    "reads_jitter": _Kind("reads_jitter"),
}


@dataclass(frozen=True)
class Check:
    """`value` is None where a run failed to produce it, or where `lacking` did not run."""

    key: str
    value: float | None
    least: float = -math.inf
    most: float = math.inf
    lacking: str | None = None
    excuse: str | None = None

    @property
    def met(self) -> bool:
        return self.value is not None and self.least <= self.value <= self.most

    def __str__(self) -> str:
        if self.lacking:
            return f"{self.key} needs {self.lacking}"
        value = "unmeasured" if self.value is None else f"{self.value:.3g}"
        if self.value is not None and float(value) in (self.least, self.most):
            value = f"{self.value:.6g}"  # a near miss must not read as a tie
        if self.excuse:
            return f"{self.key} {value}, {self.excuse}"
        if self.most == math.inf:
            return f"{self.key} {value} {'>=' if self.met else '<'} {self.least:g}"
        if self.least == -math.inf:
            return f"{self.key} {value} {'<=' if self.met else '>'} {self.most:.4g}"
        return f"{self.key} {value} {'in' if self.met else 'not in'} {self.least:g}-{self.most:g}"


def _targets(scenario: Scenario) -> Iterator[tuple[str, _Kind, Any]]:
    for key, kind in _KINDS.items():
        if (target := getattr(scenario, key)) is not None:
            is_own = kind.baseline == _DOWNLOADS_OWN
            yield key, replace(kind, baseline=scenario.download) if is_own else kind, target
    for is_ceiling, bounds in enumerate((scenario.at_least, scenario.at_most)):
        for found in filter(None, map(BOUNDED.fullmatch, bounds)):
            kind = _Kind(found[1], bool(is_ceiling), found[3], found[2] == "-")
            yield found[0], kind, bounds[found[0]]


def _drop_allowance(scenario: Scenario) -> tuple[str, float] | None:
    """The baseline whose drops may stand in for `drop_pct`, and their multiple."""
    multiples = (("bbr", scenario.drop_of_bbr), ("cubic", scenario.drop_of_cubic))
    return next(((name, times) for name, times in multiples if times is not None), None)


def baselines(scenario: Scenario) -> set[str]:
    """The contenders that this scenario's targets refer to."""
    names = {kind.baseline for _, kind, _ in _targets(scenario) if kind.baseline}
    if scenario.of_best:
        names |= {"cubic", "bbr"}
    if allowance := _drop_allowance(scenario):
        names.add(allowance[0])
    return names if scenario.no_progress_s is None else names | {"cubic"}


def check_targets(scenario: Scenario, runs: Mapping[str, Sequence[Run]]) -> list[Check]:
    """On the median of the seeds. A ratio pairs the runs that had the same seed."""
    if JUDGED not in runs:
        return []
    checks = []
    for key, kind, target in _targets(scenario):
        if kind.baseline is None:
            value = median_figure(runs[JUDGED], kind.figure)
        elif kind.baseline in runs:
            compare = operator.sub if kind.is_difference else _ratio
            value = median_ratio(runs[JUDGED], runs[kind.baseline], kind.figure, compare)
        else:
            checks.append(Check(key, None, lacking=kind.baseline))
            continue
        if isinstance(target, tuple):
            checks.append(Check(key, value, *target))
        elif kind.is_ceiling:
            checks.append(Check(key, value, most=target))
        else:
            checks.append(Check(key, value, least=target))
    checks += _check_messages(scenario, runs)
    return [*checks, *_check_drops(scenario, runs), *_check_progress(scenario, runs)]


def _check_messages(scenario: Scenario, runs: Mapping[str, Sequence[Run]]) -> Iterator[Check]:
    """Against whichever direct sender is the quicker by each statistic."""
    for statistic, most in scenario.of_best.items():
        key, figure = f"of_best.{statistic}", f"message_{statistic}_ms"
        if lacking := [name for name in ("cubic", "bbr") if name not in runs]:
            yield Check(key, None, lacking=lacking[0])
            continue
        ratios = [median_ratio(runs[JUDGED], runs[name], figure) for name in ("cubic", "bbr")]
        yield Check(key, max(filter(None, ratios), default=None), most=most)


def _check_drops(scenario: Scenario, runs: Mapping[str, Sequence[Run]]) -> Iterator[Check]:
    allowance = _drop_allowance(scenario)
    if scenario.drop_pct is None and not allowance:
        return
    check = Check("drop_pct", median_figure(runs[JUDGED], "drop_pct"), most=scenario.drop_pct or 0)
    if allowance:
        baseline, times = allowance
        theirs = median_figure(runs.get(baseline, ()), "drop_pct")
        if theirs is not None:
            check = replace(check, most=max(check.most, times * theirs))
        elif not check.met:
            check = Check(check.key, None, lacking=baseline)
    yield check


def _check_progress(scenario: Scenario, runs: Mapping[str, Sequence[Run]]) -> Iterator[Check]:
    """Where direct CUBIC's flows wait that long too, the link is to blame."""
    if (most_s := scenario.no_progress_s) is None:
        return
    key = "no_progress_s"
    check = Check(key, median_figure(runs[JUDGED], key), most=most_s)
    theirs_s = median_figure(runs.get("cubic", ()), key)
    if check.met or (theirs_s is not None and theirs_s <= most_s):
        yield check
    elif theirs_s is None:
        yield Check(key, None, lacking="cubic")
    else:
        yield Check(key, check.value, excuse=f"as CUBIC's {theirs_s:.3g}")


def _ratio(ours: float, theirs: float) -> float:
    return ours / theirs if theirs else math.inf if ours else 1.0


def median_ratio(
    runs: Sequence[Run],
    baseline: Sequence[Run],
    figure: str,
    compare: Callable[[float, float], float] = _ratio,
) -> float | None:
    theirs_by_seed = {run.seed: run.figures.get(figure) for run in baseline}
    ratios = []
    for run in runs:
        if run.seed not in theirs_by_seed:
            continue
        ours, theirs = run.figures.get(figure), theirs_by_seed[run.seed]
        if ours is None or theirs is None:
            return None
        ratios.append(compare(ours, theirs))
    return median(ratios) if ratios else None


def main_figure(scenario: Scenario) -> tuple[str, bool]:
    """The figure that says how well a contender did, and whether more of it is better."""
    if scenario.times_messages and not (scenario.of_bbr or scenario.of_cubic):
        return f"message_{next(iter(scenario.of_best), 'mean')}_ms", False
    if scenario.times_transfers:
        return "transfer_ms", False
    kinds = () if scenario.workload in FLOWS else (kind for _, kind, _ in _targets(scenario))
    return next(((kind.figure, not kind.is_ceiling) for kind in kinds), ("goodput_mbps", True))


def of_better_baseline(results: Results, name: str) -> float | None:
    """The judged speed as a multiple of the better of direct CUBIC's and direct BBR's."""
    runs, (figure, more_is_better) = results.runs_of(name), main_figure(results.scenarios[name])
    if not {JUDGED, *DIRECT} <= runs.keys():
        return None
    pairs = ((runs[JUDGED], runs[direct])[:: 1 if more_is_better else -1] for direct in DIRECT)
    ratios = (median_ratio(first, second, figure) for first, second in pairs)
    return min((ratio for ratio in ratios if ratio is not None), default=None)
