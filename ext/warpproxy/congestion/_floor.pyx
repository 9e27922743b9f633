"""Notices jitter that only interrupts the delay.

Between stalls the delay is flat, and each stall ends where it began. On such a link one flat bin
tells the queue better than any mean does. Wandering delay is flat too, but comes back elsewhere,
and packets that wait for each other are never flat.
"""

cimport cython
from libc.math cimport exp, fabs

from warpproxy.congestion._protocol cimport WARP_REORDERED
from warpproxy.congestion._timeline cimport Bin, Timeline

# As parts of the swing: what counts as flat, and as an excursion.
cdef double FLAT_WITHIN = 0.04
cdef double EXCURSION_ABOVE = 0.2
cdef double MEMORY_S = 4
# Of the excursions, this part must end where they began. Fewer will do to stay sharp.
cdef double SHARP_ABOVE = 0.4
cdef double BLURRED_BELOW = 0.28


@cython.final
cdef class Floor:
    def __init__(self, Timeline timeline):
        self._timeline = timeline

    cdef void update(self, double elapsed_s, double swing_s) noexcept:
        """Take in the newest bin."""
        cdef Timeline timeline = self._timeline
        cdef Bin *newest = timeline.back(0)
        cdef double tolerance_s = FLAT_WITHIN * swing_s
        cdef double kept = exp(-elapsed_s / MEMORY_S)
        self._returns *= kept
        self._excursions *= kept
        cdef bint flat = timeline.depth > 1 and not timeline.flags & WARP_REORDERED and (
            fabs(newest.rtt_s - timeline.back(1).rtt_s) + newest.rtt_max_s - newest.rtt_s
            < tolerance_s
        )
        self._excursion_s = max(self._excursion_s, fabs(newest.rtt_max_s - self._flat_s))
        if flat:
            if self._excursion_s > EXCURSION_ABOVE * swing_s and self._flat_s:
                self._excursions += 1
                # Lower by what we have drained meanwhile is still the same place.
                self._returns += (
                    -tolerance_s - (newest.slack_before_s - self._flat_slack_s)
                    < newest.rtt_s - self._flat_s < tolerance_s
                )
            self._flat_s, self._excursion_s = newest.rtt_s, 0
            self._flat_slack_s = newest.slack_before_s
        self.sharp = self._returns > (self._excursions + 1) * (
            BLURRED_BELOW if self.sharp else SHARP_ABOVE
        )
        self.touched = self.sharp and flat
