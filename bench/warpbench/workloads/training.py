"""The workloads `allreduce` and `ddp`: a real PyTorch job on Gloo, with a rank on each host."""

from itertools import pairwise
from pathlib import Path

from warpbench.errors import BenchError
from warpbench.results import Run
from warpbench.stats import message_figures
from warpbench.topologies.cluster import RankHosts
from warpbench.workloads.ranks import Ranks


def play(network: RankHosts) -> Run:
    scenario, pause_s = network.scenario, network.scenario.pause_ms / 1000
    arguments = [scenario.workload, f"--bytes={round(scenario.step_mb * 1e6)}"]
    arguments += [f"--steps={scenario.steps}", f"--seconds={scenario.duration_s}"]
    with Ranks(
        network.cluster, [*arguments, f"--pause={pause_s}"], scenario.master_delay_s
    ) as ranks:
        ranks.wait(lambda: ranks.reports(0))
        busy_before, total_before = _cpu_ticks()
        ranks.wait(ranks.finished)
        busy, total = _cpu_ticks()
        reports = [ranks.reports(rank) for rank in range(scenario.ranks)]
    network.check_carried(1)
    digests = {lines.pop()["result"] for lines in reports}
    if len(digests) > 1:
        raise BenchError("the ranks ended with different parameters")
    ends_s = [max(line["time_s"] for line in step) for step in zip(*reports, strict=True)]
    steps_s = [end - start - pause_s for start, end in pairwise(ends_s)]
    busy_pct = 100 * (busy - busy_before) / max(total - total_before, 1)
    figures = message_figures([1000 * step_s for step_s in steps_s])
    run = network.trial.result(figures | {"machine_cpu_pct": busy_pct})
    run.steps_s, run.digest = steps_s, digests.pop()
    return run


def _cpu_ticks() -> tuple[int, int]:
    """The machine's busy and total time. Niced work gives way to ours, so it counts as idle."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    _, nice, _, idle, iowait, *_ = ticks
    return sum(ticks) - nice - idle - iowait, sum(ticks)
