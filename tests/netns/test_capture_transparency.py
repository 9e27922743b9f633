"""What applications see through a gateway or a sidecar."""

import errno
import hashlib
import json
import os
import re
import select
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import packets, require_programs, wait_until
from support.capture import (
    CLIENT,
    SERVER,
    SITE_LAN,
    VERSIONS,
    Network,
    captured,
    chain,
    converse,
    counted,
    everywhere,
    has_timestamps,
    make_router,
    outcomes,
    receive,
    reset,
    send_bulk,
    wait_for_quiet,
)
from support.wires import read_to_end, unacknowledged_bytes

TCP_MD5SIG = 14


@everywhere
def test_a_connection_looks_direct(shared, place):
    network, proxy = shared
    for version in VERSIONS:
        client, server = network.connect(network.listen(SERVER[version]))
        server.sendall(b"220 the server speaks first\r\n")
        assert client.recv(100).startswith(b"220 ")
        assert client.getpeername() == server.getsockname()
        assert server.getpeername() == client.getsockname()
        converse(client, server)
        assert has_timestamps(client)
        assert has_timestamps(server)

        client.shutdown(socket.SHUT_WR)
        assert server.recv(1) == b""
        server.sendall(b"last words")
        reset(server)
        assert receive(client, 10) == b"last words"
        wait_until(lambda sock=client: sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
    assert outcomes(proxy) == {"captured": 2}


@everywhere
def test_refused_and_unreachable_stay_so(shared, place):
    network, proxy = shared
    rejecting = """table inet firewall { chain in { type filter hook input priority 0;
        tcp dport 2 iif != lo reject with icmpx host-unreachable
        tcp dport 3 iif != lo reject with icmpx admin-prohibited; }; }"""
    network.server.run("nft -f -", stdin=rejecting)
    network.server.sysctl({"net.ipv4.icmp_ratelimit": 0, "net.ipv6.icmp.ratelimit": 0})

    def error(host, port):
        return network.socket(network.client, host).connect_ex((host, port))

    cases = [(host, port) for host in SERVER.values() for port in (1, 2, 3)]
    with ThreadPoolExecutor(len(cases)) as pool:
        errors = list(pool.map(error, *zip(*cases, strict=True)))
    refused, unreachable = errno.ECONNREFUSED, errno.EHOSTUNREACH
    assert errors == [refused, unreachable, unreachable, refused, unreachable, errno.EACCES]
    assert outcomes(proxy) == {}
    assert network.is_captured(proxy, network.listen(port=1)), "a server may come up late"


@pytest.mark.parametrize("place", ["gateway", "outbound"])
def test_connect_waits_for_the_server_and_outlives_a_lost_syn(shared, place):
    network, proxy = shared
    chain(network.server, "input", "tcp flags syn numgen inc mod 1000 < 1 drop")
    started_s = time.monotonic()
    pair = network.connect(network.listen())
    assert time.monotonic() - started_s > 0.4
    converse(*pair)
    assert outcomes(proxy) == {"captured": 1}


@everywhere
def test_curl_and_iperf3(shared, place, tmp_path):
    network, proxy = shared
    require_programs("curl", "iperf3")
    body = os.urandom(4 << 20)
    (tmp_path / "file").write_bytes(body)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # The name lookup in the standard server's bind would wait for a resolver.
    serve = (
        "import http.server as h, socket, socketserver as s\n"
        "s.TCPServer.address_family = socket.AF_INET6\n"
        "s.TCPServer(('::', 80), h.SimpleHTTPRequestHandler).serve_forever()"
    )
    web = network.server.spawn([sys.executable, "-c", serve], cwd=tmp_path, **quiet)
    network.callback(web.kill)
    for port in (5204, 5206):
        network.server.spawn(f"iperf3 --server --one-off --port {port}", **quiet)
    wait_until(
        lambda: (
            len(network.server.run("ss -Hlt sport 80 or sport 5204 or sport 5206").splitlines())
            == 3
        )
    )
    for version, host in ((4, SERVER[4]), (6, f"[{SERVER[6]}]")):
        network.client.run(f"curl --noproxy * -fsSo {tmp_path}/copy http://{host}/file")
        copy = (tmp_path / "copy").read_bytes()
        assert hashlib.sha256(copy).digest() == hashlib.sha256(body).digest()
        report = network.client.run(f"iperf3 -c {SERVER[version]} -p 520{version} -R -n 4M --json")
        assert json.loads(report)["end"]["sum_received"]["bytes"] >= 4 << 20
    assert outcomes(proxy) == {"captured": 6}


@pytest.mark.parametrize("place", ["gateway"])
def test_a_gateway_takes_connections_from_the_wan_and_not_its_own(shared):
    network, proxy = shared
    for version in VERSIONS:
        listener = network.listen(CLIENT[version], namespace=network.client)
        client, server = network.connect(listener, namespace=network.server)
        converse(client, server)
        assert server.getpeername() == client.getsockname()
    assert captured(proxy) == 2
    assert not network.is_captured(proxy, network.listen(SITE_LAN[4], 22, network.site))
    assert not network.is_captured(proxy, network.listen(), namespace=network.site)
    inside = network.listen(CLIENT[4], namespace=network.client)
    assert not network.is_captured(proxy, inside, namespace=network.site)


class OneArmed(Network):
    """The client and the server share a wire with the site, which would redirect them."""

    def wire(self):
        make_router(self.site)
        for host in (self.client, self.server, self.site):
            host.sysctl({"net.ipv6.conf.default.accept_dad": 0})
        self.site.ip("link add lan0 type bridge mcast_snooping 0", "link set lan0 up")
        for port, host, addresses in (("c", self.client, CLIENT), ("s", self.server, SERVER)):
            self.site.ip(
                f"link add {port}0 type veth peer name eth0 netns {host.path}",
                f"link set {port}0 master lan0 up",
                f"route add {addresses[4]} dev lan0",
                f"route add {addresses[6]} dev lan0",
            )
            host.ip("link set eth0 up", *(f"address add {a} dev eth0" for a in addresses.values()))
            host.ip(*(f"route add default via {a} dev eth0 onlink" for a in SITE_LAN.values()))
        self.site.ip(*(f"address add {address} dev lan0" for address in SITE_LAN.values()))


def test_a_gateway_with_one_interface(new_namespace, start_proxy):
    with OneArmed(new_namespace, start_proxy) as network:
        proxy = network.start("gateway")
        for version in VERSIONS * 2:
            assert network.is_captured(proxy, network.listen(SERVER[version]))
        assert network.client.counters()["IcmpInRedirects"] == 0
        assert outcomes(proxy) == {"captured": 4}
        assert proxy.get_json("/api/v1/coverage")["bytes"]["direct"]["mid_stream"] == 0


@pytest.mark.slow
def test_proxies_at_every_place_at_once(network):
    proxies = [network.start(place, wait=False) for place in ("outbound", "gateway", "inbound")]
    for proxy in proxies:
        proxy.wait_ready(30)
    for version in VERSIONS:
        client, server = network.connect(network.listen(SERVER[version]))
        converse(client, server)
        assert server.getpeername()[0] == CLIENT[version]
    assert (
        network.socket(network.client, SERVER[4]).connect_ex((SERVER[4], 1)) == errno.ECONNREFUSED
    )
    assert [captured(proxy) for proxy in proxies] == [2, 2, 2]


def use_one_port(network, listener, closing_first):
    """On the very addresses and ports of the next connection."""
    host = listener.getsockname()[0]
    client = network.socket(network.client, host)
    client.bind((CLIENT[6 if ":" in host else 4], 40000))
    pair = network.connect(listener, client=client)
    converse(*pair)
    first, second = pair if closing_first == "client" else reversed(pair)
    first.close()
    assert second.recv(1) == b""
    second.close()
    hosts = (network.client, network.site, network.server)
    wait_until(lambda: not any("40000" in h.run("ss -Htn") for h in hosts))


@everywhere
def test_a_client_may_use_its_port_again_at_once(shared, place):
    network, proxy = shared
    network.client.sysctl({"net.ipv4.tcp_max_tw_buckets": 0})
    order = ["server", "server", "client", "client", "server"]
    for host in SERVER.values():
        listener = network.listen(host)
        for closing_first in order:
            use_one_port(network, listener, closing_first)
    assert outcomes(proxy) == {"captured": 2 * len(order)}


@everywhere
@pytest.mark.slow
def test_a_keepalive_is_answered_by_the_far_end_alone_and_we_send_none(shared, place):
    network, proxy = shared
    pairs = [network.flow(network.listen(host)) for host in SERVER.values()]
    for client, _ in pairs:
        wait_for_quiet(network, client.getpeername()[1])
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
            client.setsockopt(socket.IPPROTO_TCP, option, 1)
    (alive, alive_server), (dying, dying_server) = pairs
    chain(network.server, "input", f"tcp dport {dying_server.getsockname()[1]} drop")
    assert "keepalive" not in network.host_of(place).run("ss -Htno src 127.64.0.0/11")
    with pytest.raises(TimeoutError, match="Connection timed out"):
        dying.recv(1)
    time.sleep(0.2)
    converse(alive, alive_server)
    assert captured(proxy) == 2


@everywhere
def test_a_fin_is_acknowledged_only_once_the_far_end_has_it(shared, place):
    network, proxy = shared
    client, server = network.flow(network.listen())
    chain(network.server, "prerouting", 'iif != lo tcp flags & fin != 0 counter drop comment "fin"')
    client.sendall(b"last words")
    wait_until(lambda: not unacknowledged_bytes(client))
    client.shutdown(socket.SHUT_WR)
    wait_until(lambda: counted(network.server)["fin"] >= 2)
    assert unacknowledged_bytes(client) == 1
    network.server.run("nft flush ruleset")
    wait_until(lambda: not unacknowledged_bytes(client))
    assert read_to_end(server) == (b"last words", "end")
    assert captured(proxy) == 1


@pytest.mark.parametrize("place", ["gateway", "inbound"])
def test_unfinished_handshakes_reach_no_server_and_take_no_flow(shared, place):
    network, proxy = shared
    listener, waiting = network.listen(), network.connect(network.listen())
    listener.listen(1)  # So that most get a SYN cookie.
    network.site.ip("route add blackhole 10.9.0.0/16")
    network.callback(network.site.ip, "route del blackhole 10.9.0.0/16")
    with network.client.entered():
        raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    with raw:
        # More than the table of handshakes holds.
        for number in range(70_000 if place == "gateway" else 20_000):
            source = f"10.9.{number >> 16}.1", 1 + number % 65535
            raw.sendto(packets.syn(source, listener.getsockname()), (SERVER[4], 0))
    assert select.select([listener], [], [], 0)[0] == []
    assert outcomes(proxy) == {}
    converse(*waiting)
    assert network.is_captured(proxy, listener)
    assert outcomes(proxy) == {"captured": 2}


@everywhere
def test_a_leg_that_has_sent_nothing_has_the_handshakes_rtt_and_no_timeout_of_seconds(
    shared, place
):
    network, _ = shared
    client, server = network.connect(network.listen())
    client.sendall(b"!")
    assert server.recv(1) == b"!"
    port = client.getsockname()[1]
    legs = network.host_of(place).run(f"ss -HOti src 127.64.0.0/11 dport {port}")
    assert int(re.search(r"rto:(\d+)", legs)[1]) < 1000


@pytest.mark.parametrize("place", ["gateway"])
@pytest.mark.parametrize("option", ["timestamps", "sack", "window_scaling"])
def test_an_end_without_an_option(shared, option):
    network, proxy = shared
    network.client.sysctl({f"net.ipv4.tcp_{option}": 0})
    network.callback(network.client.sysctl, {f"net.ipv4.tcp_{option}": 1})
    wire_name = {"timestamps": "timestamp", "sack": "sack", "window_scaling": "window"}[option]
    for host in (network.client, network.server):
        unagreed = f'tcp flags & syn == 0 tcp option {wire_name} exists counter comment "unagreed"'
        chain(host, "input", unagreed, "meta length > 500 numgen inc mod 1000 3 drop")
    for host in SERVER.values():
        client, server = network.flow(network.listen(host))
        send_bulk(client, server)
        send_bulk(server, client)
    assert counted(network.client) == counted(network.server) == {"unagreed": 0}
    assert outcomes(proxy) == {"captured": 2}


@pytest.mark.parametrize("place", ["gateway", "outbound"])
def test_options_that_a_leg_cannot_have_send_a_connection_direct(shared, place):
    network, proxy = shared
    listener, client = network.listen(), network.socket(network.client, SERVER[4])
    for sock, peer in ((listener, CLIENT[4]), (client, SERVER[4])):
        key = struct.pack("=H2x4s120x2xH4x80s", socket.AF_INET, socket.inet_aton(peer), 3, b"key")
        sock.setsockopt(socket.IPPROTO_TCP, TCP_MD5SIG, key)
    network.flow(listener, client=client)

    network.server.sysctl({"net.ipv4.tcp_fastopen": 0x602})  # For every listener, with no cookie.
    network.client.sysctl({"net.ipv4.tcp_fastopen": 5})
    listener, client = network.listen(), network.socket(network.client, SERVER[4])
    client.settimeout(None)
    client.sendto(b"early", socket.MSG_FASTOPEN, listener.getsockname())
    server = network.enter_context(listener.accept()[0])
    assert server.recv(5) == b"early"
    converse(client, server)
    assert outcomes(proxy) == {"unsupported_option": 2}


@pytest.mark.parametrize("place", ["outbound"])
def test_a_sidecar_leaves_loopback_alone_and_takes_sockets_that_are_bound_or_marked(shared):
    network, proxy = shared
    for host in ("127.0.0.1", "::1", CLIENT[4]):
        assert not network.is_captured(proxy, network.listen(host, namespace=network.client))
    for host in SERVER.values():
        client = network.socket(network.client, host)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 0x40000)
        assert network.is_captured(proxy, network.listen(host), client=client)
    assert outcomes(proxy) == {"captured": 2}


def test_a_sidecar_does_not_capture_its_own_forward(network):
    listener = network.listen()
    forward = f"0.0.0.0:8080={SERVER[4]}:{listener.getsockname()[1]}"
    proxy = network.start("outbound", "--forward", forward)
    client = network.socket(network.site, CLIENT[4])
    client.connect((CLIENT[4], 8080))
    with listener.accept()[0] as server:
        converse(client, server)
    assert outcomes(proxy) == {"bypassed": 1}


@everywhere
def test_what_must_not_break_is_bypassed(shared, place):
    network, proxy = shared
    # An ordinary link-local address, on this test's own server.
    link_local = "169.254.7.2"
    network.server.ip(f"address add {link_local}/32 dev eth0")
    network.site.ip(f"route add {link_local} dev wan0")
    assert not network.is_captured(proxy, network.listen(link_local))
    for host in SERVER.values():
        assert not network.is_captured(proxy, network.listen(host, 179))
        # SSH to another host is scp and rsync too. SSH to this one is the way to repair it.
        assert network.is_captured(proxy, network.listen(host, 22)) == (place != "inbound")
