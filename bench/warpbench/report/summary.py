"""What a report says, as rows of text that the terminal and the page both show."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean, median
from typing import Literal

from warpbench.contenders import CONTENDERS, JUDGED, OURS
from warpbench.links.link import INTERVAL_S
from warpbench.links.random_links import is_drawn
from warpbench.report import verdicts
from warpbench.report.targets import check_targets, median_ratio, of_better_baseline
from warpbench.results import Figures, Results, Run, median_figure
from warpbench.scenario import FLOWS, TRAINING, Scenario

Tone = Literal["plain", "strong", "good", "bad"]

# Figure: heading and format.
COLUMNS = {
    "goodput_mbps": ("Mbit/s", ".1f"),
    "queue_p50_ms": ("queue p50 ms", ".1f"),
    "queue_p95_ms": ("queue p95 ms", ".1f"),
    "drop_pct": ("drops %", ".2f"),
    "retransmit_pct": ("resent %", ".1f"),
    "overhead_pct": ("overhead %", ".0f"),
    "proxy_cpu_pct": ("CPU %", ".0f"),
    "share": ("share", ".2f"),
    "jain": ("Jain", ".2f"),
    "fill": ("fill", ".2f"),
    "far_drop_pct": ("far drops %", ".1f"),
    "no_progress_s": ("no progress s", ".1f"),
    "transfer_ms": ("transfer ms", ".0f"),
    "transfer_p95_ms": ("transfer p95 ms", ".0f"),
    "request_p99_ms": ("request p99 ms", ".1f"),
    "message_mean_ms": ("mean ms", ".1f"),
    "message_p50_ms": ("p50 ms", ".1f"),
    "message_p99_ms": ("p99 ms", ".1f"),
    "recovery_s": ("recovery s", ".1f"),
    "reads_jitter": ("reads jitter", ".2f"),
}
_WORST_LISTED = 5
_CPU_BOUND_PCT = 85


@dataclass
class Summary:
    """A table whose first `text_columns` hold words, and the rest numbers."""

    title: str
    headings: list[str]
    text_columns: int
    rows: list[tuple[list[str], Tone]] = field(default_factory=list)


def heading(figure: str) -> str:
    return COLUMNS[figure][0] if figure in COLUMNS else figure


def number(value: float | None, figure: str = "") -> str:
    if value is None:
        return ""
    return format(
        value, COLUMNS[figure][1] if figure in COLUMNS else ",.0f" if abs(value) >= 100 else ".3g"
    )


def cell(runs: Sequence[Run], figure: str) -> str:
    return number(median_figure(runs, figure), figure)


def figures_tables(results: Results, names: Sequence[str]) -> list[Summary]:
    """The figures that workloads share, by contender, and then the others, by figure."""
    shared = [name for name in names if results.scenarios[name].workload in (*FLOWS, *TRAINING)]
    runs = [run for run in results.runs if run.scenario in shared]
    columns = [key for key in COLUMNS if any(run.figures.get(key) is not None for run in runs)]
    if not any(run.contender == "kcptun" for run in runs):
        columns = [key for key in columns if key != "overhead_pct"]  # resent % tells it for TCP
    seeds = len({run.seed for run in results.runs if run.scenario in names})
    title = f"Medians of {seeds} seeds" if seeds > 1 else "Figures"
    has_worst = seeds > 1 and "goodput_mbps" in columns
    headings = ["scenario", "contender", *map(heading, columns), *["worst Mbit/s"] * has_worst]
    table = Summary(title, headings, text_columns=2)
    for name in shared:
        for index, (contender, group) in enumerate(results.runs_of(name).items()):
            flag = " !" if any(map(is_doubtful, group)) else ""
            cells = ["" if index else name, contender_label(group[0]) + flag]
            cells += [cell(group, key) for key in columns]
            cells += [f"{min(run.figures.goodput_mbps or 0 for run in group):.1f}"] * has_worst
            table.rows.append((cells, "strong" if contender in OURS else "plain"))
    return [table, _other_figures(results, names, shared, title)]


def _other_figures(
    results: Results, names: Sequence[str], shared: Sequence[str], title: str
) -> Summary:
    rows = []
    for name in names:
        figures = (pair for run in results.runs if run.scenario == name for pair in run.figures)
        keys = dict.fromkeys(key for key, value in figures if value is not None)
        unlisted = Figures.model_fields if name in shared else ()
        rows += [(name, key, results.runs_of(name)) for key in keys if key not in unlisted]
    present = [name for name in CONTENDERS if any(name in runs for *_, runs in rows)]
    table = Summary(title, ["scenario", "figure", *(CONTENDERS[n].label for n in present)], 2)
    for name, key, runs in rows:
        cells = [cell(runs.get(contender, ()), key) for contender in present]
        table.rows.append(([name, key, *cells], "plain"))
    return table


def contender_label(run: Run) -> str:
    if run.contender == "auto" and run.algorithms:
        return f"proxy, auto ({run.algorithms[0]})"
    return CONTENDERS[run.contender].label


def is_doubtful(run: Run) -> bool:
    return bool(run.problems) or bool(run.link and run.link.fell_behind)


def has_failed(results: Results) -> bool:
    return any(run.problems for run in results.runs) or any(disagreements(results))


def disagreements(results: Results) -> Iterator[str]:
    """The same training must end with the same parameters, whatever the link and the contender."""
    digests: dict[str, set[str]] = {}
    for run in results.runs:
        if (row := results.scenarios[run.scenario]).workload == "ddp" and run.digest:
            job = f"ddp, {row.step_mb:g} MB, {row.ranks} ranks, {row.steps} steps"
            digests.setdefault(job, set()).add(run.digest)
    for job in (job for job, found in digests.items() if len(found) > 1):
        yield f"{job}: the runs ended with different parameters"


def headlines(results: Results) -> Iterator[str]:
    """Goodput with its queue and drops, since each alone can mislead."""
    for name in results.scenarios:
        runs = results.runs_of(name)
        for ours in (runs[contender] for contender in OURS if contender in runs):
            yield f"{name}: {contender_label(ours[0])}, {_outcome(ours)}"
            for baseline in (
                runs[contender] for contender in ("cubic", "bbr") if contender in runs
            ):
                ratio = median_ratio(ours, baseline, "goodput_mbps") or 0
                yield f"  {ratio:4.1f}x {contender_label(baseline[0])}, {_outcome(baseline)}"


def _outcome(runs: Sequence[Run]) -> str:
    keys = ("goodput_mbps", "queue_p95_ms", "drop_pct")
    goodput, queue, drops = (median_figure(runs, key) or 0 for key in keys)
    return f"{goodput:.1f} Mbit/s with {queue:.1f} ms of queue (p95) and {drops:.1f}% dropped"


def targets_table(results: Results) -> Summary:
    table = Summary("", ["scenario", "result", "targets"], text_columns=3)
    for name, scenario in results.scenarios.items():
        runs = results.runs_of(name)
        if not (checks := check_targets(scenario, runs)):
            continue
        missed = [check for check in checks if not check.met and not check.lacking]
        tone: Tone
        if missed:
            result, tone = "FAIL", "bad"
        elif any(check.lacking for check in checks):
            result, tone = "open", "plain"
        else:
            result, tone = "pass", "good"
        if any(is_doubtful(run) for group in runs.values() for run in group):
            result += " !"
        words = ", ".join(map(str, missed or checks))
        if missed and is_drawn(name):
            words += f" ({scenario})"
        table.rows.append(([name, result, words], tone))
    passed = sum(tone == "good" for _, tone in table.rows)
    table.title = f"Targets: {passed} of {len(table.rows)} scenarios pass"
    return table


def meets_every_target(results: Results) -> bool:
    tones = [tone for _, tone in targets_table(results).rows]
    return set(tones) == {"good"} and results.complete and not any(map(is_doubtful, results.runs))


def mean_of_bbr(results: Results, figure: str) -> float | None:
    """The geometric mean over the scenarios of warp's figure as a multiple of direct BBR's."""
    groups = map(results.runs_of, results.scenarios)
    ratios = [median_ratio(runs.get(JUDGED, ()), runs.get("bbr", ()), figure) for runs in groups]
    known = [ratio for ratio in ratios if ratio and ratio < math.inf]
    return geometric_mean(known) if known else None


def worst_table(results: Results) -> Summary:
    """The worst twentieth, and at least five. Empty unless there are more scenarios than that."""
    table = Summary("", ["scenario", "link", "ratio"], 2)
    ratios = {name: of_better_baseline(results, name) for name in results.scenarios}
    ranked = sorted((ratio, name) for name, ratio in ratios.items() if ratio is not None)
    if len(ranked) <= _WORST_LISTED:
        return table
    twentieth = [ratio for ratio, _ in ranked[: math.ceil(len(ranked) / 20)]]
    table.title = (
        f"Against the better of direct CUBIC and BBR, on {len(ranked)} links: "
        f"median {median(ratio for ratio, _ in ranked):.2f}, "
        f"worst twentieth {twentieth[-1]:.2f} or less, with a mean of {fmean(twentieth):.2f}"
    )
    for ratio, name in ranked[: max(len(twentieth), _WORST_LISTED)]:
        table.rows.append(([name, str(results.scenarios[name]), f"{ratio:.2f}"], "plain"))
    return table


def verdicts_table(results: Results) -> Summary:
    table = Summary(
        "Verdicts on 100 ms intervals against the true queue",
        ["traffic", "classifier", "hits", "misses", "false alarms", "correct rejections"],
        text_columns=2,
    )
    table.headings += ["right % congested", "right % uncongested"]
    for traffic, runs in _observed(results).items():
        for name, matrix in verdicts.score(runs).items() if any(runs) else ():
            counts = (matrix.hits, matrix.misses, matrix.false_alarms, matrix.correct_rejections)
            parts = (matrix.right_when_congested_pct, matrix.right_when_uncongested_pct)
            cells = [*map(str, counts), *("" if pct is None else f"{pct:.1f}" for pct in parts)]
            table.rows.append(([traffic, name, *cells], "plain"))
    return table


def calibration_table(results: Results) -> Summary:
    table = Summary(
        "Confidence against the truth: is there a queue, as the verdict says?",
        ["traffic", "confidence %", "verdicts", "mean confidence %", "right %"],
        text_columns=2,
    )
    for traffic, runs in _observed(results).items():
        for band in verdicts.calibration([seen for run in runs for seen in run]):
            cells = [traffic, f"{band.from_pct}-{band.to_pct}", str(band.verdicts)]
            cells += [f"{band.confidence_pct:.1f}", f"{band.right_pct:.1f}"]
            table.rows.append((cells, "plain"))
    return table


def verdict_tables(results: Results) -> list[Summary]:
    return [verdicts_table(results), calibration_table(results)]


def _observed(results: Results) -> dict[str, list[list[verdicts.Observation]]]:
    """Each judged run's observations, by whether others used its link."""
    groups: dict[str, list[list[verdicts.Observation]]] = {"alone": [], "shared": []}
    for run in results.runs:
        scenario = results.scenarios[run.scenario]
        if run.contender == JUDGED and not (
            scenario.second_link or scenario.separate or scenario.download or not run.paths
        ):
            shared = (
                scenario.rival
                or scenario.senders > 1
                or scenario.link.cross_mbps
                or scenario.against
            )
            groups["shared" if shared else "alone"].append(_observations(run, scenario))
    return groups


def _observations(run: Run, scenario: Scenario) -> list[verdicts.Observation]:
    readings = [
        verdicts.Reading(path.time_s, path.verdict, path.rtt_us / 1000, path.confidence)
        for path in run.paths
        if path.proxy == 0
    ]
    return verdicts.observe(scenario.link, run.queue_series, readings, INTERVAL_S)


def timeline_table(run: Run, step_s: float) -> Summary:
    """A run's series side by side, for finding out why it missed."""
    headings = ["s", "verdict", "state", *(f"Mbit/s {name}" for name in run.goodput_mbps)]
    headings += ["queue ms", "max", "drops", "RTT ms", "window", "pacing", "resent"]
    headings += ["est. capacity", "est. base", "est. queue", "est. jitter"] if run.paths else []
    table = Summary(f"{run.scenario}, {contender_label(run)}, seed {run.seed}", headings, 3)
    step = max(round(step_s / INTERVAL_S), 1)
    for first in range(0, max(map(len, run.goodput_mbps.values()), default=0), step):
        end_s = (first + step + 0.5) * INTERVAL_S
        sender = next((s for s in reversed(run.sender) if s.time_s < end_s), None)
        path = next((p for p in reversed(run.paths) if p.time_s < end_s and not p.proxy), None)
        queue = run.queue_series[first : first + step]
        spans = [series[first : first + step] for series in run.goodput_mbps.values()]
        numbers = [sum(span) / max(len(span), 1) for span in spans]
        numbers += [
            sum(interval.queue_mean_ms for interval in queue) / max(len(queue), 1),
            max((interval.queue_max_ms for interval in queue), default=0),
            sum(interval.dropped for interval in queue),
        ]
        if sender:
            numbers += [sender.rtt_ms, sender.window_packets, sender.pacing_mbps]
            numbers.append(sender.retransmitted_packets)
        if sender and path:
            numbers.append(path.capacity_bps / 1e6)
            numbers += [us / 1000 for us in (path.base_rtt_us, path.queue_us, path.jitter_us)]
        cells = [f"{(first + step) * INTERVAL_S:.1f}"]
        cells += [path.verdict, path.state] if path else ["", ""]
        cells += [str(value) if isinstance(value, int) else f"{value:.1f}" for value in numbers]
        table.rows.append((cells + [""] * (len(headings) - len(cells)), "plain"))
    return table


def caveats(results: Results) -> Iterator[str]:
    """All that a reader must know before trusting the figures."""
    yield from results.notes
    yield from (f"! {disagreement}" for disagreement in disagreements(results))
    if not results.complete:
        yield "The bench was cut short: these are the runs that it finished."
    for run in results.runs:
        which = f"! {run.scenario}, {contender_label(run)}, seed {run.seed}"
        for problem in run.problems:
            yield f"{which}: {problem}"
        if (busy_pct := run.figures.get("machine_cpu_pct") or 0) > _CPU_BOUND_PCT:
            yield f"{which}: the machine was {busy_pct:.0f}% busy, and may have set the pace"
        if run.link and (lag := run.link.lag) and lag.fell_behind:
            yield (
                f"{which}: the emulator fell behind ({lag.late_pct:.1f}% of packets late, by up to "
                f"{lag.max_late_ms:.1f} ms; {lag.lost_packets} lost)"
            )
