"""From recorded runs to targets, verdict scores, files and pages."""

import json
import math
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from warpbench.cli.fidelity import Pair, errors_table
from warpbench.cli.report import command as report_command
from warpbench.contenders import CONTENDERS
from warpbench.errors import BenchError
from warpbench.links import Bottleneck, Lag, LinkReport
from warpbench.linkspec import LinkSpec, QueueInterval
from warpbench.report import summary, verdicts
from warpbench.report.markdown import comparison_table, render_markdown
from warpbench.report.page import render_page
from warpbench.report.plot import render_plot
from warpbench.report.targets import check_targets, of_better_baseline
from warpbench.results import Figures, PathSample, Results, Run, SenderSample
from warpbench.runner import shuffled
from warpbench.scenario import Scenario, load_scenarios
from warpbench.stats import jain_index
from warpbench.trial import Trial
from warpbench.workloads.figures import no_progress_s, recovery_s
from warpbench.workloads.plan import Visit


def queue(*means_ms):
    return [QueueInterval(at / 10, 9, 0, 0, 0, ms, ms, ms) for at, ms in enumerate(means_ms)]


def sender(time_s, acked_bytes=0):
    zeros = {"window_packets": 0, "pacing_mbps": 0, "retransmitted_packets": 0}
    return SenderSample(time_s=time_s, rtt_ms=40, acked_bytes=acked_bytes, **zeros)


def run(contender="warp", seed=1, goodput=90, scenario="row", late_pct=0, **figures):
    zeros = dict.fromkeys(["queue_p50_ms", "queue_p95_ms", "drop_pct"], 0)
    estimates = dict.fromkeys(["rtt_us", "base_rtt_us", "queue_us", "jitter_us", "capacity_bps"], 1)
    lag = Lag(
        late_pct=late_pct, mean_late_ms=0, max_late_ms=0, lost_packets=0, cpu_pct=0, realtime=True
    )
    return Run(
        scenario=scenario,
        contender=contender,
        seed=seed,
        algorithms=[],
        problems=[],
        figures=Figures(goodput_mbps=goodput, retransmit_pct=0, **(zeros | figures)),
        counters={},
        link=LinkReport(bottlenecks=[Bottleneck(**zeros, series=queue(0, 20))], lag=lag),
        goodput_mbps={"1": [goodput] * 2},
        sender=[sender(0.1), sender(0.2)],
        paths=[
            PathSample(time_s=time_s, proxy=0, verdict=verdict, state="", **estimates)
            for time_s, verdict in ((0.1, "jitter"), (0.2, "congestion"))
        ],
    )


def results(*runs, **targets):
    scenarios = {each.scenario: Scenario(**targets) for each in runs}
    return Results.begin([], "emulator", scenarios).model_copy(
        update={"runs": list(runs), "complete": True}
    )


def checked(*runs, **targets):
    found = results(*runs, **targets)
    return [str(check) for check in check_targets(found.scenarios["row"], found.runs_of("row"))]


def test_targets_hold_for_the_median_of_the_seeds():
    runs = [
        run(seed=seed, goodput=g, drop_pct=d)
        for seed, (g, d) in enumerate([(9, 0), (91, 2), (95, 3)])
    ]
    assert checked(*runs, goodput=90, drop_pct=1) == ["goodput 91 >= 90", "drop_pct 2 > 1"]


def test_a_near_miss_does_not_read_as_a_tie():
    assert checked(run(goodput=89.97), goodput=90) == ["goodput 89.97 < 90"]


def test_a_ratio_pairs_runs_of_one_seed():
    ours = [run("warp", seed, goodput) for seed, goodput in enumerate([10, 20, 30])]
    theirs = [run("bbr", seed, goodput) for seed, goodput in enumerate([20, 40, 10])]
    assert checked(*ours, *theirs, of_bbr=1) == ["of_bbr 0.5 < 1"]


def test_a_share_has_two_bounds():
    assert checked(run(share=0.8), rival="bbr", share=(0.3, 0.7)) == ["share 0.8 not in 0.3-0.7"]


@pytest.mark.parametrize(
    ("ours", "cubic", "expected"),
    [
        (4, None, "drop_pct 4 <= 5"),
        (6, None, "drop_pct needs cubic"),
        (6, 1, "drop_pct 6 > 5"),
        (6, 4, "drop_pct 6 <= 8"),
        (9, 4, "drop_pct 9 > 8"),
    ],
)
def test_a_baselines_drops_may_raise_the_limit(ours, cubic, expected):
    runs = [run(drop_pct=ours), *([run("cubic", drop_pct=cubic)] if cubic else [])]
    assert checked(*runs, drop_pct=5, drop_of_cubic=2) == [expected]


@pytest.mark.parametrize(
    ("ours_s", "cubic_s", "met"), [(2, 1, True), (4, 1, False), (4, 3.5, True), (4, None, False)]
)
def test_a_stuck_flow_is_excused_only_if_cubics_are_stuck_too(ours_s, cubic_s, met):
    runs = run(no_progress_s=ours_s), run("cubic", no_progress_s=cubic_s)
    assert summary.meets_every_target(results(*runs, no_progress_s=3)) == met


def test_a_flow_lacks_progress_only_while_it_is_there():
    series = [1, 0, 0, 1, *[0] * 20, 1, 0, 0, 0, 0]
    assert no_progress_s(series, [Visit()]) == 2.1
    assert no_progress_s(series, [Visit(0, 0.45), Visit(2.35, 9)]) == 0.5


def test_a_download_is_held_against_its_own_algorithm():
    runs = run(goodput=50), run("cubic", goodput=5), run("bbr", goodput=100)
    assert checked(*runs, download="bbr", of_direct=0.97) == ["of_direct 0.5 < 0.97"]


def test_confidence_is_compared_with_how_often_it_is_right():
    said = [
        (True, "both", 0.9),
        (False, "jitter", 0.92),
        (True, "clear", 0.88),
        (False, "clear", 1),
    ]
    seen = [verdicts.Observation(0, truth, word, 40, sure) for truth, word, sure in said]
    nineties, certain = verdicts.calibration(seen)
    assert nineties == pytest.approx((85, 95, 3, 90, 200 / 3))
    assert certain == (95, 100, 1, 100, 100)


def test_markdown_sets_the_contenders_side_by_side():
    runs = run(goodput=80, drop_pct=2), run(seed=2, goodput=90), run("bbr", queue_p95_ms=30)
    lines = render_markdown(comparison_table(results(*runs, goodput=86))).splitlines()
    assert lines[-1] == (
        "| row | Mbit/s | 90, 30 ms, 0.0% | 85 (80-90), 0 ms, 1.0% | missed: goodput 85 \\< 86 |"
    )
    assert len({line.count("|") for line in lines[2:]}) == 1


def test_the_simulators_error_has_a_sign_and_a_size():
    pairs = [Pair(run(goodput=100), run(goodput=mbps)) for mbps in (90, 98, 105)]
    [(cells, _)] = errors_table(pairs).rows
    assert cells[:5] == ["proxy, warp", "3", "-2.0", "5.0", "10.0"]


def test_only_valid_and_complete_evidence_passes():
    assert summary.meets_every_target(results(run(), goodput=90))
    assert not summary.meets_every_target(results(run(late_pct=2), goodput=90))
    assert not summary.meets_every_target(results(run(), goodput=90, of_bbr=1))
    assert not summary.meets_every_target(results(run("bbr"), goodput=90))
    never = results(run(), run(seed=2, recovery_s=1), link=LinkSpec(outage_ms=1), recovery_s=2)
    assert not summary.meets_every_target(never)


def test_the_worst_links_are_judged_against_the_better_baseline():
    runs = [
        run(contender, scenario=f"link{number}", goodput=goodput)
        for number in range(7)
        for contender, goodput in (("warp", 50), ("cubic", 100 - 10 * number), ("bbr", 10 * number))
    ]
    rows = summary.worst_table(results(*runs)).rows
    assert [cells[2] for cells, _ in rows] == ["0.50", "0.56", "0.62", "0.71", "0.83"]


def test_recovery_counts_from_the_first_new_ack_and_ignores_one_burst():
    link = LinkSpec(outage_ms=3000, outage_from_ms=3000)
    samples = [sender(at / 10, min(at, 30) + max(at - 70, 0)) for at in range(120)]
    goodput = [100] * 30 + [0] * 40 + [500] + [10] * 19
    assert recovery_s(link, goodput + [100] * 30, samples) == pytest.approx(2.4)
    assert recovery_s(link, goodput + [70] * 30, samples) is None


def test_jain_index():
    assert (jain_index([5, 5]), jain_index([8, 0, 0, 0]), jain_index([0, 0])) == (1, 0.25, 0)


def test_verdicts_are_scored_against_a_quarter_of_the_base_rtt():
    said = [("clear", 40), ("jitter", 55), ("jitter", 54), ("both", 53), ("congestion", 41)]
    readings = [verdicts.Reading((at + 1) / 10 + 0.002, *each) for at, each in enumerate(said)]
    seen = verdicts.observe(LinkSpec(), queue(0, 9, 11, 30, 0, 50), readings, 0.1)
    assert [each.congested for each in seen] == [False, False, True, True, False]
    assert verdicts.score([seen]) == {
        "warpproxy": verdicts.Confusion(1, 1, 1, 2),
        "RTT threshold": verdicts.Confusion(2, 0, 1, 2),
        "gradient sign": verdicts.Confusion(0, 2, 1, 2),
    }
    assert verdicts.naming_delays_s(seen) == pytest.approx([0.1])
    assert verdicts.naming_delays_s(seen[:3]) == [math.inf]


def test_repeats_are_shuffled_by_their_seed():
    trials = [Trial("", Scenario(), each, seed) for seed in (1, 2) for each in CONTENDERS.values()]
    order = [trial.contender.name for trial in shuffled(trials)]
    assert order == [trial.contender.name for trial in shuffled(trials)]
    first, second = order[: len(CONTENDERS)], order[len(CONTENDERS) :]
    assert first != second
    assert sorted(first) == sorted(second) == sorted(CONTENDERS)


def test_results_come_back_as_saved_and_later_runs_replace_earlier(tmp_path):
    saved = results(run(), run("bbr"), link=LinkSpec(delay_first=True, rtt_ms=3))
    saved.save(tmp_path / "results.json")
    loaded = Results.load(tmp_path / "results.json")
    assert loaded == saved
    loaded.absorb(results(run(goodput=5), link=saved.scenarios["row"].link))
    assert [each.figures.goodput_mbps for each in loaded.runs] == [5, 90]
    with pytest.raises(BenchError, match="differently"):
        loaded.absorb(results(run()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "not a results file"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "version 3"),
        (lambda text: json.dumps(json.loads(text) | {"scenarios": {}}), "damaged"),
        (lambda text: text.replace('"rtt_ms":40.0', '"rtt_ms":NaN'), "damaged"),
        (lambda text: text.replace('"bottlenecks":[', '"bottlenecks":[],"x":['), "damaged"),
    ],
)
def test_a_damaged_results_file_is_refused(tmp_path, damage, cause):
    path = tmp_path / "results.json"
    results(run()).save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(BenchError, match=cause):
        Results.load(path)


def test_the_page_colours_by_verdict_and_keeps_names_as_text():
    page = render_page(results(run(scenario="<script>alert(1)</script>"), goodput=1))
    assert 'class="verdict jitter"' in page
    assert 'class="verdict congestion"' in page
    assert "&lt;script&gt;alert(1)" in page
    assert not any(text in page for text in ("<script", "http:", "https:", "src="))


def test_messages_are_held_against_the_quicker_direct_sender_by_each_statistic():
    scenario = Scenario(up=1000, of_best={"mean": 1.0, "p99": 1.0})
    times_ms = {"warp": (90, 300), "cubic": (100, 400), "bbr": (180, 200)}
    runs = {
        name: [run(name, message_mean_ms=mean_ms, message_p99_ms=p99_ms)]
        for name, (mean_ms, p99_ms) in times_ms.items()
    }
    checks = [str(check) for check in check_targets(scenario, runs)]
    assert checks == ["of_best.mean 0.9 <= 1", "of_best.p99 1.5 > 1"]


def test_a_round_trip_is_held_against_the_better_peer():
    times_us = {"warp": 60, "haproxy": 70, "nginx": 50}
    runs = {name: [run(name, round_trip_p50_us=us)] for name, us in times_us.items()}
    checks = check_targets(load_scenarios("relay")["round-trip"], runs)
    assert [(check.value, check.met) for check in checks[:2]] == [(6 / 7, True), (1.2, False)]
    assert str(checks[2]) == "round_trip_p99_us / haproxy unmeasured > 1"


def test_a_bound_may_be_on_a_difference():
    runs = run(age_ms=150), run("cubic", age_ms=40)
    assert checked(*runs, at_most={"age_ms - cubic": 100}) == ["age_ms - cubic 110 > 100"]


def test_a_step_is_held_against_the_quicker_direct_sender():
    runs = [
        run(name, message_mean_ms=ms) for name, ms in {"warp": 2, "cubic": 12, "bbr": 8}.items()
    ]
    runs[0].figures.machine_cpu_pct = 99
    found = results(*runs, topology="cluster", workload="allreduce")
    assert of_better_baseline(found, "row") == 4
    assert ["99% busy" in caveat for caveat in summary.caveats(found)] == [True]


def test_different_parameters_fail_the_report(tmp_path):
    for contender in ("bbr", "warp"):
        ended = run(contender).model_copy(update={"digest": contender})
        results(ended, topology="cluster", workload="ddp").save(tmp_path / contender)
    files = [str(path) for path in tmp_path.iterdir()]
    assert CliRunner().invoke(report_command, files[:1]).exit_code == 0
    with pytest.raises(BenchError, match="different parameters"):
        CliRunner().invoke(report_command, files, catch_exceptions=False)


def test_the_plot_marks_doubtful_points_and_needs_a_baseline():
    plot = render_plot(results(run("bbr", goodput=45), run(late_pct=2)))
    baseline, ours, *_ = ElementTree.fromstring(plot).findall(".//{*}circle")
    assert float(ours.get("cx")) > float(baseline.get("cx"))
    assert [circle.get("fill") == "#fff" for circle in (baseline, ours)] == [False, True]
    with pytest.raises(BenchError, match="direct CUBIC or BBR"):
        render_plot(results(run()))
