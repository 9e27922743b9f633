from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._timeline cimport Timeline, Totals


cdef class Startup:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef double _grown_rate, _grown_at_s
    cdef double _round_start_s, _round_best_rate
    cdef Totals _round_totals, _grown_totals
    cdef bint _round_held_back
    cdef int _flat_rounds

    cdef double _queued_bytes, _queued_s  # delivered from a queue since the rate last grew
    cdef double best_rate        # delivered
    cdef double guessed_rate     # what we may assume without evidence

    cdef void begin(self, double now_s, double rate) noexcept
    cdef bint link_is_full(self) noexcept
    cdef double capacity(self) noexcept
    cdef void _sample(self) noexcept
    cdef bint _bursts_strain(self) noexcept
    cdef void _count_queued(self) noexcept
    cdef bint _overflowed(self, Totals *since, double round_bytes) noexcept
    cdef void _begin_round(self, double now_s) noexcept
