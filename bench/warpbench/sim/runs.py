"""Simulated trials in the form of measured ones, so that one report serves both."""

from dataclasses import asdict

from warpbench.commit import measured_commit
from warpbench.links.link import LinkReport
from warpbench.results import PathSample, Run, SenderSample
from warpbench.scenario import Scenario
from warpbench.sim.trial import Algorithm, simulate
from warpbench.workloads.figures import recovery_s


def simulated_run(
    name: str,
    scenario: Scenario,
    algorithm: Algorithm,
    seed: int,
    forced_verdict: str | None = None,
) -> Run:
    outcome = simulate(scenario, algorithm, seed, forced_verdict=forced_verdict)
    sender = [
        SenderSample(
            time_s=time_s,
            rtt_ms=path.rtt_us / 1000,
            window_packets=path.window_bytes // scenario.mtu,
            pacing_mbps=path.pacing_rate_bps / 1e6,
            acked_bytes=path.delivered_bytes,
            retransmitted_packets=path.retransmitted_packets,
        )
        for time_s, path in outcome.statuses
    ]
    if scenario.link.outage_ms:
        outcome.figures.recovery_s = recovery_s(scenario.link, outcome.goodput_series_mbps, sender)
    return Run(
        scenario=name,
        contender=algorithm,
        seed=seed,
        algorithms=[algorithm],
        commit=measured_commit(),
        figures=outcome.figures,
        link=LinkReport(bottlenecks=outcome.bottlenecks),
        goodput_mbps={"simulated": outcome.goodput_series_mbps},
        flows_mbps=outcome.flows_mbps,
        sender=sender,
        paths=[
            PathSample(time_s=time_s, proxy=0, **asdict(path)) for time_s, path in outcome.statuses
        ],
    )
