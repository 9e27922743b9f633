"""What each release's bench stored still opens whole. That release's bench wrote the samples."""

import json
from pathlib import Path

import pytest

from warpbench.errors import BenchError
from warpbench.report import summary
from warpbench.report.page import render_page
from warpbench.report.targets import check_targets
from warpbench.results import Results
from warpbench.scenario import load_scenarios

STORED = Path(__file__).parents[1] / "stored"
FIRST, SECOND = STORED / "warpbench-1", STORED / "warpbench-0.2.0"


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def floats(content):
    if isinstance(content, dict | list):
        values = content.values() if isinstance(content, dict) else content
        return {number for value in values for number in floats(value)}
    return {content} if isinstance(content, float) and content else set()


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)
def test_scenarios_mean_what_they_meant_and_their_results_lose_nothing(release, tmp_path):
    results = Results.load(release / "results.json")
    assert load_scenarios(release / "scenarios.toml") == results.scenarios
    assert len(summary.targets_table(results).rows) == 1
    results.save(tmp_path / "again.json")
    stored, again = (
        json.loads(path.read_text()) for path in (release / "results.json", tmp_path / "again.json")
    )
    assert holds(again, stored | {"version": 2})


@pytest.mark.parametrize("path", sorted(STORED.glob("warpbench-*/*.json")), ids=lambda p: p.name)
def test_every_commands_file_opens_with_all_its_figures(path, tmp_path):
    results = Results.load(path)
    assert floats(json.loads(path.read_text())) <= floats(results.model_dump(mode="json")) | {1.0}
    assert all(name in render_page(results) for name in results.scenarios)
    results.save(tmp_path / "again.json.gz")
    assert Results.load(tmp_path / "again.json.gz") == results


def judged(file):
    results = Results.load(SECOND / file)
    return [
        str(check)
        for name, scenario in results.scenarios.items()
        for check in check_targets(scenario, results.runs_of(name))
    ]


def test_cases_are_judged_by_the_scenarios_of_their_names():
    assert judged("deployments.json") == ["of_cubic 14.2 >= 5"]
    assert judged("packets.json") == [
        "goodput_mbps 29.8 >= 26",
        "extra_bytes_pct 10.1 <= 15",
        "goodput_mbps / cubic 0.801 < 0.98",
    ]
    assert judged("scale-out.json")[0] == "goodput 32.9 < 45"
    assert sum(map(summary.is_doubtful, Results.load(SECOND / "packets.json").runs)) == 1


def test_a_training_run_keeps_its_job():
    """The sample's timings are made up."""
    results = Results.load(FIRST / "training.json")
    (scenario,), (run,) = results.scenarios.values(), results.runs
    assert (scenario.workload, scenario.step_mb, scenario.link.jitter_ms) == ("allreduce", 4, 5)
    assert (run.figures.message_mean_ms, run.digest) == (375, "3")


def test_a_stored_table_becomes_notes():
    assert "case: cap-alone; figure: first, Mbit/s" in Results.load(SECOND / "groups.json").notes[1]


@pytest.mark.parametrize(("whole", "broken"), [("[0.5,0.25]", "[]"), ('"workload"', '"work"')])
def test_a_damaged_old_file_is_refused(tmp_path, whole, broken):
    (path := tmp_path / "old").write_text(
        (FIRST / "training.json").read_text().replace(whole, broken)
    )
    with pytest.raises(BenchError, match="damaged"):
        Results.load(path)
