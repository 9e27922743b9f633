"""Plays a scenario's bulk upload in the simulator."""

from dataclasses import dataclass
from typing import Literal

from warpbench.figures import fill
from warpbench.links.link import Bottleneck
from warpbench.results import Figures
from warpbench.scenario import Scenario
from warpbench.sim.simulation import SEGMENT_BYTES, Simulation, Stock
from warpbench.stats import jain_index
from warpbench.verdicts import Observation, Reading, observe
from warpproxy.congestion import PathStatus

# Flows that start "together" are this far apart, as real ones are.
_STAGGER_S = 0.0013


@dataclass(frozen=True)
class Outcome:
    seed: int
    figures: Figures
    observations: list[Observation]
    statuses: list[tuple[float, PathStatus]]
    bottleneck: Bottleneck
    goodput_series_mbps: list[float]


def simulate(
    scenario: Scenario,
    algorithm: Literal["warp"] | Stock = "warp",
    seed: int = 1,
    *,
    forced_verdict: str | None = None,
    interval_s: float = 0.1,
) -> Outcome:
    """The verdicts and statuses are those of the first sender's first path."""
    links = [link for link in (scenario.link, scenario.second_link) if link]
    lanes = [scenario.second_delay_line] if scenario.second_delay_line else []
    simulation = Simulation(*links, seed=seed, other_lanes=lanes, interval_ms=interval_s * 1000)
    count = scenario.senders if algorithm == "warp" else 0
    proxies = [simulation.add_proxy(forced_verdict) for _ in range(count)]
    groups = [
        [
            simulation.connect(
                proxies[sender] if algorithm == "warp" else algorithm,
                link=link,
                lane=sender if lanes else 0,
                after_s=_STAGGER_S * (sender * (1 + seed % 5) + flow / scenario.flows),
            )
            for flow in range(scenario.flows)
        ]
        for sender in range(scenario.senders)
        for link in range(len(links))
    ]
    if scenario.rival:
        groups.append([simulation.connect(scenario.rival, after_s=_STAGGER_S * (seed % 5))])

    ours = [flow for group in groups[: scenario.senders * len(links)] for flow in group]
    statuses, series_mbps = [], []
    for _ in range(round(scenario.duration_s / interval_s)):
        if scenario.freeze_s:
            for proxy in proxies:
                proxy.frozen = 0 <= simulation.now_s - scenario.freeze_s[0] < scenario.freeze_s[1]
        series_mbps.append(sum(simulation.goodputs_mbps(ours, interval_s)))
        if proxies and (paths := simulation.paths(proxies[0])):
            statuses.append((simulation.now_s, paths[0]))

    mbps_per_packet = SEGMENT_BYTES * 8 / scenario.duration_s / 1e6
    goodputs_mbps = [sum(flow.received for flow in group) * mbps_per_packet for group in groups]
    logs = [simulation.queue_log(index) for index in range(len(links))]
    figures = Figures(
        goodput_mbps=sum(goodputs_mbps),
        queue_p50_ms=max(log.queue_ms(0.5) for log in logs),
        queue_p95_ms=max(log.queue_ms(0.95) for log in logs),
        drop_pct=max(log.drop_pct for log in logs),
        retransmit_pct=100
        * sum(flow.retransmitted for flow in ours)
        / max(sum(flow.sent for flow in ours), 1),
    )
    if scenario.second_link:
        figures.fill = min(map(fill, goodputs_mbps, links))
    elif len(groups) > 1:
        figures.share = goodputs_mbps[0] / max(figures.goodput_mbps, 1e-9)
        figures.jain = jain_index(goodputs_mbps)
    readings = [Reading(time_s, path.verdict, path.rtt_us / 1000) for time_s, path in statuses]
    bottleneck = Bottleneck(
        queue_p50_ms=logs[0].queue_ms(0.5),
        queue_p95_ms=logs[0].queue_ms(0.95),
        drop_pct=logs[0].drop_pct,
        marked_packets=logs[0].marked,
        series=logs[0].series(),
    )
    observations = observe(scenario.link, bottleneck.series, readings, interval_s)
    return Outcome(seed, figures, observations, statuses, bottleneck, series_mbps)
