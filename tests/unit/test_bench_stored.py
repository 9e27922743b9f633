"""What the first release's bench stored still opens whole. That release wrote the samples."""

import json
from pathlib import Path

from warpbench.report import summary
from warpbench.report.page import render_page
from warpbench.results import Results
from warpbench.scenario import load_scenarios
from warpbench.training.results import Results as TrainingResults

STORED = Path(__file__).parents[1] / "stored" / "warpbench-1"


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_scenario_file_means_what_it_meant():
    assert (
        load_scenarios(STORED / "scenarios.toml") == Results.load(STORED / "results.json").scenarios
    )


def test_results_open_and_are_saved_again_without_loss(tmp_path):
    results = Results.load(STORED / "results.json")
    assert summary.targets_table(results).title == "Targets: 1 of 1 scenarios pass"
    assert "steps" in render_page(results)
    results.save(tmp_path / "again.json")
    stored, again = (
        json.loads(path.read_text()) for path in (STORED / "results.json", tmp_path / "again.json")
    )
    assert holds(again, stored)


def test_training_results_open_and_are_saved_again_without_loss(tmp_path):
    """The sample's timings are made up."""
    TrainingResults.load(STORED / "training.json").save(tmp_path / "again.json")
    stored, again = (
        json.loads(path.read_text()) for path in (STORED / "training.json", tmp_path / "again.json")
    )
    assert holds(again, stored)
