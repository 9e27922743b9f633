"""The spans of time by which the controller, its probes and its drains measure a path."""

cimport cython
from libc.math cimport sqrt

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._timeline cimport Timeline

# The queue that we may cause at 100 Mbit/s. It goes with 1 / sqrt(rate), so that slower flows
# probe harder, and shares converge.
cdef double MARGIN_S = 0.004
cdef double MARGIN_RATE = 12e6
# A paced flow leaves in bursts of about this much link time.
cdef double BURST_S = 0.001


@cython.final
cdef class Scales:
    def __init__(self, Timeline timeline, Classifier classifier):
        self._timeline = timeline
        self._classifier = classifier

    cdef double round_s(self) noexcept:
        """A usual round trip with no queue."""
        return max(self._classifier.base_s + self._classifier.jitter_s / 4, 1e-4)

    cdef double margin_s(self, double capacity) noexcept:
        """The queue that a first probe builds: small, yet clear of the packets' own grain."""
        cdef double round_s = self.round_s()
        cdef double margin_s = MARGIN_S * sqrt(MARGIN_RATE / capacity)
        return max(min(margin_s, round_s / 5), self.grain_s(capacity), round_s / 16)

    cdef double grain_s(self, double capacity) noexcept:
        """The queue that a few packets or bursts make by themselves."""
        return max(4 * self._timeline.segment_bytes / capacity, 2 * BURST_S)

    cdef double resolution_s(self, double capacity) noexcept:
        """How well a queue can be known even without jitter."""
        return max(self._timeline.segment_bytes / capacity, BURST_S / 2) / 2
