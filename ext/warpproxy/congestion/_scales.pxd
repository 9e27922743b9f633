from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._timeline cimport Timeline


cdef class Scales:
    cdef Timeline _timeline
    cdef Classifier _classifier

    cdef double round_s(self) noexcept
    cdef double margin_s(self, double capacity) noexcept
    cdef double grain_s(self, double capacity) noexcept
    cdef double resolution_s(self, double capacity) noexcept
