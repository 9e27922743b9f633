"""Which connections lose their TCP timestamps, read from the sockets of a real kernel."""

import socket
from contextlib import ExitStack
from ipaddress import ip_address

import pytest

from warpbench.namespaces import connect
from warpproxy.capture import timestamps
from warpproxy.capture.marks import Kind, mark
from warpproxy.config import Config

HERE = {4: "10.0.0.1", 6: "fd00::1"}
THERE = {4: "10.0.0.2", 6: "fd00::2"}
DIAL_MARK = mark(0, Kind.FORWARD_LEG)


@pytest.fixture
def hosts(new_namespace):
    here, there = new_namespace(), new_namespace()
    connect(here, "10.0.0.1/24", there, "10.0.0.2/24")
    here.ip("address add fd00::1/64 dev eth0 nodad")
    there.ip("address add fd00::2/64 dev eth0 nodad")
    return here, there


def load(namespace, listeners=(), **settings):
    listeners = [(ip_address(host), port) for host, port in listeners]
    chains = timestamps.chains(Config.model_validate(settings), 0, listeners)
    namespace.run("nft -f -", stdin=f"table inet t {{\n{timestamps.sets()}\n{chains}\n}}\n")


def has_timestamps(source, target, host, port=7000, so_mark=0):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as stack:
        listener = stack.enter_context(target.socket(family))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen()
        client = stack.enter_context(source.socket(family))
        client.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, so_mark)
        client.settimeout(5)
        client.connect((host, port))
        server = stack.enter_context(listener.accept()[0])
        options = {
            sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)[5] & 1
            for sock in (client, server)
        }
    (agreed,) = options
    return bool(agreed)


@pytest.mark.parametrize("version", [4, 6])
def test_only_our_own_connections_are_stripped(hosts, version):
    here, there = hosts
    load(here, [("0.0.0.0", 7000), ("fd00::1", 7000)])
    assert not has_timestamps(here, there, THERE[version], so_mark=DIAL_MARK)
    assert not has_timestamps(there, here, HERE[version])
    assert has_timestamps(here, there, THERE[version])
    assert has_timestamps(here, there, THERE[version], so_mark=mark(1, Kind.FORWARD_LEG))
    assert has_timestamps(there, here, HERE[version], port=7001)


@pytest.mark.parametrize(("setting", "kept"), [("auto", True), ("strip", False)])
def test_auto_spares_this_host(hosts, setting, kept):
    here, _ = hosts
    load(here, [("0.0.0.0", 7000)], timestamps=setting)
    for host in ("127.0.0.1", HERE[4]):
        assert has_timestamps(here, here, host) == kept
        assert has_timestamps(here, here, host, port=7001, so_mark=DIAL_MARK) == kept


def test_the_longest_prefix_decides(hosts):
    here, there = hosts
    paths = [
        {"network": "10.0.0.0/8", "timestamps": "strip"},
        {"network": "10.0.0.2/32", "timestamps": "keep"},
        {"network": "fd00::/8", "timestamps": "strip"},
    ]
    load(here, [("0.0.0.0", 7000)], timestamps="keep", path=paths)
    assert has_timestamps(here, there, THERE[4], so_mark=DIAL_MARK)
    assert has_timestamps(there, here, HERE[4])
    assert not has_timestamps(here, there, THERE[6], so_mark=DIAL_MARK)


def test_auto_leaves_a_busy_peer_ports_that_can_be_reused(hosts):
    here, there = hosts
    load(here)
    kept = [
        has_timestamps(here, there, THERE[4], so_mark=DIAL_MARK)
        for _ in range(2 * timestamps.STRIP_BURST)
    ]
    assert not any(kept[: timestamps.STRIP_BURST])
    assert any(kept)
    assert not has_timestamps(here, there, THERE[6], so_mark=DIAL_MARK)


def test_auto_spares_a_fast_peer(hosts):
    here, there = hosts
    load(here)
    here.run("nft add element inet t fast_peers4 { 10.0.0.2 }")
    assert has_timestamps(here, there, THERE[4], so_mark=DIAL_MARK)
