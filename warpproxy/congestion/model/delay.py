"""The delay's level, its base, and so the queue.

Jitter spreads delays upward, and a queue lifts them all. So the level is the mean of the lowest
delays in a window that grows with the jitter. The base is the level of the empty path.
"""

from array import array
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from math import exp, inf

import cython

from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import Params


@cython.cclass
@dataclass(eq=False)
class DelayModel:
    params: Params
    level_s: float = 0
    #: The level over the last lag or two.
    usual_level_s: float = 0
    base_s: float = inf
    #: The lowest delay since the route last changed.
    lowest_s: float = inf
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
    interval_s: float = 0
    window_s: float = 0
    lag_s: float = 0
    _busy_s: float = 0
    _deep_s: float = 0
    _deepest_s: float = 0
    _last_delay_s: float = 0
    _error_jitters: float = 0
    _comparisons: float = 2
    _compared_s: float = 0
    _compared_level_s: float = inf
    _watched_s: float = 0
    _quietest_s: float = inf
    _loudest_s: float = -inf
    _times_s: "array[float]" = field(default_factory=lambda: array("d"))
    _delays_s: "array[float]" = field(default_factory=lambda: array("d"))
    _sorted_s: "array[float]" = field(default_factory=lambda: array("d"))

    def __post_init__(self) -> None:
        self._error_jitters = self.params.error_jitters
        self.interval_s = self.params.shortest_sample_s

    def update(self, sample: Sample, is_steady: bool, cushion_s: float) -> None:
        """While our rate `is_steady`, what moves the level is its error."""
        params = self.params
        self.error_s = self._error_jitters * sample.jitter_s
        window_s = max(params.window_jitters * sample.jitter_s, params.window_errors * self.error_s)
        # Beside a deep cushion an error matters less than a delay.
        window_s /= 1 + (cushion_s / params.rough_s / 2) ** 2
        self.window_s = max(window_s, 2 * self.interval_s, sample.report_s / 2)
        self.level_s = self._find_level(sample)
        is_deep = min(self.level_s, sample.delay_s) - self.base_s > (
            sample.peak_jitter_s + params.congested_of_base * self.base_rtt_s
        )
        self._deep_s = self._deep_s + sample.span_s if is_deep else 0
        self.is_sure = self._deep_s > sample.jitter_s and sample.is_timed
        self.lowest_s = min(self.lowest_s, sample.delay_s)
        # The lowest of very many levels lies far below their mean.
        self.base_s = min(self.base_s, self.level_s + 2 * params.sure_errors * self.error_s)
        self.queue_s = self.level_s - self.base_s
        self._learn_error(sample, is_steady)
        self._set_scales(sample)
        part: float = min(sample.span_s / self.lag_s, 1)
        self.usual_level_s += (self.level_s - self.usual_level_s) * part
        self._deepest_s *= exp(-sample.span_s / params.memory_s)
        if self.is_sure:
            self._deepest_s = max(self._deepest_s, self.queue_s)
        used_s: float = max(self.level_s, self.usual_level_s) - self.base_s + sample.jitter_s
        self.has_room = self._deepest_s > 2 * (used_s + params.shortest_sample_s)

    def rebase(self, level_s: float, *, rerouted: bool) -> None:
        """This is the level of the empty path."""
        self.base_s = level_s
        self.queue_s = self.level_s - level_s
        if rerouted:
            self.lowest_s = level_s

    def may_be_lift(self, level_s: float, sample: Sample) -> bool:
        """Packets that wait for each other lift the level. Those that overtake do not."""
        params = self.params
        jitter_s = min(sample.peak_jitter_s, 2 * (sample.jitter_s - params.shortest_sample_s))
        lift_s = params.room_jitters * jitter_s / (1 + 2 * sample.reordering)
        return level_s < self.lowest_s + lift_s

    def doubt_base(self, sample: Sample) -> float:
        """A rival's queue can pass for jitter at first, and so get into the base. Take it out."""
        lift_s = self.params.room_jitters * min(sample.peak_jitter_s, 2 * sample.jitter_s)
        excess_s = max(self.base_s - self.lowest_s - lift_s, 0)
        self.rebase(self.base_s - excess_s, rerouted=False)
        return excess_s

    def watch(self, sample: Sample) -> None:
        """Follow the base upward while no drain can: we only observe, or have little to send."""
        params = self.params
        self._quietest_s = min(self._quietest_s, self.level_s)
        self._loudest_s = max(self._loudest_s, self.level_s)
        is_lifted = self._quietest_s < self.lowest_s + params.beyond_jitters * sample.peak_jitter_s
        if self._busy_s - self._watched_s < (self.lag_s if is_lifted else params.jitter_memory_s):
            return
        # A queue of other traffic's does not stand still.
        is_still = self._loudest_s - self._quietest_s < self.still_s()
        if is_lifted and sample.jitter_s > self.interval_s / 2:
            self.rebase(max(self._quietest_s, self.base_s), rerouted=False)
        elif is_still and not sample.hungry_flows and not is_lifted:
            self.rebase(self._quietest_s, rerouted=True)
        self._watched_s, self._quietest_s, self._loudest_s = self._busy_s, inf, -inf

    def still_s(self) -> float:
        """A level that stays within this range has not moved."""
        return 2 * self.error_s + self.params.still_of_round * self.round_s

    def _find_level(self, sample: Sample) -> float:
        params = self.params
        self._slide(self.interval_s if sample.follows_gap else sample.span_s, sample.delay_s)
        count = max(round(params.level_quantile * len(self._sorted_s)), 1)
        level_s: float = sum(self._sorted_s[:count]) / count
        # A move beyond any jitter need not wait for the window. A rise takes two samples, since
        # one may be a delayed ACK.
        jitter_s: float = params.beyond_jitters * sample.peak_jitter_s + params.shortest_sample_s
        newest_s: float = min(sample.delay_s, self._last_delay_s)
        self._last_delay_s = sample.delay_s
        return min(max(level_s, newest_s - jitter_s), sample.delay_s + jitter_s)

    def _set_scales(self, sample: Sample) -> None:
        params = self.params
        # Where packets overtake each other, Linux times only the fastest.
        rtt_s: float = self.base_s + sample.offset_s + sample.reordering * sample.jitter_s
        self.base_rtt_s = max(rtt_s, params.shortest_sample_s / params.samples_per_round)
        interval_s: float = max(rtt_s / params.samples_per_round, params.shortest_sample_s)
        self.interval_s = min(interval_s, params.longest_sample_s)
        self.rtt_s = self.base_rtt_s + max(self.queue_s, 0)
        self.round_s = self.rtt_s + max(self.interval_s, sample.report_s)
        self.lag_s = self.round_s + self.window_s

    def _learn_error(self, sample: Sample, is_steady: bool) -> None:
        if not is_steady:
            self._compared_s, self._compared_level_s = self._busy_s + self.round_s, inf
        elif self._busy_s - self._compared_s > self.window_s:
            if self._compared_level_s < inf and sample.jitter_s:
                # The mean difference of two levels is about the error of one.
                moved = abs(self.level_s - self._compared_level_s) / sample.jitter_s
                self._comparisons = min(self._comparisons + 1, self.params.loss_rounds)
                moved = min(moved, 2 * self.params.error_jitters)
                self._error_jitters += (moved - self._error_jitters) / self._comparisons
            self._compared_s, self._compared_level_s = self._busy_s, self.level_s

    def _slide(self, span_s: float, delay_s: float) -> None:
        self._busy_s += span_s
        self._times_s.append(self._busy_s)
        self._delays_s.append(delay_s)
        insort(self._sorted_s, delay_s)
        while self._times_s[0] < self._busy_s - self.window_s:
            del self._times_s[0]
            del self._sorted_s[bisect_left(self._sorted_s, self._delays_s.pop(0))]
