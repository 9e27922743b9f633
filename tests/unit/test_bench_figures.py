"""`warpbench figures`, on a copy of the manual and on short simulated runs."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from warpbench.cli.figures import command
from warpbench.errors import BenchError
from warpbench.manual import pages
from warpbench.manual.sections import PRINTED, SECTIONS, Section
from warpbench.results import Results
from warpbench.scenario import Scenario
from warpbench.sim.runs import simulated_run

CHECKOUT = Path(__file__).parents[2]
SCENARIO = Scenario(link={"rate": 10}, duration_s=1, goodput=5)


@pytest.fixture(autouse=True)
def manual(tmp_path, monkeypatch):
    shutil.copy(CHECKOUT / "README.md", tmp_path)
    shutil.copytree(CHECKOUT / "docs", tmp_path / "docs")
    monkeypatch.chdir(tmp_path)


def save(file, row, contender, commit, mbps):
    run = simulated_run(row, SCENARIO, contender, seed=1)
    run.commit, run.figures.goodput_mbps = commit, mbps
    words = ["run", "-r", row, "--traces", "/home/me/traces", "-o", file, "-d", "1"]
    results = Results.begin(words, "emulator", {row: SCENARIO})
    results.runs.append(run)
    results.save(Path("raw/scorecard", file))


def figures(*words):
    CliRunner().invoke(command, ["raw", *words], catch_exceptions=False)
    return pages.read_pages(Path())


def test_each_block_has_one_place_in_the_manual():
    blocks = [name for section in SECTIONS.values() for name in section.blocks]
    assert sorted(pages.block_names(pages.read_pages(CHECKOUT))) == sorted(blocks)


def test_files_are_merged_and_the_caption_names_their_commits():
    before = pages.read_pages(Path())
    save("a.json", "clean", "warp", "1111111", 9)
    save("b.json", "loss", "warp", "1111111", 4)
    save("old/c.json", "loss", "bbr", None, 8)
    with pytest.raises(BenchError, match="names no commit"):
        figures()
    Path("raw/scorecard/old/COMMIT").write_text("0000000\n")
    after = figures()
    readme, benchmarks = after[Path("README.md")], after[Path("docs/benchmarks.md")]
    assert "| clean |  |  | 9.0 |" in readme
    assert "`loss`, at 10 Mbit/s |  | 8.0 | 4.0 |" in readme
    assert "Commit 1111111, `warpbench run --traces TRACES -d 1`" in readme
    assert "some from 0000000" in readme
    assert "| loss | goodput 4 \\< 5 |" in benchmarks
    assert "Not measured: reorder-light" in benchmarks
    assert sum(before[path] != after[path] for path in before) == 2
    assert figures() == after


def test_runs_of_two_commits_are_refused_and_other_sections_ignore_them():
    before = pages.read_pages(Path())
    save("a.json", "clean", "warp", "1111111", 9)
    save("b.json", "loss", "warp", "2222222", 9)
    with pytest.raises(BenchError, match="1111111 and 2222222"):
        figures()
    with pytest.raises(BenchError, match="no results"):
        figures("relay")
    assert pages.read_pages(Path()) == before


def measure_printed(monkeypatch, script):
    Path("check.py").write_text(script)
    section = Section([f"{PRINTED} python check.py"], SECTIONS["gain"].blocks)
    monkeypatch.setitem(SECTIONS, "gain", section)
    return figures("gain", "--measure")[Path("docs/gain.md")]


def test_what_a_check_prints_is_shown_even_if_it_fails_and_is_measured_once(monkeypatch):
    monkeypatch.setattr("warpbench.results.measured_commit", lambda: "1111111")
    page = measure_printed(monkeypatch, "print('a ratio of 2'); exit(3)")
    assert "$ python check.py\na ratio of 2\n(failed, with status 3)\n```\n\nCommit 1111111" in page
    assert measure_printed(monkeypatch, "print('another ratio')") == page


def test_a_check_that_could_not_run_leaves_no_result(monkeypatch):
    with pytest.raises(BenchError, match="printed nothing, and ended with status 1"):
        measure_printed(monkeypatch, "exit('PyTorch is missing')")
    assert not list(Path("raw").rglob("*.json"))
