"""The holdout and the measured gain, on real connections."""

import signal
import socket
import time

import pytest

from support import require_root, wait_until
from support.capture import CLIENT, SERVER, captured, receive, reset, run_in, send_bulk
from warpbench.gain_check import ExchangeServer, exchange

pytestmark = pytest.mark.slow

# Enough that each group has its ten samples in all but one run in 100,000.
COUNT = 56
#: Only proxied connections meet this loss.
SLOW_LEGS = """table ip slow { chain c { type filter hook input priority 0;
    ip daddr 127.64.0.0/11 meta length > 1000 numgen inc mod 3 0 drop; }; }"""


@pytest.fixture(autouse=True)
def _ebpf():
    require_root()


def slow_down(namespace, device, mbit_s):
    namespace.run(f"tc qdisc add dev {device} root tbf rate {mbit_s}mbit burst 3100 limit 4mb")


def connections(network, server, count, work):
    for _ in range(count):
        with server.connect(network.client) as sock:
            work(sock)


def gain_after(proxy, samples):
    def complete():
        gain = proxy.get_json("/api/v1/gain")
        return gain["proxied_samples"] + gain["direct_samples"] >= samples and gain

    return wait_until(complete, 20, f"{samples} samples")


def named(rows):
    return {row["name"]: (row["proxied_samples"], row["direct_samples"]) for row in rows}


@pytest.mark.parametrize(
    ("place", "version", "peer", "asked", "answered"),
    [
        ("gateway", 4, SERVER, "upload", "download"),
        ("gateway of the server", 6, CLIENT, "download", "upload"),
        ("outbound", 6, SERVER, "upload", "download"),
        ("inbound", 4, CLIENT, "download", "upload"),
    ],
)
def test_each_connection_is_counted_in_its_own_group(
    network, start_proxy, place, version, peer, asked, answered
):
    if place == "gateway":
        nat = "chain out { type nat hook postrouting priority 100; oifname wan0 masquerade; }"
        network.site.run("nft -f -", stdin=f"table inet nat {{\n{nat}\n}}\n")
    network.client.sysctl({"net.ipv4.tcp_ecn": 1})
    with (
        ExchangeServer(network.server, SERVER[version]) as server,
        ExchangeServer(network.server, SERVER[version]) as bypassed,
    ):
        flags = "--holdout=50%", f"--bypass=:{bypassed.address[1]}"
        if place == "gateway of the server":
            flags += "--gateway=wan0", "--drain-timeout=0"
            proxy = start_proxy(*flags, namespace=network.site)
        else:
            proxy = network.start(place, *flags)
        connections(network, bypassed, 3, lambda sock: exchange(sock, 50_000))
        connections(network, server, 20, lambda sock: exchange(sock, 50_000, 600_000))
        both = captured(proxy), 20 - captured(proxy)
        connections(network, server, 20, lambda sock: exchange(sock, 50_000))
        once = captured(proxy), 40 - captured(proxy)
        connections(network, server, 5, lambda sock: exchange(sock, 5000, 5000))
    gain = gain_after(proxy, 60)
    assert 0 not in once
    assert named(gain["by_direction"]) == {asked: once, answered: both}
    assert named(gain["by_size"]) == {"under 100 KB": once, "100 KB to 1 MB": both}
    assert named(gain["by_peer"]).keys() == {peer[version]}
    assert gain["bytes"] == pytest.approx(40 * 50_008 + 20 * 600_000, rel=0.01)


def test_neither_our_buffers_nor_the_applications_pauses_count(network):
    # The proxy takes each transfer at once, and only then does it cross the slow link.
    slow_down(network.site, "wan0", 20)
    slow_down(network.site, "lan0", 10)
    proxy = network.start("gateway", "--holdout", 50)
    with ExchangeServer(network.server, SERVER[4]) as server:
        socks = [network.enter_context(server.connect(network.client)) for _ in range(COUNT)]
        for sock in socks:
            exchange(sock, 25_000, 25_000)
        for sock in socks:  # Each has now been quiet for over a second.
            exchange(sock, 25_000)
            sock.close()
    upload, download = gain_after(proxy, 2 * COUNT)["by_direction"]
    for row, link_bps in ((upload, 20e6), (download, 10e6)):
        for group in ("proxied_bps", "direct_bps"):
            assert 0.2 * link_bps < row[group] < 1.15 * link_bps, row


def test_a_trickle_is_no_transfer(network):
    slow_down(network.site, "wan0", 2)
    proxy = network.start("gateway", "--holdout", 50)
    listener = network.listen()
    client, server = network.connect(listener)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(60):
        client.sendall(bytes(500))
        time.sleep(0.002)
    client.close()
    assert len(receive(server, 30_001)) == 30_000
    with ExchangeServer(network.server, SERVER[4]) as server:
        connections(network, server, 1, lambda sock: exchange(sock, 0, 50_000))
    assert sum(named(gain_after(proxy, 1)["by_direction"])["upload"]) == 0


def test_a_network_that_loses_is_bypassed_kept_and_tried_again(network, tmp_path):
    config = tmp_path / "warpproxy.toml"

    def configure(gain):
        config.write_text(f"""state_dir = "{tmp_path}/state"
            path = [{{network = "10.1.0.9", max_rate = "1 Gbit/s"}}]
            gain = {{{gain}}}""")

    def reload(gain):
        reloads = proxy.log.count("config reloaded")
        configure(gain)
        proxy.process.send_signal(signal.SIGHUP)
        wait_until(lambda: proxy.log.count("config reloaded") > reloads)

    def share_captured(version):
        with ExchangeServer(network.server, SERVER[version]) as server:
            before = captured(proxy)
            connections(network, server, 20, exchange)
        return (captured(proxy) - before) / 20

    configure("holdout = 100")
    proxy = network.start("gateway", "--config", config)
    assert "max_rate for 10.1.0.9/32 covers only clients on lan0" in proxy.log
    assert share_captured(4) == 0

    reload("")
    client, server = network.flow(network.listen())
    for _ in range(3):
        time.sleep(0.03)  # A near flow reports once it is this old.
        send_bulk(client, server, 200_000)
    reset(client)

    reload("holdout = 50, bypass_slower = true, retry_after_s = 4")
    network.site.run("nft -f -", stdin=SLOW_LEGS)
    with ExchangeServer(network.server, SERVER[4]) as server:
        while "bypassing 10.2.0.0/24 for 4 s" not in proxy.log:
            connections(network, server, 4, lambda sock: exchange(sock, 40_000))
            time.sleep(0.02)
    network.site.run("nft delete table ip slow")
    assert proxy.get_json("/api/v1/gain")["verdict"] == "slower"
    wait_until(lambda: share_captured(4) == 0)
    assert share_captured(6) > 0

    old = proxy
    proxy = network.start("gateway", "--config", config, "--take-over", old.process.pid)
    assert old.process.wait(20) == 0
    words = run_in(network.site, "gain", f"--admin=127.0.0.1:{proxy.admin_port}").stdout
    assert words.startswith("Slower: ")
    [past] = proxy.get_json(f"/api/v1/peers?peer={SERVER[4]}")["peers"]
    assert past["delivered_bytes"] > 10 * 30_000
    wait_until(lambda: "trying the proxy on 10.2.0.0/24 again" in proxy.log)
    wait_until(lambda: share_captured(4) > 0)

    reload("")
    assert share_captured(4) == 1
    assert not proxy.get_json("/api/v1/gain")["measuring"]
