"""The bench's network: client -- site ==link== server.

The site routes between the two, and is where a proxy runs.
"""

from collections.abc import Callable
from contextlib import ExitStack
from ipaddress import IPv4Network
from pathlib import Path
from typing import Literal

from warpbench.closing import Closing
from warpbench.errors import BenchError
from warpbench.links import Branches, EmulatedLink, End, Link, NetemLink
from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.namespaces import Namespace, veth_command
from warpbench.scenario import WARMUP_S

LinkKind = Literal["emulator", "netem"]

CLIENT_ADDRESS, CLIENT_ADDRESS_V6 = "10.200.0.2", "fd00:200::2"
SITE_ADDRESS, SITE_ADDRESS_V6 = "10.200.0.1", "fd00:200::1"
SERVER_ADDRESS, SERVER_ADDRESS_V6 = "10.201.0.2", "fd00:201::2"
SITE_WAN_ADDRESS, _SITE_WAN_ADDRESS_V6 = "10.201.0.1", "fd00:201::1"
_MORE_PEERS = IPv4Network("10.203.0.0/16")
_NEAR_SEED_OFFSET = 1 << 32  # so that the two links draw different losses
_BUFFER_BYTES = 32 << 20
_STOCK_BYTES = 6 << 20, 4 << 20  # to receive and to send


def peer_address(peer: int) -> str:
    """The server answers at each of these."""
    return str(_MORE_PEERS[peer]) if peer else SERVER_ADDRESS


def tune(namespace: Namespace, *, ecn: bool = False, stock_buffers: bool = False) -> None:
    """The settings that every host gets, so that no contender is starved by a default."""
    receive_bytes, send_bytes = _STOCK_BYTES if stock_buffers else (_BUFFER_BYTES, _BUFFER_BYTES)
    namespace.sysctl(
        {
            "net.ipv4.tcp_rmem": f"4096 131072 {receive_bytes}",
            "net.ipv4.tcp_wmem": f"4096 16384 {send_bytes}",
            "net.ipv4.tcp_ecn": 1 if ecn else 2,
        }
    )


def _join_by_veth(client: End, site: End) -> None:
    site.namespace.ip(veth_command(site.device, client.namespace, client.device))
    site.bring_up()
    client.bring_up()


class Testbed(Closing):
    """Call `link.start()` before sending. The site's devices are lan0 and wan0."""

    __test__ = False  # its name looks like a test's to pytest

    def __init__(
        self,
        spec: LinkSpec,
        seed: int = 1,
        *,
        kind: LinkKind = "emulator",
        branches: Branches | None = None,
        warmup_s: float = WARMUP_S,
        mtu_bytes: int = MTU_BYTES,
        stock_buffers: bool = False,
        data_to_client: bool = False,
        near: LinkSpec | None = None,
    ) -> None:
        """`stock_buffers` leaves the clients and the site with Linux's default limits.

        `near` is a link between the first client and the site, which starts with `link`.
        """
        branches = branches or Branches()
        if kind == "netem" and mtu_bytes != MTU_BYTES:
            raise BenchError(f"netem is set up for an MTU of {MTU_BYTES}: use --link emulator")
        if kind == "netem" and near:
            raise BenchError("netem cannot do near: use --link emulator")
        if kind == "netem" and branches.specs:
            raise BenchError("netem cannot tell ports apart: use --link emulator")
        self._ecn = any(link.ecn_ms for link in (spec, *branches.links))
        self._mtu_bytes, self._stock_buffers = mtu_bytes, stock_buffers
        self._ipv6 = Path("/proc/sys/net/ipv6").exists()
        self._lans = 0
        self._resources = ExitStack()
        try:
            self.site, self.server = self._new_host(stock_buffers), self._new_host(False)
            self.site.sysctl({"net.ipv4.ip_forward": 1})
            if self._ipv6:
                self.site.sysctl({"net.ipv6.conf.all.forwarding": 1})
            way = -1 if data_to_client else 1
            ends = [
                self._end(self.site, "wan0", SITE_WAN_ADDRESS, _SITE_WAN_ADDRESS_V6),
                self._end(self.server, "wan0", SERVER_ADDRESS, SERVER_ADDRESS_V6),
            ][::way]
            self.link: Link = self._resources.enter_context(
                NetemLink(spec, *ends, warmup_s=warmup_s)
                if kind == "netem"
                else EmulatedLink(spec, seed, *ends, branches=branches, warmup_s=warmup_s)
            )

            def join_by_near_link(*lan: End) -> None:
                assert near
                link = EmulatedLink(near, seed + _NEAR_SEED_OFFSET, *lan[::way])
                self.link.before = self._resources.enter_context(link)

            self.client = self.add_client(join_by_near_link if near else _join_by_veth)
            self._route(self.server, SITE_WAN_ADDRESS, _SITE_WAN_ADDRESS_V6)
            self.server.ip(f"route add local {_MORE_PEERS} dev lo")
            self.site.ip(f"route add {_MORE_PEERS} via {SERVER_ADDRESS}")
        except BaseException:
            self.close()
            raise

    def add_client(self, join: Callable[[End, End], None] = _join_by_veth) -> Namespace:
        """One more host behind the site, on a LAN of its own."""
        lan, client = self._lans, self._new_host(self._stock_buffers)
        self._lans += 1
        prefix, prefix_v6 = f"10.200.{lan}.", f"fd00:200:{lan}::"
        join(
            self._end(client, "eth0", f"{prefix}2", f"{prefix_v6}2"),
            self._end(self.site, f"lan{lan}", f"{prefix}1", f"{prefix_v6}1"),
        )
        self._route(client, f"{prefix}1", f"{prefix_v6}1")
        self.site.wait_for_devices()
        client.wait_for_devices()
        return client

    def _new_host(self, stock_buffers: bool) -> Namespace:
        host = self._resources.enter_context(Namespace())
        tune(host, ecn=self._ecn, stock_buffers=stock_buffers)
        if self._ipv6:
            host.sysctl({"net.ipv6.conf.default.accept_dad": 0})
        return host

    def _end(self, host: Namespace, device: str, address: str, address_v6: str) -> End:
        return End(
            host,
            [f"{address}/24", *([f"{address_v6}/64"] if self._ipv6 else [])],
            device,
            self._mtu_bytes,
        )

    def _route(self, host: Namespace, gateway: str, gateway_v6: str) -> None:
        gateways = [gateway, gateway_v6] if self._ipv6 else [gateway]
        host.ip(*(f"route add default via {address}" for address in gateways))

    def close(self) -> None:
        self._resources.close()
