"""The rows. Each runs twice on the same link: with its gateways, and with plain forwarding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from warpbench.deployments.cases import Host
from warpbench.topologies import tunnels
from warpbench.workloads import udp as workloads
from warpbench.workloads.udp import Workload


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
_LOSSY = {"rate": 40, "buf": 60, "jitter": 5, "reorder": 1, "loss": 0.5}
_BOTH: tuple[Host, ...] = ("near", "far")
_UNHARMED = {"of_direct": 0.98}

CASES = {
    "wireguard": Case(
        _LANES, tunnels.wireguard, "wireguard", ("far",), at_least={"goodput_mbps": 28}
    ),
    "wireguard-clean": Case(_CLEAN, tunnels.wireguard, "wireguard", ("far",), at_least=_UNHARMED),
    "esp": Case(_LANES, tunnels.esp, "esp", ("far",), at_least={"goodput_mbps": 28}),
    "gtp": Case(_LOSSY, tunnels.gtp, "gtp", ("near",), at_least={"goodput_mbps": 28}),
    "gtp-clean": Case(_CLEAN, tunnels.gtp, "gtp", ("near",), at_least=_UNHARMED),
    "pair-wireguard": Case(
        _LOSSY,
        tunnels.wireguard,
        "pair",
        _BOTH,
        workloads.bulk_with_overhead,
        at_least={"goodput_mbps": 26},
        at_most={"extra_bytes_pct": 15},
    ),
    "pair-esp": Case(_LOSSY, tunnels.esp, "pair", _BOTH, at_least={"goodput_mbps": 26}),
    "pair-quic": Case(_LOSSY, None, "pair", _BOTH, workloads.quic, at_least={"of_direct": 4}),
    "pair-quic-reno": Case(
        _LOSSY,
        None,
        "pair",
        _BOTH,
        partial(workloads.quic, algorithm="reno"),
        at_least={"of_direct": 4},
    ),
    "pair-voice": Case(
        {"rate": 40, "loss": 2}, None, "pair", _BOTH, workloads.voice, at_most={"lost_pct": 0.1}
    ),
    "pair-clean": Case(_CLEAN, tunnels.wireguard, "pair", _BOTH, at_least=_UNHARMED),
    "pair-beside-cubic": Case(
        _CLEAN,
        tunnels.wireguard,
        "pair",
        _BOTH,
        workloads.beside_cubic,
        at_least={"share": 0.35},
        at_most={"share": 0.65, "drop_pct": 1},
    ),
}
