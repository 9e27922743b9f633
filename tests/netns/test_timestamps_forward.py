"""The timestamp rules of a running proxy."""

import signal

import pytest

from support import wait_until
from support.capture import (
    SERVER,
    SITE_LAN,
    clock_is_coarse,
    converse,
    has_timestamps,
    sacks_lose_timestamps,
)

pytestmark = pytest.mark.slow


def legs_with_timestamps(network, port, listener):
    """The client's leg and the server's."""
    client = network.socket(network.client, SITE_LAN[4])
    client.connect((SITE_LAN[4], port))
    with listener.accept()[0] as server:
        converse(client, server)
        return [has_timestamps(client), has_timestamps(server)]


def test_proxies_side_by_side_keep_their_own_settings(network, start_proxy, tmp_path):
    listener = network.listen(port=80)
    config = tmp_path / "warpproxy.toml"
    config.write_text(
        f'timestamps = "strip"\n[[path]]\nnetwork = "{SERVER[4]}"\ntimestamps = "keep"'
    )
    settings = {8001: ["--timestamps", "strip"], 8002: [], 8003: ["--config", config]}
    proxies = {
        port: start_proxy(
            f"--forward=0.0.0.0:{port}={SERVER[4]}:80", *flags, namespace=network.site, wait=False
        )
        for port, flags in settings.items()
    }
    for proxy in proxies.values():
        proxy.wait_ready()
    assert {port: legs_with_timestamps(network, port, listener) for port in proxies} == {
        8001: [False, False],
        8002: [True, True],
        8003: [False, True],
    }
    assert all(map(has_timestamps, network.connect(listener))), "a routed connection is not ours"
    client = network.socket(network.client, SITE_LAN[4])
    client.connect((SITE_LAN[4], 8002))
    with listener.accept()[0] as server:
        assert sacks_lose_timestamps(network.site, client, network.server, server)
        assert sacks_lose_timestamps(network.site, server, network.client, client)
    network.site.run("nft delete table inet site")

    config.write_text(
        'timestamps = "keep"\n[[path]]\nnetwork = "10.2.0.0/24"\ntimestamps = "strip"'
    )
    proxies[8003].process.send_signal(signal.SIGHUP)
    wait_until(lambda: "config reloaded" in proxies[8003].log)
    assert legs_with_timestamps(network, 8003, listener) == [True, False]

    for proxy in proxies.values():
        proxy.process.kill()
        proxy.process.wait()
    assert network.site.run("nft list ruleset") == ""


def test_a_flow_keeps_its_rules_and_its_coarse_clock_through_a_handover(network, start_proxy):
    listener = network.listen(port=80)
    forward = f"--forward=0.0.0.0:8001={SERVER[4]}:80"
    old = start_proxy(forward, namespace=network.site)
    client = network.socket(network.client, SITE_LAN[4])
    client.connect((SITE_LAN[4], 8001))
    with listener.accept()[0] as server:
        assert sacks_lose_timestamps(network.site, client, network.server, server)
        start_proxy(forward, "--take-over", old.process.pid, namespace=network.site, wait=False)
        wait_until(lambda: converse(client, server) or old.process.poll() == 0, 30)
        assert clock_is_coarse(client, network.server, server)
        assert sacks_lose_timestamps(network.site, client, network.server, server)
