"""A real proxy on an emulated link. The links are slow, so that a busy machine can hold them."""

import sys
import time
from contextlib import ExitStack

import pytest

from support import require_programs, require_root, wait_until
from warpbench import proxy_process
from warpbench.linkspec import LinkSpec
from warpbench.testbed import SERVER_ADDRESS, SITE_ADDRESS, Testbed
from warpbench.traffic import Route, Traffic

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

    def wait_for_verdict(self, *verdicts):
        """One that holds for a second, so that a passing state does not count."""

        def holds():
            for _ in range(10):
                if not any(path["verdict"] in verdicts for path in self.paths()):
                    return False
                time.sleep(0.1)
            return True

        wait_until(holds, 30, verdicts)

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


def test_reordering_is_jitter_and_the_rate_holds(upload):
    running = upload(REORDER, "--congestion=warp")
    running.wait_for_verdict("jitter")
    wait_until(lambda: running.goodput_mbps(1) > 12, 30)
    assert [path["flows"] for path in running.paths()] == [1]


def test_a_cubic_flows_queue_is_congestion(upload):
    running = upload({"rate": 20}, "--congestion=warp")
    running.wait_for_verdict("clear")
    running.traffic.receive(running.testbed.server, 81)
    running.traffic.upload(Route(running.testbed.client, SERVER_ADDRESS, 81, "cubic"))
    running.wait_for_verdict("congestion")


@pytest.mark.parametrize("flows", [1, 16])
def test_max_rate_holds(upload, tmp_path, flows):
    config = tmp_path / "warpproxy.toml"
    config.write_text(
        f'version = 1\n[[path]]\nnetwork = "{SERVER_ADDRESS}/32"\nmax_rate = "4 Mbit/s"\n'
    )
    running = upload({"rate": 30}, "--congestion=warp", f"--config={config}", flows=flows)
    wait_until(running.paths)
    time.sleep(1)
    assert 2.5 < running.goodput_mbps(2) < 4.6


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
    running.wait_for_verdict("jitter", "both")
