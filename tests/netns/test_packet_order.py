import json
import signal
import socket
import time

import pytest

from support import packets, require_programs, wait_until
from support.capture import CLIENT, SERVER, converse, family_of, run_in
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import CLIENT_ADDRESS
from warpbench.topologies.sites import Sites, events
from warpbench.workloads.traffic import Route, Traffic


class Tunnel:
    """Numbered packets from the server to the client."""

    def __init__(self, network, make, version):
        self._make, self._ends, self._next = make, (SERVER[version], CLIENT[version]), 100
        family = family_of(CLIENT[version])
        with network.server.entered():
            self._sender = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW)
        with network.client.entered():
            self._receiver = socket.socket(
                family, socket.SOCK_RAW, 50 if make is packets.esp else 17
            )
        for sock in (self._sender, self._receiver):
            network.enter_context(sock).settimeout(0.5)

    def swap(self):
        """Sends two in the wrong order. Returns the order in which they arrive."""
        pair = [self._make(self._next + n, ends=self._ends) for n in (0, 1)]
        self._next += 2
        for packet in reversed(pair):
            self._sender.sendto(packet, (self._ends[1], 0))
            time.sleep(0.01)
        order = []
        try:
            while len(order) < 2:
                arrived = self._receiver.recv(200)
                order += [n for n in (0, 1) if arrived.endswith(pair[n][-32:])]
        except TimeoutError:
            pass
        return order


@pytest.mark.slow
def test_tunnels_in_transit_are_ordered_and_outlive_the_proxy(network):
    proxy = network.start("gateway", "--transit", "esp", "--transit", "WireGuard")
    for make in (packets.esp, packets.esp_in_udp, packets.wireguard):
        for version in (4, 6):
            tunnel = Tunnel(network, make, version)
            for _ in range(4):
                wait_until(lambda t=tunnel: t.swap() == [0, 1], what=f"order for {make.__name__}")
    reports = proxy.get_json("/api/v1/packets")["reports"]
    assert {(row["kind"], row["peer"], row["diagnosis"]) for row in reports} == {
        (kind, peer, "reordering") for kind in ("esp", "wireguard") for peer in SERVER.values()
    }
    findings = json.loads(run_in(network.site, "doctor", "--json").stdout)["findings"]
    assert [row["status"] for row in findings if row["check"] == "packets"] == ["ok"]

    for stop in (signal.SIGSTOP, signal.SIGKILL):
        wait_until(lambda: tunnel.swap() == [0, 1])
        proxy.process.send_signal(stop)
        time.sleep(1.5 if stop == signal.SIGSTOP else 0)
        wait_until(lambda: tunnel.swap() == [1, 0], 2, "plain forwarding")
        proxy.process.send_signal(signal.SIGCONT)


def test_transit_needs_a_gateway(own_namespace):
    done = run_in(own_namespace, "run", "--sidecar", "--transit", "esp")
    assert done.returncode != 0
    assert "add --gateway" in done.stderr


def queued_packets(host):
    rows = host.run("cat /proc/thread-self/net/netfilter/nfnetlink_queue").splitlines()
    return sum(int(row.split()[7]) for row in rows)


@pytest.mark.parametrize(
    ("host", "mode"), [("far", ["--gateway", "lan0"]), ("far_host", ["--sidecar"])]
)
@pytest.mark.slow
def test_a_download_is_put_in_order_and_pure_acks_never_wait(own_namespace, host, mode):
    require_programs("nft")
    with Sites(LinkSpec.parse({"rate": 10, "jitter": 4, "reorder": 1}), 1) as sites:
        near, far, proxied = (sites.hosts[name] for name in ("near_host", "far_host", host))
        proxy = sites.enter_context(ProxyProcess(proxied, [*mode, "--drain-timeout", "0"]))
        proxy.wait_ready()
        sites.link.start()
        with Traffic(sites.link, 1) as traffic:
            traffic.receive(far, 5000)
            traffic.upload(Route(near, "10.202.0.2", 5000, "cubic"))
            wait_until(lambda: events(proxy, "downloads")["held"] > 200, 30)
            admin = f"127.0.0.1:{proxy.admin_port}"
            words = run_in(proxied, "explain", CLIENT_ADDRESS, "--admin", admin).stdout
            assert "packets are overtaken" in words
            assert "Idle" not in words
            assert traffic.problems == []
        with Traffic(sites.link, 1) as traffic:
            received = traffic.receive(near, 5001)
            traffic.upload(Route(far, CLIENT_ADDRESS, 5001, "cubic"))
            wait_until(lambda: received and received[0].total_bytes > 300_000, 30)
            before, enough = queued_packets(proxied), received[0].total_bytes + 300_000
            wait_until(lambda: received[0].total_bytes > enough, 30)
            assert "elements = { 127." in proxied.run(
                "nft list set inet warpproxy_packets_0 leased_downloads4"
            )
            assert queued_packets(proxied) == before


def test_a_clean_path_is_never_queued(network):
    network.start("gateway")
    converse(*network.connect(network.listen()))
    assert queued_packets(network.site) == 0
