from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._compete cimport Compete
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._ride cimport Ride
from warpproxy.congestion._timeline cimport Timeline
from warpproxy.congestion._window_state cimport WindowState


cdef class WindowLaw:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef double _began_s
    cdef double _aside_from_s, _aside_until_s, _aside_bytes, _next_aside_s, _seen_empty_s

    cdef Ride ride
    cdef Compete compete
    cdef WindowState state
    cdef bint competing, unsteady

    cdef void begin(self, double rate, bint competing, double margin_s) noexcept
    cdef bint step(self, double margin_s) noexcept
    cdef bint _step_aside(self) noexcept
    cdef void _begin_competing(self) noexcept
