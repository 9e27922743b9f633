"""deploy/nftables/orphans.nft: when routes move, split connections reset and direct ones go on."""

import os
import socket

import pytest

from support.capture import converse, receive
from support.fleet import BYPASSED_PORT, WiredSite, assert_reset
from warpbench.fleet.site import CLIENTS, LAN, SERVERS, VERSIONS, WAN, gateway_host

both_versions = pytest.mark.parametrize("version", VERSIONS)
either_end = pytest.mark.parametrize("speaker", [0, 1], ids=["client", "server"])


def route_through(site, outward, back=None):
    for router, to, on, gateway in (
        (site.inner, SERVERS, LAN, outward),
        (site.outer, CLIENTS, WAN, outward if back is None else back),
    ):
        host = gateway_host(gateway)
        router.ip(*(f"route replace {to.cidr(0, v)} via {on.address(host, v)}" for v in VERSIONS))


@pytest.fixture(scope="module")
def _site(own_namespace):
    with WiredSite(2) as site:
        site.start_proxy(0).wait_ready()
        yield site


@pytest.fixture
def site(_site):
    """Traffic starts on the first gateway. The second has the rules and no proxy."""
    route_through(_site, 0)
    return _site


@pytest.fixture
def firewall(site):
    def add(host, hook, rule):
        chain = f"chain c {{ type filter hook {hook} priority 0; {rule}; }}"
        host.run("nft -f -", stdin=f"table inet firewall {{ {chain}; }}")
        hosts.append(host)

    hosts = []
    yield add
    for host in hosts:
        host.run("nft delete table inet firewall")


def settled(site, version, port=0):
    """A connection with nothing in flight, not even an acknowledgement."""
    ends = site.connect(version, port)
    converse(*ends)
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
    return ends


@both_versions
@either_end
def test_one_packet_of_a_split_connection_resets_both_ends(site, version, speaker):
    ends = settled(site, version)
    route_through(site, 1)
    ends[speaker].send(b"x")
    assert_reset(*ends)


def test_a_close_does_not_arrive_as_a_clean_end_of_stream(site):
    client, server = settled(site, 4)
    route_through(site, 1)
    client.shutdown(socket.SHUT_WR)
    assert_reset(server, client)


@both_versions
@either_end
def test_a_direct_connection_goes_on(site, version, speaker):
    ends = settled(site, version, BYPASSED_PORT)
    route_through(site, 1)
    converse(ends[speaker], ends[1 - speaker])


def test_a_direct_connection_may_half_close_first(site):
    client, server = settled(site, 4, BYPASSED_PORT)
    route_through(site, 1)
    client.shutdown(socket.SHUT_WR)
    assert server.recv(1) == b""
    answer = os.urandom(20_000)
    server.sendall(answer)
    assert receive(client, len(answer)) == answer


@either_end
def test_a_direct_transfer_goes_on_after_losing_a_window(site, speaker):
    ends = settled(site, 4, BYPASSED_PORT)
    site.set_plugged(0, False)
    message = os.urandom(1 << 20)
    sent = ends[speaker].send(message)
    route_through(site, 1)
    site.set_plugged(0, True)
    assert receive(ends[1 - speaker], sent) == message[:sent]


@pytest.mark.parametrize("place", ["server", "gateway"])
def test_the_sender_is_reset_when_a_firewall_drops_its_packets(site, firewall, place):
    client, _ = settled(site, 4)
    if place == "server":
        firewall(site.server, "input", "meta l4proto tcp drop")
    else:
        firewall(site.gateways[1], "forward", "ct state new tcp flags != syn drop")
    route_through(site, 1)
    client.send(b"x")
    assert_reset(client)


def test_a_direct_connection_may_cross_two_gateways(site):
    route_through(site, 0, back=1)
    ends = site.connect(4, BYPASSED_PORT)
    for _ in range(10):
        converse(*ends)
