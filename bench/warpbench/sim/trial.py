"""Plays a scenario in the simulator."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from warpbench.links.link import Bottleneck
from warpbench.report.verdicts import Observation, Reading, observe
from warpbench.results import Figures
from warpbench.scenario import Scenario, Stock
from warpbench.sim._tcp import Connection
from warpbench.sim.simulation import FIRST_PEER, Simulation
from warpbench.sim.workloads import POLL_S, Bursts, Messages, Transfers
from warpbench.workloads import figures
from warpbench.workloads.plan import REQUEST_BYTES, REQUEST_PAUSE_S, Flow, light_starts_s, plan_of
from warpproxy.congestion import PathStatus

# Flows that start "together" do so within this time, and a little more for each, as real ones do.
_STAGGER_S = 0.005
_STAGGER_PER_FLOW_S = 0.0003
# What is in flight when an application keeps Linux's default 4 MB of send buffer full.
_STOCK_WINDOW_BYTES = 3 << 20

Algorithm = Literal["warp"] | Stock


@dataclass(frozen=True)
class Outcome:
    """`statuses` and `observations` are those of the first sender's first path."""

    seed: int
    figures: Figures
    observations: list[Observation]
    statuses: list[tuple[float, PathStatus]]
    bottlenecks: list[Bottleneck]
    goodput_series_mbps: list[float]
    flows_mbps: list[float]

    @property
    def bottleneck(self) -> Bottleneck:
        return self.bottlenecks[0]


def simulate(
    scenario: Scenario,
    algorithm: Algorithm = "warp",
    seed: int = 1,
    *,
    forced_verdict: str | None = None,
    interval_s: float = 0.1,
) -> Outcome:
    return Play(scenario, algorithm, seed, forced_verdict, interval_s).finish()


class Play:
    """A scenario, set up. To look inside a run, call step() and read `simulation` and `proxies`."""

    def __init__(
        self,
        scenario: Scenario,
        algorithm: Algorithm = "warp",
        seed: int = 1,
        forced_verdict: str | None = None,
        interval_s: float = 0.1,
    ) -> None:
        self._scenario, self._algorithm, self._seed = scenario, algorithm, seed
        self._interval_s = interval_s
        self.plan = plan = plan_of(scenario, seed)
        self.simulation = simulation = Simulation(
            *plan.links,
            seed=seed,
            other_lanes=plan.other_lanes,
            far_links=plan.far_links,
            interval_ms=interval_s * 1000,
            warmup_s=scenario.warmup_s,
            mtu_bytes=scenario.mtu,
        )
        count = scenario.senders if algorithm == "warp" else 0
        self.proxies = [simulation.add_proxy(forced_verdict) for _ in range(count)]
        self._random = random.Random(f"starts {seed}")
        self._statuses: list[tuple[float, PathStatus]] = []
        self._verdicts: list[tuple[float, str, str]] = []
        self._series_mbps: list[float] = []
        self._received_mbit = 0.0
        self._requests: Messages | None = None
        self._messages: list[Messages] = []
        self._uploads: list[tuple[float, Connection]] = []
        self._transfers: Transfers | None = None
        # The connections of each of the plan's flows.
        self.connections = self._start()
        self._applications: list[Messages | Transfers | Bursts] = [
            Bursts(self._connect(flow, packets=0), first_s)
            for flow, first_s in zip(plan.light_flows, light_starts_s(plan), strict=True)
        ]
        self._applications += filter(None, (self._requests, self._transfers, *self._messages))
        self._rivals = [
            simulation.connect(scenario.rival, after_s=self._stagger_s())
            for _ in range(scenario.rivals)
            if scenario.rival
        ]
        if scenario.against:
            simulation.connect(scenario.against, after_s=self._stagger_s(), backwards=True)

    def _stagger_s(self) -> float:
        return self._random.uniform(0, _STAGGER_S + _STAGGER_PER_FLOW_S * len(self.plan.flows))

    def _connect(self, flow: Flow, **options: Any) -> Connection:
        algorithm = self._algorithm
        if self._scenario.stock_buffers and algorithm != "warp":
            options["window_bytes"] = _STOCK_WINDOW_BYTES
        return self.simulation.connect(
            self.proxies[flow.sender] if algorithm == "warp" else algorithm,
            link=flow.link,
            lane=flow.lane,
            peer=FIRST_PEER + flow.peer,
            **options,
        )

    def _start(self) -> list[list[Connection]]:
        if self._scenario.times_transfers:
            return self._start_transfers()
        if self._scenario.offered:
            return self._start_uploads()
        return self._start_messages() if self._scenario.up else self._start_bulk()

    def _start_messages(self) -> list[list[Connection]]:
        scenario, connections = self._scenario, []
        packets = math.ceil(scenario.up / self.simulation.segment_bytes)
        for flow in self.plan.flows:
            connection = self._connect(
                flow,
                packets=0,
                after_s=self._stagger_s(),
                payload_bytes=scenario.up if packets == 1 else None,
                is_answered=True,
            )
            self._messages.append(Messages(connection, packets, scenario.pause_ms / 1000))
            connections.append([connection])
        return connections

    def _start_uploads(self) -> list[list[Connection]]:
        connections: list[list[Connection]] = [[] for _ in self.plan.flows]
        for start_s, flow, size_bytes in self.plan.uploads:
            connection = self._connect(
                self.plan.flows[flow],
                packets=math.ceil(size_bytes / self.simulation.segment_bytes),
                after_s=start_s,
                closes_when_done=True,
                is_answered=True,
            )
            connections[flow].append(connection)
            self._uploads.append((start_s, connection))
        return connections

    def _message_timings(self) -> list[tuple[float, float]]:
        return [timing for messages in self._messages for timing in messages.timings()] + [
            (start_s, connection.acked_ns / 1e9 - start_s if connection.closed else math.inf)
            for start_s, connection in self._uploads
        ]

    def _start_bulk(self) -> list[list[Connection]]:
        connections = [
            [
                self._connect(flow, after_s=start_s + self._stagger_s(), until_s=end_s)
                for start_s, end_s in flow.visits
            ]
            for flow in self.plan.flows
        ]
        if self._scenario.workload == "requests":
            asking = self._connect(self.plan.flows[0], packets=0, payload_bytes=REQUEST_BYTES)
            self._requests = Messages(asking, 1, self._scenario.pause_ms / 1000 or REQUEST_PAUSE_S)
        return connections

    def _start_transfers(self) -> list[list[Connection]]:
        scenario, flow = self._scenario, self.plan.flows[0]
        warm_s = scenario.warmup_s if scenario.workload == "warm-transfers" else 0
        packets = math.ceil(scenario.transfer_bytes / self.simulation.segment_bytes)
        connections = [self._connect(flow, until_s=warm_s)] if warm_s else []

        def connect() -> Connection:
            connections.append(self._connect(flow, packets=packets, closes_when_done=True))
            return connections[-1]

        self._transfers = Transfers(connect, warm_s)
        return [connections]

    def _ours(self) -> list[Connection]:
        return [connection for flow in self.connections for connection in flow]

    def _mbit(self, connections: Iterable[Connection]) -> float:
        return sum(each.received * each.payload_bytes for each in connections) * 8 / 1e6

    def step(self) -> None:
        """Advances by one interval."""
        simulation, scenario = self.simulation, self._scenario
        if freeze_s := scenario.freeze_s:
            for proxy in self.proxies:
                proxy.frozen = 0 <= simulation.now_s - freeze_s[0] < freeze_s[1]
        polls = max(round(self._interval_s / POLL_S), 1) if self._applications else 1
        for _ in range(polls):
            simulation.advance(self._interval_s / polls)
            for application in self._applications:
                application.poll(simulation.now_s)
        before_mbit, self._received_mbit = self._received_mbit, self._mbit(self._ours())
        self._series_mbps.append((self._received_mbit - before_mbit) / self._interval_s)
        if self.proxies:
            paths = simulation.paths(self.proxies[0], most=None if scenario.light_peers else 1)
            self._statuses += [(simulation.now_s, path) for path in paths[:1]]
            self._verdicts += [(simulation.now_s, path.peer, path.verdict) for path in paths]

    def finish(self) -> Outcome:
        scenario, simulation = self._scenario, self.simulation
        while len(self._series_mbps) < round(scenario.duration_s / self._interval_s):
            self.step()
        ours = self._ours()
        seen = figures.Seen(
            flows_mbps=[self._mbit(flow) / simulation.now_s for flow in self.connections],
            others_mbps=self._mbit(self._rivals) / simulation.now_s,
            no_progress_s=max(map(simulation.no_progress_s, ours), default=0),
            bottlenecks=[Bottleneck.of(log) for log in simulation.queue_logs()],
            retransmit_pct=100
            * sum(connection.retransmitted for connection in ours)
            / max(sum(connection.sent for connection in ours), 1),
            transfers_s=self._transfers.durations_s if self._transfers else [],
            requests=self._requests.timings() if self._requests else [],
            verdicts=self._verdicts,
            messages=self._message_timings(),
        )
        readings = [
            Reading(time_s, path.verdict, path.rtt_us / 1000, path.confidence)
            for time_s, path in self._statuses
        ]
        return Outcome(
            self._seed,
            figures.summarise(scenario, self.plan, seen),
            observe(scenario.link, seen.bottlenecks[0].series, readings, self._interval_s),
            self._statuses,
            seen.bottlenecks,
            self._series_mbps,
            list(seen.flows_mbps),
        )
