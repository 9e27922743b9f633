"""deploy/nftables/orphans.nft: when a gateway is lost, only connections with a gap are reset.

A verdict takes seconds of retransmissions, so a test moves all of its connections at once.
"""

import os
import socket
import time
from contextlib import suppress

import pytest

from support import require_root, wait_until
from support.capture import converse, receive
from support.fleet import BYPASSED_PORT, WiredSite, assert_reset, dropping, settle
from warpbench.topologies.ecmp import captured_flows
from warpbench.topologies.fleet import VERSIONS

pytestmark = pytest.mark.slow

#: Longer than a verdict takes on an end that sends a keepalive each second.
VERDICT_S = 4.5


@pytest.fixture(scope="module")
def _site(own_namespace):
    require_root()
    with WiredSite(2) as site:
        site.proxy = site.start_proxy(0)
        site.proxy.wait_ready()
        yield site


@pytest.fixture
def site(_site):
    """Traffic starts on the first gateway. The second has the rules and no proxy."""
    _site.set_plugged(0, True)
    _site.route_through(0)
    return _site


def settled(site, port=0, count=1):
    """This many for each IP version."""
    before = captured_flows(site.proxy)
    flows = [site.connect(version, port) for version in VERSIONS for _ in range(count)]
    for ends in flows:
        settle(ends)
    assert port == BYPASSED_PORT or captured_flows(site.proxy) == before + len(flows)
    return flows


def keep_alive(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        sock.setsockopt(socket.IPPROTO_TCP, option, 1)


def fill(sock):
    """Until the window is closed. Returns how many bytes that took."""
    total = 0
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    sock.settimeout(0.1)
    with suppress(TimeoutError):
        while True:
            total += sock.send(bytes(1 << 16))
    sock.settimeout(30)
    return total


def wait_for_reset(sock):
    """Without reading, which would open its window."""
    wait_until(lambda: sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\7", 40)
    with pytest.raises(ConnectionResetError):
        receive(sock, 1 << 30)


def test_any_sign_of_life_resets_both_ends_of_a_gap(site):
    signs = (
        lambda sender, _: sender.send(b"y"),
        lambda sender, _: sender.shutdown(socket.SHUT_WR),
        lambda sender, _: keep_alive(sender),
        lambda _, receiver: keep_alive(receiver),
    )
    cases = [(sign, settled(site), settled(site)) for sign in signs]
    uploads = [ends for _, flows, _ in cases for ends in flows]
    downloads = [ends for _, _, flows in cases for ends in flows]
    (stalled,) = settled(site)[:1]
    with site.withholding([*uploads, stalled], downloads):
        fill(stalled[0])
        site.lose(0, successor=1)
    for sign, up, down in cases:
        for ends in up + [ends[::-1] for ends in down]:
            sign(*ends)
    for ends in uploads + downloads:
        assert_reset(*ends)
    for end in stalled:
        wait_for_reset(end)


def test_connections_with_no_gap_go_on(site):
    """Many keepalives, since the rule that knows one depends on its number."""
    idle, talking, closing, sending = (
        settled(site, count=count) + settled(site, BYPASSED_PORT, count) for count in (8, 2, 1, 1)
    )
    stalled = {ends: fill(ends[0]) for ends in settled(site, BYPASSED_PORT)}
    site.set_plugged(0, False)
    message = os.urandom(1 << 18)
    sent = {end: end.send(message) for ends in sending for end in ends}
    site.route_through(1)
    for number, ends in enumerate(idle):
        keep_alive(ends[number % 2])
    for number, ends in enumerate(talking):
        converse(*(ends if number % 2 else reversed(ends)))
    for client, server in closing:
        client.shutdown(socket.SHUT_WR)
        assert server.recv(1) == b""
        server.sendall(b"answer")
        assert receive(client, 6) == b"answer"
    time.sleep(VERDICT_S)
    for ends in sending:
        for sender, receiver in (ends, reversed(ends)):
            assert receive(receiver, sent[sender]) == message[: sent[sender]]
    for (_, server), count in stalled.items():
        assert receive(server, count) == bytes(count)
    for ends in (*idle, *talking, *sending, *stalled):
        converse(*ends)


def test_the_sender_is_reset_when_a_firewall_drops_its_packets(site):
    at_server, at_gateway = settled(site)
    with (
        dropping(site.server, "input", f"tcp dport {at_server[1].getsockname()[1]}"),
        dropping(site.gateways[1], "forward", "meta nfproto ipv6 ct state new tcp flags != syn"),
    ):
        site.lose(0, successor=1)
        for client, _ in (at_server, at_gateway):
            client.send(b"x")
        assert_reset(at_server[0], at_gateway[0])


def test_a_direct_connection_may_cross_two_gateways(site):
    """The second gateway hears only one end, whose keepalives or answers are all alike."""
    flows = settled(site, BYPASSED_PORT, 2)
    site.route_through(0, back=1)
    flows += settled(site, BYPASSED_PORT, 2)
    for number, ends in enumerate(flows):
        keep_alive(ends[number % 2])
    time.sleep(VERDICT_S)
    for ends in flows:
        converse(*ends)
