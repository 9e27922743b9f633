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
from warpproxy.congestion.model.verdict import Judge
from warpproxy.congestion.params import BACKOFF, Params


@cython.cclass
@dataclass(eq=False)
class CapacityModel:
    params: Params
    rate: float
    #: The highest of late, and the highest since the last drain or probe.
    best_rate: float = 0
    top_rate: float = 0
    #: Delivery in the last half round: quick, and sometimes lucky.
    newest_rate: float = 0
    delivered_bytes: float = 0
    _bytes: float = 0
    _seconds: float = 0
    _sent_bytes: float = 0
    _ordered_bytes: float = 0
    _last_rate: float = 0
    _level_s: float = 0
    _recent: deque[tuple[float, float, float]] = field(default_factory=deque)

    def update(
        self,
        sample: Sample,
        delay: DelayModel,
        ordered_rate: float,
        background: float,
        verdict: Judge,
    ) -> None:
        params = self.params
        rise_s, self._level_s = delay.level_s - self._level_s, delay.level_s
        newest_s: float = delay.base_rtt_s / 2 + params.beyond_jitters * sample.peak_jitter_s
        self._measure_newest(sample, newest_s)
        if sample.follows_gap:
            return
        window_s: float = delay.window_s
        if delay.is_sure:
            window_s = min(window_s, sample.jitter_s + 2 * delay.interval_s)
        # Its noise goes straight into the queue, so it is quick only when it is plainly wrong.
        is_high: bool = verdict.is_lossy or verdict.queue_s > 2 * verdict.target_queue_s
        is_low: bool = not verdict.is_full and self.newest_rate > params.growth * self.rate
        if delay.is_sure or is_high or is_low:
            window_s /= 3
        # Two filters in a row, so that the error in one sample's ends cancels.
        memory_s: float = delay.base_rtt_s / 2 + params.capacity_windows * window_s
        memory_s = max(memory_s, sample.report_s) / 2
        kept: float = exp(-sample.span_s / memory_s)
        jitter_s: float = sample.span_s - sample.sent_span_s - rise_s
        self._bytes = self._bytes * kept + sample.delivered_bytes
        self._seconds = self._seconds * kept + sample.span_s - params.dejitter * jitter_s
        slow_kept: float = exp(-sample.span_s / (2 * delay.lag_s))
        self._sent_bytes = self._sent_bytes * slow_kept + sample.sent_bytes
        self._ordered_bytes = self._ordered_bytes * slow_kept + ordered_rate * sample.span_s
        if self._seconds < memory_s / 2:
            return
        # The mean over the span. Its end alone is too low after each silence.
        last_rate, self._last_rate = self._last_rate, self._bytes / self._seconds
        delivery_rate: float = ((last_rate or self._last_rate) + self._last_rate) / 2
        delivery_rate = max(delivery_rate / max(1 - background, 1 / 2), sample.segment_bytes)
        if not delay.is_sure:
            # What we were free to send and did not is no fault of the link's.
            used = min(self._sent_bytes / self._ordered_bytes, 1) if self._sent_bytes else 1
            most_rate = delivery_rate * (params.growth if sample.hungry_flows else 1)
            delivery_rate = min(delivery_rate / used, max(most_rate, self.rate))
            if not verdict.is_full:
                delivery_rate = max(delivery_rate, self.rate)
        if (
            sample.is_fed
            or delivery_rate > self.rate
            or (delay.is_sure and self._sent_bytes > self._ordered_bytes / 2)
        ):
            self.rate += (delivery_rate - self.rate) * (1 - kept)
        self.top_rate = max(self.top_rate, self.rate)
        self.best_rate = max(self.rate, self.best_rate * exp(-sample.span_s / params.memory_s))

    def is_far_below_best(self, rate: float) -> bool:
        return rate < BACKOFF * self.best_rate

    def restore(self, rate: float) -> None:
        """A mode knows better: startup has measured this, or the last cuts were a mistake."""
        self.rate = self.top_rate = self._last_rate = rate = max(rate, 1)
        self._seconds = max(self._seconds, 0)
        self._bytes = self._ordered_bytes = self._sent_bytes = rate * self._seconds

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
