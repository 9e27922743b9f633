"""The rate that the bottleneck gives us.

Delivery is timed as if there were no jitter: by when the packets were sent, and the level of their
delay. While the link is full that is the capacity. While it is not, it is only a lower bound.
"""

from collections import deque
from dataclasses import dataclass, field
from math import exp

import cython

from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import Params


@cython.cclass
@dataclass(eq=False)
class CapacityModel:
    params: Params
    rate: float
    #: The highest of late, and the last one before the queue left its target.
    best_rate: float = 0
    settled_rate: float = 0
    #: Delivery in the last half round: quick, and sometimes lucky.
    newest_rate: float = 0
    #: How far delivery strays from its own mean, as a part of it.
    swing: float = 0
    delivered_bytes: float = 0
    _bytes: float = 0
    _seconds: float = 0
    _sent_bytes: float = 0
    _ordered_bytes: float = 0
    _level_s: float = 0
    _quick_rate: float = 0
    _slow_rate: float = 0
    _swing_s: float = 0
    _recent: deque[tuple[float, float, float]] = field(default_factory=deque)

    def update(
        self,
        sample: Sample,
        delay: DelayModel,
        ordered_rate: float,
        background: float,
        is_full: bool,
        is_settled: bool,
    ) -> None:
        params = self.params
        rise_s, self._level_s = delay.level_s - self._level_s, delay.level_s
        self._measure_newest(
            sample, delay.base_rtt_s / 2 + params.lift_jitters * sample.peak_jitter_s
        )
        self._measure_swing(sample, delay, is_full)
        if sample.follows_gap or not sample.sent_span_s:
            return
        is_sure = delay.is_sure
        window_s = (
            min(delay.window_s, sample.jitter_s + 2 * delay.interval_s)
            if is_sure
            else delay.window_s
        )
        # Two filters in a row, so that the error in one sample's ends cancels.
        memory_s = (delay.base_rtt_s / 2 + params.capacity_windows * window_s) / 2
        kept = exp(-sample.span_s / memory_s)
        self._bytes = self._bytes * kept + sample.delivered_bytes
        self._seconds = (
            self._seconds * kept
            + sample.span_s
            + params.theta * (sample.sent_span_s + rise_s - sample.span_s)
        )
        slow_kept = exp(-sample.span_s / (2 * delay.lag_s))
        self._sent_bytes = self._sent_bytes * slow_kept + sample.sent_bytes
        self._ordered_bytes = self._ordered_bytes * slow_kept + ordered_rate * sample.span_s
        if self._seconds < memory_s / 2:
            return
        delivery_rate = self._bytes / self._seconds / (1 - background)
        if delivery_rate < self.rate and not is_sure:
            # What we were free to send and did not is no fault of the link's.
            used = min(self._sent_bytes / self._ordered_bytes, 1) if self._sent_bytes else 1
            delivery_rate = min(delivery_rate / used, self.rate) if is_full else self.rate
        if sample.is_fed or delivery_rate > self.rate:
            self.rate += (delivery_rate - self.rate) * (1 - kept)
        if is_settled:
            self.settled_rate = self.rate
        self.best_rate = max(self.rate, self.best_rate * exp(-sample.span_s / params.memory_s))

    def restore(self, rate: float) -> None:
        """A mode knows better: startup has measured this, or the last cuts were a mistake."""
        self.rate = self.settled_rate = rate
        self._bytes = rate * self._seconds
        self._ordered_bytes = self._sent_bytes = rate * self._seconds

    def _measure_newest(self, sample: Sample, span_s: float) -> None:
        recent = self._recent
        if sample.follows_pause or not recent:
            recent.clear()
            recent.append((sample.now_s, sample.sent_at_s, self.delivered_bytes))
        self.delivered_bytes += sample.delivered_bytes
        recent.append((sample.now_s, sample.sent_at_s, self.delivered_bytes))
        while recent[1][0] <= sample.now_s - span_s:
            recent.popleft()
        then_s, sent_then_s, then_bytes = recent[0]
        # ACKs can come in a heap, but the link cannot have carried data faster than we sent it.
        span_s = max(span_s, sample.now_s - then_s, sample.sent_at_s - sent_then_s)
        self.newest_rate = (self.delivered_bytes - then_bytes) / span_s

    def _measure_swing(self, sample: Sample, delay: DelayModel, is_full: bool) -> None:
        """A fade is a fall in delivery with a queue behind it, beyond what jitter can mimic."""
        params = self.params
        if not sample.is_fed or sample.follows_pause or not sample.sent_span_s:
            return
        rate = sample.delivered_bytes / sample.span_s
        scale_s = max(params.swing_s, delay.base_rtt_s)
        self._quick_rate += (rate - self._quick_rate) * (1 - exp(-sample.span_s / scale_s))
        self._slow_rate += (rate - self._slow_rate) * (1 - exp(-sample.span_s / scale_s / 4))
        fade = 0.0
        if (
            sample.delay_s - delay.base_s
            > min(sample.jitter_s, params.most_cushion_s / 2) + delay.base_rtt_s / 4
        ):
            mimic = params.swing_jitters * min(sample.jitter_s, params.most_cushion_s) / scale_s
            fade = max(1 - self._quick_rate / (self._slow_rate + 1) - mimic, 0)
        self._swing_s = min(self._swing_s + sample.span_s, params.memory_s / 2)
        self.swing += (fade - self.swing) * min(sample.span_s / self._swing_s, 1)
