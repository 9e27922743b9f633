from warpproxy.congestion._noise cimport Noise
from warpproxy.congestion._timeline cimport BINS, Timeline


cdef class Gauge:
    cdef Timeline _timeline
    cdef Noise _noise
    cdef double _seen_s            # the queue that the newest bin's packets met
    cdef double _unexplained_s[BINS]  # each bin's RTT less the queue that it met, newest first
    cdef int _bins

    cdef double queue_s            # at this moment, above the base

    cdef void forget(self) noexcept
    cdef void update(self, double base_s, double capacity, int window_bins, bint exact) noexcept
    cdef void _correct(self, double base_s, int window_bins) noexcept
    cdef double _project(self, double capacity) noexcept
