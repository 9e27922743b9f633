"""The topology `cluster`: hosts around a switch, each behind an uplink of its own.

    host -- router ==uplink==> switch -- router -- host

A packet crosses its sender's uplink alone, so each direction between two hosts is one loss, one
bottleneck and one delay line, as the link's description says.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from warpbench.closing import Closing
from warpbench.contenders import Contender
from warpbench.links import EmulatedLink, End
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import Namespace, connect
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import tune
from warpbench.topologies.network import Network

DEVICE = "eth0"
_NETWORK = "10.210.0.0/16"


@dataclass(frozen=True)
class Host:
    namespace: Namespace
    address: str
    router: Namespace
    router_address: str


class Cluster(Closing):
    """What is sent to the rank `behind_link` crosses that rank's link too, in reverse."""

    def __init__(
        self,
        uplinks: Sequence[LinkSpec],
        contender: Contender,
        seed: int,
        *,
        behind_link: int | None = None,
        proxy_arguments: Sequence[str] = (),
        proxy_environment: Mapping[str, str] | None = None,
    ) -> None:
        congestion = f"--congestion={contender.proxy_congestion}"
        self._arguments = ["--sidecar", "--drain-timeout=0", *(proxy_arguments or [congestion])]
        self._environment = proxy_environment
        self._resources = ExitStack()
        self.hosts: list[Host] = []
        self.links: list[EmulatedLink] = []
        self.sidecars: list[ProxyProcess] = []
        try:
            self.switch = self._new_router()
            for rank, uplink in enumerate(uplinks):
                self._add_host(rank, uplink, seed * 1000 + rank, rank == behind_link)
            for host in self.hosts:
                self._set_sender(host, contender)
            for sidecar in self.sidecars:
                sidecar.wait_ready()
            for link in self.links:
                link.start()
        except BaseException:
            self.close()
            raise

    def _new_router(self) -> Namespace:
        router = self._resources.enter_context(Namespace())
        tune(router)
        no_filter = {f"net.ipv4.conf.{scope}.rp_filter": 0 for scope in ("all", "default")}
        router.sysctl({"net.ipv4.ip_forward": 1, **no_filter})
        return router

    def _add_host(self, rank: int, uplink: LinkSpec, seed: int, behind_link: bool) -> None:
        lan, up, down = (f"10.210.{first + rank}" for first in (0, 100, 200))
        host, router = self._resources.enter_context(Namespace()), self._new_router()
        tune(host)
        connect(host, f"{lan}.2/24", router, f"{lan}.1/24", (DEVICE, "lan"))
        connect(router, f"{down}.1/24", self.switch, f"{down}.2/24", ("in", f"to{rank}"))
        near, far = (
            End(router, [f"{up}.1/24"], "out"),
            End(self.switch, [f"{up}.2/24"], f"from{rank}"),
        )
        link = EmulatedLink(uplink, seed, near, far, warmup_s=0)
        self.links.append(self._resources.enter_context(link))
        router.ip(f"route add {_NETWORK} via {up}.2")
        self.switch.ip(f"route add {lan}.0/24 via {up if behind_link else down}.1")
        self.hosts.append(Host(host, f"{lan}.2", router, f"{lan}.1"))

    def _set_sender(self, host: Host, contender: Contender) -> None:
        # No default route, so that PyTorch's reverse DNS look-ups fail at once.
        route = f"route add {_NETWORK} via {host.router_address}"
        if contender.proxy_congestion is None:
            host.namespace.ip(f"{route} congctl {contender.client_algorithm}")
            return
        host.namespace.ip(route)
        sidecar = ProxyProcess(host.namespace, self._arguments, self._environment)
        self.sidecars.append(self._resources.enter_context(sidecar))

    def close(self) -> None:
        self._resources.close()


class RankHosts(Network):
    """A scenario's cluster, in which every uplink is the scenario's link."""

    def build(self) -> None:
        cluster = Cluster(
            [self.scenario.link] * self.scenario.ranks,
            self.trial.contender,
            self.trial.seed,
            proxy_arguments=self.proxy_arguments,
            proxy_environment=self.proxy_environment,
        )
        self.cluster = self.resources.enter_context(cluster)
        self.links, self.proxies = cluster.links, cluster.sidecars
