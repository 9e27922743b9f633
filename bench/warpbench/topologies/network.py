"""What every topology gives a workload."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from warpbench.links import Link, LinkReport
from warpbench.namespaces import Namespace
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import peer_address
from warpbench.trial import Trial


class Network:
    """A trial's hosts, links and contender. Nothing crosses a link before start()."""

    client: Namespace
    server: Namespace
    #: The host whose sockets send the data onto the link.
    sender: Namespace

    def __init__(
        self, trial: Trial, resources: ExitStack, stop_if_cancelled: Callable[[], None]
    ) -> None:
        self.trial, self.scenario = trial, trial.scenario
        self.resources, self.stop_if_cancelled = resources, stop_if_cancelled
        self.directory = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        self.links: Sequence[Link] = []
        self.proxies: list[ProxyProcess] = []
        #: The address that clients dial in place of the server's, where ports are forwarded.
        self.entry: str | None = None
        self._report: LinkReport | None = None
        self.build()
        resources.callback(self._tell_proxies_to_stop)
        for proxy in self.proxies:
            proxy.wait_ready(meanwhile=stop_if_cancelled)

    def build(self) -> None:
        """Makes the hosts and links, and starts the contender."""
        raise NotImplementedError

    def add_proxy(self, host: Namespace, *mode: str) -> None:
        """Does nothing unless the contender is warpproxy."""
        if self.trial.contender.proxy_congestion:
            arguments = [*mode, "--drain-timeout=0", *self.proxy_arguments]
            proxy = ProxyProcess(host, arguments, self.proxy_environment)
            self.proxies.append(self.resources.enter_context(proxy))

    @property
    def proxy_arguments(self) -> list[str]:
        common = ["--congestion", str(self.trial.contender.proxy_congestion)]
        if self.scenario.config:
            (config := self.directory / "config.toml").write_text(self.scenario.config)
            common += ["--config", str(config)]
        return [*common, *self.scenario.proxy_args, *self.trial.proxy_arguments]

    @property
    def proxy_environment(self) -> dict[str, str]:
        environment = dict(self.trial.proxy_environment)
        if freeze_s := self.scenario.freeze_s:
            environment["WARPPROXY_DEBUG_FREEZE"] = f"{freeze_s[0]:g}:{freeze_s[1]:g}"
        return environment

    def _tell_proxies_to_stop(self) -> None:
        """All at once, so that their exits overlap."""
        for proxy in self.proxies[:-1]:
            proxy.process.terminate()

    def address(self, peer: int = 0) -> str:
        """The server's."""
        return peer_address(peer)

    def rivals_route(self) -> tuple[Namespace, str]:
        """A client and an address of the server, between which no proxy or tunnel steps in."""
        return self.client, self.address()

    def start(self) -> None:
        for link in self.links:
            link.start()

    def stop(self) -> LinkReport | None:
        """Ends the measurement. The lag is that of the link that kept time worst."""
        if self.links and not self._report:
            reports = [link.stop() for link in self.links]
            self._report = LinkReport(
                bottlenecks=[each for report in reports for each in report.bottlenecks],
                lag=max(reports, key=lambda report: report.fell_behind).lag,
            )
        return self._report

    def check_carried(self, least_bytes: int) -> None:
        """A transparent proxy fails open, so a figure could otherwise be that of a direct flow."""
        for proxy in () if self.entry else self.proxies:
            proxy.check_relayed(least_bytes)

    def figures(self) -> dict[str, float]:
        """Those that belong to the topology, whatever the workload."""
        return {}
