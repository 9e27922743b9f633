"""Tells a queue from jitter.

Jitter spreads RTTs upward and cancels over time; a queue lifts them all and stays. So the level of
the RTT is taken over windows of 2 to 128 bins, and each is tested against the error that the
measured jitter leaves at its length. A large queue shows within a bin or two, and a small one when
the jitter has had time to cancel.
"""

cimport cython
from libc.math cimport INFINITY, exp, fabs, sqrt

from warpproxy.congestion._floor cimport Floor
from warpproxy.congestion._gauge cimport Gauge
from warpproxy.congestion._noise cimport SCALES, Noise
from warpproxy.congestion._protocol cimport WARP_REORDERED
from warpproxy.congestion._timeline cimport Bin, Timeline

# Standard errors that make a queue sure. High, because the test runs on every bin at every scale.
cdef double SURE_ERRORS = 3.5
# The lowest of very many levels lies about this far below their mean.
cdef double BASE_ERRORS = 2.5
# Waiting a second for the level is as bad as this much error in it.
cdef double WAITING_COST = 0.004
# The verdict's thresholds, as parts of the RTT.
cdef double CONGESTED_ABOVE = 0.25
cdef double JITTERY_ABOVE = 0.1
# The verdict overlooks a queue that is gone within this time, or within two round trips.
cdef double FLEETING_S = 0.04
# Segmentation offload sends a millisecond of data at once, which is no jitter of the path's.
cdef double BURST_S = 0.001


@cython.final
cdef class Classifier:
    def __init__(self, Timeline timeline, int forced):
        self._timeline = timeline
        self.forced = <Forced>forced
        self.noise = Noise(timeline)
        self.floor = Floor(timeline)
        self._gauge = Gauge(timeline, self.noise)
        self.base_s = self.lowest_s = self.empty_s = INFINITY

    cdef void update(self, double packet_s) noexcept:
        """Take in the newest bin. `packet_s` is one packet's time on the bottleneck."""
        cdef Timeline timeline = self._timeline
        cdef Bin *newest = timeline.back(0)
        cdef double elapsed_s = newest.end_s - self._last_s if timeline.depth > 1 else 0
        self._last_s = newest.end_s
        self._bin_s += (elapsed_s - self._bin_s) / min(timeline.count, 32)
        self.mean_rtt_s += (newest.rtt_s - self.mean_rtt_s) / min(timeline.count, 16)
        self.steady_bins = min(self.steady_bins + 1, timeline.depth)
        if newest.sent_at_s >= self._disturbed_from_s:
            self.steady_bins = 0
            # Jitter that keeps packets in order spares those that follow a gap.
            if newest.sent_at_s >= self._disturbed_until_s + self.jitter_s / 8:
                self.steady_bins, self._disturbed_from_s = 1, INFINITY
        self.noise.update(elapsed_s, self.steady_bins)
        self.floor.update(elapsed_s, self.noise.swing_s)
        self.jitter_s, self.jitter_peak_s = self.noise.usual_s, self.noise.peak_s
        self._choose_window()
        self._find_queue()
        if self.forced != NOT_FORCED:
            self._force()
        self._judge(elapsed_s, packet_s)

    cdef void disturb(self, double from_s, double until_s) noexcept:
        """What is sent in this time moves the queue on purpose."""
        self._disturbed_from_s = min(self._disturbed_from_s, from_s)
        self._disturbed_until_s = until_s

    cdef void rebase(self, double level_s, bint new_route) noexcept:
        """Draining did not remove this delay, so it belongs to the path."""
        self.base_s = level_s
        if new_route:
            self.lowest_s = level_s
        self._based_at_count = self._timeline.count
        self.queue_s = self.sure_queue_s = self.lasting_queue_s = 0
        self._gauge.forget()

    cdef bint is_smooth(self, double margin_s) noexcept:
        """No rougher than a wire and two busy hosts."""
        return self.noise.swing_s < min(margin_s, max(self.base_s / 4, 2 * BURST_S))

    cdef bint is_blurred(self, double margin_s) noexcept:
        """However long we look, a queue of about the margin stays hidden."""
        return self.window_error_s > 0.8 * margin_s

    cdef double error_s(self, int bins) noexcept:
        return 0 if self.forced == ALL_CONGESTION else self.noise.error_s(bins)

    cdef void _choose_window(self) noexcept:
        cdef double best_cost_s = INFINITY, cost_s
        cdef int scale
        for scale in range(1, SCALES):
            cost_s = sqrt(self.noise.power_s2 / (1 << scale))
            cost_s += WAITING_COST * self._bin_s * (1 << scale)
            # A longer window must earn its place by a clear gain.
            if cost_s + BURST_S / 8 < best_cost_s:
                best_cost_s, self.window_bins = cost_s, 1 << scale
        self.window_s = self.window_bins * self._bin_s
        self.window_error_s = self.error_s(self.window_bins)

    cdef void _find_queue(self) noexcept:
        cdef Timeline timeline = self._timeline
        cdef double newest_s = timeline.back(0).rtt_s
        cdef double level_s, error_s, sure_s, bound_s, tail_s
        cdef int bins = 2, known_bins = min(timeline.depth, timeline.count - self._based_at_count)
        self.lowest_s = min(self.lowest_s, newest_s)
        self.base_s = min(self.base_s, newest_s + 2 * self.noise.swing_s)
        self.queue_s = self.sure_queue_s = 0
        self.sure_bins = self.window_bins
        while bins <= min(known_bins, 2 * self.window_bins):
            level_s, error_s = timeline.level_s(0, bins), self.error_s(bins)
            # Short windows can lie wholly within one excursion, and its tail is not normal.
            tail_s = self.noise.swing_s * 2 / (bins + 1)
            # A lower rate lowers the jitter of packets that wait for each other.
            bound_s = BASE_ERRORS * error_s
            if bins > self.steady_bins:
                bound_s += self.noise.swing_s / 2
            self.base_s = min(self.base_s, level_s + max(bound_s, tail_s))
            if bins <= self.window_bins and self.sure_queue_s == 0:
                self.queue_s = max(level_s - self.base_s, 0)
            sure_s = level_s - self.base_s - max(SURE_ERRORS * error_s, tail_s)
            if sure_s > self.sure_queue_s:
                self.sure_queue_s, self.sure_bins = sure_s, bins
                self.queue_s = level_s - self.base_s
            bins *= 2
        # No queue can be longer than the delay of the packets that have just crossed it.
        bound_s = max(newest_s - self.base_s + 2 * self.error_s(1), 0)
        self.queue_s = min(self.queue_s, bound_s)
        self.sure_queue_s = min(self.sure_queue_s, bound_s)

    cdef double _congested_above_s(self) noexcept:
        # Packets that keep their order lift the base, and those that overtake lower it.
        cdef double path_s = max(self.lowest_s, 0.6 * self.base_s)
        if self._timeline.flags & WARP_REORDERED:
            path_s = self.base_s + self.jitter_s / 2
        elif self.floor.sharp:
            path_s = self.lowest_s
        return max(CONGESTED_ABOVE * path_s, BURST_S, self.window_error_s)

    cdef double _measure_queue(self) noexcept:
        """The best guess at this moment's queue. The controller acts only on what is sure."""
        self.empty_s = self.lowest_s if self.floor.sharp else self.base_s
        if self.forced != NOT_FORCED:
            return self.queue_s
        self._gauge.update(self.empty_s, self.paced_capacity, self.window_bins, self.floor.touched)
        if not self.sure_queue_s:
            return self._gauge.queue_s
        # Someone else's queue does not fall as our own sums say.
        return max(self._gauge.queue_s, self.queue_s + self.base_s - self.empty_s)

    cdef void _judge(self, double elapsed_s, double packet_s) noexcept:
        cdef double limit_s = self._congested_above_s(), queue_s = self._measure_queue()
        self.lasting_queue_s += (queue_s - self.lasting_queue_s) * (
            1 - exp(-elapsed_s / min(FLEETING_S, 2 * self.base_s + self.jitter_s))
        )
        self.congested = self.lasting_queue_s > limit_s
        self.jittery = self.jitter_s > JITTERY_ABOVE * self.base_s + BURST_S + 2 * packet_s
        # A half at the threshold, and near one when the evidence is far from it.
        cdef double distance = fabs(self.lasting_queue_s - limit_s) / (
            self.window_error_s + limit_s / 4
        )
        self.confidence = 0.5 + 0.5 * (1 - exp(-distance)) * min(self._timeline.count / 16.0, 1)

    cdef void _force(self) noexcept:
        """For the ablation: all delay above the base is taken for jitter, or for queue."""
        cdef double excess_s = max(self._timeline.back(0).rtt_max_s - self.lowest_s, 0)
        if self.forced == ALL_JITTER:
            self.queue_s = self.sure_queue_s = 0
            self.jitter_peak_s = self.jitter_s = max(self.jitter_peak_s, excess_s)
        else:
            self.base_s = self.lowest_s
            self.queue_s = self.sure_queue_s = excess_s
            self.jitter_peak_s = self.jitter_s = 0
