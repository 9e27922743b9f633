"""`warpbench figures`, on a copy of the manual and on short simulated runs."""

import gzip
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from warpbench.cli import figures
from warpbench.cli.choice import Choice
from warpbench.errors import BenchError
from warpbench.report import manual
from warpbench.results import Results
from warpbench.scenario import Scenario

CHECKOUT = Path(__file__).parents[2]
ROWS = {
    "starlink": Scenario(link={"rate": 10, "delays": "flat.delay"}, duration_s=1, goodput=50),
    "other": Scenario(link={"rate": 5}, duration_s=1),
}


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    (tmp_path / "docs/images").mkdir(parents=True)
    for page in ("README.md", "docs/benchmarks.md"):
        shutil.copy(CHECKOUT / page, tmp_path / page)
    (tmp_path / "flat.delay").write_text("10\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warpbench.results.measured_commit", lambda: "1111111")


@pytest.fixture
def simulated(monkeypatch):
    choice = Choice(ROWS, contenders=["cubic,bbr,warp"], simulated=True)
    monkeypatch.setattr(figures, "SECTIONS", {"recorded": figures.Section(choice)})
    monkeypatch.setattr(figures, "isolate", lambda trials: None)


def invoke(*words):
    return CliRunner().invoke(figures.command, ["raw", *words], catch_exceptions=False).stdout


def test_each_block_has_one_place_in_the_manual():
    found = manual.block_names(manual.read_pages(CHECKOUT))
    assert sorted(found) == sorted([*manual.TABLES, "build", "random", "headline"])


def test_every_section_names_rows_that_exist():
    assert "unknown scenario" not in invoke("--dry-run")
    assert not Path("raw").exists()


def test_it_measures_stores_and_rewrites_and_then_resumes(simulated, tmp_path, monkeypatch):
    arguments = "--traces", str(tmp_path)
    assert "18 runs" in invoke("--measure", *arguments)
    stored = Path("raw/recorded/runs.json.gz")
    assert str(tmp_path).encode() not in gzip.decompress(stored.read_bytes())
    benchmarks = Path("docs/benchmarks.md").read_text()
    assert "Measured at commit 1111111" in benchmarks
    assert "missed: goodput" in benchmarks
    assert "Starlink, recorded" in Path("README.md").read_text()
    assert Path(manual.PLOT).read_text().count("<circle") == 12

    results = Results.load(stored)
    results.runs.pop()
    results.save(stored)
    assert " 1 runs" in invoke("--measure", *arguments)
    assert Path("docs/benchmarks.md").read_text() == benchmarks
    monkeypatch.setattr("warpbench.results.measured_commit", lambda: "2222222")
    assert "18 runs" in invoke("--dry-run", *arguments)


def test_the_worst_row_is_computed_and_two_builds_are_both_named(simulated):
    invoke("--measure", "--seed=1")
    results = Results.load(Path("raw/recorded/runs.json.gz"))
    for run in results.runs:
        is_slow = (run.scenario, run.contender) == ("other", "warp")
        run.figures.goodput_mbps, run.commit = (2, "2222222") if is_slow else (8, run.commit)
    results.save(Path("raw/recorded/runs.json.gz"))
    invoke()
    assert (
        "worst of 2 scenarios, at 0.25x the better speed: `other` | 8 Mbit/s"
        in Path("README.md").read_text()
    )
    assert all(
        commit in Path("docs/benchmarks.md").read_text() for commit in ("1111111", "2222222")
    )


def test_without_results_nothing_changes():
    before = manual.read_pages(Path())
    with pytest.raises(BenchError, match="no results"):
        invoke()
    assert manual.read_pages(Path()) == before
