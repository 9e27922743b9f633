"""A site with several gateways side by side:

                     +- gateway -+
    client -- inner -+- gateway -+- outer ... server
                     +- gateway -+

The caller joins `outer` to `server`, and routes the two routers through the gateways.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from warpbench.links import End
from warpbench.namespaces import Namespace, veth_command
from warpbench.testbed import tune

VERSIONS = (4, 6)
ROUTER_HOST = 2
_FIRST_GATEWAY_HOST = 11


@dataclass(frozen=True)
class Subnet:
    number: int

    def address(self, host: int, version: int = 4) -> str:
        return f"10.{self.number}.0.{host}" if version == 4 else f"fd00:{self.number}::{host}"

    def cidr(self, host: int, version: int) -> str:
        return f"{self.address(host, version)}/{24 if version == 4 else 64}"

    def end(self, namespace: Namespace, device: str, *hosts: int) -> End:
        return End(namespace, [self.cidr(h, v) for h in hosts for v in VERSIONS], device)


CLIENTS, LAN, WAN, SERVERS = Subnet(200), Subnet(1), Subnet(2), Subnet(201)


def gateway_host(index: int) -> int:
    return _FIRST_GATEWAY_HOST + index


def route(namespace: Namespace, to: Subnet, on: Subnet, via_host: int) -> None:
    namespace.ip(*(f"route add {to.cidr(0, v)} via {on.address(via_host, v)}" for v in VERSIONS))


class Site(ExitStack):
    """A gateway's devices are lan0 and wan0."""

    def __init__(self, gateways: int) -> None:
        super().__init__()
        try:
            self.client, self.server, self._switch = (self._host() for _ in range(3))
            self.inner, self.outer = self._router(), self._router()
            self.gateways = [self._router() for _ in range(gateways)]
            self._wire()
        except BaseException:
            self.close()
            raise

    def wire_server(self) -> None:
        """With a plain veth."""
        self.outer.ip(veth_command("eth0", self.server, "eth0"))
        SERVERS.end(self.outer, "eth0", 1).bring_up()
        SERVERS.end(self.server, "eth0", 2).bring_up()
        self.route_far_end()
        self.outer.wait_for_devices()
        self.server.wait_for_devices()

    def route_far_end(self) -> None:
        route(self.server, CLIENTS, SERVERS, 1)

    def set_plugged(self, gateway: int, plugged: bool) -> None:
        """Its neighbours get no sign of it, as when a virtual machine vanishes."""
        for side in ("lan", "wan"):
            master = f"master {side}" if plugged else "nomaster"
            self._switch.ip(f"link set {side}{gateway_host(gateway)} {master}")

    def _host(self) -> Namespace:
        host = self.enter_context(Namespace())
        tune(host)
        host.sysctl({"net.ipv6.conf.default.accept_dad": 0})
        return host

    def _router(self) -> Namespace:
        router = self._host()
        router.sysctl({"net.ipv4.ip_forward": 1, "net.ipv6.conf.all.forwarding": 1})
        return router

    def _wire(self) -> None:
        self.inner.ip(veth_command("eth0", self.client, "eth0"))
        CLIENTS.end(self.inner, "eth0", 1).bring_up()
        CLIENTS.end(self.client, "eth0", 2).bring_up()
        route(self.client, SERVERS, CLIENTS, 1)
        for side, subnet, router, behind in (
            ("lan", LAN, self.inner, CLIENTS),
            ("wan", WAN, self.outer, SERVERS),
        ):
            self._switch.ip(f"link add {side} up type bridge mcast_snooping 0")
            self._plug(router, side, subnet, ROUTER_HOST)
            for index, gateway in enumerate(self.gateways):
                self._plug(gateway, side, subnet, gateway_host(index))
                route(gateway, behind, subnet, ROUTER_HOST)
        for host in (self._switch, self.client, self.inner, self.outer, *self.gateways):
            host.wait_for_devices()

    def _plug(self, namespace: Namespace, side: str, subnet: Subnet, host: int) -> None:
        port = f"{side}{host}"
        self._switch.ip(
            veth_command(port, namespace, f"{side}0"), f"link set {port} master {side} up"
        )
        subnet.end(namespace, f"{side}0", host).bring_up()
