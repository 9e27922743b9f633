"""A site with several gateways on plain veths, and connections through it."""

import socket
import time
from pathlib import Path

import pytest

from support import require_programs, wait_until
from support.capture import family_of
from warpbench.fleet.ecmp import start_gateway
from warpbench.fleet.site import SERVERS, Site

DEPLOY = Path(__file__).parents[2] / "deploy"
ORPHANS = DEPLOY / "nftables" / "orphans.nft"
BYPASSED_PORT = 5000


class WiredSite(Site):
    def __init__(self, gateways):
        require_programs("nft")
        super().__init__(gateways)
        self.wire_server()
        for gateway in self.gateways:
            gateway.run(["nft", "-f", str(ORPHANS)])

    def start_proxy(self, index):
        """Call wait_ready() on it."""
        proxy = start_gateway(self, index, "--bypass", f":{BYPASSED_PORT}")
        self.callback(lambda: print(proxy.log))
        return proxy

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


def assert_reset(*socks):
    """Neither a hang nor a clean end of stream."""
    for sock in socks:
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
