"""The diagnosis of a real gateway. `python -m warpbench.diagnosis.sites` watches for longer."""

import time

import pytest

from support import require_root, wait_until
from support.capture import run_in
from warpbench.diagnosis.sites import SITES, answer_of, running, watch
from warpbench.linkspec import LinkSpec
from warpbench.testbed import CLIENT_ADDRESS, SERVER_ADDRESS, Testbed
from warpbench.workloads.traffic import Route, Traffic

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _ebpf():
    require_root()


@pytest.mark.parametrize("name", list(SITES))
def test_the_answer_comes_and_stays(name):
    site = SITES[name]
    with running(site) as proxy:
        wait_until(lambda: answer_of(proxy.get_json("/api/v1/status")) == site.answer, 30)
        looks = watch(proxy, 2)
    assert {answer_of(status) for status in looks} == {site.answer}
    if name == "tokens":
        assert 0.01 < looks[-1]["trouble"]["worst"]["loss_ratio"] < 0.04
    if name == "rivals":
        assert looks[-1]["uplink"]["summary"].startswith("Other traffic keeps a queue")


def test_an_outage_is_named_logged_once_and_remembered(start_proxy, tmp_path):
    flags = "--gateway", "lan0", "--drain-timeout", 0, "--state-dir", tmp_path
    with Testbed(LinkSpec.parse({"rate": 8})) as testbed, Traffic(testbed.link, 1) as traffic:
        proxy = start_proxy(*flags, namespace=testbed.site)
        testbed.link.start()
        traffic.receive(testbed.server, 80)
        traffic.burst(Route(testbed.client, SERVER_ADDRESS, 80, "cubic"), 5000, 0, 0.2)

        def diagnosis():
            paths = proxy.get_json(f"/api/v1/paths?peer={SERVER_ADDRESS}")["paths"]
            return paths and paths[0]["diagnosis"]

        wait_until(diagnosis)
        drop = "chain in { type filter hook input priority 0; policy drop; }"
        testbed.server.run("nft -f -", stdin=f"table inet outage {{\n{drop}\n}}\n")
        wait_until(lambda: diagnosis() == "unreachable")
        time.sleep(1.2)
        assert proxy.log.count(f"{SERVER_ADDRESS}: Unreachable") == 1
        testbed.server.run("nft delete table inet outage")
        wait_until(lambda: diagnosis() != "unreachable", 30)
        proxy.stop()
        later = start_proxy(*flags, namespace=testbed.site)
        told = run_in(
            testbed.site, "explain", "--since=1h", f"--admin=127.0.0.1:{later.admin_port}"
        )
    assert f"{SERVER_ADDRESS}: Unreachable: data waits" in told.stdout
    assert "s of trouble (unreachable)" in told.stdout


def test_a_hub_does_not_disown_the_download_that_it_speeds_up(start_proxy):
    """Its clients are behind the bad link, and the server is near."""
    link = LinkSpec.parse({"rate": 5, "jitter": 8, "reorder": 1, "loss": 1})
    with (
        Testbed(link, near=LinkSpec.parse({"rtt": 4})) as testbed,
        Traffic(testbed.link, 1) as traffic,
    ):
        hub, server, client = testbed.site, testbed.client, testbed.server
        proxy = start_proxy("--gateway", "wan0", "--drain-timeout", 0, namespace=hub)
        testbed.link.start()
        traffic.serve(server, 80, "cubic")
        traffic.download(Route(client, CLIENT_ADDRESS, 80, "cubic"))

        def downloads():
            return proxy.get_json("/api/v1/packets")["reports"]

        wait_until(lambda: [each["diagnosis"] for each in downloads()] == ["slow-receiver"], 20)
        wait_until(lambda: proxy.get_json("/api/v1/status")["trouble"]["worst"], 20)
        told = run_in(hub, "explain", f"--admin=127.0.0.1:{proxy.admin_port}").stdout
        told += run_in(hub, "doctor").stdout
    assert "warpproxy rides it out" in told
    assert "cannot speed" not in told
    assert "more gateways" not in told


def test_a_clients_upload_is_no_download(start_proxy):
    with (
        Testbed(LinkSpec.parse({"rate": 5}), near=LinkSpec.parse({"rtt": 4})) as testbed,
        Traffic(testbed.link, 1) as traffic,
    ):
        proxy = start_proxy("--gateway", "lan0", "--drain-timeout", 0, namespace=testbed.site)
        testbed.link.start()
        received = traffic.receive(testbed.server, 80)
        traffic.upload(Route(testbed.client, SERVER_ADDRESS, 80, "cubic"))
        wait_until(lambda: received)
        assert proxy.get_json("/api/v1/packets")["reports"] == []
