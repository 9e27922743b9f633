"""A path's jitter, from the gradient of its delay.

A queue rises as fast as its senders like, but falls smoothly. So jitter is measured by the falls:
how far the RTT drops from one report to the next.
"""

from dataclasses import dataclass
from math import exp

import cython

from warpproxy.congestion.params import Params


@cython.cclass
@dataclass(eq=False)
class JitterModel:
    params: Params
    #: The largest fall in a usual stretch, and in the last few seconds.
    usual_s: float = 0
    peak_s: float = 0
    _last_highest_s: float = 0
    _stretch_peak_s: float = 0
    _stretch_s: float = 0
    _stretches: float = 0

    def skip(self) -> None:
        """The delay has moved unseen."""
        self._last_highest_s = 0

    def update(
        self, span_s: float, slack_s: float, lowest_s: float, highest_s: float, last_s: float
    ) -> None:
        """Take in the RTTs of `span_s`. We left a queue `slack_s` to drain, which is no jitter."""
        params = self.params
        fall_s = max(max(self._last_highest_s - lowest_s, highest_s - last_s) - slack_s, 0)
        # A longer stall is an outage, and a window for it would be bloat.
        fall_s = min(fall_s, params.fade_s)
        self._last_highest_s = highest_s
        self.peak_s = max(fall_s, self.peak_s * exp(-span_s / params.jitter_memory_s))
        self._stretch_peak_s = max(self._stretch_peak_s, fall_s)
        self._stretch_s += span_s
        if self._stretch_s >= params.window_jitters * self.usual_s + params.longest_sample_s:
            self._stretches = min(self._stretches + 1, 8)
            self.usual_s += (self._stretch_peak_s - self.usual_s) / self._stretches
            self._stretch_peak_s = self._stretch_s = 0
