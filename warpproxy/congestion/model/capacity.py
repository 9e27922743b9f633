"""The rate that the bottleneck gives us. Nothing else writes it.

Delivery is timed as if there were no jitter: by when the packets were sent, and the level of their
delay. While the link is full that is the capacity. While it is not, it is only a lower bound.
Pauses are left out, so a run of bursts measures it as one long transfer would.
"""

from collections import deque
from dataclasses import dataclass, field
from math import exp

import cython

from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.jitter import LONGEST_STALL_S
from warpproxy.congestion.model.sampler import GAP_REPORTS, Sample
from warpproxy.congestion.model.verdict import Judge
from warpproxy.congestion.params import BEYOND_JITTERS, LEAST_RTT_S, TOLERATED_LOSS

#: The mean is over this many of the level's windows. Its noise goes straight into the queue, so it
#: is quicker only when it is plainly too high, or while we search for more.
MEAN_WINDOWS = 4.5
TOO_HIGH_WINDOWS = 1.5
SEARCH_WINDOWS = 1.125
#: Delivery this far above the estimate begins a new mean.
JUMP = 1.25
#: If no flow has waited for this long, the bursts are too brief to time. Heavy loss then cuts the
#: estimate, to this part at most.
BRIEF_AFTER_S = 1
DEEPEST_CUT = 0.7
#: How much of the jitter is taken out of delivery's timing. With all, the level's lag rings.
DEJITTER = 0.7
#: How long the best rate is remembered, and the part of it below which much room may be left.
BEST_MEMORY_S = 40
FAR_BELOW_BEST = 0.7


@cython.cclass
@dataclass(eq=False)
class CapacityModel:
    rate: float = 0
    best_rate: float = 0
    #: Delivery in the last half round: quick, and sometimes lucky.
    newest_rate: float = 0
    delivered_bytes: float = 0
    _bytes: float = 0
    _seconds: float = 0
    _age_s: float = 0
    _sent_bytes: float = 0
    _ordered_bytes: float = 0
    _level_s: float = 0
    _hungry_at_s: float = 0
    _sated_at_s: float = 0
    _shared_at_s: float = 0
    _recent: deque[tuple[float, float, float]] = field(default_factory=deque)

    def update(
        self,
        sample: Sample,
        delay: DelayModel,
        verdict: Judge,
        ordered_rate: float,
        background: float,
        is_searching: bool,
        was_held_back: bool,
    ) -> None:
        rise_s, self._level_s = delay.level_s - self._level_s, delay.level_s
        newest_s: float = delay.base_rtt_s / 2 + BEYOND_JITTERS * sample.peak_jitter_s
        self._measure_newest(sample, newest_s)
        if not self.rate:
            self._restart(sample.segment_bytes / max(delay.rtt_s, LEAST_RTT_S))
        # Repairs can make the newest rate lucky, but nothing arrives faster than we let it leave.
        jumped_rate: float = min(self.newest_rate, ordered_rate)
        may_jump: bool = is_searching or not verdict.is_full
        if jumped_rate > JUMP * self.rate and may_jump and not (delay.is_sure or verdict.is_lossy):
            self._age_s, self._seconds = newest_s, min(self._seconds, newest_s)
            self._restart(jumped_rate)
        self._hungry_at_s = sample.now_s if sample.hungry_flows else self._hungry_at_s
        self._sated_at_s = self._sated_at_s if sample.hungry_flows else sample.now_s
        self._shared_at_s = sample.now_s if sample.hungry_flows > 1 else self._shared_at_s
        is_brief: bool = sample.now_s - self._hungry_at_s > BRIEF_AFTER_S and not is_searching
        if is_brief and sample.lost_bytes > 0 and verdict.excess_loss > TOLERATED_LOSS:
            self._restart(self.rate * max(1 - 2 * verdict.excess_loss, DEEPEST_CUT))
        # How long an outage lasts says nothing of the link that returns.
        is_outage: bool = sample.span_s > LONGEST_STALL_S + GAP_REPORTS * sample.report_s
        paused = self._spans_pause(sample, ordered_rate) and not (delay.is_sure or verdict.is_lossy)
        if is_outage or paused or sample.follows_gap or sample.is_app_limited or was_held_back:
            return
        kept: float = exp(-sample.span_s / (2 * delay.lag_s))
        self._sent_bytes = self._sent_bytes * kept + sample.delivered_bytes + sample.lost_bytes
        self._ordered_bytes = self._ordered_bytes * kept + ordered_rate * sample.sent_span_s
        self._age_s = min(
            self._age_s + sample.span_s, self._memory_s(sample, delay, verdict, is_searching)
        )
        # Two filters in a row, so that the error in one sample's ends cancels.
        memory_s: float = max(self._age_s, sample.report_s) / 2
        kept = exp(-sample.span_s / memory_s)
        last_rate: float = self._bytes / self._seconds if self._seconds > memory_s / 2 else 0
        jitter_s: float = sample.span_s - sample.sent_span_s - rise_s
        self._bytes = self._bytes * kept + sample.delivered_bytes
        self._seconds = self._seconds * kept + sample.span_s - DEJITTER * jitter_s
        if self._seconds < memory_s / 2:
            return
        # The mean over the span. Its end alone is too low after each silence.
        rate: float = self._bytes / self._seconds
        rate = max(
            (rate + (last_rate or rate)) / 2 / max(1 - background, 1 / 2), sample.segment_bytes
        )
        if not (delay.is_sure or verdict.is_full):
            rate = max(rate, self.rate)
        elif not (delay.is_sure or is_searching) and self._sent_bytes > 0:
            # What we were free to send and did not is no fault of the link's.
            rate = max(rate, min(rate * self._ordered_bytes / self._sent_bytes, self.rate))
        self.rate += (rate - self.rate) * (1 - kept)
        self.best_rate = max(self.rate, self.best_rate * exp(-sample.span_s / BEST_MEMORY_S))

    def is_far_below_best(self) -> bool:
        return self.rate < FAR_BELOW_BEST * self.best_rate

    def transfer(self, rate: float) -> None:
        """Paths that carry this much have joined the bottleneck, or left it if it is negative."""
        self._restart(max(self.rate + rate, self.rate / 2))

    def _spans_pause(self, sample: Sample, ordered_rate: float) -> bool:
        """A lone sender ran out of data too briefly for a gap. Several blur each other's times."""
        has_run_out: bool = self._sated_at_s > sample.sent_at_s - sample.sent_span_s
        is_alone: bool = sample.now_s - self._shared_at_s > BRIEF_AFTER_S
        due_bytes: float = min(self.rate, ordered_rate) * (sample.sent_span_s - sample.jitter_s)
        return has_run_out and is_alone and sample.delivered_bytes < due_bytes / 2

    def _restart(self, rate: float) -> None:
        self.rate, self._seconds = max(rate, 1), max(self._seconds, 0)
        self._bytes = self._ordered_bytes = self._sent_bytes = self.rate * self._seconds

    def _memory_s(
        self, sample: Sample, delay: DelayModel, verdict: Judge, is_searching: bool
    ) -> float:
        window_s: float = delay.window_s
        if delay.is_sure:
            window_s = min(window_s, sample.jitter_s + 2 * delay.interval_s)
        if delay.is_sure or verdict.is_lossy or verdict.queue_s > 2 * verdict.target_queue_s:
            return delay.base_rtt_s / 2 + TOO_HIGH_WINDOWS * window_s
        return delay.base_rtt_s / 2 + (SEARCH_WINDOWS if is_searching else MEAN_WINDOWS) * window_s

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
