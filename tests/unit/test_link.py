"""The link model does to packets what its options say."""

import statistics
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpbench._link import Direction
from warpbench.linkspec import LinkSpec

MS = 1_000_000


def stream(mbps, seconds, lane=0):
    gap_ns = round(12_000_000 / mbps)
    return [(time_ns, 1500, lane) for time_ns in range(0, int(seconds * 1e9), gap_ns)]


def direction(seed=1, carries_data=True, **options):
    return Direction(LinkSpec.parse(options), seed, carries_data=carries_data, warmup_ms=0)


def delays_ms(link, packets):
    return [(time_ns - packets[index][0]) / MS for index, time_ns, _ in link.transmit(packets)]


def mbps_between(delivered, start_s, end_s):
    count = sum(start_s * 1e9 <= time_ns < end_s * 1e9 for _, time_ns, _ in delivered)
    return count * 0.012 / (end_s - start_s)


def test_a_packet_takes_its_serialisation_and_half_the_rtt():
    assert direction().transmit([(0, 1500, 0)]) == [(0, 20_120_000, False)]


def test_overload_fills_the_buffer_and_drops_the_rest():
    link = direction(buf=30)
    assert mbps_between(link.transmit(stream(200, 2)), 0.5, 1.5) == pytest.approx(100, rel=0.001)
    assert link.log.queue_ms(0.5) == pytest.approx(30, rel=0.01)
    assert link.log.drop_pct == pytest.approx(49.25, abs=0.1)
    interval = link.log.series()[10]
    assert interval.start_s == 1
    assert interval.queue_min_ms <= interval.queue_mean_ms <= interval.queue_max_ms <= 30
    assert interval.dropped == pytest.approx(interval.arrived / 2, abs=1)


def test_figures_leave_out_the_warmup():
    link = Direction(LinkSpec(), 1, carries_data=True)
    link.transmit([*stream(200, 1), (4000 * MS, 1500, 0)])
    assert (link.log.arrived, link.log.dropped, link.log.queue_ms(0.95)) == (1, 0, 0)


def test_random_loss_hits_data_alone_and_is_no_bottleneck_drop():
    packets, link = stream(50, 10), direction(loss=2)
    assert len(link.transmit(packets)) / len(packets) == pytest.approx(0.98, abs=0.003)
    assert link.log.dropped == 0
    assert len(direction(loss=2, carries_data=False).transmit(packets)) == len(packets)


def test_reordering_jitter_is_normal_and_clipped_at_zero():
    delays = delays_ms(direction(jitter=4, reorder=1), stream(50, 5))
    assert statistics.mean(delays) == pytest.approx(20.12, abs=0.1)
    assert statistics.stdev(delays) == pytest.approx(4, rel=0.03)
    assert min(delays_ms(direction(rtt=2, jitter=4, reorder=1), stream(50, 1))) == 0.12


def test_a_held_delay_changes_once_per_hold():
    link = direction(rtt=200, jitter=10, hold=100, reorder=1)
    assert len(set(delays_ms(link, stream(12, 2)))) == 20


def test_stalls_have_their_length_and_frequency():
    times = [time_ns for _, time_ns, _ in direction(stall=30, every=100).transmit(stream(12, 100))]
    gaps_ms = [(b - a) / MS for a, b in pairwise(times) if b - a > 2 * MS]
    assert len(gaps_ms) == pytest.approx(1000, rel=0.08)
    assert 30 <= statistics.median(gaps_ms) <= 31


def test_stalls_build_a_queue_only_before_the_bottleneck():
    after, before = direction(stall=30, every=100), direction(stall=30, every=100, pre=1)
    after.transmit(stream(50, 5))
    before.transmit(stream(50, 5))
    assert after.log.queue_ms(1) == 0
    assert before.log.queue_ms(0.95) > 12


def test_capacity_steps_keep_the_buffer_in_bytes():
    link = direction(rate2=10, period=1000)
    delivered = link.transmit(stream(150, 3))
    rates = [mbps_between(delivered, start + 0.1, start + 0.9) for start in range(3)]
    assert rates == pytest.approx([100, 10, 100], rel=0.01)
    assert link.log.queue_ms(1) == pytest.approx(400, rel=0.01)


def test_route_change():
    packets = [(0, 1500, 0), (1000 * MS, 1500, 0)]
    assert delays_ms(direction(rtt=20, rtt2=80, at=500), packets) == [10.12, 40.12]


def test_a_policer_passes_its_bucket_and_its_rate_without_delay():
    delays = delays_ms(direction(police=150), stream(200, 1))
    assert set(delays) == {20}
    assert len(delays) == pytest.approx(100 + 8333, abs=2)


def test_ecn_marks_packets_that_wait_longer_than_the_threshold():
    delivered = direction(ecn=6).transmit([(0, 1500, 0)] * 100)
    assert [marked for _, _, marked in delivered] == [False] * 51 + [True] * 49


def test_an_outage_drops_everything_in_it():
    packets = stream(12, 1)
    delivered = direction(outage=300, outage_at=200, carries_data=False).transmit(packets)
    assert [index for index, _, _ in delivered] == [*range(200), *range(500, 1000)]


def test_a_trace_loops_shares_opportunities_and_wastes_idle_ones(tmp_path):
    (tmp_path / "trace").write_text("2\n2\n10\n")
    packets = [(0, 1500, 0), (0, 700, 0), (0, 700, 0), (0, 1500, 0), (0, 1500, 0), (25 * MS, 50, 0)]
    delivered = direction(rtt=0, trace=str(tmp_path / "trace")).transmit(packets)
    assert [time_ns / MS for _, time_ns, _ in delivered] == [2, 2, 2, 10, 12, 30]


def test_lanes_share_the_queue_but_not_the_delay_line():
    link = Direction(LinkSpec(), 1, carries_data=True, other_lanes=[LinkSpec(rtt_ms=10)])
    assert delays_ms(link, [(0, 1500, 0), (0, 1500, 1)]) == [5.24, 20.12]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    options=st.fixed_dictionaries(
        {"jitter": st.floats(0.1, 30), "buf": st.floats(0, 100), "pre": st.booleans()},
        optional={"hold": st.floats(1, 50)},
    ),
    stall=st.sampled_from([{}, {"stall": 20, "every": 50}]),
    seed=st.integers(0, 1000),
)
def test_without_reorder_packets_keep_their_order_and_all_are_accounted(options, stall, seed):
    packets, link = stream(120, 0.3), direction(seed, **options, **stall)
    delivered = link.transmit(packets)
    assert delivered == sorted(delivered)
    assert len(delivered) + link.log.dropped == len(packets)
    assert direction(seed, **options, **stall).transmit(packets) == delivered
    assert direction(seed + 1, **options, **stall).transmit(packets) != delivered
