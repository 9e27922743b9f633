import pytest

from support import require_programs, require_root, run_script
from warpbench.results import Results
from warpbench.workloads.soak import Sample, leaks


@pytest.mark.slow
def test_the_timed_workloads_measure_something(tmp_path):
    require_programs("ss")
    output = tmp_path / "relay.json"
    workloads = ["-wbulk-64", "-wround-trip", "-wconnections"]
    options = ["--relay=warpproxy", "--congestion=auto", "--rounds=1", "-d0.3", "-o", output]
    done = run_script("warpbench", "relay", *workloads, *options)
    assert done.returncode == 0, done.stderr
    figures = {
        key: value for run in Results.load(output).runs for key, value in run.figures if value
    }
    assert figures.keys() == {
        *("gbps", "cpu_s_per_gb", "hosts_cpu_s_per_gb", "round_trip_p50_us", "round_trip_p99_us"),
        *("connections_per_s", "connection_cpu_us"),
    }
    assert min(figures.values()) > 0


@pytest.mark.slow
def test_a_gateway_is_measured_by_what_it_captures(tmp_path):
    require_root()
    output = tmp_path / "relay.json"
    options = ["--row=connect-time", "--seed=1", "-d0.2", "-o", output]
    done = run_script("warpbench", "run", "relay", *options)
    assert done.returncode == 0, done.stderr
    assert 0 < Results.load(output).runs[0].figures.captured_pct <= 100


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    done = run_script(
        "warpbench", "soak", "--congestion=auto", "-d2", "--rate=40", "-o", tmp_path / "soak.json"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Nothing leaked" in done.stdout


def test_each_kind_of_leak_is_noticed():
    clean = Sample(flows=0, pipes=0, descriptors=20, paths=3, bpf_bytes=9, rss_bytes=60_000_000)
    assert not list(leaks(clean, clean, clean))
    for field, value in zip(Sample._fields, (1, 1, 21, 500, 10, 63_000_000), strict=True):
        assert len(list(leaks(clean, clean, clean._replace(**{field: value})))) == 1
