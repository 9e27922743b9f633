"""The training bench's arithmetic and files. None of it needs PyTorch."""

from xml.etree import ElementTree

import pytest

from support import run_script
from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.results import Machine
from warpbench.training import summary
from warpbench.training.plot import sweep_plot
from warpbench.training.results import Results, Run, Workload


def make_run(contender, steps_s, jitter_ms=5, job="allreduce", **changes):
    fields = {
        "workload": Workload(job=job, ranks=2, size_bytes=16_000_000, steps=3),
        "link": LinkSpec.parse({"rtt": 20, "jitter": jitter_ms, "reorder": bool(jitter_ms)}),
        "contender": contender,
        "seed": 1,
        "steps_s": steps_s,
        "result": "a",
        "drop_pct": 0,
        "machine_cpu_pct": 10,
        "emulator_late_pct": 0,
        "emulator_fell_behind": False,
    }
    return Run(**fields | changes)


def saved(path, runs):
    Results(command=[], machine=Machine.this(), torch="2", runs=runs).save(path)
    return path


def test_the_proxy_is_held_against_the_better_baseline_and_the_clean_link():
    runs = [
        make_run("warp", [2, 9]),
        make_run("warp", [1], machine_cpu_pct=99),
        make_run("cubic", [12]),
        make_run("bbr", [8]),
        make_run("cubic", [1.6], jitter_ms=0),
        make_run("bbr", [1.7], jitter_ms=0),
    ]
    cells, _ = summary.table(runs).rows[-1]
    assert cells[2:] == ["proxy, warp", "3", "2.000", "9.000", "0.0", "4.00x", "1.25x", "CPU"]


def test_the_plot_marks_doubtful_points():
    runs = [make_run(name, [ms + 1], ms) for name in ("bbr", "warp") for ms in (0.02, 1)]
    runs.append(make_run("warp", [2], 10, emulator_fell_behind=True))
    circles = ElementTree.fromstring(sweep_plot(runs)).findall(".//{*}circle")
    assert [circle.get("fill") == "#fff" for circle in circles] == [False] * 4 + [True]
    with pytest.raises(BenchError, match="two values of jitter"):
        sweep_plot(runs[:1])


def test_different_parameters_fail_the_report(tmp_path):
    direct = saved(tmp_path / "direct.json", [make_run("bbr", [1], job="ddp")])
    proxied = saved(tmp_path / "proxied.json", [make_run("warp", [1], job="ddp", result="b")])
    result = run_script("warpbench", "training", "report", direct, proxied)
    assert (result.returncode, "different parameters" in result.stderr) == (1, True)


def test_a_results_file_is_read_back_or_refused(tmp_path):
    runs = [make_run("bbr", [1.5])]
    path = saved(tmp_path / "results.json", runs)
    assert Results.load(path).runs == runs
    whole = path.read_text()
    for content, message in [
        (whole[:-9], "no training results"),
        (whole.replace('"version":1', '"version":2'), "has version 2"),
        (whole.replace("[1.5]", "[]"), "damaged"),
    ]:
        path.write_text(content)
        with pytest.raises(BenchError, match=message):
            Results.load(path)
