from warpproxy.congestion._timeline cimport Timeline


cdef enum:
    SCALES = 8     # windows of 1, 2, 4 ... 128 bins


cdef class Noise:
    cdef Timeline _timeline
    cdef double _variance_s2[SCALES]
    cdef double _samples[SCALES]
    cdef double _roughness_s, _cliff_s
    cdef double _block_peak_s, _block_start_s, _blocks, _bins

    cdef double power_s2     # the variance of a long level, times its bins
    cdef double swing_s      # the most that jitter moves one bin's RTT
    cdef double usual_s      # how far the slowest packets usually trail
    cdef double peak_s       # how far they have trailed of late

    cdef void update(self, double elapsed_s, int steady_bins) noexcept
    cdef void forget(self) noexcept
    cdef double error_s(self, int bins) noexcept
    cdef void _learn_falls(self, double elapsed_s) noexcept
    cdef void _learn_power(self, double elapsed_s, int steady_bins) noexcept
