"""Finds a first capacity: send well above the best delivery, until that stops growing.

Neither delay nor loss ends the search by itself, since nothing is known yet of the link's own.
Together they do, and so does more loss than any link may have of its own.
"""

from dataclasses import dataclass

from warpproxy.congestion.model.estimates import Intent
from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import (
    BEYOND_JITTERS,
    FLOOD_OF_MAX_LOSS,
    INITIAL_PACKETS,
    STARTUP_GAIN,
    TOLERATED_LOSS,
)
from warpproxy.congestion.reasons import Reason

#: Delivery that grows by less in a round has stopped growing.
GROWTH = 1.25
#: Rounds without growth that end the search. One with a queue or heavy loss counts twice, and one
#: with too little to send not at all. None is shorter than so many seconds.
FLAT_ROUNDS = 4
LEAST_ROUND_S = 0.04
#: More excess loss than this is a buffer that overflows.
OVERFLOW_LOSS = 0.05
#: Before the jitter has shown, so many packets that were only overtaken can pass for an overflow.
FEW_LOSSES = 30
#: The gain at a sure queue or at heavy loss, either of which may still be the link's own.
WARY_GAIN = 1.25
#: Jitter may not have shown yet, so the window covers this much in any case.
LEAST_FLIGHT_S = 0.02
#: A buffer may have to hold what the window allows for jitter, so that is bounded.
MOST_JITTER_S = 0.08


@dataclass(slots=True, eq=False)
class Startup(Mode):
    _best_rate: float = 0
    _grown_rate: float = 0
    _round_ends_s: float = 0
    _flat_rounds: float = 0
    _was_strained: bool = False
    #: The totals as it began.
    _lost_bytes: float = 0
    _delivered_bytes: float = 0

    def intent(self) -> Intent:
        return Intent.SEARCH

    def enter(self, reason: Reason) -> None:
        loss, capacity = self.model.loss, self.model.capacity
        self._best_rate = capacity.rate if reason is Reason.FALSE_START else 0
        self._grown_rate = self._flat_rounds = 0
        self._lost_bytes, self._delivered_bytes = loss.claimed_bytes, capacity.delivered_bytes

    def on_sample(self) -> Reason | None:
        model = self.model
        sample, delay, capacity, verdict = model.sample, model.delay, model.capacity, model.verdict
        round_s = delay.base_rtt_s + sample.peak_jitter_s + delay.interval_s
        flight_s = max(round_s + sample.peak_jitter_s, LEAST_FLIGHT_S)
        overflows = verdict.excess_loss > OVERFLOW_LOSS
        queue_s = verdict.queue_s - sample.peak_jitter_s
        # A few packets cannot strain a link, whatever becomes of them.
        is_bulk = capacity.newest_rate * round_s > INITIAL_PACKETS * sample.segment_bytes
        is_strained = overflows or (verdict.is_congested and queue_s > delay.base_rtt_s / 2)
        is_strained &= is_bulk or not sample.is_app_limited
        # Short bursts that keep losing packets will not grow out of it.
        is_lossy = sample.lost_bytes > 0 and verdict.excess_loss > TOLERATED_LOSS
        self._count_flat_rounds(flight_s, is_strained or (is_lossy and sample.is_app_limited))
        # Growth against a buffer that overflows is taken from whoever backs off.
        is_flooding = overflows and delay.is_sure and is_bulk
        if self._flat_rounds >= FLAT_ROUNDS or self._has_lost_too_much(is_flooding=is_flooding):
            return Reason.FLAT
        initial_rate = INITIAL_PACKETS * sample.segment_bytes / round_s
        self.rate = STARTUP_GAIN * max(self._best_rate, initial_rate)
        # A pause drains the queue, but the next burst would build it again.
        is_wary = sample.is_app_limited and (self._was_strained or self._flat_rounds >= 2)
        if overflows or is_wary or (delay.is_sure and is_bulk and verdict.is_congested):
            self.rate = WARY_GAIN * max(self._best_rate, sample.segment_bytes)
        # Twice the pipe doubles delivery, and bounds what the last round can lose. Jitter holds a
        # window up, so it calls for more until a queue shows.
        jitter = BEYOND_JITTERS * sample.peak_jitter_s / delay.base_rtt_s
        pipes = 2 if queue_s > delay.base_rtt_s / 8 else min(2 + jitter, STARTUP_GAIN)
        window_bytes = min(
            flight_s * max(pipes * self._best_rate, min(self.rate, STARTUP_GAIN * initial_rate)),
            (round_s + MOST_JITTER_S) * 2 * max(self._best_rate, initial_rate),
        )
        self.flight_s = window_bytes / self.rate - sample.offset_s
        return None

    def _has_lost_too_much(self, *, is_flooding: bool) -> bool:
        sample, loss, capacity = self.model.sample, self.model.loss, self.model.capacity
        lost_bytes = loss.claimed_bytes - self._lost_bytes
        most_ratio = max(FLOOD_OF_MAX_LOSS * sample.max_loss, sample.reordering)
        most_bytes = most_ratio * (capacity.delivered_bytes - self._delivered_bytes)
        few_bytes = FEW_LOSSES * sample.segment_bytes
        if is_flooding:
            return lost_bytes > few_bytes
        return lost_bytes > max(most_bytes, few_bytes * max(sample.hungry_flows, 1))

    def _count_flat_rounds(self, round_s: float, is_strained: bool) -> None:
        sample = self.model.sample
        self._best_rate = max(self._best_rate, self.model.capacity.newest_rate)
        ends_s = sample.now_s + max(round_s, LEAST_ROUND_S)
        if not sample.follows_pause and self._best_rate >= GROWTH * self._grown_rate:
            self._grown_rate, self._flat_rounds = self._best_rate, 0
            self._round_ends_s, self._was_strained = ends_s, False
        self._was_strained |= is_strained
        if sample.now_s >= self._round_ends_s:
            self._flat_rounds += 2 if self._was_strained else bool(sample.hungry_flows)
            self._round_ends_s, self._was_strained = ends_s, False
