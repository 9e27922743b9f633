"""The rows. Each runs twice on the same link: with its gateways, and with plain forwarding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from warpbench.deployments.cases import Host
from warpbench.packets import tunnels, workloads
from warpbench.packets.workloads import Workload


@dataclass(frozen=True)
class Case:
    link: Mapping[str, float]
    tunnel: Callable[[tunnels.Ends], None] | None
    #: The packet path's service that is measured, and the gateways that run it.
    service: str
    gateways: tuple[Host, ...]
    workload: Workload = workloads.bulk
    #: By figure. `of_direct` is the goodput over that with plain forwarding.
    at_least: Mapping[str, float] = field(default_factory=dict)
    at_most: Mapping[str, float] = field(default_factory=dict)


_CLEAN = {"rate": 40}
_LANES = {"rate": 40, "routes": 4, "spread": 12, "reorder": 1}
_UNHARMED = {"of_direct": 0.98}

CASES = {
    "wireguard": Case(
        _LANES, tunnels.wireguard, "wireguard", ("far",), at_least={"goodput_mbps": 28}
    ),
    "wireguard-clean": Case(_CLEAN, tunnels.wireguard, "wireguard", ("far",), at_least=_UNHARMED),
    "esp": Case(_LANES, tunnels.esp, "esp", ("far",), at_least={"goodput_mbps": 28}),
}
