"""Holds a scenario's runs against its targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from warpbench.contenders import JUDGED
from warpbench.results import Run, median_figure
from warpbench.scenario import Scenario


@dataclass(frozen=True)
class _Kind:
    figure: str
    is_ceiling: bool = False
    baseline: str | None = None


# By the target's key in a scenario file.
_KINDS = {
    "goodput": _Kind("goodput_mbps"),
    "of_bbr": _Kind("goodput_mbps", baseline="bbr"),
    "of_cubic": _Kind("goodput_mbps", baseline="cubic"),
    "queue_p95_ms": _Kind("queue_p95_ms", is_ceiling=True),
    "queue_of_bbr": _Kind("queue_p95_ms", is_ceiling=True, baseline="bbr"),
    "drop_pct": _Kind("drop_pct", is_ceiling=True),
    "share": _Kind("share"),
    "jain": _Kind("jain"),
    "fill": _Kind("fill"),
    "transfer_of_bbr": _Kind("transfer_ms", is_ceiling=True, baseline="bbr"),
    "request_p99_ms": _Kind("request_p99_ms", is_ceiling=True),
    "recovery_s": _Kind("recovery_s", is_ceiling=True),
}


@dataclass(frozen=True)
class Check:
    """`value` is None where a run failed to produce it, or where `lacking` did not run."""

    key: str
    value: float | None
    least: float = -math.inf
    most: float = math.inf
    lacking: str | None = None

    @property
    def met(self) -> bool:
        return self.value is not None and self.least <= self.value <= self.most

    def __str__(self) -> str:
        if self.lacking:
            return f"{self.key} needs {self.lacking}"
        value = "none" if self.value is None else f"{self.value:.3g}"
        if self.value is not None and float(value) in (self.least, self.most):
            value = f"{self.value:.6g}"  # a near miss must not read as a tie
        if self.most == math.inf:
            return f"{self.key} {value} {'>=' if self.met else '<'} {self.least:g}"
        if self.least == -math.inf:
            return f"{self.key} {value} {'<=' if self.met else '>'} {self.most:g}"
        return f"{self.key} {value} {'in' if self.met else 'not in'} {self.least:g}-{self.most:g}"


def baselines(scenario: Scenario) -> set[str]:
    """The contenders that this scenario's targets refer to."""
    kinds = (kind for key, kind in _KINDS.items() if getattr(scenario, key) is not None)
    return {kind.baseline for kind in kinds if kind.baseline}


def check_targets(scenario: Scenario, runs: Mapping[str, Sequence[Run]]) -> list[Check]:
    """On the median of the seeds. A ratio pairs the runs that had the same seed."""
    if JUDGED not in runs:
        return []
    checks = []
    for key, kind in _KINDS.items():
        if (target := getattr(scenario, key)) is None:
            continue
        if kind.baseline is None:
            value = median_figure(runs[JUDGED], kind.figure)
        elif kind.baseline in runs:
            value = median_ratio(runs[JUDGED], runs[kind.baseline], kind.figure)
        else:
            checks.append(Check(key, None, lacking=kind.baseline))
            continue
        if isinstance(target, tuple):
            checks.append(Check(key, value, *target))
        elif kind.is_ceiling:
            checks.append(Check(key, value, most=target))
        else:
            checks.append(Check(key, value, least=target))
    return checks


def median_ratio(runs: Sequence[Run], baseline: Sequence[Run], figure: str) -> float | None:
    theirs_by_seed = {run.seed: getattr(run.figures, figure) for run in baseline}
    ratios = []
    for run in runs:
        if run.seed not in theirs_by_seed:
            continue
        ours, theirs = getattr(run.figures, figure), theirs_by_seed[run.seed]
        if ours is None or theirs is None:
            return None
        ratios.append(ours / theirs if theirs else math.inf if ours else 1.0)
    return median(ratios) if ratios else None


def of_better_baseline(runs: Mapping[str, Sequence[Run]]) -> float | None:
    """The judged goodput as a multiple of the better of direct CUBIC and direct BBR."""
    if not {JUDGED, "cubic", "bbr"} <= runs.keys():
        return None
    ratios = [median_ratio(runs[JUDGED], runs[name], "goodput_mbps") for name in ("cubic", "bbr")]
    return min((ratio for ratio in ratios if ratio is not None), default=None)
