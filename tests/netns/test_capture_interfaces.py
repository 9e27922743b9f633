"""Every kind of interface, several at once, and those that come and go."""

import contextlib

import pytest

from support import wait_until
from support.capture import (
    CLIENT,
    SERVER,
    SITE_LAN,
    SITE_WAN,
    Network,
    chain,
    converse,
    flow_count,
    join,
    make_bridge,
    make_router,
    outcomes,
    route_by_default,
    send_bulk,
    wait_for_quiet,
)
from support.tunnels import join_by_tun

pytestmark = pytest.mark.slow


def both_ways(network, host):
    client, server = network.flow(network.listen(host))
    send_bulk(client, server, 300_000)
    send_bulk(server, client, 300_000)
    assert server.getpeername() == client.getsockname()
    return client, server


class OverTun(Network):
    """No Ethernet header on the LAN, and checksums that are really checked."""

    def wire(self):
        make_router(self.site)
        join_by_tun(self, self.client, CLIENT, self.site, SITE_LAN, "lan0")
        join(self.server, SERVER, self.site, SITE_WAN, ("eth0", "wan0"))
        route_by_default(self.client, SITE_LAN)
        route_by_default(self.server, SITE_WAN)


@pytest.mark.parametrize("place", ["gateway", "outbound"])
def test_an_interface_without_an_ethernet_header(new_namespace, start_proxy, place):
    with OverTun(new_namespace, start_proxy) as network:
        proxy = network.start(place, "--timestamps", "strip" if place == "gateway" else "auto")
        for host in SERVER.values():
            both_ways(network, host)
        assert outcomes(proxy) == {"captured": 2}
        for host in (network.client, network.site, network.server):
            assert host.counters()["TcpInCsumErrors"] == 0


def test_a_port_of_a_bridge_that_has_no_address(network):
    make_bridge(network)
    proxy = network.start("gateway", "--drain-timeout", "10")
    flows = [both_ways(network, host) for host in SERVER.values()]
    inside = network.listen(CLIENT[4], namespace=network.client)
    assert network.is_captured(proxy, inside, namespace=network.server)
    assert outcomes(proxy) == {"captured": 3}
    assert proxy.stop() == 0
    for pair in flows:
        converse(*pair)


@pytest.mark.parametrize("is_translated", [False, True])
def test_a_flow_that_crosses_two_named_interfaces_is_taken_once(network, is_translated):
    if is_translated:
        chain(network.site, "postrouting", "oifname wan0 masquerade", priority=100, kind="nat")
    proxy = network.start("gateway", "--gateway", "wan0")
    for host in SERVER.values():
        network.flow(network.listen(host))
    assert (outcomes(proxy), flow_count(proxy)) == ({"captured": 2}, 2)
    assert proxy.get_json("/api/v1/coverage")["bytes"]["direct"]["mid_stream"] == 0


def test_a_sidecar_takes_a_stacked_interface_once_and_not_what_its_host_routes(network):
    site = network.site
    site.ip(
        "address flush dev wan0",
        "link add br0 up type bridge mcast_snooping 0",
        "link set wan0 master br0",
        f"address add {SITE_WAN[4]}/24 dev br0",
    )
    site.wait_for_devices()
    proxy = network._start_proxy("--sidecar", namespace=site)
    assert not network.is_captured(proxy, network.listen())
    assert network.is_captured(proxy, network.listen(), namespace=site)
    assert network.is_captured(
        proxy, network.listen(SITE_WAN[4], 0, site), namespace=network.server
    )
    assert (outcomes(proxy), flow_count(proxy)) == ({"captured": 2}, 2)


def test_a_sidecar_follows_its_flows_to_an_interface_that_comes_and_goes(network):
    proxy = network.start("outbound")
    flows = [network.flow(network.listen(host)) for host in SERVER.values()]
    near, far = {4: "10.3.0.1", 6: "fd00:3::1"}, {4: "10.3.0.2", 6: "fd00:3::2"}
    with contextlib.ExitStack() as tunnel:
        join_by_tun(tunnel, network.client, near, network.server, far, "vpn0")
        wait_until(lambda: "warpproxy" in network.client.run("tc filter show dev vpn0 egress"))
        wait_until(lambda: network.is_captured(proxy, network.listen(far[4])))
        network.client.ip(*(f"route add {address} dev vpn0" for address in SERVER.values()))
        network.server.ip(*(f"route add {address} dev vpn0" for address in CLIENT.values()))
        for pair in flows:
            converse(*pair)
            wait_for_quiet(network, pair[1].getsockname()[1])
    for pair in flows:
        converse(*pair)
    carried = {
        flow["server"].rpartition(":")[0] for flow in proxy.get_json("/api/v1/flows")["flows"]
    }
    assert carried >= {SERVER[4], f"[{SERVER[6]}]"}


def test_a_gateways_interface_may_be_made_anew(network):
    proxy = network.start("gateway")
    flow = network.flow(network.listen())
    wait_for_quiet(network, flow[1].getsockname()[1])
    network.site.ip("link del lan0")
    wait_until(lambda: "connections at lan0 go direct, for it does not exist" in proxy.log)
    join(network.client, CLIENT, network.site, SITE_LAN, ("eth0", "lan0"))
    route_by_default(network.client, SITE_LAN)
    wait_until(lambda: network.is_captured(proxy, network.listen()))
    converse(*flow)


def test_a_bridges_hosts_are_inside_the_site_so_an_uplinks_cap_spares_their_downloads(
    network, tmp_path
):
    make_bridge(network)
    (tmp_path / "config").write_text('[[group]]\nname = "all"\ncap = "100 kbit/s"')
    proxy = network.start("gateway", "--config", tmp_path / "config")
    client, server = network.connect(network.listen())
    send_bulk(server, client, 4 << 20)
    assert outcomes(proxy) == {"captured": 1}
