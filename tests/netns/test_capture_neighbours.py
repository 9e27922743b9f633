"""Beside other software's rules, marks and routes, and through the loss of conntrack's state.

These share a proxy for each place, and each uses a server port of its own.
"""

import itertools
import select
import socket
import time

import pytest

from support import require_programs, wait_until
from support.capture import (
    CLIENT,
    SERVER,
    SITE_WAN,
    captured,
    chain,
    converse,
    counted,
    everywhere,
    outcomes,
    send_bulk,
    wait_for_quiet,
)

ESTABLISHED = "ct state established,related accept"
NEIGHBOURS = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"
at_a_gateway = pytest.mark.parametrize("place", ["gateway"])
_PORTS = itertools.count(7000)


def listen(network, host=SERVER[4]):
    return network.listen(host, next(_PORTS))


def connect_promptly(network, listener):
    """Leaves room for the client's own resend, on a busy machine."""
    started_s = time.monotonic()
    pair = network.connect(listener)
    assert time.monotonic() - started_s < 2.9
    converse(*pair)
    return pair


@pytest.mark.parametrize(("place", "is_proven"), [("outbound", False), ("outbound", True)])
def test_a_rule_against_spoofing_sends_connections_direct(shared, is_proven):
    """Unless an earlier success has spared the rehearsal, the server hears of nothing else."""
    network, proxy = shared
    listener = listen(network)
    if is_proven:
        assert network.is_captured(proxy, listener)
    rule = f"iifname != eth0 tcp sport {listener.getsockname()[1]} fib saddr type != local drop"
    chain(network.client, "prerouting", rule, priority=-300)
    client = network.socket(network.client, SERVER[4])
    client.connect(listener.getsockname())
    if is_proven:
        with listener.accept()[0] as ours, pytest.raises(ConnectionResetError):
            ours.recv(1)
    with listener.accept()[0] as server:
        converse(client, server)
    connect_promptly(network, listener)
    assert outcomes(proxy)["firewalled"] == 1
    assert "rule against spoofing" in proxy.log


@everywhere
def test_rules_that_overwrite_every_mark_change_nothing(shared, place):
    network, proxy = shared
    host = network.host_of(place)
    chain(host, "output", "meta mark set ct mark", priority=-150, kind="route")
    chain(host, "prerouting", "meta mark set ct mark", priority=-150)
    for address in SERVER.values():
        connect_promptly(network, listen(network, address))
    assert outcomes(proxy) == {"captured": 2}


@at_a_gateway
def test_a_mark_in_our_bits_keeps_its_force(shared):
    """As Tailscale's does, which selects its masquerade."""
    network, proxy = shared
    chain(network.site, "forward", "iifname lan0 meta mark set meta mark | 0x40000")
    masquerade = "meta mark & 0xff0000 == 0x40000 masquerade"
    chain(network.site, "postrouting", masquerade, priority=100, kind="nat")
    _, server = connect_promptly(network, listen(network))
    assert server.getpeername()[0] == SITE_WAN[4]
    assert outcomes(proxy) == {}


@at_a_gateway
def test_another_transparent_proxy_keeps_its_connections(shared):
    network, proxy = shared
    site, other = network.site, network.socket(network.site, SERVER[4])
    other.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    other.bind(("0.0.0.0", 3129))
    other.listen()
    chain(
        site,
        "prerouting",
        "meta l4proto tcp socket transparent 1 meta mark set 0x100 accept",
        "tcp dport 80 tproxy ip to :3129 meta mark set 0x100",
        priority=-150,
    )
    chain(site, "input", 'tcp dport 80 ct zone != 0 counter comment "taken"')
    site.ip("rule add pref 200 fwmark 0x100 lookup 9", "route add local default dev lo table 9")
    network.callback(site.ip, "rule del pref 200")
    client = network.socket(network.client, SERVER[4])
    client.connect((SERVER[4], 80))
    with other.accept()[0] as theirs:
        converse(client, theirs)
    assert counted(site) == {"taken": 0}
    assert network.is_captured(proxy, listen(network))


@everywhere
def test_flows_outlive_a_flush_of_conntrack(shared, place):
    require_programs("conntrack")
    network, proxy = shared
    host = network.host_of(place)
    opening = "tcp flags syn accept" if place == "inbound" else ""
    chain(host, "input", NEIGHBOURS, "iif lo accept", ESTABLISHED, opening, "drop")
    chain(host, "forward", "iifname lan0 accept", ESTABLISHED, "drop")
    pairs = [network.connect(listen(network, address)) for address in SERVER.values()]
    for client, server in pairs:
        (server if place == "inbound" else client).sendall(b"1")
        assert (client if place == "inbound" else server).recv(1) == b"1"
        wait_for_quiet(network, server.getsockname()[1])
    host.run("conntrack -F")
    for pair in pairs:
        # The end that the firewall trusts speaks first, as it would have to directly.
        converse(*(reversed(pair) if place == "inbound" else pair))
    assert captured(proxy) == 2


@pytest.mark.parametrize("place", ["outbound", "inbound"])
def test_an_answer_may_come_after_conntrack_has_forgotten_a_half_closed_flow(shared, place):
    require_programs("conntrack")
    network, proxy = shared
    client, server = network.connect(listen(network))
    client.shutdown(socket.SHUT_WR)
    assert server.recv(1) == b""
    network.host_of(place).run("conntrack -F")
    send_bulk(server, client)
    assert captured(proxy) == 1


@at_a_gateway
def test_a_new_rule_and_a_flush_end_a_captured_flow_as_they_do_a_direct_one(shared):
    require_programs("conntrack")
    network, proxy = shared
    client, server = network.connect(listen(network))
    wait_until(lambda: captured(proxy))
    chain(network.site, "forward", ESTABLISHED, 'counter drop comment "refused"')
    network.site.run("conntrack -F")
    client.sendall(b"secret")
    wait_until(lambda: counted(network.site)["refused"] >= 2)
    assert select.select([server], [], [], 0)[0] == []


@at_a_gateway
def test_a_limit_in_the_forward_chain_sends_what_it_covers_direct(shared):
    network, proxy = shared
    chain(network.site, "forward", f"ip saddr {CLIENT[4]} limit rate over 99 mbytes/second drop")
    listeners = {version: listen(network, address) for version, address in SERVER.items()}
    wait_until(lambda: not network.is_captured(proxy, listeners[4]), 40)
    assert "must see each packet" in proxy.log
    assert network.is_captured(proxy, listeners[6])
    network.site.run("nft flush ruleset")
    wait_until(lambda: network.is_captured(proxy, listeners[4]), 40)


def test_a_bridge_switches_its_own_and_a_burst_outgrows_somaxconn(network, new_namespace):
    site, neighbour = network.site, new_namespace()
    site.sysctl({"net.core.somaxconn": 8})
    site.ip(
        "link set lan0 down",
        "link set lan0 name port0",
        "address flush dev port0",
        "link add lan0 type bridge",
        f"link add port1 type veth peer name eth0 netns {neighbour.path}",
        *(f"link set {port} master lan0 up" for port in ("port0", "port1")),
        "address add 10.1.0.1/24 dev lan0",
        "link set lan0 up",
    )
    neighbour.ip("address add 10.1.0.3/24 dev eth0", "link set eth0 up")
    for host in (site, neighbour, network.client):
        host.wait_for_devices()
    proxy = network.start("gateway")
    connect_promptly(network, network.listen("10.1.0.3", namespace=neighbour))
    assert outcomes(proxy) == {}

    listener = network.listen()
    assert network.is_captured(proxy, listener)
    clients = [network.socket(network.client, SERVER[4]) for _ in range(100)]
    for client in clients:
        client.setblocking(False)
        client.connect_ex(listener.getsockname())
    for _ in clients:
        network.enter_context(listener.accept()[0]).sendall(b"!")
    for client in clients:
        client.settimeout(10)
        assert client.recv(1) == b"!"
