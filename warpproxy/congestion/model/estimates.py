"""All that is known of one bottleneck. The models read each other only as this passes them on."""

from dataclasses import dataclass
from enum import Enum, auto
from math import ceil, inf, log2

import cython

from warpproxy.congestion.model.capacity import CapacityModel
from warpproxy.congestion.model.cushion import CushionModel
from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.loss import LossModel
from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.model.verdict import Judge
from warpproxy.congestion.params import (
    BURSTY_RTT_S,
    DRAIN_EVERY_S,
    HOST_NOISE_S,
    ROOM_JITTERS,
    ROOM_OF_BASE,
)

#: Slow loops skip some drains, so that they are at least this many lags apart.
DRAIN_EVERY_LAGS = 6
#: Loss closes the window's room for jitter, but only this much of it.
CLOSABLE_ROOM_S = 0.01


class Intent(Enum):
    """What a mode's orders are for, which tells the models how to read their effect."""

    STEADY = auto()
    SEARCH = auto()
    HOLD_BACK = auto()
    COMPETE = auto()
    #: Another law sends, so no drain can be made.
    WATCH = auto()


# Looking a member up in its enum costs as much as the rest of a small step.
_STEADY, _SEARCH, _HOLD_BACK, _WATCH = Intent.STEADY, Intent.SEARCH, Intent.HOLD_BACK, Intent.WATCH


@cython.cclass
@dataclass(eq=False)
class Estimates:
    sample: Sample
    delay: DelayModel
    loss: LossModel
    capacity: CapacityModel
    cushion: CushionModel
    verdict: Judge
    #: This is the first sample after an instant at which every proxy drains.
    is_drain_due: bool = False
    _wall_s: float = 0
    _held_from_s: float = 0
    _held_until_s: float = -inf

    def update(
        self, sample: Sample, wall_offset_s: float, rate: float, window_bytes: float, intent: Intent
    ) -> None:
        """`rate` and `window_bytes` are the orders in force."""
        delay, loss, capacity, verdict = self.delay, self.loss, self.capacity, self.verdict
        if intent is _HOLD_BACK:
            if self._held_until_s < self.sample.now_s:
                self._held_from_s = self.sample.now_s
            self._held_until_s = sample.now_s
        self.sample = sample
        is_steady: bool = intent is _STEADY or intent is _WATCH
        delay.update(sample, is_steady, not (sample.is_app_limited or intent is _WATCH))
        round_s: float = delay.rtt_s + delay.interval_s + sample.jitter_s
        loss.update(sample, round_s, window_bytes, delay.has_room)
        self.cushion.update(sample, delay, is_steady)
        known_rate: float = capacity.rate or sample.segment_bytes / delay.rtt_s
        verdict.update(sample, delay, loss.excess, known_rate, self.cushion.size_s)
        capacity.update(
            sample,
            delay,
            verdict,
            max(min(rate, window_bytes / delay.rtt_s), sample.segment_bytes),
            min(loss.ratio, loss.background),
            intent is _SEARCH,
            self._held_from_s < sample.sent_at_s < self._held_until_s,
        )
        self._wall_s = sample.now_s + wall_offset_s
        self.is_drain_due = self._is_drain_due()

    def has_just_passed(self, period_s: float) -> bool:
        """This is the first sample after a multiple of the period on the wall clock."""
        return self._wall_s % period_s < min(self.sample.span_s, self.delay.lag_s)

    def flight_s(self) -> float:
        """The delay that a window must cover. Jitter widens the window, and never the rate."""
        delay, verdict = self.delay, self.verdict
        jitter_s: float = ROOM_JITTERS * self.sample.peak_jitter_s
        room_s: float = jitter_s + HOST_NOISE_S + 2 * verdict.target_queue_s
        # Only the window can fit a near peer's bursts to a small buffer, and the jitter that they
        # cause is no reason to widen it.
        is_near: bool = delay.usual_level_s + self.sample.offset_s < BURSTY_RTT_S
        lasting_s = 0 if is_near else max(jitter_s - CLOSABLE_ROOM_S, 0)
        room_s = lasting_s + verdict.headroom * (room_s - lasting_s)
        return delay.base.level_s + ROOM_OF_BASE * delay.base_rtt_s + room_s

    def _is_drain_due(self) -> bool:
        if not self.has_just_passed(DRAIN_EVERY_S):
            return False
        cost_s = self.delay.lag_s + 2 * self.verdict.target_queue_s
        # Powers of two, so that a slow loop's drains coincide with the others'.
        doublings = ceil(log2(max(DRAIN_EVERY_LAGS * cost_s / DRAIN_EVERY_S, 1)))
        return bool(self._wall_s % (DRAIN_EVERY_S * 2**doublings) < DRAIN_EVERY_S)
