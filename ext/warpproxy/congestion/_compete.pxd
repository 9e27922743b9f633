from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._timeline cimport Timeline, Totals
from warpproxy.congestion._window_state cimport WindowState


cdef class Compete:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef double _window_bytes, _dip_from_s, _dip_until_s, _dips
    cdef double _seconds_per_byte, _lost_bytes, _carried_bytes
    cdef Totals _seen

    cdef bint wary        # the queue may be on the way back, so we do not add to it
    cdef bint alone       # the queue has proved to be no rival's

    cdef void begin(self, WindowState *state) noexcept
    cdef void forget_dip(self) noexcept
    cdef bint step(self, WindowState *state) noexcept
    cdef void _measure_share(self, WindowState *state) noexcept
