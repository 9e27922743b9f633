"""One contender on one scenario with one seed, from set-up to tear-down."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from warpbench.contenders import Contender, kcptun
from warpbench.errors import BenchError
from warpbench.links import Branches, LinkReport
from warpbench.proxy_process import ProxyProcess
from warpbench.results import Figures, Run
from warpbench.scenario import Scenario
from warpbench.testbed import SERVER_ADDRESS, SITE_ADDRESS, LinkKind, Testbed, peer_address
from warpbench.workloads import figures, plan
from warpbench.workloads.plan import Flow
from warpbench.workloads.sampler import Sampler
from warpbench.workloads.traffic import ENDLESS_BYTES, Received, Route, Traffic
from warpproxy.relay.budget import raise_descriptor_limit

# Each flow has a port of its own, which tells the link its lane and the receiver whose it is.
# A proxy listens on the port that it forwards to.
_SIDE_PORT = 5101
_RIVAL_PORT = 5102
_AGAINST_PORT = 5103
_FIRST_PORT = 5201
# Where the server has a proxy too, it listens this far above each flow's port.
_BEHIND_PROXY = 10_000
_LOG_TAIL_CHARACTERS = 20_000


class CancelledError(Exception):
    """The trial was told to stop early."""


@dataclass(frozen=True)
class Trial:
    name: str
    scenario: Scenario
    contender: Contender
    seed: int
    link_kind: LinkKind = "emulator"
    proxy_arguments: Sequence[str] = ()
    proxy_environment: Mapping[str, str] = field(default_factory=dict)
    #: Uploads go through a gateway in place of forwarded ports, where the site has one proxy.
    prefers_gateway: bool = False

    @property
    def has_gateway(self) -> bool:
        has_one_proxy = self.scenario.senders == 1 and not self.scenario.both_ends
        return bool(self.scenario.download) or (self.prefers_gateway and has_one_proxy)


def run_trial(trial: Trial, cancelled: Callable[[], bool] = lambda: False) -> Run:
    raise_descriptor_limit()
    with ExitStack() as resources:
        return _Session(trial, cancelled, resources).run()


class _Session:
    def __init__(self, trial: Trial, cancelled: Callable[[], bool], resources: ExitStack) -> None:
        self._trial, self._cancelled = trial, cancelled
        self._stop_if_cancelled()
        self._scenario = scenario = trial.scenario
        self._plan = plan.plan_of(scenario, trial.seed)
        # By port.
        self._bulk = dict(enumerate(self._plan.flows, _FIRST_PORT))
        self._light = dict(enumerate(self._plan.light_flows, _FIRST_PORT + len(self._bulk)))
        self._flows = {**self._bulk, **self._light, _SIDE_PORT: self._plan.flows[0]}
        self._testbed = resources.enter_context(
            Testbed(
                scenario.link,
                trial.seed,
                kind=trial.link_kind,
                branches=self._branches(),
                warmup_s=scenario.warmup_s,
                mtu_bytes=scenario.mtu,
                stock_buffers=scenario.stock_buffers,
                data_to_client=bool(scenario.download),
                near=scenario.near,
            )
        )
        self._testbed.server.sysctl(dict(each.split("=", 1) for each in scenario.far_sysctl))
        self._link = self._testbed.link
        self._proxies = [resources.enter_context(proxy) for proxy in self._start_proxies()]
        self._tunnelled = trial.contender.name == "kcptun"
        if self._tunnelled:
            kcptun.start(self._testbed, scenario, _FIRST_PORT)
        resources.callback(self._tell_proxies_to_stop)
        has_others = scenario.rival or scenario.against
        self._other_client = self._testbed.add_client() if has_others else self._testbed.client
        for proxy in self._proxies:
            proxy.wait_ready(meanwhile=self._stop_if_cancelled)
        self._traffic = resources.enter_context(Traffic(self._link, trial.seed))
        self._received: dict[int, list[Received]] = {}
        self._transfers_s: list[float] = []
        self._requests: list[tuple[float, float]] = []
        self._messages: list[list[tuple[float, float]]] = []

    def _branches(self) -> Branches:
        routes = {port: (flow.link, flow.lane) for port, flow in self._flows.items()}
        return Branches(self._plan.links[1:], self._plan.other_lanes, self._plan.far_links, routes)

    def _start_proxies(self) -> Iterator[ProxyProcess]:
        trial = self._trial
        if trial.contender.proxy_congestion is None:
            return
        environment = dict(trial.proxy_environment)
        if freeze_s := self._scenario.freeze_s:
            environment["WARPPROXY_DEBUG_FREEZE"] = f"{freeze_s[0]:g}:{freeze_s[1]:g}"
        common = ["--congestion", trial.contender.proxy_congestion, "--drain-timeout", "0"]
        common += trial.proxy_arguments
        for sender in range(self._scenario.senders):
            forwards = [
                f"--forward={SITE_ADDRESS}:{port}={peer_address(flow.peer)}:{port}"
                for port, flow in self._flows.items()
                if flow.sender == sender
            ]
            gateway = ["--gateway", "lan0", "--bypass", f":{_RIVAL_PORT}-{_AGAINST_PORT}"]
            arguments = gateway if trial.has_gateway else forwards
            yield ProxyProcess(self._testbed.site, [*arguments, *common], environment)
        if self._scenario.both_ends:
            forwards = [
                f"--forward={peer_address(flow.peer)}:{port}=127.0.0.1:{port + _BEHIND_PROXY}"
                for port, flow in self._bulk.items()
            ]
            yield ProxyProcess(self._testbed.server, [*forwards, *common], environment)

    def _tell_proxies_to_stop(self) -> None:
        """All at once, so that their exits overlap."""
        for proxy in self._proxies[:-1]:
            proxy.process.terminate()

    def run(self) -> Run:
        testbed, trial, scenario = self._testbed, self._trial, self._scenario
        sender, receiver = testbed.site if self._proxies else testbed.client, testbed.server
        if scenario.download:
            sender, receiver = receiver, sender
        if not scenario.times_transfers:
            self._listen()
        cpu_before_s = sum(proxy.cpu_s() for proxy in self._proxies)
        self._link.start()
        first_peers = [peer_address(number % scenario.peers) for number in range(scenario.senders)]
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
            report = self._link.stop()
        cpu_s = sum(proxy.cpu_s() for proxy in self._proxies) - cpu_before_s
        self._check_proxies()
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
        return Run(
            scenario=trial.name,
            contender=trial.contender.name,
            seed=trial.seed,
            algorithms=sorted(sampler.algorithms),
            problems=sorted(set(self._traffic.problems)),
            figures=result,
            counters=figures.notable_counters(counters, receiver.counters()),
            link=report,
            goodput_mbps=streams,
            flows_mbps=[round(mbps, 4) for mbps in flows_mbps],
            sender=sampler.sender,
            paths=sampler.paths,
            proxy_log="".join(proxy.log for proxy in self._proxies)[-_LOG_TAIL_CHARACTERS:],
        )

    def _check_proxies(self) -> None:
        for proxy in self._proxies:
            try:
                proxy.check_alive()
                if self._trial.has_gateway:
                    connections = (each for port in self._received.values() for each in port)
                    proxy.check_relayed(sum(each.total_bytes for each in connections))
            except BenchError as error:
                self._traffic.problems.append(str(error))

    def _route(self, port: int) -> Route:
        forwards = self._tunnelled or (self._proxies and not self._trial.has_gateway)
        address = SITE_ADDRESS if forwards else peer_address(self._flows[port].peer)
        return Route(self._testbed.client, address, port, self._trial.contender.client_algorithm)

    def _prepare(self, traffic: Traffic, port: int, size_bytes: int = ENDLESS_BYTES) -> None:
        """The server's side of a flow."""
        server, flow = self._testbed.server, self._flows[port]
        if download := self._scenario.download:
            algorithm = download if self._proxies else self._trial.contender.client_algorithm
            traffic.serve(server, port, algorithm, size_bytes)
            self._received[port] = []
        elif self._scenario.sends_messages and port in self._bulk:
            is_proxied = self._scenario.both_ends and bool(self._proxies)
            self._received[port] = traffic.answer(
                server,
                port + _BEHIND_PROXY * is_proxied,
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
        scenario, traffic, server = self._scenario, self._traffic, self._testbed.server
        for port in (*self._bulk, *self._light):
            self._prepare(traffic, port)
        if scenario.rival:
            self._received[_RIVAL_PORT] = traffic.receive(server, _RIVAL_PORT)
        if scenario.against:
            traffic.serve(server, _AGAINST_PORT, scenario.against)
        if scenario.workload == "requests":
            traffic.echo(server, _SIDE_PORT)

    def _play_bulk(self) -> None:
        scenario, traffic, other = self._scenario, self._traffic, self._other_client
        if scenario.rival:
            for _ in range(scenario.rivals):
                traffic.upload(Route(other, SERVER_ADDRESS, _RIVAL_PORT, scenario.rival))
        if scenario.against:
            traffic.download(Route(other, SERVER_ADDRESS, _AGAINST_PORT, "cubic"))
        if scenario.workload == "requests":
            route = self._route(_SIDE_PORT)
            self._requests = traffic.ask(route, plan.REQUEST_BYTES, plan.REQUEST_PAUSE_S)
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
            self._send_messages(_FIRST_PORT + flow, size_bytes)
        self._wait(scenario.duration_s)

    def _play_transfers(self) -> None:
        """One new connection after another, perhaps after a bulk flow through the warm-up."""
        scenario, end_s = self._scenario, self._scenario.duration_s
        if scenario.workload == "warm-transfers":
            with Traffic(self._link, self._trial.seed) as warming:
                self._prepare(warming, _SIDE_PORT)
                self._connect(warming, _SIDE_PORT)
                self._wait(scenario.warmup_s)
            self._traffic.problems += warming.problems
        self._prepare(self._traffic, _FIRST_PORT, scenario.transfer_bytes)
        transfers = self._received[_FIRST_PORT]

        def arrived() -> bool:
            started = len(transfers) > len(self._transfers_s)
            return started and transfers[-1].total_bytes == scenario.transfer_bytes

        while True:
            self._wait(min(self._link.elapsed_s() + plan.TRANSFER_PAUSE_S, end_s))
            if (start_s := self._link.elapsed_s()) >= end_s:
                return
            self._connect(self._traffic, _FIRST_PORT, scenario.transfer_bytes)
            if self._wait(end_s, arrived):
                self._transfers_s.append(transfers[-1].last_byte_s - start_s)

    def _wait(self, until_s: float, done: Callable[[], bool] = lambda: False) -> bool:
        while not done() and (left_s := until_s - self._link.elapsed_s()) > 0:
            self._stop_if_cancelled()
            time.sleep(min(left_s, 0.1))
        return done()

    def _stop_if_cancelled(self) -> None:
        if self._cancelled():
            raise CancelledError

    def _streams(self, by_port: Mapping[int, list[float]]) -> dict[str, list[float]]:
        """A series for each sender or link, and for what ran beside them."""
        names = {port: str(1 + flow.sender + flow.link) for port, flow in self._bulk.items()}
        names |= {_RIVAL_PORT: "rival", _SIDE_PORT: "warm-up"}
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
            others_mbps=sum(fmean(by_port.get(port, [0])) for port in (_RIVAL_PORT, _SIDE_PORT)),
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
