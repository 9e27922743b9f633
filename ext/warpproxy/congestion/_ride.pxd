from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._timeline cimport Timeline
from warpproxy.congestion._window_state cimport WindowState


cdef class Ride:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef double _cushion_s, _buffer_s, _left_s, _queued_s, _cushioned_s
    cdef double _steady_since_s, _steady_rate, _rate_checked_s, _patience_s

    cdef bint has_room    # there has been next to no queue for a few round trips
    cdef bint stuck       # the delay stays up, though the window has shrunk

    cdef void begin(self, WindowState *state) noexcept
    cdef bint step(self, WindowState *state) noexcept
    cdef bint _is_steady(self, WindowState *state) noexcept
