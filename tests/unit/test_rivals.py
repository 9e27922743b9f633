"""Sharing a link with senders that are not ours, in the simulator and against known queues."""

import pytest

from support.simulator import play
from warpproxy.congestion.model.base import Base
from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.rivals import RivalModel
from warpproxy.congestion.model.sampler import Sample

RTT_S = FULL_S = 0.04


def is_heedless_after(after_s, loss):
    rivals, now_s = RivalModel(), 100.0
    delay = DelayModel(Base(RTT_S), base_rtt_s=RTT_S, round_s=RTT_S + FULL_S)
    for step, delay.queue_s in enumerate([FULL_S] * 100 + [after_s] * 30):
        now_s += 0.01
        if step == 90:
            rivals.on_burst(now_s)
        sample = Sample(now_s=now_s, span_s=0.01, delay_s=RTT_S + delay.queue_s, is_timed=True)
        rivals.update(sample, delay, loss, is_losing=False)
    return rivals.is_heedless


@pytest.mark.parametrize(
    ("queue_s", "loss", "expected"),
    [(0.036, 0.02, True), (0.036, 0.002, False), (0.016, 0.02, False)],
)
def test_rivals_are_heedless_if_the_queue_stays_full_and_loss_goes_on(queue_s, loss, expected):
    assert is_heedless_after(queue_s, loss) is expected


@pytest.mark.parametrize(
    ("rival", "count", "least", "most"),
    [("cubic", 1, 0.3, 0.7), ("bbr", 1, 0.25, 0.65), ("cubic", 8, 0.05, 0.25)],
)
def test_we_neither_starve_nor_are_starved(rival, count, least, most):
    for seed in range(1, 9):
        share = play({}, seed=seed, rival=rival, rivals=count, duration_s=20).figures.share
        assert least < share < most, seed


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_we_do_not_take_a_deep_buffers_room_from_one_rival(seed):
    link = {"rate": 20, "rtt": 30, "buf": 200}
    assert 0.3 < play(link, seed=seed, rival="cubic", duration_s=20).figures.share < 0.7


def test_a_queue_on_the_way_back_is_not_ours():
    figures = play({"buf": 100}, against="cubic", duration_s=15).figures
    assert figures.goodput_mbps > 80
    assert figures.queue_p95_ms < 30
