"""One upload in the simulator: principles with room to spare. The scorecard has the targets."""

from statistics import fmean, median

import pytest

from support.simulator import REORDER, drop_pct, play, queue_ms, start, verdict_share
from warpbench.report.verdicts import naming_delays_s, score
from warpproxy.congestion import Verdict

SEEDS = (1, 2, 3)
BLOAT = {"rate": 50, "rtt": 20, "buf": 400}


def median_of(figure, link, **options):
    return median(getattr(play(link, seed=seed, **options).figures, figure) for seed in SEEDS)


def test_a_seed_gives_the_same_run_and_another_seed_another():
    first, again, other = (
        play({**REORDER, "loss": 0.5}, seed=seed, duration_s=4, rival="bbr") for seed in (1, 1, 2)
    )
    assert first == again
    assert first.statuses != other.statuses


@pytest.mark.parametrize(
    "link",
    [
        REORDER,
        {"jitter": 5, "reorder": 1, "loss": 0.5},
        {"jitter": 8, "loss": 0.5},
        {"rtt": 10, "buf": 20, "stall": 30, "every": 100},
        {"loss": 1},
    ],
    ids=str,
)
def test_jitter_and_random_loss_do_not_empty_the_link(link):
    assert median_of("goodput_mbps", link) > 65
    assert median_of("drop_pct", link) < 3


def test_no_start_leaves_a_jittery_link_empty():
    """In a few of these, the first RTT is a freak at a third of the usual."""
    runs = (play({"jitter": 8, "loss": 0.5}, seed=seed) for seed in range(1, 21))
    assert min(fmean(run.goodput_series_mbps[80:]) for run in runs) > 65


@pytest.mark.parametrize(
    ("link", "rival", "verdicts"),
    [
        ({}, None, [Verdict.CLEAR]),
        ({"loss": 1}, None, [Verdict.CLEAR]),
        (REORDER, None, [Verdict.JITTER]),
        ({}, "cubic", [Verdict.CONGESTION, Verdict.BOTH]),
    ],
    ids=str,
)
def test_the_verdict_names_the_cause(link, rival, verdicts):
    outcomes = [play(link, seed=seed, rival=rival, duration_s=20) for seed in SEEDS]
    # CUBIC leaves slow start early, and takes many seconds to grow a queue.
    shares = [verdict_share(outcome, *verdicts, from_s=15 if rival else 3) for outcome in outcomes]
    assert median(shares) > 0.7


def test_the_classifier_beats_a_threshold_and_a_gradient_sign():
    cases = [(REORDER, None), ({"jitter": 8}, None), ({}, None), ({}, "cubic"), ({}, "bbr")]
    runs = [
        play(link, seed=seed, rival=rival).observations for link, rival in cases for seed in SEEDS
    ]
    worse_class_pct = {
        name: min(matrix.right_when_congested_pct, matrix.right_when_uncongested_pct)
        for name, matrix in score(runs).items()
    }
    assert worse_class_pct.pop("warpproxy") > max(80, *worse_class_pct.values())


def test_a_lasting_queue_is_named_soon():
    delays_s = naming_delays_s(play(BLOAT, rival="cubic").observations, least_s=0.3)
    assert delays_s
    assert max(delays_s) < 0.3


def test_a_deep_buffer_stays_empty():
    figures = play(BLOAT).figures
    assert figures.goodput_mbps > 42
    assert figures.queue_p95_ms < 20 < play(BLOAT, "cubic").figures.queue_p50_ms


@pytest.mark.parametrize("link", [{"police": 200}, {"buf": 3}], ids=str)
def test_it_backs_off_where_only_loss_tells(link):
    assert median_of("goodput_mbps", link) > 75
    assert median_of("drop_pct", link) < 6


def test_it_backs_off_for_ecn_marks():
    outcome = play({"ecn": 2, "buf": 400})
    packets = sum(interval.arrived for interval in outcome.bottleneck.series)
    assert 0 < outcome.bottleneck.marked_packets < packets / 3
    assert outcome.figures.goodput_mbps > 75
    assert outcome.figures.queue_p95_ms < 15


def test_it_follows_the_capacity_down_and_up():
    outcome = play({"rate2": 10, "period": 5000}, duration_s=15)
    assert drop_pct(outcome.bottleneck.series, 7, 10) < 2
    assert queue_ms(outcome.bottleneck.series, 8, 10) < 100  # a full buffer holds 400 ms
    assert fmean(outcome.goodput_series_mbps[80:100]) > 7
    assert fmean(outcome.goodput_series_mbps[130:]) > 80


def test_a_longer_route_is_not_a_queue():
    outcome = play({"rtt": 20, "rtt2": 80, "at": 4000})
    assert outcome.statuses[-1][1].base_rtt_us == pytest.approx(80_000, rel=0.1)
    assert verdict_share(outcome, Verdict.CLEAR, from_s=8) > 0.8
    assert fmean(outcome.goodput_series_mbps[80:]) > 80


def test_taking_everything_for_jitter_floods_the_link():
    assert play(BLOAT, forced_verdict="jitter").figures.queue_p95_ms > 40
    assert play({"buf": 3}, forced_verdict="jitter").figures.drop_pct > 6


def test_taking_everything_for_congestion_empties_the_link():
    assert median_of("goodput_mbps", REORDER, forced_verdict="congestion") < 50


@pytest.mark.parametrize("link", [{}, {"rate2": 30, "period": 5000}], ids=str)
def test_a_frozen_control_thread_neither_floods_nor_stalls(link):
    outcome = play(link, freeze_s=(4, 5), duration_s=10)
    assert drop_pct(outcome.bottleneck.series, 4, 9) < 5
    assert fmean(outcome.goodput_series_mbps[60:90]) > 20


def test_the_reports_that_a_freeze_left_unread_show_no_room():
    outcome = play({}, freeze_s=(6, 5), duration_s=14)
    assert drop_pct(outcome.bottleneck.series, 11, 14) < 2


def test_the_rate_returns_after_an_outage():
    outcome = play({"outage": 3000, "outage_at": 4000}, duration_s=14)
    series_mbps = outcome.goodput_series_mbps
    back = next(index for index in range(70, 140) if series_mbps[index])
    assert fmean(series_mbps[back + 20 : back + 30]) > 75


def test_an_outage_is_not_followed_by_a_flood():
    outcome = play({"outage": 3000, "outage_at": 4000}, duration_s=14)
    assert drop_pct(outcome.bottleneck.series, 7, 14) < 8


def test_holes_that_an_undone_timeout_forgot_are_mended():
    """Start-up's losses outlast a timeout here. Mended one at a time, they would take a minute."""
    link = {"rate": 5.49, "rtt": 429, "buf": 345, "loss": 0.0474, "jitter": 104, "codel": 5}
    runs = (play(link, seed=seed, duration_s=20) for seed in range(1, 10))
    assert min(run.figures.goodput_mbps for run in runs) > 1.4


def test_start_up_does_not_flood_a_long_jittery_path():
    link = {"rate": 15.9, "rtt": 216, "buf": 92.8, "jitter": 64.7, "hold": 30.6, "tail": 3.45}
    runs = (play({**link, "codel": 5}, seed=seed, duration_s=20) for seed in range(1, 10))
    assert median(run.figures.drop_pct for run in runs) < 5.5


def test_a_queue_is_timed_while_only_repairs_come_back():
    simulation, proxy = start({"handover": 2000, "gap": 60})
    simulation.connect(proxy)
    simulation.advance(1.9)
    reports = []
    proxy.engine.recorders(proxy.engine.path_ids()[0]).append(reports.append)
    simulation.advance(1)
    assert sum(report.retransmitted_packets for report in reports) > 300
    assert sum(not report.rtt_samples for report in reports) <= 2


def test_a_light_sender_is_not_called_congested_for_its_own_bursts():
    """The odd last packet's ACK is delayed, too."""
    simulation, proxy = start({"rate": 8})
    flow, verdicts = simulation.connect(proxy, packets=0), []
    for _ in range(12):
        flow.offer(17)
        simulation.advance(1)
        verdicts.append(simulation.paths(proxy)[0].verdict)
    assert set(verdicts[3:]) == {Verdict.CLEAR}


def test_a_far_path_whose_first_rtt_is_a_freak_does_not_stay_local():
    link = {"rtt": 20, "buf": 20, "jitter": 15, "hold": 30}
    runs = [play(link, seed=seed, duration_s=3) for seed in range(1, 61)]
    freaks = [run for run in runs if any(path.state == "local" for _, path in run.statuses)]
    assert freaks
    assert all(run.statuses[-1][1].state != "local" for run in freaks)
