"""The link model does to packets what its options say."""

import math
import statistics
from collections import Counter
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


def test_burst_loss_keeps_the_share_and_has_runs_of_the_mean_length():
    packets = stream(90, 40)
    arrived = [index for index, _, _ in direction(loss=2, burst=10).transmit(packets)]
    runs = [b - a - 1 for a, b in pairwise(arrived) if b - a > 1]
    assert sum(runs) / len(packets) == pytest.approx(0.02, rel=0.15)
    assert statistics.mean(runs) == pytest.approx(10, rel=0.1)


def test_a_tail_is_pareto_with_a_cap():
    extra_ms = [delay - 20.12 for delay in delays_ms(direction(tail=2), stream(0.1, 3000))]
    assert (min(extra_ms), max(extra_ms)) == pytest.approx((2, 100), rel=0.001)
    assert sum(extra > 8 for extra in extra_ms) / len(extra_ms) == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.parametrize("reorder", [0, 1])
def test_a_tail_keeps_the_order(reorder):
    delivered = direction(tail=2, reorder=reorder).transmit(stream(50, 1))
    assert delivered == sorted(delivered)


def test_cross_traffic_is_on_half_the_time_and_is_not_counted():
    packets, link = stream(6, 200), direction(cross=200, cross_ms=500, buf=5)
    delivered = link.transmit(packets)
    assert (link.log.arrived, link.log.dropped) == (len(packets), len(packets) - len(delivered))
    busy = [interval.dropped > interval.arrived / 5 for interval in link.log.series()]
    assert statistics.mean(busy) == pytest.approx(0.5, abs=0.1)
    quiet = direction(cross=200, cross_ms=500, carries_data=False)
    assert set(delays_ms(quiet, stream(6, 5))) == {20.12}


def test_a_handover_is_a_gap_a_rate_and_an_rtt_that_both_directions_share():
    packets = stream(1.2, 100)
    there, back = (direction(carries_data=way, handover=1000, gap=80) for way in (True, False))
    delivered = there.transmit(packets)
    assert delivered == back.transmit(packets)
    lost = set(range(len(packets))) - {index for index, _, _ in delivered}
    assert lost == {index for index in range(100, len(packets)) if index % 100 < 8}
    one_way_ms = [(time_ns - packets[index][0]) / MS for index, time_ns, _ in delivered]
    assert (min(one_way_ms), max(one_way_ms)) == pytest.approx((15, 30), abs=1)

    flood = direction(handover=200, rtt=0).transmit(stream(120, 10))
    rates = [mbps_between(flood, start / 5 + 0.01, start / 5 + 0.2) for start in range(50)]
    assert (rates[0], min(rates), max(rates[1:])) == pytest.approx((100, 50, 100), abs=5)


def test_codel_waits_an_interval_and_then_drops_ever_faster():
    packets = stream(24, 1)
    arrived = {index for index, _, _ in direction(rate=12, buf=5000, codel=5).transmit(packets)}
    # The queue sends a packet a millisecond, and passes 5 ms with its tenth.
    lost = sorted(set(range(len(packets))) - arrived)
    dropped_ms = [index - earlier for earlier, index in enumerate(lost)]
    assert dropped_ms[:4] == pytest.approx([110, 210, 281, 338], abs=1)
    assert len(direction(rate=30, codel=5).transmit(packets)) == len(packets)


def test_slots_deliver_in_batches():
    times_ns = sorted({time_ns for _, time_ns, _ in direction(slot=4).transmit(stream(50, 1))})
    assert {b - a for a, b in pairwise(times_ns)} == {4 * MS}


def test_the_return_path_has_its_own_loss_and_rate():
    packets = stream(12, 20)
    assert len(direction(ack_loss=10, ack_rate=1).transmit(packets)) == len(packets)
    lossy = direction(ack_loss=10, carries_data=False).transmit(packets)
    assert len(lossy) / len(packets) == pytest.approx(0.9, abs=0.01)
    thin = direction(ack_rate=6, carries_data=False)
    assert mbps_between(thin.transmit(packets), 1, 19) == pytest.approx(6, rel=0.01)
    assert thin.log.queue_ms(1) == pytest.approx(40, rel=0.01)


def test_a_walk_roams_between_the_rate_and_a_fifth_of_it():
    delivered = direction(rate=10, walk=1).transmit(stream(12, 60))
    tenths = Counter(time_ns // (100 * MS) for _, time_ns, _ in delivered)
    rates = [tenths[index] * 0.12 for index in range(1, 600)]
    assert 1.9 < min(rates) < 2.6
    assert 9 < max(rates) < 10.1
    steps = [math.log(b / a) for a, b in pairwise(rates)]
    assert statistics.stdev(steps) == pytest.approx(0.25, rel=0.15)


def test_fades_leave_a_tenth_of_the_rate():
    delivered = direction(rate=10, fade=200, fade_every=1000).transmit(stream(12, 200))
    assert mbps_between(delivered, 0, 200) == pytest.approx(0.8 * 10 + 0.2 * 1, rel=0.04)


def test_hundreds_of_lanes_keep_their_own_rtts():
    lanes = [LinkSpec(rtt_ms=2 * number) for number in range(1, 400)]
    link = Direction(LinkSpec(), 1, carries_data=True, other_lanes=lanes)
    assert delays_ms(link, [(0, 1500, 1), (MS, 1500, 399)]) == [1.12, 399.12]


@pytest.mark.parametrize("delay_first", [False, True])
def test_a_far_bottleneck_slows_its_own_lane_alone(delay_first):
    spec, far = LinkSpec(delay_first=delay_first), LinkSpec(rate_mbps=2)
    link = Direction(spec, 1, carries_data=True, other_lanes=[spec], far_links={1: far})
    packets = sorted(stream(12, 10) + stream(12, 10, lane=1))
    delivered = link.transmit(packets)
    by_lane = [[one for one in delivered if packets[one[0]][2] == lane] for lane in (0, 1)]
    assert [mbps_between(lane, 1, 9) for lane in by_lane] == pytest.approx([12, 2], rel=0.01)
    assert (link.log.drop_pct, link.far_logs[0].drop_pct) == pytest.approx((0, 83.3), abs=0.2)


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


def test_recorded_delays_hold_for_10_ms_each_and_keep_the_order(tmp_path):
    (path := tmp_path / "delays").write_text("5\n30\n8\n8\n")
    packets = [(time_ms * MS, 1, 0) for time_ms in (0, 15, 25, 39, 41)]
    expected_ms = [5, 30, 20, 8, 6]
    assert delays_ms(direction(delays=str(path)), packets) == pytest.approx(expected_ms, abs=0.01)
    later = direction(delays=str(path), phase=0.25)
    assert delays_ms(later, packets[:1]) == pytest.approx([30], abs=0.01)


def test_a_full_queue_drops_its_head_if_asked_to():
    """The queue holds ten packets, and one is on the wire."""
    packets = [(1, 1500, 0)] * 30
    tail, head = (direction(rate=12, buf=10, head=head).transmit(packets) for head in (0, 1))
    assert [index for index, _, _ in tail] == list(range(11))
    assert [index for index, _, _ in head] == list(range(19, 30))
    assert [time_ns for _, time_ns, _ in head] == [time_ns for _, time_ns, _ in tail]


def test_capacity_is_granted_only_to_a_queue():
    gentle = direction(pressure=10, buf=200)
    gentle.transmit(stream(20, 2) + [(2001 * MS, 1500, 0)] * 10)
    assert gentle.log.queue_ms(1) == pytest.approx(9 * 12 / 25, rel=0.05)  # at 25 Mbit/s
    pressing = direction(pressure=10, buf=200).transmit(stream(110, 2))
    assert mbps_between(pressing, 1, 2) == pytest.approx(100, rel=0.01)


def test_late_packets_are_overtaken_and_hold_up_no_other():
    extra_ms = [ms - 20.12 for ms in delays_ms(direction(late=5, late_ms=8), stream(50, 4))]
    late_ms = [ms for ms in extra_ms if ms > 1e-6]
    assert len(late_ms) / len(extra_ms) == pytest.approx(0.05, rel=0.1)
    assert statistics.fmean(late_ms) == pytest.approx(8, rel=0.1)
