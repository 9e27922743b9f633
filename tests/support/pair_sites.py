"""Real gateways: client -- site -- provider -- hub -- far_host."""

import itertools
import os
import socket
import struct
import time
from contextlib import ExitStack, suppress

from support import wait_until
from support.capture import (
    SERVER,
    Network,
    chain,
    family_of,
    join,
    load,
    make_router,
    route_by_default,
    run_in,
)
from warpbench.namespaces import Namespace
from warpbench.proxy_process import ProxyProcess

PROVIDER, HUB = {4: "10.3.0.1", 6: "fd00:3::1"}, {4: "10.3.0.2", 6: "fd00:3::2"}
HUB_LAN, FAR_HOST = {4: "10.4.0.1", 6: "fd00:4::1"}, {4: "10.4.0.2", 6: "fd00:4::2"}
#: Of the flows and of the side channel, both ways.
LOSS = "meta l4proto 17 numgen inc mod 31 == 30 drop"
UDP_SEGMENT = 103
_PORTS = itertools.count(7000)


class Sites(Network):
    def __init__(self, directory):
        self.lasting = ExitStack()
        super().__init__(lambda: self.lasting.enter_context(Namespace()), None)
        self.provider, self.directory = self.server, directory
        self.hub, self.far_host = (self.lasting.enter_context(Namespace()) for _ in range(2))
        for router in (self.provider, self.hub):
            make_router(router)
        join(self.provider, PROVIDER, self.hub, HUB, ("eth1", "wan0"))
        join(self.hub, HUB_LAN, self.far_host, FAR_HOST, ("lan0", "eth0"))
        for host, router in (self.site, SERVER), (self.hub, PROVIDER), (self.far_host, HUB_LAN):
            route_by_default(host, router)
        self.provider.ip(
            f"route add 10.4.0.0/24 via {HUB[4]}", f"route add fd00:4::/64 via {HUB[6]}"
        )
        for name in ("ship", "office"):
            assert run_in(self.hub, "keygen", directory / name, "--name", name).returncode == 0
        self.keep_keys("office", "ship")

    def keep_keys(self, *names):
        texts = ((self.directory / name).read_text() for name in names)
        (self.directory / "hub").write_text("".join(texts))

    def gateway(self, host, partner, key, *more):
        flags = ["--pair", partner, "--pair-key-file", str(self.directory / key)]
        flags += ["--gateway", "lan0", "--drain-timeout", "0", *more]
        return self.lasting.enter_context(ProxyProcess(host, flags))

    def pair(self):
        self.hub_proxy = self.gateway(self.hub, "any", "hub")
        self.site_proxy = self.gateway(self.site, HUB[4], "ship")
        for proxy in (self.hub_proxy, self.site_proxy):
            proxy.wait_ready()
        wait_until(lambda: len(self.reports()) == 2, 20, "a session for each IP version")

    def upgrade(self, end):
        """Starts a process that takes over from that end's. Returns the old one."""
        old = getattr(self, f"{end}_proxy")
        settings = (self.hub, "any", "hub") if end == "hub" else (self.site, HUB[4], "ship")
        setattr(self, f"{end}_proxy", self.gateway(*settings, "--take-over", str(old.process.pid)))
        return old

    def reports(self):
        reports = self.hub_proxy.get_json("/api/v1/packets")["reports"]
        return [row for row in reports if row["kind"] == "pair" and row["diagnosis"] != "silent"]

    def impair(self, *rules):
        load(self.provider, "table inet site {}\ndelete table inet site")
        chain(self.provider, "forward", *rules)


class Flow:
    def __init__(self, sites, version=4, target=None, port=None):
        self.port, family = port or next(_PORTS), family_of(FAR_HOST[version])
        self.near, self.far = (
            sites.enter_context(host.socket(family, socket.SOCK_DGRAM))
            for host in (sites.client, sites.far_host)
        )
        for sock in (self.near, self.far):
            sock.setsockopt(socket.SOL_SOCKET, 33, 4 << 20)  # SO_RCVBUFFORCE
            sock.setblocking(False)
        self.far.bind(("", self.port))
        self.near.connect((target or FAR_HOST[version], self.port))
        self._numbers, self.sources = itertools.count(), []

    def losses(self, count=100, size=1200, is_answer=False, segments=1, meanwhile=None):
        """A few more follow, since a flow's last packets are repaired only once."""
        sender, sent = self.far if is_answer else self.near, []
        for turn in range(count // segments + 10):
            if meanwhile and turn == count // 2:
                meanwhile()
            batch = [struct.pack("!Q", next(self._numbers)) + os.urandom(size - 8)]
            batch += [os.urandom(size) for _ in range(segments - 1)]
            merging = [(socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", size))] * (segments > 1)
            with suppress(OSError):
                sender.sendmsg(batch, merging, 0, *self.sources[-1:] * is_answer)
            sent += batch
            time.sleep(0.001)
        return len(set(sent[:count]) - set(self.received(is_answer)))

    def received(self, is_answer=False):
        receiver, received = self.near if is_answer else self.far, []
        time.sleep(0.1)
        with suppress(OSError):
            while True:
                data, source = receiver.recvfrom(5000)
                received.append(data)
                self.sources += [source] * (not is_answer)
        assert len(set(received)) == len(received), "a packet came twice"
        return received

    def wait_for_repair(self, **options):
        wait_until(lambda: self.losses(**options) == 0, 20, "repair")
