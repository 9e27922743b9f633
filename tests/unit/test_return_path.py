"""The wait on the way back, from RTTs and timestamps whose truth is known."""

import random

import pytest

from warpproxy.congestion.model.return_path import TICK_S, ReturnPath

ONE_WAY_S = 0.02
WRAP_US = 2**32


class Flow:
    def __init__(self, offset_ms=12345, ticks_per_s=1000.0, jitter_s=0):
        self.model, self.now_s = ReturnPath(), 100.0
        self._offset_ms, self._ticks_per_s = offset_ms, ticks_per_s
        self._jitter_s, self.rounding_ms = jitter_s, 0

    def ack(self, out_s=0.0, back_s=0.0, *, usual_s=0.0, is_stamped=True):
        """The wait that is read from a packet that queued for so long each way."""
        self.now_s += 0.0083
        rtt_s = 2 * ONE_WAY_S + out_s + back_s
        stamp_ms = int((self.now_s - ONE_WAY_S - back_s) * self._ticks_per_s) + self._offset_ms
        stamp_ms |= self.rounding_ms
        forward_us = (stamp_ms * 1000 - round((self.now_s - rtt_s) * 1e6)) % WRAP_US | 1
        forward_s = forward_us * 1e-6 * is_stamped
        return self.model.wait_s(self.now_s, rtt_s, forward_s, usual_s, self._jitter_s)

    def run(self, count, **options):
        return [self.ack(**options) for _ in range(count)]


@pytest.mark.parametrize("seed", range(10))
def test_it_reads_the_queue_on_the_way_back_and_never_ours(seed):
    draw = random.Random(seed)
    # Half of the clocks are so set that the forward delay wraps within the run.
    flow = Flow(draw.randrange(2**32) if seed % 2 else WRAP_US // 1000 - 60)
    assert max(flow.run(50)) < TICK_S / 10
    for _ in range(200):
        out_s, back_s = draw.uniform(0, 0.1), draw.uniform(0, 0.1)
        assert back_s - 2.3 * TICK_S < flow.ack(out_s, back_s) < back_s + TICK_S / 10


@pytest.mark.parametrize("ticks_per_s", [10, 100, 250, 976, 1024, 1e6])
def test_a_clock_of_another_rate_hides_no_queue_of_ours(ticks_per_s):
    flow = Flow(ticks_per_s=ticks_per_s)
    flow.run(50)
    assert max(flow.run(500, out_s=0.05)) == 0


def test_a_crystal_that_drifts_is_still_trusted():
    flow = Flow(ticks_per_s=1000 * (1 - 5e-5))
    assert max(flow.run(50_000)) < TICK_S / 10
    assert flow.ack(back_s=0.05) == pytest.approx(0.05, abs=2 * TICK_S)


def test_without_a_timestamp_the_usual_wait_holds_while_the_rtt_allows():
    flow = Flow()
    flow.run(10)
    assert flow.ack(back_s=0.06, usual_s=0.05, is_stamped=False) == 0.05
    assert flow.ack(back_s=0.01, usual_s=0.05, is_stamped=False) == pytest.approx(0.01)


def test_a_new_flow_takes_up_the_wait_of_its_path():
    assert Flow().ack(back_s=0.07, usual_s=0.07) == pytest.approx(0.07)


def test_another_proxys_coarse_clock_is_no_wait():
    flow = Flow(jitter_s=0.04)
    flow.run(10)
    flow.rounding_ms = 511
    assert max(flow.run(200)) == 0
