"""What is not TCP passes untouched, and TCP keeps its MSS, path MTU and DSCP."""

import os
import random
import socket
import struct

import pytest

from support import packets, wait_until
from support.capture import (
    CLIENT,
    SERVER,
    SITE_LAN,
    SITE_WAN,
    TO_A_LEG,
    VERSIONS,
    Network,
    captured,
    chain,
    clock_is_coarse,
    converse,
    counted,
    everywhere,
    family_of,
    join,
    make_router,
    route_by_default,
    sacks_lose_timestamps,
    send_bulk,
)

ESP, GTP_U = 50, 2152
OTHER_DSCP = """table inet watch { chain c { type filter hook prerouting priority 0;
    iifname eth0 meta length > 200 meta l4proto tcp jump data; }
    chain data { ip dscp %s return; ip6 dscp %s return; counter; }; }"""


@pytest.mark.parametrize("place", ["gateway", "outbound"])
def test_udp_icmp_esp_and_gtp_arrive_byte_for_byte(shared, place):
    network, proxy = shared
    for version, host in SERVER.items():
        family = family_of(host)
        syn = packets.syn((CLIENT[version], 4000), (host, 80))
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
@pytest.mark.slow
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
            assert carry_only(pair, values)
    assert captured(proxy) == 2


@everywhere
def test_the_sacks_of_each_outer_leg_lose_their_timestamps(shared, place):
    network, proxy = shared
    host = network.host_of(place)
    for address in SERVER.values():
        client, server = network.flow(network.listen(address))
        if place != "inbound":
            assert sacks_lose_timestamps(host, client, network.server, server, TO_A_LEG)
        if place != "outbound":
            assert sacks_lose_timestamps(host, server, network.client, client, TO_A_LEG)
    assert captured(proxy) == 2
    sending, far, receiving = (
        (server, network.client, client) if place == "inbound" else (client, network.server, server)
    )
    wait_until(lambda: clock_is_coarse(sending, far, receiving))


def test_a_firewalls_mss_clamp_holds_on_both_legs(network):
    clamp = "type filter hook forward priority 0; tcp flags syn tcp option maxseg size set 1100"
    network.site.run("nft -f -", stdin=f"table inet mss {{ chain c {{ {clamp}; }}; }}")
    proxy = network.start("gateway")
    for sock in network.connect(network.listen()):
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) == 1100 - 12  # timestamps
    chain(
        network.server,
        "input",
        'tcp option maxseg missing meta length 1141-1500 counter comment "big"',
    )
    network.site.ip("link set wan0 gso_max_segs 1")
    network.flow(network.listen())
    assert (captured(proxy), counted(network.server)) == (1, {"big": 0})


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
@pytest.mark.slow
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


def test_spoilt_packets_pass_unchanged_and_harm_no_flow(network):
    proxy = network.start("gateway", "--transit", "gtp")
    flow = network.flow(network.listen())
    options = bytes.fromhex("020405b4 0402080a 00000001 00000000 01030307")
    ends = {version: (CLIENT[version], SERVER[version]) for version in VERSIONS}
    models = []
    for version, (client, server) in ends.items():
        syn = packets.syn((client, 4000), (server, 80), options)
        quoted = packets.segment(1, ends=(server, client))
        too_big = bytes([3, 4] if version == 4 else [2, 0]) + struct.pack("!2xI", 1280) + quoted
        header = struct.pack("!BBHI", 0x34, 0xFF, len(syn) + 8, 7) + bytes.fromhex(
            "0000008501000900"
        )
        models += [
            syn,
            packets.segment(1, timestamp=5, ends=ends[version]),
            packets.ip(1 if version == 4 else 58, too_big, ends[version]),
            packets.udp(header + syn, ends[version], (GTP_U, GTP_U)),
        ]
    chance, mac = random.Random(1), bytes.fromhex("020000000001")
    for model in models:
        ethertype = 0x0800 if model[0] >> 4 == 4 else 0x86DD
        # For another host, so that the site's stack drops it. This socket sees it after the filter.
        with (
            network.client.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sender,
            network.site.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as receiver,
        ):
            receiver.bind(("lan0", ethertype))
            receiver.settimeout(5)
            for _ in range(250):
                spoilt = packets.spoil(model, chance) or b"!"
                sender.sendto(spoilt, ("eth0", ethertype, 0, 0, mac))
                while (seen := receiver.recvfrom(2000))[1][2] != socket.PACKET_OTHERHOST:
                    pass
                assert seen[0] == spoilt
    converse(*flow)
    assert captured(proxy) == 1
