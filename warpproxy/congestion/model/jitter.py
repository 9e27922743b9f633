"""A path's jitter, from the gradient of its delay.

A queue rises as fast as its senders like, but falls smoothly. So jitter is measured by the falls:
how far the RTT drops from one report to the next.
"""

from dataclasses import dataclass
from math import exp

import cython

#: The peak outlasts a lull between stalls.
PEAK_MEMORY_S = 4
#: A longer stall is an outage, and a window for it would be bloat.
LONGEST_STALL_S = 0.25
#: The usual jitter is the mean peak of so many stretches, each a few jitters and this long.
STRETCHES = 8
STRETCH_JITTERS = 4
STRETCH_S = 0.04


@cython.cclass
@dataclass(eq=False)
class JitterModel:
    #: The largest fall in a usual stretch, and in the last few seconds.
    usual_s: float = 0
    peak_s: float = 0
    _last_highest_s: float = 0
    _stretch_peak_s: float = 0
    _stretch_s: float = 0
    _stretches: float = 0

    def update(
        self, span_s: float, slack_s: float, lowest_s: float, highest_s: float, last_s: float
    ) -> None:
        """Take in the RTTs of `span_s`. We left a queue `slack_s` to drain, which is no jitter."""
        fall_s = max(max(self._last_highest_s - lowest_s, highest_s - last_s) - slack_s, 0)
        fall_s = min(fall_s, LONGEST_STALL_S)
        self._last_highest_s = highest_s
        self.peak_s = max(fall_s, self.peak_s * exp(-span_s / PEAK_MEMORY_S))
        self._stretch_peak_s = max(self._stretch_peak_s, fall_s)
        self._stretch_s += span_s
        if self._stretch_s >= STRETCH_JITTERS * self.usual_s + STRETCH_S:
            self._stretches = min(self._stretches + 1, STRETCHES)
            self.usual_s += (self._stretch_peak_s - self.usual_s) / self._stretches
            self._stretch_peak_s = self._stretch_s = 0
