"""The workloads of TCP flows whose every byte is checked: bulk, messages and transfers."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import fmean

from warpbench.errors import BenchError
from warpbench.links import LinkReport
from warpbench.results import Figures, Run
from warpbench.topologies.network import Network
from warpbench.workloads import figures, plan
from warpbench.workloads.plan import (
    AGAINST_PORT,
    BEHIND_PROXY,
    FIRST_PORT,
    RIVAL_PORT,
    SIDE_PORT,
    Flow,
)
from warpbench.workloads.sampler import Sampler
from warpbench.workloads.traffic import ENDLESS_BYTES, Received, Route, Traffic


def play(network: Network) -> Run:
    return _Flows(network).run()


class _Flows:
    def __init__(self, network: Network) -> None:
        self._network, self._trial, self._scenario = network, network.trial, network.scenario
        self._link, self._proxies = network.links[0], network.proxies
        self._plan = plan.plan_of(network.scenario, network.trial.seed)
        # By port.
        self._flows = self._plan.by_port
        self._bulk = dict(enumerate(self._plan.flows, FIRST_PORT))
        self._light = dict(enumerate(self._plan.light_flows, FIRST_PORT + len(self._bulk)))
        self._traffic = network.resources.enter_context(Traffic(self._link, network.trial.seed))
        self._received: dict[int, list[Received]] = {}
        self._transfers_s: list[float] = []
        self._requests: list[tuple[float, float]] = []
        self._messages: list[list[tuple[float, float]]] = []

    def run(self) -> Run:
        network, scenario, sender = self._network, self._scenario, self._network.sender
        receiver = network.client if scenario.download else network.server
        if not scenario.times_transfers:
            self._listen()
        cpu_before_s = sum(proxy.cpu_s() for proxy in self._proxies)
        network.start()
        first_peers = [
            network.address(sender % scenario.peers) for sender in range(scenario.senders)
        ]
        watched = list(zip(self._proxies, first_peers, strict=False))
        with Sampler(
            self._link,
            sender,
            self._bulk,
            watched,
            at_server=bool(scenario.download),
            every_verdict=bool(self._light),
        ) as sampler:
            if scenario.times_transfers:
                self._play_transfers()
            else:
                self._play_bulk()
            report = network.stop()
        assert report
        cpu_s = sum(proxy.cpu_s() for proxy in self._proxies) - cpu_before_s
        ours = (
            each for port, all_of in self._received.items() if port != RIVAL_PORT for each in all_of
        )
        try:
            network.check_carried(sum(each.total_bytes for each in ours))
        except BenchError as error:
            self._traffic.problems.append(str(error))
        counters = sender.counters()
        by_port = {
            port: figures.goodput_series_mbps(connections, scenario.duration_s)
            for port, connections in self._received.items()
        }
        streams = self._streams(by_port)
        flows_mbps = [fmean(by_port[port]) for port in self._bulk]
        result = self._figures(flows_mbps, by_port, report, counters, sampler)
        if not result.goodput_mbps:
            self._traffic.problems.append("no data arrived")
        if self._proxies:
            result.proxy_cpu_pct = 100 * cpu_s / scenario.duration_s
        if scenario.link.outage_ms:
            total = [sum(rates) for rates in zip(*streams.values(), strict=True)]
            result.recovery_s = figures.recovery_s(scenario.link, total, sampler.sender)
        run = self._trial.result(result)
        run.algorithms, run.problems = (
            sorted(sampler.algorithms),
            sorted(set(self._traffic.problems)),
        )
        run.counters = figures.notable_counters(counters, receiver.counters())
        run.goodput_mbps, run.flows_mbps = streams, [round(mbps, 4) for mbps in flows_mbps]
        run.sender, run.paths = sampler.sender, sampler.paths
        return run

    def _route(self, port: int) -> Route:
        address = self._network.entry or self._network.address(self._flows[port].peer)
        return Route(self._network.client, address, port, self._trial.contender.client_algorithm)

    def _prepare(self, traffic: Traffic, port: int, size_bytes: int = ENDLESS_BYTES) -> None:
        """The server's side of a flow."""
        server, flow = self._network.server, self._flows[port]
        if download := self._scenario.download:
            algorithm = download if self._proxies else self._trial.contender.client_algorithm
            traffic.serve(server, port, algorithm, size_bytes)
            self._received[port] = []
        elif self._scenario.sends_messages and port in self._bulk:
            is_proxied = self._scenario.both_ends and bool(self._proxies)
            self._received[port] = traffic.answer(
                server,
                port + BEHIND_PROXY * is_proxied,
                self._trial.contender.client_algorithm,
                self._scenario.down,
            )
        else:
            until_s = partial(self._visit_end_s, flow) if not flow.stays else None
            self._received[port] = traffic.receive(server, port, until_s)

    def _visit_end_s(self, flow: Flow) -> float:
        now_s = self._link.elapsed_s()
        return max((end_s for start_s, end_s in flow.visits if start_s <= now_s), default=0)

    def _connect(self, traffic: Traffic, port: int, size_bytes: int = ENDLESS_BYTES) -> None:
        """The client's side of a flow."""
        if self._scenario.download:
            self._received[port].append(traffic.download(self._route(port)))
        elif self._scenario.up:
            self._send_messages(port, self._scenario.up, self._scenario.pause_ms / 1000)
        else:
            flow = self._flows[port]
            traffic.upload(self._route(port), size_bytes, self._visit_end_s(flow))

    def _send_messages(self, port: int, size_bytes: int, pause_s: float | None = None) -> None:
        route, answer_bytes = self._route(port), self._scenario.down
        self._messages.append(self._traffic.send_messages(route, size_bytes, answer_bytes, pause_s))

    def _listen(self) -> None:
        scenario, traffic, server = self._scenario, self._traffic, self._network.server
        for port in (*self._bulk, *self._light):
            self._prepare(traffic, port)
        if scenario.rival:
            self._received[RIVAL_PORT] = traffic.receive(server, RIVAL_PORT)
        if scenario.against:
            traffic.serve(server, AGAINST_PORT, scenario.against)
        if scenario.workload == "requests":
            traffic.echo(server, SIDE_PORT)

    def _play_bulk(self) -> None:
        scenario, traffic, direct = self._scenario, self._traffic, self._network.rivals_route()
        if scenario.rival:
            for _ in range(scenario.rivals):
                traffic.upload(Route(*direct, RIVAL_PORT, scenario.rival))
        if scenario.against:
            traffic.download(Route(*direct, AGAINST_PORT, "cubic"))
        if scenario.workload == "requests":
            route = self._route(SIDE_PORT)
            pause_s = scenario.pause_ms / 1000 or plan.REQUEST_PAUSE_S
            self._requests = traffic.ask(route, plan.REQUEST_BYTES, pause_s)
        for port, first_s in zip(self._light, plan.light_starts_s(self._plan), strict=True):
            traffic.burst(self._route(port), plan.LIGHT_BURST_BYTES, first_s, plan.LIGHT_PERIOD_S)
        starts = (
            (visit.start_s, port) for port, flow in self._bulk.items() for visit in flow.visits
        )
        for start_s, port in () if scenario.offered else sorted(starts):
            self._wait(start_s)
            self._connect(traffic, port)
        for start_s, flow, size_bytes in self._plan.uploads:
            self._wait(start_s)
            self._send_messages(FIRST_PORT + flow, size_bytes)
        self._wait(scenario.duration_s)

    def _play_transfers(self) -> None:
        """One new connection after another, perhaps after a bulk flow through the warm-up."""
        scenario, end_s = self._scenario, self._scenario.duration_s
        if scenario.workload == "warm-transfers":
            with Traffic(self._link, self._trial.seed) as warming:
                self._prepare(warming, SIDE_PORT)
                self._connect(warming, SIDE_PORT)
                self._wait(scenario.warmup_s)
            self._traffic.problems += warming.problems
        self._prepare(self._traffic, FIRST_PORT, scenario.transfer_bytes)
        transfers = self._received[FIRST_PORT]

        def arrived() -> bool:
            started = len(transfers) > len(self._transfers_s)
            return started and transfers[-1].total_bytes == scenario.transfer_bytes

        while True:
            self._wait(min(self._link.elapsed_s() + plan.TRANSFER_PAUSE_S, end_s))
            if (start_s := self._link.elapsed_s()) >= end_s:
                return
            self._connect(self._traffic, FIRST_PORT, scenario.transfer_bytes)
            if self._wait(end_s, arrived):
                self._transfers_s.append(transfers[-1].last_byte_s - start_s)

    def _wait(self, until_s: float, done: Callable[[], bool] = lambda: False) -> bool:
        while not done() and (left_s := until_s - self._link.elapsed_s()) > 0:
            self._network.stop_if_cancelled()
            time.sleep(min(left_s, 0.1))
        return done()

    def _streams(self, by_port: Mapping[int, list[float]]) -> dict[str, list[float]]:
        """A series for each sender or link, and for what ran beside them."""
        names = {port: str(1 + flow.sender + flow.link) for port, flow in self._bulk.items()}
        names |= {RIVAL_PORT: "rival", SIDE_PORT: "warm-up"}
        groups: dict[str, list[list[float]]] = {}
        for port in by_port.keys() & names.keys():
            groups.setdefault(names[port], []).append(by_port[port])
        return {
            name: [round(sum(rates), 3) for rates in zip(*groups[name], strict=True)]
            for name in sorted(groups, key=lambda name: (len(name), name))
        }

    def _figures(
        self,
        flows_mbps: list[float],
        by_port: Mapping[int, list[float]],
        report: LinkReport,
        counters: Mapping[str, int],
        sampler: Sampler,
    ) -> Figures:
        seen = figures.Seen(
            flows_mbps=flows_mbps,
            others_mbps=sum(fmean(by_port.get(port, [0])) for port in (RIVAL_PORT, SIDE_PORT)),
            no_progress_s=max(
                figures.no_progress_s(by_port[port], flow.visits)
                for port, flow in self._bulk.items()
            ),
            bottlenecks=report.bottlenecks,
            retransmit_pct=figures.retransmit_pct(counters),
            transfers_s=self._transfers_s,
            requests=list(self._requests),
            verdicts=sampler.verdicts,
            messages=[timing for timings in self._messages for timing in timings],
        )
        return figures.summarise(self._scenario, self._plan, seen)
