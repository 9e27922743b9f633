"""Training runs, compared."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from warpbench.contenders import CONTENDERS, JUDGED
from warpbench.linkspec import LinkSpec
from warpbench.report.summary import Summary
from warpbench.stats import quantile
from warpbench.training.results import Run

DIRECT = ("cubic", "bbr")


@dataclass(frozen=True)
class Outcome:
    """One contender's runs of one job on one link, pooled."""

    runs: Sequence[Run]

    @property
    def steps_s(self) -> list[float]:
        return [step for run in self.runs for step in run.steps_s]

    @property
    def p50_s(self) -> float:
        return quantile(self.steps_s, 0.5)

    @property
    def limits(self) -> list[str]:
        return sorted({limit for run in self.runs for limit in run.limits})


Outcomes = Mapping[tuple[str, LinkSpec], Mapping[str, Outcome]]


def without_impairment(link: LinkSpec) -> LinkSpec:
    return LinkSpec.parse({"rate": link.rate_mbps, "rtt": link.rtt_ms, "buf": link.buffer_ms})


def pool(runs: Iterable[Run]) -> Outcomes:
    """By job and link, and then by contender."""
    groups: dict[tuple[str, LinkSpec], list[Run]] = defaultdict(list)
    for run in sorted(runs, key=_order):
        groups[str(run.workload), run.link].append(run)
    return {
        key: {
            name: Outcome(own)
            for name in CONTENDERS
            if (own := [run for run in group if run.contender == name])
        }
        for key, group in groups.items()
    }


def best_direct_s(outcomes: Mapping[str, Outcome]) -> float | None:
    return min((outcomes[name].p50_s for name in DIRECT if name in outcomes), default=None)


def table(runs: Sequence[Run]) -> Summary:
    pooled = pool(runs)
    headings = ["job", "link", "contender", "steps", "p50 s", "p99 s", "drops %"]
    headings += ["speed-up", "of clean", "limit"]
    content = Summary("Step time", headings, text_columns=3, rows=[])
    for (job, link), outcomes in pooled.items():
        direct_s = best_direct_s(outcomes)
        clean_s = best_direct_s(pooled.get((job, without_impairment(link)), {}))
        for index, (name, outcome) in enumerate(outcomes.items()):
            compared = name not in DIRECT
            cells = [
                *(("", "") if index else (job, str(link))),
                CONTENDERS[name].label,
                str(len(outcome.steps_s)),
                f"{outcome.p50_s:.3f}",
                f"{quantile(outcome.steps_s, 0.99):.3f}",
                f"{max(run.drop_pct for run in outcome.runs):.1f}",
                f"{direct_s / outcome.p50_s:.2f}x" if compared and direct_s else "",
                f"{outcome.p50_s / clean_s:.2f}x" if compared and clean_s else "",
                ", ".join(outcome.limits),
            ]
            content.rows.append((cells, "strong" if name == JUDGED else "plain"))
    return content


def final_parameters(runs: Iterable[Run]) -> dict[str, set[str]]:
    """The distinct digests that each training job ended with. More than one is a fault."""
    digests = defaultdict(set)
    for run in runs:
        if run.workload.job == "ddp":
            digests[f"{run.workload}, {run.workload.steps} steps"].add(run.result)
    return digests


def _order(run: Run) -> tuple[object, ...]:
    link = run.link
    return str(run.workload), link.rtt_ms, link.rate_mbps, link.loss_pct, link.jitter_ms
