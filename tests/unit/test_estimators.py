"""Each of the controller's estimators, against inputs whose truth is known."""

import random
from math import inf

import pytest

from warpproxy.congestion import Verdict
from warpproxy.congestion.model.base import Base
from warpproxy.congestion.model.capacity import CapacityModel
from warpproxy.congestion.model.cushion import CushionModel
from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.jitter import JitterModel
from warpproxy.congestion.model.loss import LossModel
from warpproxy.congestion.model.sampler import Sample, Sampler
from warpproxy.congestion.model.verdict import Judge
from warpproxy.congestion.reasons import Reason

SPAN_S = 0.008
RTT_S = 0.04
RATE = 12.5e6
SEGMENT_BYTES = 1000


class Feed:
    """Samples of a 100 Mbit/s link with a 40 ms RTT, and the models that they have fed."""

    def __init__(self):
        self.sample = Sample(now_s=100.0, sent_at_s=100.0 - RTT_S)
        self.delay, self.loss = DelayModel(Base()), LossModel()
        self.capacity, self.cushion = CapacityModel(RATE), CushionModel()

    def run(self, duration_s, *, rate=RATE, delay_s=RTT_S, loss=0.0, is_full=True, **fields):
        """`delay_s` may be a function that draws one."""
        ordered_rate = fields.pop("ordered_rate", None)
        for _ in range(round(duration_s / SPAN_S)):
            now_s = self.sample.now_s + SPAN_S
            rtt_s = delay_s() if callable(delay_s) else delay_s
            usual = {
                "span_s": SPAN_S,
                "max_loss": 0.1,
                "hungry_flows": 1,
            }
            usual["sent_span_s"] = now_s - rtt_s - self.sample.sent_at_s
            self.sample = sample = Sample(
                now_s=now_s,
                report_s=SPAN_S,
                sent_at_s=now_s - rtt_s,
                delay_s=rtt_s,
                is_timed=True,
                delivered_bytes=rate * SPAN_S * (1 - loss),
                lost_bytes=rate * SPAN_S * loss,
                segment_bytes=SEGMENT_BYTES,
                **(usual | fields),
            )
            self.delay.update(sample, True, True)
            self.loss.update(sample, RTT_S, RATE * RTT_S, self.delay.has_room)
            self.cushion.update(sample, self.delay, True)
            background = min(self.loss.ratio, self.loss.background)
            verdict = Judge(is_full=is_full, target_queue_s=inf)
            ordered = ordered_rate or rate
            self.capacity.update(sample, self.delay, verdict, ordered, background, False, False)
        return self

    def drain(self, duration_s, **fields):
        self.loss.begin_drain()
        self.loss.acquit(self.sample.now_s, self.sample.now_s + duration_s)
        return self.run(duration_s + 0.1, **fields)

    def judge(self, forced=None, rate=RATE):
        judge = Judge(forced)
        judge.update(self.sample, self.delay, self.loss.excess, rate, 0.0)
        return judge


def jittery(spread_s, queue_s=0.0):
    """Delays that are spread evenly above the base."""
    draw = random.Random(1)
    return {
        "delay_s": lambda: RTT_S + queue_s + draw.uniform(0, spread_s),
        "jitter_s": spread_s,
        "peak_jitter_s": spread_s,
    }


class TestSampler:
    def hear(self, sampler, now_s, delay_s=RTT_S, weight=1.0):
        sampler.count(now_s, 2000, 1000, 0, 0)
        sampler.time(Sample(sent_at_s=now_s - delay_s, delay_s=delay_s), weight)

    def close(self, sampler, now_s, hungry_flows=1):
        return sampler.close(now_s, SPAN_S, SPAN_S, hungry_flows, RATE)

    def started(self, hungry_flows=1):
        sampler = Sampler(Sample(now_s=9.99))
        self.hear(sampler, 10)
        assert self.close(sampler, 10, hungry_flows)
        return sampler

    def test_it_sums_bytes_and_weighs_delays_until_the_interval_is_over(self):
        sampler = self.started()
        self.hear(sampler, 10.004, 0.040, weight=3)
        assert not self.close(sampler, 10.004)
        self.hear(sampler, 10.010, 0.080, weight=1)
        assert self.close(sampler, 10.010)
        sample = sampler.sample
        assert (sample.delivered_bytes, sample.lost_bytes) == (4000, 2000)
        assert (sample.span_s, sample.delay_s) == pytest.approx((0.010, 0.050))
        assert not sample.follows_gap

    @pytest.mark.parametrize(("hungry_flows", "is_pause"), [(0, True), (1, False)])
    def test_silence_is_a_pause_if_there_was_nothing_to_send_and_else_an_outage(
        self, hungry_flows, is_pause
    ):
        sampler = self.started(hungry_flows)
        self.hear(sampler, 12)
        assert self.close(sampler, 12)
        assert (sampler.sample.follows_gap, sampler.sample.follows_pause) == (True, is_pause)


class TestJitter:
    def of(self, rtts_s, slack_s=0.0, jitter=None):
        jitter = jitter or JitterModel()
        for rtt_s in rtts_s:
            jitter.update(SPAN_S, slack_s, rtt_s, rtt_s, rtt_s)
        return jitter

    def test_delays_that_jump_by_10_ms_are_10_ms_of_jitter_until_they_stop(self):
        jitter = self.of([0.04, 0.05] * 200)
        assert (jitter.usual_s, jitter.peak_s) == pytest.approx((0.01, 0.01), rel=0.05)
        self.of([0.04] * 4000, jitter=jitter)
        assert max(jitter.usual_s, jitter.peak_s) < 0.001

    def test_a_queue_that_grows_is_none(self):
        assert self.of([0.04 + step / 200 for step in range(100)]).peak_s == 0

    def test_a_queue_that_we_let_drain_is_none(self):
        rtts_s = [0.44 - 0.004 * step for step in range(100)]
        assert self.of(rtts_s, slack_s=0.004).peak_s == pytest.approx(0, abs=1e-9)

    def test_one_stall_lifts_the_peak_and_hardly_the_usual(self):
        jitter = self.of([0.04] * 200 + [0.09] + [0.04] * 30)
        assert jitter.usual_s < 0.0125 < 0.04 < jitter.peak_s <= 0.05


class TestDelay:
    def test_a_step_of_30_ms_is_that_queue_within_a_round(self):
        delay = Feed().run(1).run(RTT_S, delay_s=0.07).delay
        assert (delay.base_rtt_s, delay.queue_s) == pytest.approx((0.04, 0.03))

    def test_20_ms_of_jitter_are_little_queue_and_hide_none(self):
        feed = Feed().run(5, **jittery(0.02))
        assert feed.delay.base_rtt_s == pytest.approx(0.044, abs=0.004)
        assert abs(feed.delay.queue_s) < 0.005
        assert feed.run(1, **jittery(0.02, queue_s=0.03)).delay.queue_s == pytest.approx(
            0.03, abs=0.005
        )

    def test_a_shorter_route_is_followed_at_once_and_a_longer_after_a_drain(self):
        feed = Feed().run(1).run(RTT_S, delay_s=0.02)
        assert feed.delay.base_rtt_s == pytest.approx(0.02)
        base = feed.run(1, delay_s=0.08).delay.base
        assert base.judge_drain(feed.sample, 0.08, 0.08, 0, 0.003, False) is Reason.UNDECIDED
        assert not base.judge_halving(0.08, 0.001, True)
        feed.run(RTT_S, delay_s=0.08)
        assert (feed.delay.base_rtt_s, feed.delay.queue_s) == pytest.approx((0.08, 0), abs=1e-9)

    def test_a_level_that_moves_while_we_send_half_is_a_queue_and_leaves_the_base(self):
        base = Feed().run(1).run(1, delay_s=0.08).delay.base
        assert not base.judge_halving(0.08, 0.001, False)
        assert base.judge_halving(0.07, 0.001, True)
        assert base.level_s == pytest.approx(RTT_S)


class TestLoss:
    def acquitted(self, loss, **fields):
        feed = Feed()
        return feed.drain(1, loss=loss, **fields).drain(1, loss=loss, **fields)

    def test_loss_is_congestion_until_a_drain_acquits_it(self):
        loss = Feed().run(2, loss=0.05).loss
        assert loss.ratio == pytest.approx(0.05)
        assert loss.excess > 0.025
        loss = self.acquitted(0.05).loss
        assert (loss.background, loss.excess) == pytest.approx((0.05, 0), abs=0.005)

    def test_the_acquittal_ends_by_itself(self):
        loss = self.acquitted(0.02).run(5, loss=0.08).loss
        assert loss.background == pytest.approx(0.02, abs=0.002)
        assert 0.015 < loss.excess <= 0.06

    def test_the_background_is_held_to_the_operators_limit(self):
        loss = self.acquitted(0.05, max_loss=0.01).loss
        assert loss.background == pytest.approx(0.01)
        assert 0.01 < loss.excess <= 0.04

    def test_one_drain_alone_acquits_only_a_little(self):
        assert Feed().drain(1, loss=0.08).loss.background < 0.035

    def test_the_flight_that_an_outage_lost_is_no_congestion(self):
        feed = Feed().run(1).run(SPAN_S, follows_gap=True)
        assert feed.run(RTT_S, loss=0.9).loss.ratio == 0
        assert Feed().run(1).run(RTT_S, loss=0.9).loss.ratio > 0.3

    def test_a_loss_that_is_taken_back_within_a_round_never_counts_where_packets_overtake(self):
        path = {"reordering": 1, "peak_jitter_s": 0.02}
        feed = Feed().run(1, **path)
        assert feed.run(2 * SPAN_S, loss=0.5, **path).loss.ratio == 0
        assert feed.run(2 * SPAN_S, loss=-0.5, **path).run(1, **path).loss.ratio == 0
        assert feed.run(3 * RTT_S, loss=0.5, **path).loss.ratio > 0.1

    def test_a_little_loss_far_below_a_buffers_known_depth_is_excused(self):
        feed = Feed().run(1).run(0.5, delay_s=0.14).run(1).run(2, loss=0.01)
        assert (feed.delay.has_room, feed.loss.background) == (True, pytest.approx(0.01))
        assert feed.run(2, loss=0.1).loss.excess > 0.05
        assert Feed().run(2, loss=0.01).loss.background == pytest.approx(0.005)


class TestCushion:
    def stepping(self, low_rate, spread_s):
        feed = Feed().run(2, **jittery(spread_s))
        for _ in range(8):
            feed.run(0.4, rate=low_rate, **jittery(spread_s, queue_s=0.1))
            feed.run(0.6, **jittery(spread_s))
        return feed

    def test_fades_on_a_rough_link_call_for_a_deep_one_until_they_stop(self):
        feed = self.stepping(RATE / 10, 0.02)
        assert (feed.cushion.is_deep, feed.cushion.size_s) == (
            True,
            pytest.approx(1.25 * feed.delay.base_rtt_s),
        )
        assert not feed.run(60, **jittery(0.02)).cushion.is_deep

    def test_jitter_alone_or_another_senders_smooth_bursts_call_for_none(self):
        assert not self.stepping(RATE, 0.02).cushion.is_deep
        smooth = self.stepping(RATE / 10, 0.001).cushion
        assert not smooth.is_deep
        assert smooth.size_s < 0.005

    def test_one_step_down_is_no_fade(self):
        feed = Feed().run(5, **jittery(0.02))
        for _ in range(30):
            assert not feed.run(0.1, rate=RATE / 3, **jittery(0.02, queue_s=0.1)).cushion.is_deep


class TestCapacity:
    def test_the_acks_of_one_burst_count_although_it_left_in_an_instant(self):
        feed = Feed().run(1)
        for _ in range(100):
            feed.run(SPAN_S, rate=1.5 * RATE, sent_span_s=0)
            feed.run(SPAN_S, rate=0.5 * RATE, sent_span_s=2 * SPAN_S)
        assert feed.capacity.rate == pytest.approx(RATE, rel=0.1)

    @pytest.mark.parametrize("rate", [RATE / 10, RATE, 2 * RATE])
    def test_a_full_link_gives_its_rate_within_half_a_second(self, rate):
        assert Feed().run(1).run(0.5, rate=rate).capacity.rate == pytest.approx(rate, rel=0.05)

    def test_jitter_does_not_bias_it(self):
        assert Feed().run(3, **jittery(0.02)).capacity.rate == pytest.approx(RATE, rel=0.05)

    def test_a_sender_with_little_to_send_does_not_lower_it(self):
        feed = (
            Feed().run(1).run(2, rate=RATE / 10, is_full=False, is_app_limited=True, hungry_flows=0)
        )
        assert feed.capacity.rate == pytest.approx(RATE, rel=0.02)

    def test_a_lone_senders_brief_pauses_do_not_lower_it(self):
        feed = Feed().run(1)
        for _ in range(20):
            feed.run(4 * SPAN_S).run(SPAN_S, hungry_flows=0)
            feed.run(2 * SPAN_S, rate=RATE / 10, ordered_rate=RATE)
        assert feed.capacity.rate == pytest.approx(RATE, rel=0.05)

    def test_the_length_of_an_outage_does_not_lower_it(self):
        feed = Feed().run(1)
        feed.run(SPAN_S, span_s=2, rate=RATE / 100)
        assert feed.capacity.rate == pytest.approx(RATE, rel=0.02)

    def test_the_links_own_loss_takes_none_of_it_and_a_policers_does(self):
        assert TestLoss().acquitted(0.05).capacity.rate == pytest.approx(RATE, rel=0.01)
        assert Feed().run(1, loss=0.5).capacity.rate == pytest.approx(RATE / 2, rel=0.05)


class TestVerdict:
    @pytest.mark.parametrize(
        ("spread_s", "queue_s", "verdict"),
        [
            (0, 0.002, Verdict.CLEAR),
            (0.02, 0, Verdict.JITTER),
            (0, 0.03, Verdict.CONGESTION),
            (0.02, 0.03, Verdict.BOTH),
        ],
    )
    def test_it_names_the_cause(self, spread_s, queue_s, verdict):
        judge = Feed().run(3, **jittery(spread_s)).run(1, **jittery(spread_s, queue_s)).judge()
        assert judge.kind() is verdict
        assert 0.5 <= judge.confidence <= 1

    def test_a_forced_verdict_changes_what_the_modes_see(self):
        judge = Feed().run(1).run(1, delay_s=0.07, loss=0.2).judge(Verdict.JITTER)
        assert (judge.queue_s, judge.excess_loss, judge.is_congested) == (0, 0, False)
        assert Feed().run(3, **jittery(0.02)).judge(Verdict.CONGESTION).kind() is Verdict.CONGESTION

    def test_a_faster_sender_tolerates_less_queue_and_loss_which_makes_senders_converge(self):
        slow, middle, fast = (Feed().run(1).judge(rate=RATE * part) for part in (0.1, 1, 10))
        assert inf > slow.target_queue_s > middle.target_queue_s > fast.target_queue_s > 0
        assert 0.05 > slow.target_loss > middle.target_loss > fast.target_loss > 0
