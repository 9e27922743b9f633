"""One job on one link with one contender."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from warpbench.contenders import CONTENDERS
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.topologies.cluster import Cluster
from warpbench.training.results import Run, Workload
from warpbench.workloads.ranks import Ranks

NETWORKS: dict[str, dict[str, object]] = {
    "cross-cloud": {"rate": 100, "rtt": 20, "buf": 40},
    "data-centre": {"rate": 250, "rtt": 0.5, "buf": 10},
}


class Trial(NamedTuple):
    workload: Workload
    link: LinkSpec
    contender: str
    seed: int


def run_trial(trial: Trial) -> Run:
    workload = trial.workload
    with (
        Cluster([trial.link] * workload.ranks, CONTENDERS[trial.contender], trial.seed) as cluster,
        Ranks(cluster, workload.arguments(), workload.master_delay_s) as ranks,
    ):
        ranks.wait(lambda: ranks.reports(0))
        busy_before, total_before = _cpu_ticks()
        ranks.wait(ranks.finished)
        busy, total = _cpu_ticks()
        reports = [ranks.reports(rank) for rank in range(workload.ranks)]
        links = [link.stop() for link in cluster.links]
        for sidecar in cluster.sidecars:
            if not sidecar.get_json("/api/v1/status")["bytes_to_server"]:
                raise BenchError("the job's traffic went past a sidecar: run `warpproxy doctor`")
    results = {lines.pop()["result"] for lines in reports}
    if len(results) > 1:
        raise BenchError("the ranks ended with different parameters")
    ends_s = [max(line["time_s"] for line in step) for step in zip(*reports, strict=True)]
    return Run(
        **trial._asdict(),
        steps_s=[end - start for start, end in pairwise(ends_s)],
        result=results.pop(),
        drop_pct=max(link.bottlenecks[0].drop_pct for link in links),
        machine_cpu_pct=100 * (busy - busy_before) / max(total - total_before, 1),
        emulator_late_pct=max(link.lag.late_pct for link in links if link.lag),
        emulator_fell_behind=any(link.fell_behind for link in links),
    )


def _cpu_ticks() -> tuple[int, int]:
    """The machine's busy and total time. Niced work gives way to ours, so it counts as idle."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    _, nice, _, idle, iowait, *_ = ticks
    return sum(ticks) - nice - idle - iowait, sum(ticks)
