"""One contender on one scenario with one seed, from set-up to tear-down."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import fmean, median

from warpbench import figures
from warpbench.contenders import Contender
from warpbench.errors import BenchError
from warpbench.links import LinkReport
from warpbench.proxy_process import ProxyProcess
from warpbench.results import Figures, Run
from warpbench.sampler import Sampler
from warpbench.scenario import WARMUP_S, Scenario
from warpbench.stats import jain_index, quantile
from warpbench.testbed import SERVER_ADDRESS, SITE_ADDRESS, LinkKind, Testbed
from warpbench.traffic import Received, Route, Traffic

# Sender n uses the first port plus n. A proxy listens on the port that it forwards to.
_FIRST_PORT = 5201
_SECOND_PORT = _FIRST_PORT + 1
_SIDE_PORT = 5301
_RIVAL_PORT = 5401
_TRANSFER_BYTES = 1_000_000
_TRANSFER_PAUSE_S = 0.5
_REQUEST_BYTES = 100
_REQUEST_PAUSE_S = 0.01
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


def run_trial(trial: Trial, cancelled: Callable[[], bool] = lambda: False) -> Run:
    with ExitStack() as resources:
        return _Session(trial, cancelled, resources).run()


class _Session:
    def __init__(self, trial: Trial, cancelled: Callable[[], bool], resources: ExitStack) -> None:
        self._trial, self._cancelled = trial, cancelled
        self._stop_if_cancelled()
        self._scenario = scenario = trial.scenario
        self._warmup_s = min(WARMUP_S, scenario.duration_s / 2)
        self._testbed = resources.enter_context(
            Testbed(
                scenario.link,
                trial.seed,
                kind=trial.link_kind,
                delay_lines={_SECOND_PORT: line} if (line := scenario.second_delay_line) else {},
                other_links={_SECOND_PORT: link} if (link := scenario.second_link) else {},
                warmup_s=self._warmup_s,
            )
        )
        self._link = self._testbed.link
        self._rival_host = self._testbed.add_client() if scenario.rival else None
        # The bulk ports of each sender.
        self._ports = [[_FIRST_PORT + sender] for sender in range(scenario.senders)]
        if scenario.second_link:
            self._ports[0].append(_SECOND_PORT)
        self._proxies = [resources.enter_context(proxy) for proxy in self._start_proxies()]
        for proxy in self._proxies:
            proxy.wait_ready(meanwhile=self._stop_if_cancelled)
        self._traffic = resources.enter_context(Traffic(self._link, trial.seed))
        self._streams: dict[str, list[Received]] = {}
        self._transfers_s: list[float] = []
        self._requests: list[tuple[float, float]] = []

    def _start_proxies(self) -> Iterator[ProxyProcess]:
        trial = self._trial
        if trial.contender.proxy_congestion is None:
            return
        environment = dict(trial.proxy_environment)
        if freeze_s := self._scenario.freeze_s:
            environment["WARPPROXY_DEBUG_FREEZE"] = f"{freeze_s[0]:g}:{freeze_s[1]:g}"
        for sender, ports in enumerate(self._ports):
            arguments = ["--congestion", trial.contender.proxy_congestion, "--drain-timeout", "0"]
            for port in ports if sender else [*ports, _SIDE_PORT]:
                arguments += ["--forward", f"{SITE_ADDRESS}:{port}={SERVER_ADDRESS}:{port}"]
            arguments += trial.proxy_arguments
            yield ProxyProcess(self._testbed.site, arguments, environment)

    def run(self) -> Run:
        testbed, trial = self._testbed, self._trial
        sender = testbed.site if self._proxies else testbed.client
        bulk_ports = [port for ports in self._ports for port in ports]
        cpu_before_s = sum(proxy.cpu_s() for proxy in self._proxies)
        self._link.start()
        with Sampler(self._link, sender, bulk_ports, self._proxies) as sampler:
            if self._scenario.workload == "warm-transfers":
                self._warm_transfers()
            else:
                self._bulk(bulk_ports)
            report = self._link.stop()
        cpu_s = sum(proxy.cpu_s() for proxy in self._proxies) - cpu_before_s
        for proxy in self._proxies:
            try:
                proxy.check_alive()
            except BenchError as error:
                self._traffic.problems.append(str(error))
        counters = sender.counters()
        series = {
            name: figures.goodput_series_mbps(connections, self._scenario.duration_s)
            for name, connections in self._streams.items()
        }
        result = self._figures(series, report, figures.retransmit_pct(counters))
        if not result.goodput_mbps:
            self._traffic.problems.append("no data arrived")
        if self._proxies:
            result.proxy_cpu_pct = 100 * cpu_s / self._scenario.duration_s
        if self._scenario.link.outage_ms:
            total = [sum(rates) for rates in zip(*series.values(), strict=True)]
            result.recovery_s = figures.recovery_s(self._scenario.link, total, sampler.sender)
        return Run(
            scenario=trial.name,
            contender=trial.contender.name,
            seed=trial.seed,
            algorithms=sorted(sampler.algorithms),
            problems=sorted(set(self._traffic.problems)),
            figures=result,
            counters=figures.notable_counters(counters, testbed.server.counters()),
            link=report,
            goodput_mbps=series,
            sender=sampler.sender,
            paths=sampler.paths,
            proxy_log="".join(proxy.log for proxy in self._proxies)[-_LOG_TAIL_CHARACTERS:],
        )

    def _route(self, port: int) -> Route:
        address = SITE_ADDRESS if self._proxies else SERVER_ADDRESS
        return Route(self._testbed.client, address, port, self._trial.contender.client_algorithm)

    def _bulk(self, ports: list[int]) -> None:
        scenario, traffic, server = self._scenario, self._traffic, self._testbed.server
        for number, port in enumerate(ports, 1):
            self._streams[str(number)] = traffic.receive(server, port)
        if self._rival_host and scenario.rival:
            self._streams["rival"] = traffic.receive(server, _RIVAL_PORT)
            traffic.upload(Route(self._rival_host, SERVER_ADDRESS, _RIVAL_PORT, scenario.rival))
        for _ in range(scenario.flows):
            for port in ports:
                traffic.upload(self._route(port))
        if scenario.workload == "requests":
            traffic.echo(server, _SIDE_PORT)
            self._requests = traffic.ask(self._route(_SIDE_PORT), _REQUEST_BYTES, _REQUEST_PAUSE_S)
        self._wait(scenario.duration_s)

    def _warm_transfers(self) -> None:
        """A bulk flow through the warm-up, and then one new connection after another."""
        server, end_s = self._testbed.server, self._scenario.duration_s
        with Traffic(self._link, self._trial.seed) as warming:
            self._streams["warm-up"] = warming.receive(server, _SIDE_PORT)
            warming.upload(self._route(_SIDE_PORT))
            self._wait(self._warmup_s)
        self._traffic.problems += warming.problems
        transfers = self._streams["1"] = self._traffic.receive(server, _FIRST_PORT)

        def arrived() -> bool:
            started = len(transfers) > len(self._transfers_s)
            return started and transfers[-1].total_bytes == _TRANSFER_BYTES

        while True:
            self._wait(min(self._link.elapsed_s() + _TRANSFER_PAUSE_S, end_s))
            if (start_s := self._link.elapsed_s()) >= end_s:
                return
            self._traffic.upload(self._route(_FIRST_PORT), _TRANSFER_BYTES)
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

    def _figures(
        self, series: dict[str, list[float]], report: LinkReport, retransmit_pct: float
    ) -> Figures:
        scenario = self._scenario
        rates_mbps = [fmean(stream) for stream in series.values()]
        result = Figures(
            goodput_mbps=sum(rates_mbps),
            queue_p50_ms=max(bottleneck.queue_p50_ms for bottleneck in report.bottlenecks),
            queue_p95_ms=max(bottleneck.queue_p95_ms for bottleneck in report.bottlenecks),
            drop_pct=max(bottleneck.drop_pct for bottleneck in report.bottlenecks),
            retransmit_pct=retransmit_pct,
        )
        if (scenario.rival or scenario.senders > 1) and result.goodput_mbps:
            result.share = rates_mbps[0] / result.goodput_mbps
            result.jain = jain_index(rates_mbps)
        if scenario.second_link:
            result.fill = min(map(figures.fill, rates_mbps, (scenario.link, scenario.second_link)))
        if self._transfers_s:
            result.transfer_ms = 1000 * median(self._transfers_s)
        steady_ms = [1000 * took for start, took in self._requests if start >= self._warmup_s]
        if steady_ms:
            result.request_p50_ms = quantile(steady_ms, 0.5)
            result.request_p99_ms = quantile(steady_ms, 0.99)
        return result
