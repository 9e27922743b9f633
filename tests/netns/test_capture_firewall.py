"""Beside the operator's firewall, NAT and routing, which keep their say."""

import errno
import re
import select
import socket

import pytest

from support import require_programs, wait_until
from support.capture import (
    CLIENT,
    SERVER,
    SITE_WAN,
    VERSIONS,
    chain,
    converse,
    counted,
    everywhere,
    flow_count,
    join,
    load,
    outcomes,
    receive,
    send_bulk,
    wait_for_quiet,
)

STATEFUL = "ct state invalid counter drop; ct state established,related accept"
NEIGHBOURS = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"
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


@pytest.mark.parametrize("rule", ["iifname lan0 masquerade", "masquerade random"])
def test_masquerade(network, rule):
    load(network.site, FIREWALL)
    load(network.site, nat(f"ip daddr != 127.0.0.1 {rule}; meta nfproto ipv6 {rule}"))
    network.server.ip("route del default", f"route del default via {SITE_WAN[6]}")
    proxy = network.start("gateway")
    for version in VERSIONS:
        address = (SERVER[version], 80)
        assert network.socket(network.client, address[0]).connect_ex(address) == errno.ECONNREFUSED
        client, server = network.connect(network.listen(*address))
        converse(client, server)
        assert server.getpeername()[0] == SITE_WAN[version]
    assert outcomes(proxy) == {"captured": 2}


@pytest.mark.parametrize("place", ["gateway"])
def test_a_port_forward_is_captured(shared):
    network, proxy = shared
    load(network.site, nat(f"iifname wan0 tcp dport 8080 dnat ip to {CLIENT[4]}:80", "prerouting"))
    listener = network.listen(CLIENT[4], 80, network.client)
    outside = network.socket(network.server, SITE_WAN[4])
    outside.connect((SITE_WAN[4], 8080))
    with listener.accept()[0] as server:
        converse(outside, server)
        assert server.getpeername() == outside.getsockname()
    assert outcomes(proxy) == {"captured": 1}


@pytest.mark.parametrize("place", ["gateway"])
def test_the_forward_chain_counts_every_byte_and_its_ban_stops_a_live_flow(shared):
    network, proxy = shared
    client, server = network.flow(network.listen())
    chain(network.site, "forward", "iifname lan0 meta l4proto tcp counter")
    send_bulk(client, server)
    listing = network.site.run("nft list table inet site")
    assert 1 << 20 < int(re.search(r"bytes (\d+)", listing)[1]) < 1.5 * (1 << 20)
    chain(network.site, "forward", 'counter drop comment "refused"', priority=1)
    client.sendall(b"secret")
    wait_until(lambda: counted(network.site)["refused"] >= 2)
    assert select.select([server], [], [], 0)[0] == []
    network.site.run("nft flush ruleset")
    assert server.recv(6) == b"secret"
    assert outcomes(proxy) == {"captured": 1}


@everywhere
def test_flows_outlive_a_flush_of_conntrack_and_of_the_ruleset(shared, place):
    require_programs("conntrack")
    network, proxy = shared
    host = network.host_of(place)
    established = "ct state established,related accept"
    opening = "tcp dport 7000 accept"
    chain(host, "input", NEIGHBOURS, "iif lo accept", established, opening, "drop")
    chain(host, "forward", "iifname lan0 accept", established, "drop")
    pairs = [network.flow(network.listen(address, 7000)) for address in SERVER.values()]
    wait_for_quiet(network, 7000)
    assert "dport=9480" not in host.run("conntrack -L")
    for flush in ("conntrack -F", "nft flush ruleset"):
        host.run(flush)
        for pair in pairs:
            converse(*pair)
    assert outcomes(proxy) == {"captured": 2}


@pytest.mark.parametrize("place", ["outbound"])
def test_the_rules_of_wg_quick_tailscale_and_calico_need_no_change(shared):
    network, proxy = shared
    spoofed = f"iifname != eth0 ip daddr {CLIENT[4]} fib saddr type != local drop"
    chain(network.client, "prerouting", spoofed, priority=-300)
    chain(network.client, "input", "iifname != eth0 ip saddr 10.2.0.0/24 drop")
    chain(network.client, "output", 'meta mark != 0 meta l4proto tcp counter comment "marked"')
    for address in SERVER.values():
        assert network.is_captured(proxy, network.listen(address))
    assert counted(network.client) == {"marked": 0}


@pytest.mark.parametrize("place", ["gateway"])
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
    site.ip("rule add pref 200 fwmark 0x100 lookup 9", "route add local default dev lo table 9")
    network.callback(site.ip, "rule del pref 200")
    client = network.socket(network.client, SERVER[4])
    client.connect((SERVER[4], 80))
    with other.accept()[0] as theirs:
        converse(client, theirs)
    assert outcomes(proxy) == {}
    assert network.is_captured(proxy, network.listen())


def test_policy_routes_and_a_kill_switch_keep_their_say(network):
    site = network.site
    ends = ({4: "10.3.0.1", 6: "fd00:3::1"}, {4: "10.3.0.2", 6: "fd00:3::2"})
    join(site, ends[0], network.server, ends[1], ("vpn0", "vpn0"))
    network.server.ip("route add 10.1.0.0/24 via 10.3.0.1", "route add fd00:1::/64 via fd00:3::1")
    site.ip("rule add iif lan0 lookup 2")
    site.run("ip -6 rule add fwmark 0x40000/0xff0000 lookup 2")
    site.ip(*(f"route add default via {address} table 2" for address in ends[1].values()))
    chain(site, "prerouting", "iifname lan0 meta mark set 0x40000", priority=-150)
    chain(site, "forward", 'oifname wan0 counter drop comment "refused"')
    chain(network.server, "prerouting", 'iifname eth0 meta l4proto tcp counter comment "leaked"')
    proxy = network.start("gateway")
    pairs = [network.flow(network.listen(address)) for address in SERVER.values()]

    site.ip(*(f"route del default via {address} table 2" for address in ends[1].values()))
    for client, _ in pairs:
        client.sendall(b"secret")
    wait_until(lambda: counted(site)["refused"] >= 2)
    assert counted(network.server) == {"leaked": 0}
    # Once the forward chain allows the other uplink, the flows move there.
    site.run("nft flush chain inet site filter_forward_0")
    for client, server in pairs:
        assert receive(server, 6) == b"secret"
        converse(client, server)
    assert (outcomes(proxy), flow_count(proxy)) == ({"captured": 2}, 2)


@pytest.mark.slow
def test_a_firewall_that_shuts_lo_to_the_legs_sends_connections_direct(network):
    proxy = network.start("gateway")
    flow = network.flow(network.listen())
    wait_for_quiet(network, flow[1].getsockname()[1])
    chain(network.site, "input", "iif lo ip saddr != 127.0.0.1 drop")
    converse(*flow)
    assert "the firewall drops TCP on lo" in proxy.log
    assert not network.is_captured(proxy, network.listen())
    network.site.run("nft flush ruleset")
    wait_until(lambda: network.is_captured(proxy, network.listen()))
