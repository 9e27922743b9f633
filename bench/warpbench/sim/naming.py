"""How long the classifier takes to name a new queue."""

import math
from collections.abc import Mapping, Sequence
from statistics import median_high

from warpbench.report.summary import Summary
from warpbench.report.verdicts import naming_delays_s
from warpbench.scenario import Scenario
from warpbench.sim.trial import simulate

FINE_INTERVAL_S = 0.005
_ALLOWED_RTTS = 5
_LEAST_ALLOWED_S = 0.02


def allowed_s(scenario: Scenario) -> float:
    rtt_ms = max(scenario.link.rtt_ms, scenario.link.later_rtt_ms)
    return max(_ALLOWED_RTTS * rtt_ms / 1000, _LEAST_ALLOWED_S)


def delays_s(scenario: Scenario, seed: int, forced_verdict: str | None = None) -> list[float]:
    """For each queue that outlasted the time allowed. A shorter one cannot be named too late."""
    outcome = simulate(
        scenario, seed=seed, forced_verdict=forced_verdict, interval_s=FINE_INTERVAL_S
    )
    return naming_delays_s(outcome.observations, allowed_s(scenario))


def naming_table(
    scenarios: Mapping[str, Scenario], delays: Mapping[str, Sequence[float]]
) -> Summary:
    headings = ["scenario", "queues", "in time", "allowed ms", "median ms", "longest ms"]
    table = Summary("", headings, text_columns=1)
    all_queues = all_in_time = 0
    for name, row_s in delays.items():
        if not row_s:
            continue
        limit_s = allowed_s(scenarios[name])
        in_time = sum(round(delay_s, 6) <= limit_s for delay_s in row_s)
        all_queues, all_in_time = all_queues + len(row_s), all_in_time + in_time
        times = (
            "never" if time_s == math.inf else f"{time_s * 1000:.0f}"
            for time_s in (limit_s, median_high(row_s), max(row_s))
        )
        cells = [name, str(len(row_s)), str(in_time), *times]
        table.rows.append((cells, "good" if in_time == len(row_s) else "bad"))
    table.title = f"New queues named within five RTTs or 20 ms: {all_in_time} of {all_queues}"
    return table
