"""A pair of real gateways, of which the site is behind two NATs."""

import itertools
import json
import os
import signal
import socket
import time

import pytest

from support import require_programs, wait_until
from support.capture import (
    CLIENT,
    SITE_WAN,
    VERSIONS,
    chain,
    load,
    run_in,
)
from support.pair_sites import FAR_HOST, HUB, LOSS, Flow, Sites
from warpbench.topologies.sites import events

PUBLIC, OTHER_PUBLIC = "10.9.0.1", "10.9.0.2"
IP_MTU_DISCOVER = 10
SIP_HELPER = """table ip sip { ct helper sip { type "sip" protocol udp; }
    chain c { type filter hook prerouting priority 0; udp dport 5060 ct helper set "sip"; }; }"""
SIP_REQUEST = b"OPTIONS sip:exchange SIP/2.0\r\nVia: SIP/2.0/UDP %s:%d\r\nCSeq: %d OPTIONS\r\n\r\n"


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
@pytest.mark.parametrize("has_helper", [False, True])
def test_sip_is_repaired_unless_the_sites_helper_rewrites_it(sites, has_helper):
    flow = Flow(sites, port=5060)
    if has_helper:
        load(sites.site, SIP_HELPER)
        sites.callback(load, sites.site, "delete table ip sip")

    def losses():
        """Only the sixth of every ten names the phone's address, and so is rewritten."""
        for number in range(200):
            host = CLIENT[4] if number % 10 == 5 else "10.8.8.8"
            flow.near.send(SIP_REQUEST % (host.encode(), flow.near.getsockname()[1], 1000 + number))
            time.sleep(0.001)
        received = flow.received()
        assert any(CLIENT[4].encode() in text for text in received) != has_helper
        return 200 - len(received)

    before = events(sites.site_proxy, "pair")["carried"]
    if has_helper:
        assert losses() > 0
        assert events(sites.site_proxy, "pair")["carried"] == before
    else:
        wait_until(lambda: losses() == 0, 20, "repair")


@pytest.mark.slow
@pytest.mark.parametrize("end", ["site", "hub"])
def test_an_upgrade_loses_no_packet_and_the_pair_is_made_again(sites, end):
    flow = Flow(sites)
    flow.wait_for_repair()
    # What is lost now is lost to the upgrade. The link still counts as lossy, so packets are held.
    sites.impair()
    old = sites.upgrade(end)
    while old.process.poll() is None:
        assert flow.losses() == flow.losses(is_answer=True) == 0
    assert old.process.returncode == 0
    wait_until(lambda: len(sites.reports()) == 2, 20, "a session for each IP version")
    sites.impair(LOSS)
    flow.wait_for_repair()
    flow.wait_for_repair(is_answer=True)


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
