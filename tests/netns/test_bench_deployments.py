"""`warpbench deployments` measures through its proxies. What it measures is not judged here."""

import json

import pytest

from support import require_programs, require_root, run_script
from warpbench.deployments import trial
from warpbench.deployments.cases import Case
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec

pytestmark = pytest.mark.slow


def test_a_run_is_saved(tmp_path):
    require_root()
    require_programs("iperf3")
    output = tmp_path / "results.json"
    done = run_script(
        "warpbench", "deployments", "both-ends-download", "--seed=1", "-d4", "-o", output
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(output.read_text())["runs"]["both-ends-download"]["1"]["goodput_mbps"] > 0


def test_a_transfer_that_went_direct_is_refused():
    require_programs("iperf3")
    case = Case("", proxies={"near": ("--gateway", "lan0", "--bypass", ":5201")}, tunnel="vxlan")
    with pytest.raises(BenchError, match="went around a proxy"):
        trial.run(case, LinkSpec.parse({"rate": 10, "rtt": 2}), 1, 1, "auto")
