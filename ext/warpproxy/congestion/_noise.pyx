"""Measures jitter from the gradient of the delay, whatever queue lies under it.

A queue moves the delay in smooth runs, and falls no faster than its senders hold back. Jitter is
rough, or falls in cliffs. That gives its size. Its power, the variance left in a mean over many
bins, comes from second differences, to which a queue's steady slope adds nothing.
"""

cimport cython
from libc.math cimport exp, sqrt

from warpproxy.congestion._protocol cimport WARP_REORDERED
from warpproxy.congestion._timeline cimport Bin, Timeline, clamp

# Long enough to outlast a lull in the jitter.
cdef double PEAK_MEMORY_S = 4
# In white noise the largest fall is this many times the mean height of a bin above its neighbours.
cdef double PEAK_OF_ROUGHNESS = 15
# A queue falls a second per second only when every sender has stopped.
cdef double CLIFF_SLOPE = 0.55
cdef double FALL_BINS = 8
# The variances are means over this many samples, and start from a guess worth this many.
cdef double VARIANCE_SAMPLES = 48
cdef double GUESS_SAMPLES = 3
cdef double VARIANCE_MEMORY_S = 10
cdef double BINS_TO_LEARN = 300


@cython.final
cdef class Noise:
    def __init__(self, Timeline timeline):
        self._timeline = timeline

    cdef void update(self, double elapsed_s, int steady_bins) noexcept:
        """Take in the newest bin. The last `steady_bins` were sent at one rate."""
        self._learn_falls(elapsed_s)
        self._learn_power(elapsed_s, steady_bins)

    cdef void forget(self) noexcept:
        cdef int scale
        self._cliff_s = self.peak_s = self._block_peak_s = self._blocks = self._bins = 0
        self._roughness_s = 0
        for scale in range(SCALES):
            self._samples[scale] = 0

    cdef double error_s(self, int bins) noexcept:
        """The standard error of the level of that many bins."""
        return min(sqrt(self.power_s2 / max(bins, 1)), self.swing_s / 3)

    cdef void _learn_falls(self, double elapsed_s) noexcept:
        cdef Timeline timeline = self._timeline
        cdef Bin *newest = timeline.back(0)
        cdef Bin *earlier
        cdef double trail_s = 0, fall_s
        cdef double kept = exp(-elapsed_s / PEAK_MEMORY_S)
        cdef int age
        self._cliff_s *= kept
        self._bins += 1
        if min(timeline.depth, self._bins) >= 3:
            fall_s = timeline.back(1).rtt_s - max(newest.rtt_s, timeline.back(2).rtt_s)
            self._roughness_s += (max(fall_s, 0) - self._roughness_s) / clamp(self._bins, 4, 128)
        # The ACKs behind a stall come in one heap, so the whole cliff is within their bin.
        fall_s = newest.rtt_max_s - newest.rtt_s
        if not timeline.flags & WARP_REORDERED and timeline.depth > 1 and fall_s > elapsed_s:
            self._cliff_s = max(self._cliff_s, 2 * fall_s)
        for age in range(<int>min(timeline.depth, self._bins, FALL_BINS)):
            earlier = timeline.back(age)
            fall_s = earlier.rtt_s - newest.rtt_s
            fall_s -= max(newest.slack_before_s - earlier.slack_before_s, 0)
            if fall_s > CLIFF_SLOPE * (newest.sent_at_s - earlier.sent_at_s):
                self._cliff_s = max(self._cliff_s, fall_s)
            else:
                fall_s = min(fall_s, PEAK_OF_ROUGHNESS * self._roughness_s)
            trail_s = max(trail_s, fall_s + earlier.rtt_max_s - earlier.rtt_s)
        self.swing_s = max(self._cliff_s, PEAK_OF_ROUGHNESS * self._roughness_s)
        self.peak_s = max(trail_s, self.peak_s * kept)
        self._block_peak_s = max(self._block_peak_s, trail_s)
        if newest.end_s - self._block_start_s >= max(0.1, newest.rtt_s):
            self._blocks += 1
            self.usual_s += (self._block_peak_s - self.usual_s) / min(self._blocks, 8)
            self._block_peak_s, self._block_start_s = 0, newest.end_s

    cdef void _learn_power(self, double elapsed_s, int steady_bins) noexcept:
        cdef Timeline timeline = self._timeline
        cdef int scale, bins
        cdef double bend_s, variance_s2, guess_s2 = (self.swing_s / 4) ** 2
        cdef double kept = exp(-elapsed_s / VARIANCE_MEMORY_S)
        # White noise halves with each scale. Cliffs may be slower, until we have had time to see.
        cdef double guess_ratio = 0.5 + 0.4 * exp(-timeline.count / BINS_TO_LEARN) * (
            self._cliff_s > PEAK_OF_ROUGHNESS * self._roughness_s
        )
        self.power_s2 = 0
        # From four bins up, where the level has shed the single spikes that stalls leave.
        for scale in range(2, SCALES - 1):
            bins = 1 << scale
            if steady_bins >= 3 * bins and steady_bins % (bins // 2) == 0:
                bend_s = (
                    timeline.level_s(0, bins) - 2 * timeline.level_s(bins, bins)
                    + timeline.level_s(2 * bins, bins)
                )
                self._samples[scale] = min(self._samples[scale] + 1, VARIANCE_SAMPLES)
                self._variance_s2[scale] += (
                    min(bend_s * bend_s / 6, self.swing_s ** 2 / 2) - self._variance_s2[scale]
                ) / self._samples[scale]
            self._samples[scale] *= kept
            variance_s2 = (
                self._variance_s2[scale] * self._samples[scale] + guess_s2 * GUESS_SAMPLES
            ) / (self._samples[scale] + GUESS_SAMPLES)
            # Slow jitter shows its power only at scales longer than it lasts.
            self.power_s2 = max(self.power_s2, min(variance_s2, self.swing_s ** 2 / 9) * bins)
            guess_s2 = variance_s2 * guess_ratio
