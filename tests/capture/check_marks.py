"""Marks, and the routes that they choose, through upgrades."""

from netns.test_capture_neighbours import connect_promptly
from support import wait_until
from support.capture import SERVER, captured, chain, converse, counted, join, receive

SECOND_UPLINK = ({4: "10.3.0.1", 6: "fd00:3::1"}, {4: "10.3.0.2", 6: "fd00:3::2"})


def test_marks_and_moving_routes_keep_the_forward_chains_say(network):
    site = network.site
    join(site, SECOND_UPLINK[0], network.server, SECOND_UPLINK[1], ("vpn0", "vpn0"))
    network.server.ip("route add 10.1.0.0/24 via 10.3.0.1", "route add fd00:1::/64 via fd00:3::1")
    for host in (site, network.server):
        host.sysctl({f"net.ipv4.conf.{name}.rp_filter": 0 for name in ("all", "vpn0")})
    for version, address in SECOND_UPLINK[1].items():
        site.run(f"ip -{version} rule add pref 2002 fwmark 0x200/0x3f00 lookup 2")
        site.ip(f"route add default via {address} table 2")
    chain(
        site,
        "prerouting",
        "iifname lan0 meta mark set meta mark & 0xffffc0ff | 0x200",
        priority=-150,
    )
    chain(site, "forward", 'oifname wan0 counter drop comment "refused"')
    chain(network.server, "prerouting", 'iifname eth0 meta l4proto tcp counter comment "leaked"')
    old = network.start("gateway")
    pairs = [connect_promptly(network, network.listen(address)) for address in SERVER.values()]
    assert captured(old) == 2
    network.start("gateway", "--take-over", old.process.pid)
    assert old.process.wait(20) == 0
    for pair in pairs:
        converse(*pair)

    # The VPN goes down, and its kill switch holds.
    site.ip(*(f"route del default via {address} table 2" for address in SECOND_UPLINK[1].values()))
    for client, _ in pairs:
        client.sendall(b"secret")
    wait_until(lambda: counted(site)["refused"] >= 2)
    assert counted(network.server) == {"leaked": 0}
    # Once the forward chain allows the other uplink, the flows move there.
    site.run("nft flush chain inet site filter_forward_0")
    for client, server in pairs:
        server.settimeout(30)
        assert receive(server, 6) == b"secret"
        converse(client, server)


def test_marks_can_leave_calicos_bits_alone_through_an_upgrade(network):
    host, listener = network.client, network.listen()
    old = network.start("outbound")
    flow = network.connect(listener)
    narrow = {"WARPPROXY_CAPTURE_MARK_MASK": "0x3fff"}
    for is_first in (True, False):
        new = network.start("outbound", "--take-over", old.process.pid, env=narrow)
        assert old.process.wait(20) == 0
        if is_first:
            chain(host, "postrouting", 'meta mark & 0xffff0000 != 0 counter comment "trespass"')
        converse(*flow)
        assert network.is_captured(new, listener)
        old = new
    assert counted(host) == {"trespass": 0}
