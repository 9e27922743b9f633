"""Beside the operator's firewall, NAT and routing, which keep their say."""

import errno
import select

import pytest

from support.capture import (
    CLIENT,
    SERVER,
    SITE_WAN,
    VERSIONS,
    converse,
    everywhere,
    join,
    load,
    outcomes,
)

STATEFUL = "ct state invalid counter drop; ct state established,related accept"
NEIGHBOURS = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"
# As late as an operator might put it, to show that ours come later still.
FIREWALL = f"""table inet firewall {{
    chain input {{ type filter hook input priority 5000; policy drop;
        {NEIGHBOURS}; {STATEFUL}; iif lo accept; tcp dport 80 accept; }}
    chain forward {{ type filter hook forward priority 5000; policy drop;
        {STATEFUL}; iifname lan0 tcp dport 80 accept; }}
    chain output {{ type filter hook output priority 5000; policy drop;
        {NEIGHBOURS}; {STATEFUL}; oif lo accept; tcp dport 80 accept; }}
    chain reverse_path {{ type filter hook prerouting priority 10;
        {NEIGHBOURS}; fib saddr . mark . iif oif missing drop; }}
}}"""


def nat(rule, hook="postrouting"):
    priority = "srcnat" if hook == "postrouting" else -100
    chain = f"chain {hook} {{ type nat hook {hook} priority {priority}; {rule}; }}"
    return f"table inet nat {{ {chain}; }}"


def assert_blocked(network, listeners, namespace):
    clients = []
    for listener in listeners:
        address = listener.getsockname()[:2]
        clients.append(network.socket(namespace, address[0]))
        clients[-1].setblocking(False)
        assert clients[-1].connect_ex(address) == errno.EINPROGRESS
    assert select.select(listeners, clients, [], 0.3) == ([], [], [])
    for client in clients:
        client.close()


@everywhere
def test_a_strict_stateful_firewall_keeps_its_say(network, place):
    host = network.host_of(place)
    load(host, FIREWALL)
    host.sysctl({"net.ipv4.conf.all.rp_filter": 1, "net.ipv4.conf.all.src_valid_mark": 1})
    proxy = network.start(place)
    for version in VERSIONS:
        client, server = network.connect(network.listen(SERVER[version], 80))
        converse(client, server)
        client.close()
        assert server.recv(1) == b""
        server.close()
    assert_blocked(network, [network.listen(SERVER[v], 81) for v in VERSIONS], network.client)
    if place == "gateway":
        inside = [network.listen(CLIENT[v], 80, network.client) for v in VERSIONS]
        assert_blocked(network, inside, network.server)
    assert outcomes(proxy) == {"captured": 2}
    assert host.run("nft list table inet firewall").count("invalid counter packets 0 ") == 3


@pytest.mark.parametrize(
    ("place", "match"), [("gateway", "iifname lan0"), ("outbound", "tcp sport 40000")]
)
def test_a_postrouting_filter_sees_the_clients_own_syn(network, place, match):
    """Ours has no incoming interface, or another port, so the filter would let it through."""
    rule = f"type filter hook postrouting priority 0; {match} drop"
    load(network.host_of(place), f"table inet firewall {{ chain c {{ {rule}; }}; }}")
    proxy = network.start(place)
    listener, client = network.listen(), network.socket(network.client, SERVER[4])
    client.bind((CLIENT[4], 40000))
    client.setblocking(False)
    client.connect_ex(listener.getsockname())
    assert select.select([listener], [client], [], 0.3) == ([], [], [])
    assert outcomes(proxy) == {}


@pytest.mark.parametrize("rule", ["oifname wan0 masquerade", "tcp dport 80 masquerade random"])
def test_masquerade(network, rule):
    load(network.site, FIREWALL)
    load(network.site, nat(rule))
    network.server.ip("route del default", f"route del default via {SITE_WAN[6]}")
    proxy = network.start("gateway")
    for version in VERSIONS:
        address = (SERVER[version], 80)
        assert network.socket(network.client, address[0]).connect_ex(address) == errno.ECONNREFUSED
        client, server = network.connect(network.listen(*address))
        converse(client, server)
        assert server.getpeername()[0] == SITE_WAN[version]
    assert outcomes(proxy) == {"captured": 2, "refused": 2}


def test_a_masquerade_that_misses_our_syn_is_survived(network):
    load(network.site, nat("iifname lan0 masquerade"))
    network.server.ip("route del default")
    proxy = network.start("gateway")
    listener = network.listen()
    for _ in range(2):
        converse(*network.connect(listener))
    assert outcomes(proxy) == {"no_answer": 1}


@pytest.mark.parametrize(("place", "hook"), [("gateway", "input"), ("outbound", "output")])
def test_a_firewall_that_drops_our_packets_on_lo_is_survived(network, place, hook):
    interface = "iif" if hook == "input" else "oif"
    rule = f"type filter hook {hook} priority 0; {interface} lo ip daddr {SERVER[4]} drop"
    load(network.host_of(place), f"table inet firewall {{ chain c {{ {rule}; }}; }}")
    proxy = network.start(place)
    listener = network.listen()
    for _ in range(2):
        converse(*network.connect(listener))
    assert outcomes(proxy) == {"firewalled": 1}


@pytest.mark.parametrize("match", ["iifname lan0", "iifname lan0 tcp flags == ack"])
def test_an_input_chain_that_drops_the_clients_ack_is_survived(network, match):
    rule = f"type filter hook input priority 0; meta l4proto tcp {match} drop"
    load(network.site, f"table inet firewall {{ chain c {{ {rule}; }}; }}")
    proxy = network.start("gateway")
    for version in VERSIONS:
        listener = network.listen(SERVER[version])
        for _ in range(2):
            converse(*reversed(network.connect(listener)))
    assert outcomes(proxy) == {"firewalled": 2}
    assert "the input chain drops the client's packets" in proxy.log


def test_port_forwards_go_direct_and_output_nat_spares_our_syn(network):
    load(network.site, nat(f"tcp dport 8080 dnat ip to {CLIENT[4]}:80", "prerouting"))
    load(network.site, nat("tcp dport 81 redirect to :9", "output"))
    proxy = network.start("gateway")
    listener = network.listen(CLIENT[4], 80, network.client)
    outside = network.socket(network.server, SITE_WAN[4])
    outside.connect((SITE_WAN[4], 8080))
    with listener.accept()[0] as server:
        converse(outside, server)
    assert outcomes(proxy) == {}
    assert network.is_captured(proxy, network.listen(port=81))


def test_our_syn_never_leaves_around_a_vpn(network):
    """The LAN's traffic is routed by its incoming interface, which ours does not have."""
    ends = ({4: "10.3.0.1", 6: "fd00:3::1"}, {4: "10.3.0.2", 6: "fd00:3::2"})
    join(network.site, ends[0], network.server, ends[1], ("vpn0", "vpn0"))
    network.site.ip("rule add iif lan0 lookup 7", "route add default via 10.3.0.2 table 7")
    network.server.ip("route add 10.1.0.0/24 via 10.3.0.1")
    network.site.sysctl({f"net.ipv4.conf.{name}.rp_filter": 0 for name in ("all", "vpn0")})
    leaks = "type filter hook prerouting priority 0; iifname eth0 meta l4proto tcp counter"
    load(network.server, f"table inet watch {{ chain c {{ {leaks}; }}; }}")
    proxy = network.start("gateway")
    for _ in range(2):
        converse(*network.connect(network.listen()))
    assert outcomes(proxy) == {"other_route": 1}
    assert "counter packets 0 " in network.server.run("nft list table inet watch")


def test_our_syn_never_skips_a_next_hop(network):
    """Such as a filtering appliance on the same wire."""
    network.server.ip("address add 10.2.0.9/24 dev eth0")
    network.site.ip("rule add iif lan0 lookup 7", "route add default via 10.2.0.9 table 7")
    proxy = network.start("gateway")
    converse(*network.connect(network.listen()))
    assert outcomes(proxy) == {"other_route": 1}


def test_reloading_the_firewall_leaves_our_table(network):
    proxy = network.start("gateway")
    listener = network.listen(port=80)
    flow = network.connect(listener)
    load(network.site, f"flush ruleset\n{FIREWALL}")
    converse(*flow)
    assert network.is_captured(proxy, listener)
