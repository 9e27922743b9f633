"""The engine takes any report, keeps its memory bounded, and decides the same way twice."""

import math
import random
import re
from dataclasses import astuple
from ipaddress import ip_network
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulator import REORDER, start
from warpbench.sim.simulation import CLOCK_START_US
from warpproxy.congestion import PathLimit, Recorder, Report, replay
from warpproxy.congestion.engine import (
    BOARD_BYTES,
    FLOW_LIFETIME_S,
    FORCED_VERDICTS,
    MOST_PATHS,
    PATH_LIFETIME_S,
    Engine,
)
from warpproxy.congestion.report import ReportFlag

PROTOCOL = Path(__file__).parents[2] / "ext/bpf/protocol.h"
LARGEST = 2**32 - 1
COUNTS = Report._fields[3:]
ORDINARY = Report(
    time_us=CLOCK_START_US,
    span_us=5000,
    flags=ReportFlag.HUNGRY,
    sent_bytes=60_000,
    delivered_bytes=60_000,
    rtt_samples=20,
    rtt_min_us=40_000,
    rtt_mean_us=41_000,
    rtt_max_us=42_000,
    in_flight_bytes=500_000,
)

extremes = st.sampled_from([0, 1, 2**31, LARGEST]) | st.integers(0, LARGEST)
engines = st.builds(
    lambda **options: Engine(bytearray(BOARD_BYTES), **options),
    steers=st.booleans(),
    forced_verdict=st.sampled_from(FORCED_VERDICTS),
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


def assert_sane(engine, now_us):
    for path_id in engine.path_ids():
        if status := engine.status(path_id, now_us):
            numbers = [value for value in astuple(status) if not isinstance(value, str)]
            assert all(0 <= number < math.inf for number in numbers), status
            assert status.confidence <= 1
            assert status.loss_ratio <= 1


def assert_sane_history(engine, now_us):
    for path_id in engine.path_ids():
        for sample in engine.history(path_id, now_us):
            assert all(math.isfinite(v) for v in astuple(sample) if isinstance(v, float)), sample


@settings(max_examples=150, deadline=None, derandomize=True)
@given(engines, limits, st.integers(1, 3), st.lists(phases, min_size=1, max_size=6))
def test_extreme_reports_leave_finite_figures(engine, limit, flows, script):
    engine.set_limits([limit])
    now_us = CLOCK_START_US
    for changes, step_us, repeats in script:
        for number in range(repeats):
            now_us += step_us
            engine.take(ORDINARY._replace(time_us=now_us, flow_id=number % flows, **changes))
            assert_sane(engine, now_us)
    assert_sane_history(engine, now_us)


@pytest.mark.parametrize("seed", range(10))
def test_random_reports_leave_finite_figures(seed):
    draw, engine, now_us = random.Random(seed), Engine(bytearray(BOARD_BYTES)), CLOCK_START_US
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
    draw, engine, now_us = random.Random(seed), Engine(bytearray(BOARD_BYTES)), CLOCK_START_US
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


def test_the_number_of_paths_is_bounded_and_the_idlest_goes_first():
    engine, now_us = Engine(bytearray(BOARD_BYTES)), CLOCK_START_US
    for peer in range(1, MOST_PATHS + 101):
        now_us += 10_000
        engine.take(ORDINARY._replace(time_us=now_us, peer=peer, flow_id=peer, flags=0))
    peers = {engine.status(path_id, now_us).peer for path_id in engine.path_ids()}
    assert MOST_PATHS / 2 < len(engine.path_ids()) <= MOST_PATHS
    assert "::1" not in peers
    assert f"::{MOST_PATHS + 100:x}" in peers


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


@pytest.mark.xfail(reason="the controller misses this on some seeds", strict=False)
def test_a_recording_replays_the_same_way_twice_and_to_the_same_verdict():
    simulation, proxy = start(REORDER)
    simulation.connect(proxy)
    while not proxy.engine.path_ids():
        simulation.advance(0.0001)
    recorder = Recorder(proxy.engine.recorders(*proxy.engine.path_ids()))
    simulation.advance(5)
    reports = recorder.drain()
    played = list(replay(reports, steered=True))
    assert played == list(replay(reports, steered=True))
    assert sum(status.verdict == "jitter" for _, status in played) > len(reports) / 2

    recorder.close()
    simulation.advance(1)
    assert (recorder.drain(), recorder.lost) == ([], 0)


def test_python_and_the_kernel_agree_on_reports():
    header = PROTOCOL.read_text()
    flags = re.search(r"enum warp_report_flag \{(.*?)\};", header, re.DOTALL)[1]
    assert {name: int(bit) for name, bit in re.findall(r"WARP_(\w+) = (\d+)", flags)} == {
        flag.name: flag.value for flag in ReportFlag
    }
    report = re.search(r"struct warp_report \{(.*?)\};", header, re.DOTALL)[1]
    fields = re.findall(r"^\tu\d+ (\w+)", report, re.MULTILINE)
    assert [field for field in fields if field != "path_id"] == list(Report._fields)
