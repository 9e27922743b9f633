from warpproxy.congestion._floor cimport Floor
from warpproxy.congestion._gauge cimport Gauge
from warpproxy.congestion._noise cimport Noise
from warpproxy.congestion._timeline cimport Timeline


cdef enum Forced:
    NOT_FORCED
    ALL_JITTER
    ALL_CONGESTION


cdef class Classifier:
    cdef Timeline _timeline
    cdef Forced forced
    cdef Noise noise
    cdef Floor floor
    cdef Gauge _gauge
    cdef double _last_s, _bin_s
    cdef double _disturbed_from_s, _disturbed_until_s
    cdef long _based_at_count

    cdef int steady_bins        # the newest bins that were all sent at one rate
    cdef double base_s          # the level of the RTT with no queue
    cdef double lowest_s        # the lowest RTT on this route
    cdef double queue_s         # the best estimate
    cdef double sure_queue_s    # what jitter cannot explain
    cdef int sure_bins          # the window that showed it
    cdef double paced_capacity  # the controller's, or 0 while it paces to none
    cdef double empty_s         # the base, less any queue that stands within it
    cdef double lasting_queue_s  # smoothed, for the verdict
    cdef double jitter_s, jitter_peak_s
    cdef double mean_rtt_s
    cdef int window_bins        # how long it takes to know the level
    cdef double window_s
    cdef double window_error_s  # how well it is known then
    cdef bint congested, jittery
    cdef double confidence

    cdef void update(self, double packet_s) noexcept
    cdef void disturb(self, double from_s, double until_s) noexcept
    cdef void rebase(self, double level_s, bint new_route) noexcept
    cdef bint is_smooth(self, double margin_s) noexcept
    cdef bint is_blurred(self, double margin_s) noexcept
    cdef double error_s(self, int bins) noexcept
    cdef void _choose_window(self) noexcept
    cdef void _find_queue(self) noexcept
    cdef void _judge(self, double elapsed_s, double packet_s) noexcept
    cdef double _congested_above_s(self) noexcept
    cdef double _measure_queue(self) noexcept
    cdef void _force(self) noexcept
