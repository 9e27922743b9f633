"""The warpbench command, as its users run it."""

import json
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from support import require_programs, require_root, run_script, wait_until
from warpbench.contenders import CONTENDERS
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import installed_script
from warpbench.runner import run_trial
from warpbench.scenario import Scenario, load_scenarios, parse_scenarios
from warpbench.trial import Trial

WORKLOADS = """
[fair]
link = { rate = 10, rtt = 10 }
senders = 2
second_delay_line = { rtt = 20 }
duration_s = 1

[transfers]
link = { rate = 50, rtt = 10 }
workload = "warm-transfers"
duration_s = 3

[requests]
link = { rate = 10, rtt = 10 }
workload = "requests"
rival = "bbr"
duration_s = 1.5

[mobile]
link = { trace = "absent.down" }
"""

MORE_WORKLOADS = """
[crowd]
link = { rate = 20, rtt = 10 }
peers = 3
far_link = { rate = 1 }
light_peers = 1
against = "cubic"
mtu = 4000
seconds = 1.5

[download]
link = { rate = 20, rtt = 10 }
download = "cubic"
workload = "transfers"
transfer_kb = 400
seconds = 2
"""


def descendants(pid):
    found = []
    with suppress(OSError):  # it may end while we look
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            found += [child, *descendants(child)]
    return found


def command_line(pid):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


@pytest.mark.slow
def test_every_workload_gives_its_figures(tmp_path):
    (tmp_path / "links.toml").write_text(WORKLOADS)
    output = tmp_path / "results.json"
    done = run_script(
        "warpbench", "run", tmp_path / "links.toml", "-c", "proxy-bbr", "-s", "1", "-o", output
    )
    assert done.returncode == 0, done.stderr
    assert "Skipped mobile: give --traces" in done.stdout
    runs = {run["scenario"]: run for run in json.loads(output.read_text())["runs"]}
    assert runs["fair"]["algorithms"] == ["bbr"]
    assert 0.5 < runs["fair"]["figures"]["jain"] <= 1
    assert 165 < runs["transfers"]["figures"]["transfer_ms"] < 1000
    assert 10 < runs["requests"]["figures"]["request_p50_ms"] < 200
    assert 0 < runs["requests"]["figures"]["share"] < 1

    page = tmp_path / "report.html"
    shown = run_script("warpbench", "report", output, "--timeline", "0.5", "--html", page)
    assert f"{runs['fair']['figures']['goodput_mbps']:.1f}" in shown.stdout
    assert page.read_text().count("<figure>") == 9


@pytest.mark.slow
def test_peers_and_downloads_take_their_own_ways():
    runs = {
        name: run_trial(Trial(name, scenario, CONTENDERS["proxy-bbr"], 1)).model_dump()
        for name, scenario in parse_scenarios(MORE_WORKLOADS, "test").items()
    }
    assert [run["problems"] for run in runs.values()] == [[], []]
    *near_mbps, far_mbps = runs["crowd"]["flows_mbps"]
    assert 0 < far_mbps < 1 < min(near_mbps)
    assert runs["download"]["algorithms"] == ["cubic"]
    assert 165 < runs["download"]["figures"]["transfer_ms"] < 1500


@pytest.mark.slow
def test_a_resumed_bench_runs_only_what_is_missing(tmp_path):
    arguments = ["run", "--set", "rate=5", "-c", "cubic", "-d", "0.5", "-o", tmp_path / "r.json"]
    run_script("warpbench", *arguments, "-s", "1")
    [first] = json.loads((tmp_path / "r.json").read_text())["runs"]
    done = run_script("warpbench", *arguments, "-s", "1,2", "--resume")
    assert "1/1 custom, direct CUBIC, seed 2" in done.stderr
    kept, added = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert (kept, added["seed"]) == (first, 2)


@pytest.mark.slow
def test_the_controllers_cost_is_measured_on_every_peer():
    require_root()
    scenario = load_scenarios("costs")["control"].changed({"connections": 20, "seconds": 0.7})
    cost = run_trial(Trial("", scenario, CONTENDERS["warp"], 1)).figures
    assert cost.modelled_pct == 100
    assert min(cost.control_cpu_pct, cost.goodput_mbps) > 0


@pytest.mark.slow
def test_kcptun_carries_an_upload_and_shows_its_parity():
    require_programs("kcptun-client")
    scenario = Scenario(link=LinkSpec(rate_mbps=10), duration_s=1)
    run = run_trial(Trial("", scenario, CONTENDERS["kcptun"], 1))
    assert run.problems == []
    assert run.figures.overhead_pct > 30


@pytest.mark.slow
def test_check_fails_on_a_missed_target(tmp_path):
    require_root()
    arguments = ["--set", "rate=5,goodput=6", "--minimal", "-s", "1", "-d", "1", "--check"]
    done = run_script("warpbench", "run", *arguments, "-o", tmp_path / "results.json")
    assert done.returncode == 1
    assert "FAIL" in done.stdout, done.stderr


@pytest.mark.parametrize(("ending", "jobs"), [(signal.SIGINT, 1), (signal.SIGTERM, 2), (9, 2)])
@pytest.mark.slow
def test_an_interrupted_bench_leaves_no_process(tmp_path, ending, jobs):
    """Its namespaces have no names, so they end with the last process that holds them."""
    arguments = ["run", "--set", "rate=2", "-c", "proxy-cubic", "-d", "600", "-j", str(jobs)]
    bench = subprocess.Popen(
        [installed_script("warpbench"), *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        # A shell starts its background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: any("--forward" in command_line(p) for p in descendants(bench.pid)), 60)
        started = descendants(bench.pid)
        bench.send_signal(ending)
        _, errors = bench.communicate(timeout=60)
    finally:
        bench.kill()
    assert bench.returncode == (-9 if ending == 9 else 130)
    assert b"Traceback" not in errors
    wait_until(lambda: not any(map(command_line, started)), 30)


@pytest.mark.slow
def test_without_privileges_the_demo_runs_and_says_what_it_lacks(tmp_path):
    require_root()
    require_programs("setpriv")
    # Still uid 0, to read the interpreter. To map that uid in a user namespace takes SETFCAP.
    unprivileged = ["setpriv", "--bounding-set=-all,+setfcap", "--inh-caps=-all"]
    done = subprocess.run(
        [*unprivileged, installed_script("warpbench"), "demo", "-d", "0.5"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Missing: the eBPF congestion control" in done.stdout
    assert "sudo" in done.stdout
    assert len(list(tmp_path.glob("results/demo-*.html"))) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run -r reoder", "did you mean reorder?"),
        ("run -c vegas", "unknown contender"),
        ("run --set jitter", "KEY=VALUE"),
        ("run -r lte-verizon", "--traces"),
        ("run -r stalls --link netem", "netem cannot do every, stall"),
        ("run -r low-orbit --link netem", "netem cannot do gap, handover"),
        ("run -r eight-peers --resume", "needs --output"),
        ("run -r clean -o /proc/results.json", "cannot write"),
        ("run --set link=rtt,rtt=3", "link"),
        ("report /proc/version --timeline nan", "number of seconds"),
        ("run --set topology=ring", "unknown topology"),
        ("simulate groups", "the simulator has no topology sites"),
        ("report /proc/version", "not a results file"),
    ],
)
def test_bad_input_gives_one_line(arguments, cause):
    done = run_script("warpbench", *arguments.split())
    assert done.returncode in (1, 2)
    assert cause in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "traffic",
    [{"up": 300_000, "down": 300, "pause_ms": 20, "both_ends": True}, {"offered": 15, "peers": 4}],
    ids=["lasting", "offered"],
)
@pytest.mark.slow
def test_messages_are_answered_and_timed(traffic):
    require_root()
    scenario = Scenario(link=LinkSpec.parse({"rate": 30, "rtt": 20}), duration_s=1.5, **traffic)
    run = run_trial(Trial("messages", scenario, CONTENDERS["warp"], 1))
    assert not run.problems
    assert 20 < run.figures.message_p50_ms <= run.figures.message_p99_ms


def test_a_near_link_adds_its_delay_and_the_server_takes_its_settings():
    keys = {"near": {"rtt": 60}, "far_sysctl": ["net.ipv4.tcp_sack=0"], "seconds": 1}
    link = {"rate": 5, "rtt": 10, "loss": 5}
    scenario = Scenario(link=link, peers=6, separate=True, **keys)
    run = run_trial(Trial("far", scenario, CONTENDERS["cubic"], 1))
    assert min(sample.rtt_ms for sample in run.sender) > 69
    assert len(run.link.bottlenecks) == 6
    assert run.counters["sender.TcpRetransSegs"]
    assert "sender.TcpExtTCPSackRecovery" not in run.counters
