from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._scales cimport Scales
from warpproxy.congestion._timeline cimport Timeline, Totals


cdef enum Cause:
    OUR_PROBE
    FULL_START
    QUEUE
    LOSS


cdef enum Outcome:
    EMPTIED
    REBASED         # the delay is the path's own, and is now the base
    STILL_QUEUED
    STILL_GROWING
    RIVAL_IS_BACK
    RIVAL


cdef class Drain:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef Scales _scales
    cdef Totals _began_totals
    cdef double _capacity_before, _level_before_s, _least_s
    cdef double _losses_in_a_row, _lost_s
    cdef int _evidence_bins

    cdef Cause cause
    cdef int failures              # drains in a row that left a queue
    cdef double onset_s            # when the congestion began
    cdef double began_s, end_s, pulse_rate
    cdef double trusted_capacity   # from before the first drain in a row
    cdef double measured_capacity

    cdef void take_back_probe(self, double queued_s, int bins) noexcept
    cdef void begin(self, Cause cause, double capacity, bint again) noexcept
    cdef void add_evidence(self, double allowed_s) noexcept
    cdef bint measure_capacity(self, double capacity, bint bursty) noexcept
    cdef double _least_rate(self, double carried, double margin_s) noexcept
    cdef bint plan(self, double capacity) noexcept
    cdef bint was_false_alarm(self, double margin_s) noexcept
    cdef bint was_reordering(self) noexcept
    cdef bint has_settled(self, double margin_s) noexcept
    cdef Outcome judge(self, double margin_s, bint rival_is_near) noexcept
