"""The operator's tools, on a real proxy and a jittery link."""

import json

import pytest

from support import run_script, wait_until
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import installed_script
from warpbench.testbed import SERVER_ADDRESS, SITE_ADDRESS, Testbed
from warpbench.workloads.traffic import Route, Traffic

pytestmark = pytest.mark.slow


def test_a_jittery_path_is_explained_recorded_and_replayed(start_proxy, tmp_path):
    file = tmp_path / "path.jsonl"
    link = LinkSpec.parse({"rate": 20, "jitter": 8, "reorder": 1})
    with Testbed(link) as testbed, Traffic(testbed.link, 1) as traffic:
        forward = f"{SITE_ADDRESS}:80={SERVER_ADDRESS}:80"
        proxy = start_proxy("--forward", forward, "--drain-timeout", 0, namespace=testbed.site)

        def run(*arguments):
            admin = f"--admin=127.0.0.1:{proxy.admin_port}"
            return testbed.site.run([installed_script("warpproxy"), *arguments, admin])

        testbed.link.start()
        traffic.receive(testbed.server, 80)
        traffic.upload(Route(testbed.client, SITE_ADDRESS, 80, "cubic"))
        wait_until(lambda: "Jitter, not congestion" in run("explain"), 30)
        [path] = proxy.get_json(f"/api/v1/paths?peer={SERVER_ADDRESS}")["paths"]
        assert proxy.get_json(f"/api/v1/paths/{path['id']}/history")["samples"]
        assert SERVER_ADDRESS in run("record", SERVER_ADDRESS, "--duration=5", f"--output={file}")

    whole = run_script("warpproxy", "replay", file, "--json")
    assert (whole.stdout, whole.stderr) == (
        run_script("warpproxy", "replay", file, "--json").stdout,
        "",
    )
    result = json.loads(whole.stdout)
    assert result["complete"]
    assert result["verdict_shares"]["jitter"] > 0.3
    assert result["decisions"]
    assert not any("advice" in decision["reason"] for decision in result["decisions"])

    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    cut = run_script("warpproxy", "replay", file)
    assert (cut.returncode, "cut off" in cut.stderr, "At the end: " in cut.stdout) == (
        0,
        True,
        True,
    )
