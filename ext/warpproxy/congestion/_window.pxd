from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._timeline cimport Timeline, Totals


cdef class WindowLaw:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef double _now_s, _elapsed_s, _margin_s, _began_s
    cdef double _backed_off_s
    # Stepping aside
    cdef double _aside_from_s, _aside_until_s, _aside_bytes, _next_aside_s, _seen_empty_s
    # Riding
    cdef double _cushion_s, _buffer_s, _left_s, _queued_s, _cushioned_s
    cdef double _steady_since_s, _steady_rate, _rate_checked_s, _patience_s
    # Competing
    cdef double _compete_bytes, _dip_from_s, _dip_until_s, _dip_sent_bytes, _dips
    cdef double _seconds_per_byte, _lost_bytes, _carried_bytes
    cdef Totals _seen

    cdef double wall_clock_offset_s
    cdef bint competing, unsteady
    cdef bint alone       # the queue has proved to be no rival's
    cdef bint has_room    # there has been next to no queue for a few round trips
    cdef bint stuck       # the delay stays up, though the window has shrunk
    cdef double usual_rate, delivery_rate, rate, pulse_rate, pulse_until_s, window_bytes

    cdef void begin(self, double rate, bint competing, double margin_s) noexcept
    cdef bint step(self, double margin_s) noexcept
    cdef bint _ride(self) noexcept
    cdef bint _is_steady(self) noexcept
    cdef void _begin_competing(self) noexcept
    cdef bint _compete(self) noexcept
    cdef void _measure_share(self) noexcept
    cdef bint _step_aside(self) noexcept
