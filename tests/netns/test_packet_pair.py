"""Real gateways: client -- site -- provider -- hub -- far_host."""

import itertools
import json
import os
import signal
import socket
import struct
import time
from contextlib import ExitStack, suppress

import pytest

from support import require_programs, wait_until
from support.capture import (
    SERVER,
    SITE_WAN,
    VERSIONS,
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
from warpbench.topologies.sites import events

PROVIDER, HUB = {4: "10.3.0.1", 6: "fd00:3::1"}, {4: "10.3.0.2", 6: "fd00:3::2"}
HUB_LAN, FAR_HOST = {4: "10.4.0.1", 6: "fd00:4::1"}, {4: "10.4.0.2", 6: "fd00:4::2"}
PUBLIC, OTHER_PUBLIC = "10.9.0.1", "10.9.0.2"
#: Of the flows and of the side channel, both ways.
LOSS = "meta l4proto 17 numgen inc mod 31 == 30 drop"
UDP_SEGMENT, IP_MTU_DISCOVER = 103, 10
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

    def gateway(self, host, partner, key):
        flags = ["--pair", partner, "--pair-key-file", str(self.directory / key)]
        flags += ["--gateway", "lan0", "--drain-timeout", "0"]
        return self.lasting.enter_context(ProxyProcess(host, flags))

    def pair(self):
        self.hub_proxy = self.gateway(self.hub, "any", "hub")
        self.site_proxy = self.gateway(self.site, HUB[4], "ship")
        for proxy in (self.hub_proxy, self.site_proxy):
            proxy.wait_ready()
        wait_until(lambda: len(self.reports()) == 2, 20, "a session for each IP version")

    def reports(self):
        reports = self.hub_proxy.get_json("/api/v1/packets")["reports"]
        return [row for row in reports if row["kind"] == "pair" and row["diagnosis"] != "silent"]

    def impair(self, *rules):
        load(self.provider, "table inet site {}\ndelete table inet site")
        chain(self.provider, "forward", *rules)


class Flow:
    def __init__(self, sites, version=4, target=None):
        self.port, family = next(_PORTS), family_of(FAR_HOST[version])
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
        sender, receiver = (self.far, self.near) if is_answer else (self.near, self.far)
        sent, received = [], []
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
        time.sleep(0.1)
        with suppress(OSError):
            while True:
                data, source = receiver.recvfrom(5000)
                received.append(data)
                self.sources += [source] * (not is_answer)
        assert len(set(received)) == len(received), "a packet came twice"
        return len(set(sent[:count]) - set(received))

    def wait_for_repair(self, **options):
        wait_until(lambda: self.losses(**options) == 0, 20, "repair")


@pytest.fixture(scope="module")
def _paired(own_namespace, tmp_path_factory):
    require_programs("nft", "conntrack")
    sites = Sites(tmp_path_factory.mktemp("keys"))
    with sites.lasting:
        # The site is behind two NATs for IPv4, of which the carrier's rewrites every port.
        chain(sites.site, "postrouting", "meta nfproto ipv4 oif wan0 masquerade", kind="nat")
        load(sites.provider, carrier_nat(PUBLIC))
        sites.provider.ip(f"route add fd00:1::/64 via {SITE_WAN[6]}")
        sites.pair()
        yield sites


@pytest.fixture
def sites(_paired):
    _paired.impair(LOSS)
    with _paired:
        yield _paired
    print(_paired.site_proxy.log, _paired.hub_proxy.log)


def carrier_nat(address):
    return f"""table ip carrier {{}}\ndelete table ip carrier
    table ip carrier {{ chain out {{ type nat hook postrouting priority 100;
        oif eth1 snat to {address} fully-random; }}; }}"""


def finding(host, check):
    findings = json.loads(run_in(host, "doctor", "--json").stdout)["findings"]
    return " ".join(f"{row['detail']} {row['fix']}" for row in findings if row["check"] == check)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_flow_is_repaired_both_ways_through_the_nats(sites, version):
    flow, before = Flow(sites, version), events(sites.hub_proxy, "pair")["repaired"]
    flow.wait_for_repair()
    flow.wait_for_repair(is_answer=True)
    assert events(sites.hub_proxy, "pair")["repaired"] > before
    assert {source[0] for source in flow.sources} == {PUBLIC if version == 4 else "fd00:1::2"}
    assert len(set(flow.sources)) == 1
    assert any("with ship" in row["finding"] for row in sites.reports())


def test_datagrams_that_were_sent_merged_are_repaired(sites):
    Flow(sites).wait_for_repair(count=200, segments=4)


@pytest.mark.slow
def test_a_flow_from_another_public_address_than_its_gateways_is_repaired(sites):
    flow = Flow(sites)
    rule = f"udp dport {flow.port} snat ip to 10.9.0.77"
    chain(sites.provider, "postrouting", rule, priority=50, kind="nat")
    flow.wait_for_repair()
    flow.wait_for_repair(is_answer=True)
    assert {source[0] for source in flow.sources} == {"10.9.0.77"}


@pytest.mark.slow
def test_a_repair_meets_the_hubs_own_nat_and_firewall(sites):
    flow = Flow(sites, target=HUB[4])
    rule = f"udp dport {flow.port} dnat ip to {FAR_HOST[4]}"
    chain(sites.hub, "prerouting", rule, priority=-100, kind="nat")
    flow.wait_for_repair()
    chain(sites.hub, "forward", f"iif wan0 udp dport {flow.port} drop")
    before = events(sites.hub_proxy, "pair")["repaired"]
    assert flow.losses() == 100
    assert events(sites.hub_proxy, "pair")["repaired"] > before


@pytest.mark.slow
def test_a_firewall_between_the_gateways_keeps_its_force(sites):
    running, new = Flow(sites), Flow(sites)
    running.wait_for_repair()
    sites.impair(f"udp dport {{ {running.port}, {new.port} }} drop", LOSS)
    assert running.losses() >= 99
    assert new.losses() == 100


@pytest.mark.slow
def test_a_narrow_path_is_repaired_and_its_limit_is_not_hidden(sites):
    flow = Flow(sites)
    flow.near.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, 3)  # To probe.
    sites.impair("meta length > 700 drop", LOSS)
    flow.wait_for_repair(size=672)
    assert flow.losses(count=2, size=673) == 2


@pytest.mark.parametrize("version", VERSIONS)
def test_fragments_pass(sites, version):
    flow = Flow(sites, version)
    flow.wait_for_repair()
    sites.impair()
    assert flow.losses(count=30, size=4000) == flow.losses(30, 4000, is_answer=True) == 0


@pytest.mark.slow
def test_junk_and_a_new_address_do_not_end_the_session(sites):
    with sites.provider.socket(kind=socket.SOCK_DGRAM) as stranger:
        for size in itertools.islice(itertools.cycle([1, 61, 200]), 30_000):
            stranger.sendto(b"\x28" + os.urandom(size - 1), (HUB[4], 9471))
    assert events(sites.hub_proxy, "pair")["forged"] < 1000
    for address in (OTHER_PUBLIC, PUBLIC):
        load(sites.provider, carrier_nat(address))
        sites.provider.run("conntrack -F")
        wait_until(lambda a=address: a in {row["peer"] for row in sites.reports()})
        Flow(sites).wait_for_repair()
    assert sites.hub_proxy.get_json("/api/v1/packets")["state"] == "active"


@pytest.mark.slow
def test_packets_that_a_firewalls_reload_drops_are_counted(sites):
    flow = Flow(sites)
    flow.wait_for_repair()
    sites.impair()

    def reload_firewall():
        sites.hub_proxy.process.send_signal(signal.SIGSTOP)
        os.waitpid(sites.hub_proxy.process.pid, os.WUNTRACED)  # Until every thread has stopped.
        for _ in range(5):
            flow.near.send(bytes(100))
        chain(sites.hub, "input")
        load(sites.hub, "delete table inet site")
        sites.hub_proxy.process.send_signal(signal.SIGCONT)

    reload_firewall()
    wait_until(lambda: events(sites.hub_proxy, "pair")["flushed"] >= 5)
    assert "netfilter hook" in finding(sites.hub, "pair")


@pytest.mark.slow
def test_a_reload_revokes_a_key_and_a_dead_hub_loses_nothing(sites):
    """The last test here, since it ends the hub."""
    sites.impair()
    sites.keep_keys("office")
    sites.hub_proxy.process.send_signal(signal.SIGHUP)
    wait_until(lambda: not sites.reports() and "fail authentication" in sites.site_proxy.log)
    assert "same key" in finding(sites.site, "pair")
    assert sites.site_proxy.log.count("fail authentication") == 1
    assert (sites.directory / "ship").stat().st_mode & 0o777 == 0o600

    sites.keep_keys("ship")
    sites.hub_proxy.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(sites.reports()) == 2, 20)
    flow = Flow(sites)
    assert flow.losses() == 0
    assert flow.losses(count=400, meanwhile=sites.hub_proxy.process.kill) == 0
    assert flow.losses(count=400, is_answer=True, meanwhile=sites.site_proxy.process.kill) == 0


@pytest.mark.parametrize(
    ("partner", "cause"), [(SITE_WAN[4], "this gateway itself"), ("hub.invalid", "not resolve")]
)
@pytest.mark.slow
def test_a_wrong_partner_is_named(network, tmp_path, partner, cause):
    (key := tmp_path / "key").write_text("0" * 64)
    proxy = network.start("gateway", "--pair", partner, "--pair-key-file", key)
    wait_until(lambda: cause in proxy.log, 30)
    assert "paired with" not in proxy.log
