import json

import pytest

from support import require_programs, require_root, run_script
from warpbench.relaybench.results import ROWS, RelayResults, judge
from warpbench.results import Machine
from warpbench.workloads.soak import Sample, leaks


@pytest.mark.slow
def test_the_timed_workloads_measure_something(tmp_path):
    require_programs("ss")
    output = tmp_path / "relay.json"
    workloads = ["-wbulk-64", "-wround-trip", "-wconnections"]
    options = ["--relay=warpproxy", "--congestion=auto", "--rounds=1", "-d0.3", "-o", output]
    done = run_script("warpbench", "relay", *workloads, *options)
    assert done.returncode == 0, done.stderr
    figures = json.loads(output.read_text())["samples"]["warpproxy"]
    assert figures.pop("connections_failed") == [0]
    assert len(figures) == 6
    assert all(value > 0 for (value,) in figures.values())


@pytest.mark.slow
def test_a_gateway_is_measured_by_what_it_captures(tmp_path):
    require_root()
    output = tmp_path / "relay.json"
    options = ["--relay=gateway", "--rounds=1", "-d0.2", "-o", output]
    done = run_script("warpbench", "relay", "-wconnect-time", *options)
    assert done.returncode == 0, done.stderr
    figures = json.loads(output.read_text())["samples"]["gateway"]
    assert 0 < figures["connect_captured_pct"][0] <= 100


@pytest.mark.slow
def test_a_short_soak():
    done = run_script("warpbench", "soak", "--congestion=auto", "-d2", "--rate=40")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Nothing leaked" in done.stdout


def test_each_kind_of_leak_is_noticed():
    clean = Sample(flows=0, pipes=0, descriptors=20, paths=3, bpf_bytes=9, rss_bytes=60_000_000)
    assert not list(leaks(clean, clean, clean))
    for field, value in zip(Sample._fields, (1, 1, 21, 500, 10, 63_000_000), strict=True):
        assert len(list(leaks(clean, clean, clean._replace(**{field: value})))) == 1


def test_a_round_trip_is_held_against_the_better_peer():
    figures = {"warpproxy": 60, "haproxy": 70, "nginx": 50}
    samples = {name: {"round_trip_p50_us": [value]} for name, value in figures.items()}
    results = RelayResults(command=[], machine=Machine.this(), versions={}, samples=samples)
    assert [judged for row in ROWS if (judged := judge(results, row))] == [(1.2, False)]
