from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._scales cimport Scales
from warpproxy.congestion._timeline cimport BINS, Timeline, Totals


cdef class Tally:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef Scales _scales
    cdef float _paces[BINS]
    cdef Totals _seen
    cdef double _seen_s, _paused_s, _paused_before_s, _paused_share
    cdef bint _in_run
    cdef double _counts_from_s
    # Over the runs of bins that were sent at full pace
    cdef double _runs, _sent_s, _stretch_s, _queue_s2, _paced_bytes, _sent_bytes
    # Over all bins, since a loss is noticed after its run
    cdef double _all_bytes, _lost_bytes

    cdef double step  # by which the capacity was last raised

    cdef void update(self, double pace) noexcept
    cdef void forget(self) noexcept
    cdef bint is_bursty(self) noexcept
    cdef double lowered(self, double capacity) noexcept
    cdef double raised(self, double capacity, double overflowed_s) noexcept
    cdef bint _has_room(self, double capacity) noexcept
    cdef double _carried_rate(self, double errors, double least_rounds) noexcept
