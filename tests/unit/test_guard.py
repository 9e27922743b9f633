"""The guard, against a policed link and a mode that wants any rate at all."""

from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.modes.guard import Guard

SEGMENT_BYTES = 1448
SAMPLES_PER_ROUND = 4

seeded = settings(max_examples=60, deadline=None, derandomize=True)
capacities = st.floats(1e6, 1e9)
rounds_s = st.floats(0.05, 0.6)
max_losses = st.floats(0.01, 0.2)
greeds = st.floats(2, 100)


class Link:
    def __init__(self, round_s, max_loss):
        self.guard, self._now_s = Guard(), 0.0
        self._round_s, self._max_loss = round_s, max_loss

    def run(self, rounds, wanted_rate, capacity, background=0.0):
        """Gives the rate that was sent in each sample."""
        rates, span_s = [], self._round_s / SAMPLES_PER_ROUND
        for _ in range(rounds * SAMPLES_PER_ROUND):
            rates.append(rate := min(wanted_rate, self.guard.most_rate))
            delivered_rate = min(rate, capacity) * (1 - background)
            self._now_s += span_s
            sample = Sample(
                now_s=self._now_s,
                span_s=span_s,
                delivered_bytes=delivered_rate * span_s,
                lost_bytes=(rate - delivered_rate) * span_s,
                segment_bytes=SEGMENT_BYTES,
                max_loss=self._max_loss,
            )
            self.guard.update(sample, self._round_s, wanted_rate)
        return rates


@seeded
@given(capacities, rounds_s, max_losses, greeds)
def test_a_flood_is_cut_to_near_the_capacity_and_freed_when_there_is_room(
    capacity, round_s, max_loss, greed
):
    link = Link(round_s, max_loss)
    link.run(30, greed * capacity, capacity)
    rates = link.run(30, greed * capacity, capacity)
    assert capacity / 2 < min(rates) < 1.5 * capacity
    assert max(rates) < 3 * capacity
    link.run(20, greed * capacity, inf)
    assert link.guard.most_rate == inf


@seeded
@given(capacities, rounds_s, max_losses, st.floats(0, 1))
def test_loss_that_the_operator_allows_never_cuts(rate, round_s, max_loss, part):
    assert set(Link(round_s, max_loss).run(30, rate, inf, part * max_loss)) == {rate}


@seeded
@given(capacities, rounds_s, max_losses)
def test_one_bad_round_never_cuts(rate, round_s, max_loss):
    link = Link(round_s, max_loss)
    rates = link.run(3, rate, inf) + link.run(1, rate, 0) + link.run(5, rate, inf)
    assert set(rates) == {rate}
