"""A site with several gateways on plain veths, and connections through it."""

import fcntl
import socket
import termios
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support import require_programs, wait_until
from support.capture import converse, family_of, load
from warpbench.topologies.ecmp import start_gateway
from warpbench.topologies.fleet import CLIENTS, LAN, SERVERS, VERSIONS, WAN, Site, gateway_host

DEPLOY = Path(__file__).parents[2] / "deploy"
ORPHANS = DEPLOY / "nftables" / "orphans.nft"
BYPASSED_PORT = 5000
WITHHELD = b"held"


class WiredSite(Site):
    def __init__(self, gateways, orphan_rules=ORPHANS):
        require_programs("nft")
        super().__init__(gateways)
        self.wire_server()
        for gateway in self.gateways:
            gateway.run(["nft", "-f", str(orphan_rules)])

    def start_proxy(self, index):
        """Call wait_ready() on it."""
        proxy = start_gateway(self, index, "--bypass", f":{BYPASSED_PORT}")
        self.callback(lambda: print(proxy.log))
        return proxy

    def route_through(self, outward, back=None):
        for router, to, on, gateway in (
            (self.inner, SERVERS, LAN, outward),
            (self.outer, CLIENTS, WAN, outward if back is None else back),
        ):
            via = {version: on.address(gateway_host(gateway), version) for version in VERSIONS}
            router.ip(*(f"route replace {to.cidr(0, v)} via {via[v]}" for v in VERSIONS))

    def lose(self, index, successor):
        self.set_plugged(index, False)
        self.route_through(successor)

    @contextmanager
    def withholding(self, uploads=(), downloads=()):
        """Makes the proxy hold bytes that it has acknowledged, from clients and from servers."""
        with ExitStack() as stack:
            for sender, host, flows in ((0, self.server, uploads), (1, self.client, downloads)):
                if ports := ", ".join(str(ends[sender].getsockname()[1]) for ends in flows):
                    match = f"tcp sport {{ {ports} }} tcp flags & rst == 0"
                    stack.enter_context(dropping(host, "input", match))
                for ends in flows:
                    ends[sender].send(WITHHELD)
                    wait_for_acknowledgement(ends[sender])
            yield

    def connect(self, version=4, port=0, timeout_s=20):
        """Returns the client's socket and the server's."""
        address = SERVERS.address(2, version)
        with self.server.socket(family_of(address)) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, port))
            listener.listen()
            listener.settimeout(20)
            client = self.enter_context(self.client.socket(family_of(address)))
            client.settimeout(timeout_s)
            client.connect(listener.getsockname())
            server = self.enter_context(listener.accept()[0])
        client.settimeout(20)
        server.settimeout(20)
        return client, server

    def seconds_until_connected(self, **options):
        began_s = time.monotonic()

        def connects():
            try:
                return self.connect(timeout_s=0.25, **options)
            except OSError:
                return None

        wait_until(connects, 30, "a new connection")
        return time.monotonic() - began_s


def wait_for_acknowledgement(sock):
    wait_until(lambda: fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)) == bytes(4))


def settle(ends):
    """Exchanges data, and leaves nothing in flight, not even an acknowledgement."""
    converse(*ends)
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
    for end in ends:
        wait_for_acknowledgement(end)


@contextmanager
def dropping(host, hook, match):
    rules = f"chain c {{ type filter hook {hook} priority 0; {match} drop; }}"
    load(host, f"table inet dropping_{hook} {{ {rules}; }}")
    try:
        yield
    finally:
        host.run(f"nft delete table inet dropping_{hook}")


def assert_reset(*socks):
    """Neither a hang nor a clean end of stream."""
    for sock in socks:
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
