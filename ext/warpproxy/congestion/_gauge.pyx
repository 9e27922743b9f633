"""Follows the queue as it is now, for the verdict.

An RTT is a round trip old, and jitter blurs it for longer. But we know what we have sent since: a
queue grows by what is sent above the capacity. So that sum is the estimate, and the RTTs correct it
wherever they differ from it by more than their error.
"""

cimport cython
from libc.math cimport fabs
from libc.string cimport memmove

from warpproxy.congestion._noise cimport Noise
from warpproxy.congestion._timeline cimport Bin, Timeline, lower_mean

# A miss of this many standard errors is corrected at once, and a smaller one within half a window.
cdef double PLAIN_ERRORS = 3
cdef double CORRECTION_GAIN = 2


@cython.final
cdef class Gauge:
    def __init__(self, Timeline timeline, Noise noise):
        self._timeline = timeline
        self._noise = noise

    cdef void forget(self) noexcept:
        self._seen_s = self.queue_s = self._bins = 0

    cdef void update(self, double base_s, double capacity, int window_bins, bint exact) noexcept:
        """Take in the newest bin. `capacity` is 0 where we do not know it.

        The bin is `exact` if no jitter has touched it.
        """
        cdef Bin *newest = self._timeline.back(0)
        cdef Bin *previous = self._timeline.back(1)
        if self._timeline.depth < 2:
            self.forget()
        elif capacity:
            self._seen_s = max(
                self._seen_s + (newest.sent_before_bytes - previous.sent_before_bytes) / capacity
                - (newest.sent_at_s - previous.sent_at_s),
                0,
            )
        if exact:
            self._seen_s, self._bins = max(newest.rtt_s - base_s, 0), 0
        self._bins = max(min(self._bins + 1, window_bins), 1)
        memmove(&self._unexplained_s[1], self._unexplained_s, (self._bins - 1) * sizeof(double))
        self._unexplained_s[0] = newest.rtt_s - self._seen_s
        self._correct(base_s, window_bins)
        self.queue_s = self._project(capacity) if capacity else self._seen_s

    cdef void _correct(self, double base_s, int window_bins) noexcept:
        cdef double miss_s, error_s, change_s = 0
        cdef int age, bins = 1
        while bins <= self._bins:
            miss_s = lower_mean(self._unexplained_s, bins) - base_s
            error_s = PLAIN_ERRORS * self._noise.error_s(bins)
            # Jitter's long tail is upward.
            if miss_s > 0:
                error_s = max(error_s, self._noise.swing_s * 2 / (bins + 1))
            if fabs(miss_s) > error_s:
                change_s, self._bins = miss_s, bins
                break
            change_s = miss_s * min(CORRECTION_GAIN * bins / window_bins / window_bins, 1)
            bins *= 2
        change_s = max(change_s, -self._seen_s)
        self._seen_s += change_s
        for age in range(self._bins):
            self._unexplained_s[age] -= change_s

    cdef double _project(self, double capacity) noexcept:
        """From the queue that was seen, through all that we have sent since."""
        cdef Timeline timeline = self._timeline
        cdef Bin *later = timeline.back(0)
        cdef double queue_s = self._seen_s, time_s = later.sent_at_s
        cdef double sent_bytes = later.sent_before_bytes
        cdef int age
        for age in range(timeline.age_at(time_s), -1, -1):
            later = timeline.back(age)
            if later.end_s > time_s:
                queue_s += (later.totals.sent_bytes - sent_bytes) / capacity
                queue_s = max(queue_s - (later.end_s - time_s), 0)
                time_s, sent_bytes = later.end_s, later.totals.sent_bytes
        return queue_s
