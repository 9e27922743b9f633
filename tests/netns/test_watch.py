"""--observe-only at a gateway or a sidecar, on a real kernel."""

import itertools
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import require_root, wait_until
from support.capture import (
    CLIENT,
    SERVER,
    SITE_LAN,
    everywhere,
    kernel_state,
    make_bridge,
    run_in,
    send_bulk,
    without_capabilities,
)
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import CLIENT_ADDRESS, SERVER_ADDRESS, Testbed
from warpbench.workloads.traffic import Route, Traffic

LINKS = {
    "loss": {"rtt": 30, "loss": 3},
    "reordering": {"jitter": 8, "reorder": 1},
    "congestion": {"rate": 5, "buf": 140},
}


@pytest.fixture(autouse=True)
def _ebpf():
    require_root()


def reports(proxy):
    found = proxy.get_json("/api/v1/packets")["reports"]
    return {(each["peer"], each["kind"]): each for each in found}


def seen_bytes(proxy):
    return {key: each["figures"]["bytes"] for key, each in reports(proxy).items()}


@everywhere
def test_it_changes_nothing_and_counts_each_byte_once(network, place):
    host = network.host_of(place)
    before, open_before = kernel_state(host), network.connect(network.listen(SERVER[6]))
    proxy = network.start(place, "--observe-only")
    expected = {}
    for version, pair in ((4, network.connect(network.listen())), (6, open_before)):
        near, far = reversed(pair) if place == "inbound" else pair
        peer = (CLIENT if place == "inbound" else SERVER)[version]
        send_bulk(near, far, 300_000)
        send_bulk(far, near, 200_000)
        expected |= {(peer, "upload"): 300_000, (peer, "download"): 200_000}
    # A gateway takes up an open connection at the first packet that it forwards to its LAN.
    wait_until(lambda: seen_bytes(proxy) == pytest.approx(expected, rel=0.1))
    assert all(size == expected[key] for key, size in seen_bytes(proxy).items() if "." in key[0])
    assert kernel_state(host) == before
    status = proxy.get_json("/api/v1/status")
    assert (status["passive"], status["ready"], status["flows"]) == (True, True, 0)


def test_it_follows_the_policy_and_leaves_out_the_gateways_own(network, tmp_path):
    config = tmp_path / "warpproxy.toml"
    config.write_text(f'[capture]\naccelerate = ["{CLIENT[4]}"]\nbypass = [":8001"]')
    proxy = network.start("gateway", "--observe-only", "--config", config)
    listed, bypassed = (network.connect(network.listen(port=port)) for port in (8000, 8001))
    unlisted = network.connect(network.listen(SERVER[6]))
    own = network.connect(network.listen(SITE_LAN[4], namespace=network.site))

    def send():
        for pair, size in ((own, 1), (unlisted, 20), (bypassed, 300), (listed, 4000)):
            send_bulk(*pair, size)

    send()
    wait_until(lambda: seen_bytes(proxy) == {(SERVER[4], "upload"): 4000})
    config.write_text('[capture]\nbypass = [":8000"]')
    proxy.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "config reloaded" in proxy.log)
    send()
    after = {(SERVER[4], "upload"): 4300, (SERVER[6], "upload"): 20}
    wait_until(lambda: seen_bytes(proxy) == after)


def test_a_sidecar_leaves_out_what_its_host_routes(network, start_proxy):
    proxy = start_proxy("--sidecar", "--observe-only", namespace=network.site)
    listener = network.listen()
    network.flow(listener)
    send_bulk(*network.connect(listener, namespace=network.site), 500)
    wait_until(lambda: seen_bytes(proxy) == {(SERVER[4], "upload"): 500})


@pytest.mark.slow
def test_the_commands_tell_what_was_watched(network):
    flags = "--gateway", "lan0", "--observe-only"
    proxy = network.start("gateway", "--observe-only")
    send_bulk(*network.connect(network.listen()), 2000)
    wait_until(lambda: reports(proxy))
    admin = f"--admin=127.0.0.1:{proxy.admin_port}"
    for command in ("status", "explain"):
        told = " ".join(run_in(network.site, command, admin).stdout.split())
        assert f"{SERVER[4]} (upload): 2 segments were seen." in told
        assert "Peers seen: 1, of which 0 had enough traffic" in told
        assert "idle" not in told.lower()
    metric = f'warpproxy_watched_loss_ratio{{direction="upload",peer="{SERVER[4]}"}} 0.0'
    assert metric in proxy.get("/metrics")[1]
    for before, status in (((), "ok"), (without_capabilities("net_raw"), "fail")):
        told = run_in(network.site, "doctor", "--json", *flags, before=before).stdout
        assert [each["status"] for each in json.loads(told)["findings"]] == [status, "ok"]
    found = f"process {proxy.process.pid} only watches, and speeds nothing up; peers seen: 1"
    assert found in run_in(network.site, "doctor").stdout


def watch_link(fault, kind):
    flags = "--gateway", "lan0", "--observe-only"
    with (
        Testbed(LinkSpec.parse(LINKS[fault]), data_to_client=kind == "download") as testbed,
        Traffic(testbed.link, 1) as traffic,
        ProxyProcess(testbed.site, flags) as proxy,
    ):
        proxy.wait_ready()
        testbed.link.start()
        sender, receiver, address = testbed.client, testbed.server, SERVER_ADDRESS
        if kind == "download":
            sender, receiver, address = receiver, sender, CLIENT_ADDRESS
        traffic.receive(receiver, 80)
        route = Route(sender, address, 80, "cubic")
        for _ in range(2):
            if fault == "congestion":
                traffic.upload(route)
            else:
                traffic.burst(route, 30_000, 0, 0.1)
        time.sleep(5)
        wait_until(lambda: reports(proxy)[SERVER_ADDRESS, kind]["figures"]["segments"] > 2000, 30)
        return reports(proxy)[SERVER_ADDRESS, kind]


@pytest.mark.slow
def test_loss_reordering_and_a_queue_are_told_apart_in_both_directions():
    cases = list(itertools.product(LINKS, ("upload", "download")))
    with ThreadPoolExecutor(len(cases)) as threads:
        found = list(threads.map(lambda case: watch_link(*case), cases))
    for (fault, kind), report in zip(cases, found, strict=True):
        figures = report["figures"]
        print(kind, report["finding"], figures)
        assert report["diagnosis"] == fault
        assert ("second box" in report["action"]) == ((fault, kind) == ("loss", "download"))
        if fault == "loss":
            assert 0.015 < figures["loss_ratio"] < 0.06
        if fault == "congestion":
            assert 40_000 < figures["queue_us"] < 150_000


def test_a_bridge_is_watched_at_its_port(network):
    make_bridge(network)
    proxy = network.start("gateway", "--observe-only")
    network.flow(network.listen())
    both_ways = {(SERVER[4], "upload"): 20_000, (SERVER[4], "download"): 20_000}
    wait_until(lambda: seen_bytes(proxy) == both_ways)
