"""What is not TCP passes untouched, and TCP keeps its MSS, path MTU and DSCP."""

import os
import socket
import struct
from functools import partial

import pytest

from support import wait_until
from support.capture import (
    CLIENT,
    SERVER,
    SITE_LAN,
    SITE_WAN,
    VERSIONS,
    Network,
    captured,
    converse,
    everywhere,
    family_of,
    join,
    make_router,
    route_by_default,
    sacks_lose_timestamps,
    send_bulk,
)
from warpproxy.capture.segments import Ends, Segment

ESP, GTP_U = 50, 2152
OTHER_DSCP = """table inet watch { chain c { type filter hook prerouting priority 0;
    iifname eth0 meta length > 200 meta l4proto tcp jump data; }
    chain data { ip dscp %s return; ip6 dscp %s return; counter; }; }"""


@pytest.mark.parametrize("place", ["gateway", "outbound"])
def test_udp_icmp_esp_and_gtp_arrive_byte_for_byte(shared, place):
    network, proxy = shared
    for version, host in SERVER.items():
        family = family_of(host)
        syn = Segment.bare_syn(Ends.between((CLIENT[version], 4000), (host, 80))).packet()
        tunnelled_syn = struct.pack("!BBHI", 0x30, 0xFF, len(syn), 7) + syn
        for port, payload in (
            (53, os.urandom(900)),
            (54, os.urandom(5000)),
            (GTP_U, tunnelled_syn),
        ):
            with (
                network.server.socket(family, socket.SOCK_DGRAM) as receiver,
                network.client.socket(family, socket.SOCK_DGRAM) as sender,
            ):
                receiver.bind((host, port))
                receiver.settimeout(5)
                sender.connect((host, port))
                sender.send(payload)
                assert receiver.recvfrom(9000) == (payload, sender.getsockname())

        icmp, echo = (1, 8) if version == 4 else (58, 128)
        body = os.urandom(600)
        for protocol, header in (
            (ESP, struct.pack("!II", 0x100, 1)),
            (icmp, bytes([echo, 0, 0, 0])),
        ):
            with network.server.entered():
                receiver = socket.socket(family, socket.SOCK_RAW, protocol)
            with network.client.entered():
                sender = socket.socket(family, socket.SOCK_RAW, protocol)
            with receiver, sender:
                receiver.settimeout(5)
                sender.sendto(header + body, (host, 0))
                # The kernel fills in ICMPv6's checksum, and other ICMP may come first.
                expected = (header if protocol == ESP else b"") + body
                while not receiver.recv(9000).endswith(expected):
                    pass
    assert captured(proxy) == 0


@everywhere
def test_dscp_and_mss_carry_over(shared, place):
    network, proxy = shared
    for host, dscp in ((network.server, "ef"), (network.client, "af21")):
        host.run("nft -f -", stdin=OTHER_DSCP % (dscp, dscp))
    for version, host in SERVER.items():
        option = {4: (0, socket.IP_TOS), 6: (socket.IPPROTO_IPV6, socket.IPV6_TCLASS)}[version]
        listener, client = network.listen(host), network.socket(network.client, host)
        listener.setsockopt(*option, 18 << 2)
        client.setsockopt(*option, 46 << 2)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
        client, server = network.connect(listener, client=client)
        converse(client, server)
        assert 900 < server.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= 1000
    assert captured(proxy) == 2
    for host in (network.server, network.client):
        assert "counter packets 0 " in host.run("nft list table inet watch")


@everywhere
def test_a_later_change_of_dscp_is_followed(shared, place):
    network, proxy = shared

    def carry_only(pair, classes):
        hosts = (network.server, network.client)
        for host, dscp in zip(hosts, classes, strict=True):
            host.run("nft -f -", stdin="flush ruleset\n" + OTHER_DSCP % (dscp, dscp))
        converse(*pair)
        return all("counter packets 0 " in host.run("nft list table inet watch") for host in hosts)

    option = {4: (0, socket.IP_TOS), 6: (socket.IPPROTO_IPV6, socket.IPV6_TCLASS)}
    for version, host in SERVER.items():
        pair = network.connect(network.listen(host))
        for values in ((46, 18), (47, 0)):
            converse(*pair)
            for sock, value in zip(pair, values, strict=True):
                sock.setsockopt(*option[version], value << 2)
            converse(*pair)
            wait_until(partial(carry_only, pair, values), 4)
    assert captured(proxy) == 2


@everywhere
def test_the_sacks_of_each_outer_leg_lose_their_timestamps(shared, place):
    network, proxy = shared
    host = network.host_of(place)
    for address in SERVER.values():
        client, server = network.connect(network.listen(address))
        if place != "inbound":
            assert sacks_lose_timestamps(host, client, network.server, server)
        if place != "outbound":
            assert sacks_lose_timestamps(host, server, network.client, client)
    assert captured(proxy) == 2


def test_a_firewalls_mss_clamp_holds_on_both_legs(network):
    clamp = "type filter hook forward priority 0; tcp flags syn tcp option maxseg size set 1100"
    network.site.run("nft -f -", stdin=f"table inet mss {{ chain c {{ {clamp}; }}; }}")
    proxy = network.start("gateway")
    for sock in network.connect(network.listen()):
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) == 1100 - 12  # timestamps
    converse(*network.connect(network.listen()))
    assert captured(proxy) == 2


class NarrowMiddle(Network):
    """site -- near == far -- server, where only the link between the routers is narrow."""

    def __init__(self, new_namespace, start_proxy):
        self.near, self.far = new_namespace(), new_namespace()
        super().__init__(new_namespace, start_proxy)

    def wire(self):
        def addresses(link, host):
            return {4: f"10.{link}.0.{host}", 6: f"fd00:{link}::{host}"}

        for router in (self.site, self.near, self.far):
            make_router(router)
        join(self.client, CLIENT, self.site, SITE_LAN, ("eth0", "lan0"))
        join(self.site, addresses(3, 1), self.near, addresses(3, 2), ("wan0", "eth0"))
        join(self.near, addresses(4, 1), self.far, addresses(4, 2), ("narrow0", "narrow0"))
        join(self.far, SITE_WAN, self.server, SERVER, ("eth0", "eth0"))
        for router in (self.near, self.far):
            router.ip("link set narrow0 mtu 1300")
        self.near.ip("route add 10.1.0.0/24 via 10.3.0.1", "route add fd00:1::/64 via fd00:3::1")
        for host, gateway in (
            (self.client, SITE_LAN),
            (self.site, addresses(3, 2)),
            (self.near, addresses(4, 2)),
            (self.far, addresses(4, 1)),
            (self.server, SITE_WAN),
        ):
            route_by_default(host, gateway)


@pytest.mark.parametrize(
    ("place", "opened_by"), [("gateway", "client"), ("gateway", "server"), ("outbound", "client")]
)
def test_each_leg_discovers_its_path_mtu(new_namespace, start_proxy, place, opened_by):
    with NarrowMiddle(new_namespace, start_proxy) as network:
        proxy = network.start(place)
        for version in VERSIONS:
            if opened_by == "client":
                near, far = network.connect(network.listen(SERVER[version]))
            else:
                listener = network.listen(CLIENT[version], namespace=network.client)
                far, near = network.connect(listener, namespace=network.server)
            send_bulk(near, far)
            send_bulk(far, near)
        assert captured(proxy) == 2
        assert network.near.counters()["IcmpOutDestUnreachs"] > 0


def test_tcp_that_enters_vxlan_at_the_gateway_is_captured(network):
    inner = {4: "10.9.0.2", 6: "fd00:9::2"}
    for host, local, remote, end in (
        (network.site, SITE_WAN[4], SERVER[4], 1),
        (network.server, SERVER[4], SITE_WAN[4], 2),
    ):
        host.ip(
            f"link add vx0 mtu 1450 type vxlan id 7 local {local} remote {remote} dstport 4789",
            f"address add 10.9.0.{end}/24 dev vx0",
            f"address add fd00:9::{end}/64 dev vx0",
            "link set vx0 up",
        )
    network.server.ip("route add 10.1.0.0/24 via 10.9.0.1", "route add fd00:1::/64 via fd00:9::1")
    proxy = network.start("gateway")
    for host in inner.values():
        client, server = network.connect(network.listen(host))
        send_bulk(client, server)
        send_bulk(server, client)
        assert server.getpeername() == client.getsockname()
    assert captured(proxy) == 2
