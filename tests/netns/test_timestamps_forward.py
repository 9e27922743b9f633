"""Timestamp stripping in a running `--forward` proxy."""

import signal
from dataclasses import replace
from ipaddress import ip_address

from support import wait_until
from support.capture import SERVER, SITE_LAN, converse, has_timestamps
from warpproxy.congestion import PathStatus, Verdict
from warpproxy.proxy.timestamps import fast_peers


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
    config.write_text(f'[[path]]\nnetwork = "{SERVER[4]}"\ntimestamps = "keep"')
    settings = {8001: [], 8002: ["--timestamps", "keep"], 8003: ["--config", config]}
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


def test_only_a_clear_path_near_the_bound_is_spared():
    blank = PathStatus(**dict.fromkeys(PathStatus.__slots__, 0))
    fast = replace(
        blank, peer="10.0.0.1", verdict=Verdict.CLEAR, delivery_rate_bps=9.5e8, base_rtt_us=5000
    )
    others = [
        replace(fast, peer="10.0.0.2", verdict=Verdict.JITTER),
        replace(fast, peer="10.0.0.3", delivery_rate_bps=1e8),
        replace(fast, peer="10.0.0.4", base_rtt_us=100),
    ]
    assert fast_peers([fast, *others]) == {ip_address("10.0.0.1")}
