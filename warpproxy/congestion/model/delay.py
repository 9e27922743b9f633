"""The delay's level, and so the queue and the controller's time scales.

Jitter spreads delays upward, and a queue lifts them all. So the level is the mean of the lowest
delays in a window that grows with the jitter.
"""

from array import array
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from math import exp

import cython

from warpproxy.congestion.model.base import Base
from warpproxy.congestion.model.sampler import SAMPLES_PER_ROUND, Sample
from warpproxy.congestion.params import (
    BEYOND_JITTERS,
    CONGESTED_OF_BASE,
    HOST_NOISE_S,
    SHORTEST_SAMPLE_S,
)

#: Long paths still see a capacity collapse before the buffer fills.
LONGEST_SAMPLE_S = 0.04
#: The window in jitters, to hold several quiet moments, and in errors, for slow jitter to cancel.
WINDOW_JITTERS = 4
WINDOW_ERRORS = 70
#: The level is the mean of this part of the window's lowest delays, which no stall reaches.
LEVEL_QUANTILE = 0.35
#: The level's error in jitters: until it is measured, and at most. It is a mean of so many looks.
FIRST_ERROR_JITTERS = 0.12
MOST_ERROR_JITTERS = 0.24
ERROR_LOOKS = 16
#: A level that moves by less than this part of a round, and its error, stands still.
STILL_OF_ROUND = 0.012
#: How long the buffer's depth is remembered.
DEPTH_MEMORY_S = 40


@cython.cclass
@dataclass(eq=False)
class DelayModel:
    base: Base
    level_s: float = 0
    #: The level over the last lag or two.
    usual_level_s: float = 0
    queue_s: float = 0
    #: The queue is deeper than any jitter, and has lasted longer.
    is_sure: bool = False
    #: The buffer has held far more than it does now, so it is not what loses packets.
    has_room: bool = False
    #: How far jitter may have moved the level.
    error_s: float = 0
    #: The RTT of the empty path, with the queue, and with the wait for a report as well.
    base_rtt_s: float = 0
    rtt_s: float = 0
    round_s: float = 0
    #: Between samples, the level's window, and that window with a round.
    interval_s: float = SHORTEST_SAMPLE_S
    window_s: float = 0
    lag_s: float = 0
    _busy_s: float = 0
    _deep_s: float = 0
    _deepest_s: float = 0
    _error_jitters: float = FIRST_ERROR_JITTERS
    _looks: float = 2
    _looked_s: float = 0
    _looked_level_s: float = 0
    _times_s: "array[float]" = field(default_factory=lambda: array("d"))
    _delays_s: "array[float]" = field(default_factory=lambda: array("d"))
    _sorted_s: "array[float]" = field(default_factory=lambda: array("d"))

    def update(self, sample: Sample, is_steady: bool, can_drain: bool) -> None:
        """While our rate `is_steady`, what moves the level is its error."""
        base = self.base
        self.error_s = self._error_jitters * sample.jitter_s
        window_s: float = max(WINDOW_JITTERS * sample.jitter_s, WINDOW_ERRORS * self.error_s)
        self.window_s = max(window_s, 2 * self.interval_s, sample.report_s / 2)
        span_s: float = self.interval_s if sample.follows_gap else sample.span_s
        self.level_s = self._find_level(sample, span_s)
        is_deep: bool = min(self.level_s, sample.delay_s) - base.level_s > (
            sample.peak_jitter_s + CONGESTED_OF_BASE * self.base_rtt_s
        )
        self._deep_s = self._deep_s + sample.span_s if is_deep else 0
        self.is_sure = self._deep_s > sample.jitter_s and sample.is_timed
        base.follow(sample, self.level_s, self.error_s)
        if not can_drain:
            base.watch(sample, self.level_s, span_s, self.lag_s, self.still_s())
        self.queue_s = self.level_s - base.level_s
        self._learn_error(sample, is_steady)
        self._set_scales(sample)
        part: float = min(sample.span_s / self.lag_s, 1)
        self.usual_level_s += (self.level_s - self.usual_level_s) * part
        self._deepest_s *= exp(-sample.span_s / DEPTH_MEMORY_S)
        if self.is_sure:
            self._deepest_s = max(self._deepest_s, self.queue_s)
        used_s: float = max(self.level_s, self.usual_level_s) - base.level_s + sample.jitter_s
        self.has_room = self._deepest_s > 2 * (used_s + HOST_NOISE_S)

    def still_s(self) -> float:
        """A level that stays within this range has not moved."""
        return 2 * self.error_s + STILL_OF_ROUND * self.round_s

    def _find_level(self, sample: Sample, span_s: float) -> float:
        # A move beyond any jitter need not wait for the window. A rise takes two samples, since
        # one may be a delayed ACK.
        newest_s: float = min(sample.delay_s, self._delays_s[-1] if self._delays_s else 0)
        jitter_s: float = BEYOND_JITTERS * sample.peak_jitter_s + HOST_NOISE_S
        self._busy_s += span_s
        self._times_s.append(self._busy_s)
        self._delays_s.append(sample.delay_s)
        insort(self._sorted_s, sample.delay_s)
        while self._times_s[0] < self._busy_s - self.window_s:
            del self._times_s[0]
            del self._sorted_s[bisect_left(self._sorted_s, self._delays_s.pop(0))]
        count = max(round(LEVEL_QUANTILE * len(self._sorted_s)), 1)
        level_s: float = sum(self._sorted_s[:count]) / count
        return min(max(level_s, newest_s - jitter_s), sample.delay_s + jitter_s)

    def _set_scales(self, sample: Sample) -> None:
        # Where packets overtake each other, Linux times only the fastest.
        rtt_s: float = self.base.level_s + sample.offset_s + sample.reordering * sample.jitter_s
        self.base_rtt_s = max(rtt_s, SHORTEST_SAMPLE_S / SAMPLES_PER_ROUND)
        self.interval_s = min(max(rtt_s / SAMPLES_PER_ROUND, SHORTEST_SAMPLE_S), LONGEST_SAMPLE_S)
        self.rtt_s = self.base_rtt_s + max(self.queue_s, 0)
        self.round_s = self.rtt_s + max(self.interval_s, sample.report_s)
        self.lag_s = self.round_s + self.window_s

    def _learn_error(self, sample: Sample, is_steady: bool) -> None:
        if not is_steady:
            self._looked_s, self._looked_level_s = self._busy_s + self.round_s, 0
        elif self._busy_s - self._looked_s > self.window_s:
            if self._looked_level_s and sample.jitter_s:
                # The mean difference of two levels is about the error of one.
                moved = abs(self.level_s - self._looked_level_s) / sample.jitter_s
                self._looks = min(self._looks + 1, ERROR_LOOKS)
                moved = min(moved, MOST_ERROR_JITTERS)
                self._error_jitters += (moved - self._error_jitters) / self._looks
            self._looked_s, self._looked_level_s = self._busy_s, self.level_s
