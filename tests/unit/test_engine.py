"""The engine takes any report, keeps its memory bounded, and decides the same way twice."""

import math
import random
from ipaddress import IPv6Address, ip_network
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.reports import ORDINARY, steering_engine
from support.simulator import REORDER, start
from warpbench.sim.simulation import CLOCK_START_US, FIRST_PEER
from warpproxy.congestion import PathLimit, Recorder, Report, Verdict, replay
from warpproxy.congestion.engine import FLOW_LIFETIME_S, MOST_PATHS, PATH_LIFETIME_S, Engine
from warpproxy.congestion.limits import Limits
from warpproxy.congestion.reasons import Reason
from warpproxy.congestion.report import ReportFlag

LARGEST = 2**32 - 1
COUNTS = Report._fields[3:]

extremes = st.sampled_from([0, 1, 2**31, LARGEST]) | st.integers(0, LARGEST)
engines = st.builds(
    steering_engine,
    steers=st.booleans(),
    forced_verdict=st.sampled_from([None, Verdict.JITTER, Verdict.CONGESTION]),
)
limits = st.builds(
    PathLimit,
    st.just(ip_network("::/0")),
    st.sampled_from([None, 64e3, 1e12]),
    st.sampled_from([None, 0.0, 0.5, 1.0]),
)
# A change to the ordinary report, the time between reports, and for how many the change lasts.
phases = st.tuples(
    st.dictionaries(st.sampled_from(COUNTS), extremes),
    st.sampled_from([-1000, 0, 1, 5000, 10**6, 10**10]),
    st.integers(1, 80),
)


def numbers_of(record):
    values = (getattr(record, field) for field in record.__slots__)
    return [value for value in values if isinstance(value, int | float)]


def assert_sane(engine, now_us):
    paths = [engine.status(each, now_us) for each in engine.path_ids()]
    bottlenecks = [engine.bottleneck_status(each, now_us) for each in engine.bottleneck_ids()]
    for status in filter(None, paths + bottlenecks):
        assert all(0 <= number < math.inf for number in numbers_of(status)), status
        assert status.loss_ratio <= 1
    assert all(path.confidence <= 1 for path in paths if path)


def assert_sane_history(engine, now_us):
    for path_id in engine.path_ids():
        for sample in engine.history(path_id, now_us):
            assert all(map(math.isfinite, numbers_of(sample))), sample


@settings(max_examples=150, deadline=None, derandomize=True)
@given(engines, limits, st.integers(1, 3), st.lists(phases, min_size=1, max_size=6))
def test_extreme_reports_leave_finite_figures(engine, limit, flows, script):
    engine.set_limits(Limits([limit]))
    now_us = CLOCK_START_US
    for changes, step_us, repeats in script:
        for number in range(repeats):
            now_us += step_us
            engine.take(ORDINARY._replace(time_us=now_us, flow_id=number % flows, **changes))
            assert_sane(engine, now_us)
    assert_sane_history(engine, now_us)


@pytest.mark.parametrize("seed", range(10))
def test_random_reports_leave_finite_figures(seed):
    draw, engine, now_us = random.Random(seed), steering_engine(), CLOCK_START_US
    for number in range(1500):
        now_us += draw.getrandbits(draw.choice([0, 12, 12, 16, 22]))
        changes = {
            field: draw.getrandbits(draw.choice([0, 7, 16, 32]))
            for field in draw.sample(COUNTS, draw.randrange(2 + seed))
        }
        flow_id = draw.randrange(6)
        engine.take(ORDINARY._replace(time_us=now_us, peer=flow_id % 2, flow_id=flow_id, **changes))
        if number % 5 == 0:
            engine.expire(now_us)
            assert_sane(engine, now_us)
    assert_sane_history(engine, now_us)


@pytest.mark.parametrize("seed", range(60))
def test_bursts_of_plausible_reports_leave_finite_figures(seed):
    """Near the ordinary, sums cancel to zero: as when more is taken for lost than is in flight."""
    draw, engine, now_us = random.Random(seed), steering_engine(), CLOCK_START_US
    always = draw.choice([0, ReportFlag.REORDERED, ReportFlag.REORDERED | ReportFlag.NEAR])
    rtt_us = draw.choice([300, 5000, 40_000])
    for _ in range(40):
        changes = {
            "flags": always | draw.choice([0, ReportFlag.HUNGRY, ReportFlag.HUNGRY]),
            "sent_bytes": draw.choice([0, 60_000]),
            "delivered_bytes": draw.choice([0, 60_000]),
            "in_flight_bytes": draw.choice([0, 3000, 500_000]),
            "lost_packets": draw.choice([0, 0, 100]),
            "rtt_mean_us": rtt_us * draw.choice([1, 1, 2, 5]),
            "rtt_min_us": rtt_us,
            "rtt_max_us": rtt_us * 5,
        }
        for _ in range(draw.choice([1, 3, 30])):
            now_us += draw.choice([0, 2000, 5000, 5000])
            engine.take(ORDINARY._replace(time_us=now_us, **changes))
        assert_sane(engine, now_us)
    assert_sane_history(engine, now_us)


def test_the_number_of_paths_is_bounded_and_idle_ones_make_room():
    engine = steering_engine()
    for peer in range(1, MOST_PATHS + 1):
        engine.take(ORDINARY._replace(peer=peer, flow_id=peer, flags=0))
    stranger = ORDINARY._replace(peer=2**64, flow_id=LARGEST)
    engine.take(stranger)
    assert len(engine.path_ids()) == MOST_PATHS >= 9000

    engine.take(ORDINARY._replace(peer=1, flow_id=1, flags=ReportFlag.CLOSED))
    engine.expire(now_us := CLOCK_START_US + 10**6)
    engine.take(stranger._replace(time_us=now_us))
    first, *_, last = engine.path_ids()
    assert [engine.status(each, now_us).peer for each in (first, last)] == ["::2", "0:0:0:1::"]


def test_a_closed_flow_leaves_its_path_behind():
    engine = Engine()
    engine.take(ORDINARY)
    engine.take(ORDINARY._replace(flags=ReportFlag.CLOSED))
    [path_id] = engine.path_ids()
    assert engine.status(path_id, CLOCK_START_US).flows == 0


def test_a_silent_flow_expires_and_then_its_path():
    engine = Engine()
    engine.take(ORDINARY)
    [path_id] = engine.path_ids()

    def after(idle_s):
        engine.expire(now_us := CLOCK_START_US + idle_s * 10**6)
        return engine.status(path_id, now_us)

    assert after(FLOW_LIFETIME_S - 1).flows == 1
    assert after(FLOW_LIFETIME_S + 1).flows == 0
    assert after(PATH_LIFETIME_S + 1) is None
    assert engine.path_ids() == engine.history(path_id, CLOCK_START_US) == []


def test_one_flows_timeout_does_not_mute_the_losses_of_its_path():
    engine = steering_engine()
    for number in range(400):
        report = ORDINARY._replace(time_us=(now_us := CLOCK_START_US + 5000 * number))
        engine.take(report._replace(lost_packets=10, retransmitted_packets=10))
        engine.take(Report(now_us, flow_id=2, span_us=5000, flags=ReportFlag.TIMED_OUT))
    [bottleneck_id] = engine.bottleneck_ids()
    # Ten packets are lost for each 41 that arrive.
    assert engine.bottleneck_status(bottleneck_id, now_us).loss_ratio == pytest.approx(0.19, 0.2)


def recorded_from_the_start(link):
    """The path is opened by an empty report, since only a known path can be recorded."""
    simulation, proxy = start(link)
    peer = int(IPv6Address(f"::ffff:10.0.0.{FIRST_PEER}"))
    opening = Report(CLOCK_START_US, peer, flow_id=LARGEST)
    proxy.engine.wall_offset_us = 1_234_000
    proxy.engine.take(opening)
    recorder = Recorder(proxy.engine.recorders(*proxy.engine.path_ids()))
    simulation.connect(proxy)
    return simulation, proxy, opening, recorder


@pytest.mark.parametrize("link", [REORDER, {"loss": 1, "rate2": 30, "period": 2000}], ids=str)
def test_a_steered_replay_decides_as_the_live_run_did(link):
    simulation, proxy, opening, recorder = recorded_from_the_start(link)
    simulation.advance(6)
    reports = recorder.drain()
    live = [(each.time_us, Reason(each.decision).text) for each in reports if each.decision]
    assert len(live) > 3

    played = list(replay([opening, *(each._replace(decision=0) for each in reports)], steered=True))
    changes = [
        (time_us, status.reason)
        for (_, before), (time_us, status) in pairwise(played)
        if status.reason != before.reason
    ]
    assert changes == live
    time_us, last = played[-1]
    assert last == proxy.engine.status(last.id, time_us)


def test_a_closed_recorder_collects_no_more():
    simulation, _, _, recorder = recorded_from_the_start({})
    simulation.advance(0.5)
    assert recorder.drain()
    recorder.close()
    simulation.advance(0.5)
    assert (recorder.drain(), recorder.lost) == ([], 0)
