"""Tunnels between two routers, which carry the traffic between their LANs."""

import secrets
from dataclasses import dataclass

from warpbench.errors import BenchError
from warpbench.namespaces import Namespace


@dataclass(frozen=True)
class TunnelEnd:
    router: Namespace
    address: str
    lan: str


def vxlan(one: TunnelEnd, other: TunnelEnd) -> None:
    for local, remote, here, there in ((one, other, 1, 2), (other, one, 2, 1)):
        local.router.ip(
            f"link add vx0 mtu 1450 type vxlan id 7 dstport 4789 "
            f"local {local.address} remote {remote.address}",
            f"address add 10.209.0.{here}/24 dev vx0",
            "link set vx0 up",
            f"route replace {remote.lan} via 10.209.0.{there}",
        )


def ipsec(one: TunnelEnd, other: TunnelEnd) -> None:
    """ESP in tunnel mode with AES-GCM, under policies as strongSwan installs them."""
    key = secrets.token_hex(20)
    for source, target, spi in ((one, other, 0x101), (other, one, 0x102)):
        outer = f"src {source.address} dst {target.address} proto esp"
        # The salt, the key's last bytes, must differ between the directions.
        cipher = f"aead rfc4106(gcm(aes)) 0x{key[:-4]}{spi:04x} 128"
        state = f"xfrm state add {outer} spi {spi} mode tunnel {cipher} flag af-unspec"
        policy = (
            f"xfrm policy add src {source.lan} dst {target.lan} dir {{}} tmpl {outer} mode tunnel"
        )
        try:
            source.router.ip(state, policy.format("out"))
            target.router.ip(state, policy.format("in"), policy.format("fwd"))
        except BenchError as error:
            raise BenchError(
                f"this needs a kernel with ESP, as in scripts/guest.sh ({error})"
            ) from None
