"""A real proxy on an emulated link. The links are slow, so that a busy machine can hold them."""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from statistics import median

import pytest

from support import require_programs, require_root, wait_until
from warpbench import proxy_process
from warpbench.links.link import INTERVAL_S
from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.testbed import CLIENT_ADDRESS, SERVER_ADDRESS, SITE_ADDRESS, Testbed
from warpbench.workloads.traffic import Route, Traffic

REORDER = {"rate": 20, "jitter": 8, "reorder": 1}


class Upload:
    """Endless flows from the client, through a proxy at the site."""

    def __init__(self, stack, link, arguments, flows):
        self.testbed = testbed = stack.enter_context(Testbed(LinkSpec.parse(link)))
        forward = ["--forward", f"{SITE_ADDRESS}:8080={SERVER_ADDRESS}:80", "--drain-timeout=0"]
        self.proxy = stack.enter_context(
            proxy_process.ProxyProcess(testbed.site, [*forward, *arguments])
        )
        stack.callback(lambda: print(self.proxy.log))
        self.proxy.wait_ready(30)
        self.traffic = stack.enter_context(Traffic(testbed.link, 1))
        testbed.link.start()
        self._received = self.traffic.receive(testbed.server, 80)
        for _ in range(flows):
            self.traffic.upload(Route(testbed.client, SITE_ADDRESS, 8080, "cubic"))

    def paths(self):
        return self.proxy.get_json(f"/api/v1/paths?peer={SERVER_ADDRESS}")["paths"]

    def watch(self, duration_s):
        """The verdict at each tenth of a second."""
        wait_until(self.paths, 30)
        seen, until_s = [], time.monotonic() + duration_s
        while time.monotonic() < until_s:
            seen.append(max(self.paths(), key=lambda path: path["delivered_bytes"])["verdict"])
            time.sleep(0.1)
        assert not self.traffic.problems
        return seen

    def bottleneck(self):
        """Ends the run."""
        return self.testbed.link.stop().bottlenecks[0]

    def goodput_mbps(self, duration_s):
        def reading():
            return time.monotonic(), sum(flow.total_bytes for flow in self._received)

        began_s, before = reading()
        time.sleep(duration_s)
        ended_s, after = reading()
        assert not self.traffic.problems
        return (after - before) * 8 / (ended_s - began_s) / 1e6


@pytest.fixture
def upload():
    require_root()
    with ExitStack() as stack:
        yield lambda link, *arguments, flows=1: Upload(stack, link, arguments, flows)


def share_of(seen, *verdicts):
    return sum(verdict in verdicts for verdict in seen) / len(seen)


def test_reordering_is_jitter_for_most_of_a_run_and_the_link_is_used(upload):
    # At this rate our own queue is near a quarter of 40 ms, so the path is a longer one.
    running = upload({**REORDER, "rtt": 80, "buf": 80, "jitter": 12}, "--congestion=warp")
    running.watch(1)
    seen = running.watch(7)
    # A busy machine stalls the emulator, and the queue that this leaves is a true one.
    assert share_of(seen, "jitter", "both") > 0.8, Counter(seen)
    assert share_of(seen, "jitter") > 0.4, Counter(seen)
    assert [path["flows"] for path in running.paths()] == [1]
    bottleneck = running.bottleneck()
    assert bottleneck.drop_pct < 5
    # What takes reordering for congestion leaves the link nearly empty.
    full_packets = REORDER["rate"] * 1e6 / 8 / MTU_BYTES * INTERVAL_S
    assert median(part.arrived for part in bottleneck.series) > 0.6 * full_packets


@pytest.mark.slow
def test_a_cubic_flows_queue_is_congestion_and_ours_is_not(upload):
    running = upload({"rate": 10, "buf": 100}, "--congestion=warp")
    assert share_of(running.watch(5), "congestion", "both") < 0.4
    running.traffic.receive(running.testbed.server, 81)
    running.traffic.upload(Route(running.testbed.client, SERVER_ADDRESS, 81, "cubic"))
    assert share_of(running.watch(7), "congestion", "both") > 0.5
    assert running.bottleneck().drop_pct < 5


@pytest.mark.parametrize("flows", [1, 16])
@pytest.mark.slow
def test_max_rate_holds(upload, tmp_path, flows):
    config = tmp_path / "warpproxy.toml"
    config.write_text(
        f'version = 1\n[[path]]\nnetwork = "{SERVER_ADDRESS}/32"\nmax_rate = "4 Mbit/s"\n'
    )
    running = upload({"rate": 30}, "--congestion=warp", f"--config={config}", flows=flows)
    wait_until(running.paths)
    time.sleep(1)
    assert 2.5 < running.goodput_mbps(3) < 4.6


@pytest.mark.slow
def test_without_privileges_it_falls_back_visibly_and_still_gives_verdicts(
    upload, tmp_path, monkeypatch
):
    require_programs("setpriv")
    script = tmp_path / "warpproxy"
    script.write_text(
        f'#!/bin/sh\nexec setpriv --bounding-set=-all "{sys.executable}" -m warpproxy "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setattr(proxy_process, "installed_script", lambda _: str(script))
    running = upload(REORDER)
    status = running.proxy.get_json("/api/v1/status")
    assert status["algorithm"] != "warp"
    assert "CAP_BPF" in status["fallback_reason"]
    assert "falling back" in running.proxy.log
    assert "warpproxy_congestion_fallback 1" in running.proxy.get("/metrics")[1]
    assert share_of(running.watch(5), "jitter", "both") > 0.5


@pytest.mark.slow
def test_a_queue_on_the_way_back_is_not_taken_for_ours(upload):
    run = upload({"rate": 20, "buf": 200})
    wait_until(run.paths, 30)
    run.traffic.receive(run.testbed.client, 81)
    run.traffic.upload(Route(run.testbed.server, CLIENT_ADDRESS, 81, "cubic"))
    wait_until(lambda: run.paths()[0]["base_rtt_us"] > 100_000, 30)
    assert share_of(run.watch(3), "congestion", "both") < 0.3
