"""The topology `sites` measures through its proxies. What it measures is not judged here."""

import pytest

from support import require_root, run_script
from warpbench.contenders import CONTENDERS
from warpbench.results import Results
from warpbench.runner import run_trial
from warpbench.scenario import load_scenarios
from warpbench.trial import Trial

pytestmark = pytest.mark.slow


def test_a_run_is_saved(tmp_path):
    require_root()
    output = tmp_path / "results.json"
    arguments = ["both-ends-download", "--seed=1", "-d0.5", "-o", output]
    done = run_script("warpbench", "deployments", *arguments)
    assert done.returncode == 0, done.stderr
    runs = Results.load(output).runs_of("both-ends-download")
    assert [run.figures.goodput_mbps > 0 for (run,) in runs.values()] == [True, True]


def test_a_transfer_that_went_direct_is_refused():
    changes = {"proxy_args": ["--bypass", ":5201"], "seconds": 0.5}
    scenario = load_scenarios("deployments")["vxlan"].changed(changes)
    (problem,) = run_trial(Trial("", scenario, CONTENDERS["auto"], 1)).problems
    assert "went around a proxy" in problem
