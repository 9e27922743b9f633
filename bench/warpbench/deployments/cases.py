"""What is deployed where:  near_host -- near ==link== far -- far_host

Data always crosses the link from near to far, since that is the direction with loss.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Host = Literal["near_host", "near", "far", "far_host"]
Tunnel = Literal["vxlan", "ipsec"]

PORT = 5201
FAR_HOST_ADDRESS = "10.202.0.2"

_GATEWAY = ("--gateway", "lan0")
_SIDECAR = ("--sidecar",)


@dataclass(frozen=True)
class Case:
    scenario: str
    client: Host = "near_host"
    server: Host = "far_host"
    proxies: Mapping[Host, tuple[str, ...]] = field(default_factory=dict)
    #: Where the client connects to, if not to the server.
    entry: Host | None = None
    tunnel: Tunnel | None = None
    #: The case that this one must reach a multiple of, and the multiple.
    target: tuple[str, float] | None = None

    @property
    def is_download(self) -> bool:
        return self.client in ("far", "far_host")


_LIKE_FORWARD = ("forward", 0.95)

CASES = {
    "forward": Case(
        "reorder-loss",
        proxies={"near": ("--forward", f"0.0.0.0:{PORT}={FAR_HOST_ADDRESS}:{PORT}")},
        entry="near",
    ),
    "gateway": Case("reorder-loss", proxies={"near": _GATEWAY}, target=_LIKE_FORWARD),
    "sidecar": Case("reorder-loss", "near", proxies={"near": _SIDECAR}, target=_LIKE_FORWARD),
    # One deployment, a gateway before the client and a sidecar beside the server, both ways round.
    "both-ends-upload": Case(
        "reorder-loss",
        "near_host",
        "far",
        {"near": _GATEWAY, "far": _SIDECAR},
        target=_LIKE_FORWARD,
    ),
    "both-ends-download": Case(
        "reorder-loss",
        "far_host",
        "near",
        {"far": _GATEWAY, "near": _SIDECAR},
        target=_LIKE_FORWARD,
    ),
    "vxlan-direct": Case("in-order-loss", tunnel="vxlan"),
    "vxlan": Case(
        "in-order-loss", proxies={"near": _GATEWAY}, tunnel="vxlan", target=("vxlan-direct", 5)
    ),
    "ipsec-direct": Case("in-order-loss", tunnel="ipsec"),
    "ipsec": Case(
        "in-order-loss", proxies={"near": _GATEWAY}, tunnel="ipsec", target=("ipsec-direct", 5)
    ),
}
