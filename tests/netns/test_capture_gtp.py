"""The TCP inside GTP-U, between a base station on the client and a core on the server."""

import errno
import signal
import time

import pytest

from support import require_programs, wait_until
from support.capture import (
    CLIENT,
    SERVER,
    captured,
    chain,
    converse,
    counted,
    flow_count,
    outcomes,
    receive,
    send_bulk,
    wait_for_quiet,
)
from support.tunnels import END_MARKER, ERROR_INDICATION, GtpEnd
from warpbench.namespaces import connect
from warpbench.topologies import tunnels

PHONE = {4: "10.45.0.2", 6: "fd45::2"}
WEB = {4: "10.45.0.1", 6: "fd45::1"}


def tunnel(network, outer=4, *, is_5g=True):
    station, core = (
        GtpEnd(
            network, host, address[outer], [f"{inner[4]}/24", f"{inner[6]}/64"], id_, is_5g=is_5g
        )
        for host, address, inner, id_ in (
            (network.client, CLIENT, PHONE, 1),
            (network.server, SERVER, WEB, 100),
        )
    )
    station.peer, station.peer_id, core.peer, core.peer_id = SERVER[outer], 100, CLIENT[outer], 1
    return station, core


@pytest.mark.parametrize(("outer", "is_5g"), [(4, True), (6, False)])
@pytest.mark.slow
def test_each_direction_keeps_its_tunnel_through_the_firewall_and_an_upgrade(network, outer, is_5g):
    station, core = tunnel(network, outer, is_5g=is_5g)
    chain(network.site, "forward", 'meta l4proto udp counter comment "forwarded"')
    old = network.start("gateway", "--transit", "gtp")
    flows = [network.flow(network.listen(address)) for address in WEB.values()]
    new = network.start("gateway", "--transit", "gtp", "--take-over", old.process.pid)
    assert old.process.wait(20) == 0
    for client, server in flows:
        assert server.getpeername() == client.getsockname()
        send_bulk(client, server, 300_000)
        send_bulk(server, client, 300_000)
    assert (outcomes(new), flow_count(new)) == ({"captured": 2}, 2)
    assert station.refused == core.refused == []
    assert counted(network.site)["forwarded"] > 4 * 300_000 / 1400
    for host in (network.client, network.server):
        assert host.counters()["TcpInCsumErrors"] == 0
    for sock in (sock for pair in flows for sock in pair):
        sock.close()
    wait_until(lambda: flow_count(new) == 0)


@pytest.mark.parametrize("ending", [END_MARKER, ERROR_INDICATION])
@pytest.mark.slow
def test_an_ended_tunnel_is_left_and_a_handover_followed_although_the_server_is_silent(
    network, ending
):
    station, core = tunnel(network)
    proxy = network.start("gateway", "--transit", "gtp")
    client, server = network.flow(network.listen(WEB[4]))
    wait_for_quiet(network, server.getsockname()[1])
    station.own_id = 2
    server.sendall(b"for the old cell")
    wait_until(lambda: station.refused)
    time.sleep(0.02)  # The kernel's coarse clock must tell the end from the last packet.
    core.peer_id = 2
    if ending == END_MARKER:
        core.send(ending, 1, b"")
    else:
        station.send(ending, 0, b"\x10" + (1).to_bytes(4))
    time.sleep(0.05)
    station.refused.clear()
    assert receive(client, 16) == b"for the old cell"
    converse(client, server)
    assert (station.refused, flow_count(proxy)) == ([], 1)


def test_the_same_connection_in_a_second_tunnel_stays_apart(network, new_namespace):
    tunnel(network)
    second = {}
    for host, subnet, inner in ((network.client, 3, PHONE), (network.server, 4, WEB)):
        behind = second[subnet] = new_namespace()
        connect(host, f"10.{subnet}.0.1/24", behind, f"10.{subnet}.0.2/24", ("eth1", "eth0"))
        behind.ip(f"route add default via 10.{subnet}.0.1")
        host.sysctl({"net.ipv4.ip_forward": 1})
        network.site.ip(f"route add 10.{subnet}.0.0/24 via 10.{subnet - 2}.0.2")
        end = GtpEnd(network, behind, f"10.{subnet}.0.2", [f"{inner[4]}/24"], subnet, is_5g=True)
        end.peer, end.peer_id = f"10.{7 - subnet}.0.2", 7 - subnet
    proxy = network.start("gateway", "--transit", "gtp")
    flows = []
    for phone, web in ((network.client, network.server), (second[3], second[4])):
        client = network.socket(phone, WEB[4])
        client.bind((PHONE[4], 40000))
        flows.append(network.flow(network.listen(WEB[4], 80, web), client=client))
    for pair in flows * 2:
        converse(*pair)
    assert captured(proxy) == flow_count(proxy) == 1


def test_tcp_inside_osmocoms_tunnel(network, tmp_path):
    require_programs("osmo-ggsn", "sgsnemu")
    proxy = network.start("gateway", "--transit", "gtp", "--drain-timeout", "10")
    tunnels.gtp(tunnels.Ends(network.client, CLIENT[4], network.server, SERVER[4], tmp_path))
    listener = network.listen(tunnels.FAR_INNER)

    client, server = network.flow(listener)
    assert (server.getpeername(), captured(proxy)) == (client.getsockname(), 1)
    closed_port = network.socket(network.client, CLIENT[4]).connect_ex((tunnels.FAR_INNER, 1))
    assert closed_port == errno.ECONNREFUSED
    inside = network.listen(client.getsockname()[0], namespace=network.client)
    assert network.is_captured(proxy, inside, namespace=network.server)

    proxy.process.send_signal(signal.SIGSTOP)
    network.flow(listener)
    proxy.process.send_signal(signal.SIGCONT)
    converse(client, server)
    assert proxy.stop() == 0
    converse(client, server)
