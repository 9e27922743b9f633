"""The base RTT: the delay's level while the path is empty. Nothing else writes it.

It falls with the level. It rises only on evidence that a delay is no queue of ours.
"""

from dataclasses import dataclass
from math import inf

import cython

from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import BEYOND_JITTERS, EMPTY_OF_TARGET, HOST_NOISE_S
from warpproxy.congestion.reasons import Reason

#: The lowest of very many levels lies this many errors below their mean.
LOWEST_LEVEL_ERRORS = 3.4
#: Packets that wait for each other lift the level by up to this many jitters.
LIFT_JITTERS = 2
#: Less jitter than this part of the base lifts nothing that matters.
LEAST_LIFT_OF_BASE = 0.1
#: Without a drain, a level must stand still for this long to be a longer route.
STILL_FOR_S = 4
#: One drain that found a queue raises the base by this part of it at most, and by its error.
MOST_RISE_OF_BASE = 0.006


@cython.cclass
@dataclass(eq=False)
class Base:
    level_s: float = inf
    #: The lowest delay since the route last changed.
    lowest_s: float = inf
    _watched_s: float = 0
    _quietest_s: float = inf
    _loudest_s: float = -inf

    def follow(self, sample: Sample, level_s: float, error_s: float) -> None:
        self.lowest_s = min(self.lowest_s, sample.delay_s)
        self.level_s = min(self.level_s, level_s + LOWEST_LEVEL_ERRORS * error_s)

    def watch(
        self, sample: Sample, level_s: float, span_s: float, lag_s: float, still_s: float
    ) -> None:
        """While no drain can be made: we only observe, or have little to send."""
        self._watched_s += span_s
        has_moved: bool = self._has_moved(level_s, still_s)
        is_lifted: bool = self._quietest_s < self.lowest_s + BEYOND_JITTERS * sample.peak_jitter_s
        if self._watched_s < (lag_s if is_lifted else STILL_FOR_S):
            return
        if is_lifted and sample.jitter_s > max(HOST_NOISE_S, LEAST_LIFT_OF_BASE * self.level_s):
            self.level_s = max(self._quietest_s, self.level_s)
        elif not (is_lifted or has_moved or sample.hungry_flows):
            self.level_s = self.lowest_s = self._quietest_s
        self._forget_range()

    def judge_drain(
        self,
        sample: Sample,
        before_s: float,
        level_s: float,
        error_s: float,
        target_s: float,
        is_first: bool,
    ) -> Reason:
        """The level went from `before_s`, or from an overflow if that is infinite, to `level_s`."""
        self._forget_range()
        if not is_first:
            # A rival's queue can pass for jitter at first, and so get into the base.
            lift_s = LIFT_JITTERS * min(sample.peak_jitter_s, 2 * sample.jitter_s)
            self.level_s = min(self.level_s, self.lowest_s + lift_s)
        left_s, seeming_s = level_s - self.level_s, before_s - self.level_s
        is_empty = left_s < EMPTY_OF_TARGET * target_s + error_s
        # So far the base is a minimum, perhaps a freak, and little of the jitter has shown. Too
        # high a base falls at the next drain. Too low a one would starve us.
        is_excused = is_first and left_s < 2 * LIFT_JITTERS * sample.peak_jitter_s
        if not (is_empty or is_excused or self._may_be_lift(level_s, sample)):
            return Reason.UNDECIDED
        if is_first or before_s - level_s < target_s / 2:
            self.level_s = level_s if is_first else (before_s + level_s) / 2
            was_false = before_s - level_s < max(seeming_s / 2, target_s)
            return Reason.FALSE_START if is_first and was_false else Reason.NO_QUEUE
        most_rise_s = 2 * error_s + MOST_RISE_OF_BASE * (self.level_s + sample.offset_s)
        self.level_s += min(left_s / 2, most_rise_s)
        return Reason.EMPTIED if is_empty else Reason.LIFTED

    def judge_halving(self, level_s: float, still_s: float, is_over: bool) -> bool:
        """True if the level moves while we send half. A queue does, and a longer route not."""
        if self._has_moved(level_s, still_s):
            return True
        if is_over:
            self.level_s = self.lowest_s = level_s
        return False

    def _may_be_lift(self, level_s: float, sample: Sample) -> bool:
        """Packets that overtake each other lift the level far less than those that wait."""
        jitter_s = min(sample.peak_jitter_s, 2 * (sample.jitter_s - HOST_NOISE_S))
        return level_s < self.lowest_s + LIFT_JITTERS * jitter_s / (1 + 2 * sample.reordering)

    def _has_moved(self, level_s: float, still_s: float) -> bool:
        self._quietest_s = min(self._quietest_s, level_s)
        self._loudest_s = max(self._loudest_s, level_s)
        return self._loudest_s - self._quietest_s >= still_s

    def _forget_range(self) -> None:
        self._watched_s, self._quietest_s, self._loudest_s = 0, inf, -inf
