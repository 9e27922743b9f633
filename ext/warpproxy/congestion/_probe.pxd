from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._scales cimport Scales
from warpproxy.congestion._timeline cimport Timeline, Totals


cdef enum Finding:
    PENDING
    UNANSWERED
    ROOM
    FULL


cdef inline double far_below(double recent_capacity) noexcept:
    """Under this, a capacity is more likely our mistake than the link's."""
    return 0.85 * recent_capacity


cdef class Probe:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef Scales _scales
    cdef int _step
    cdef double _began_s, _reference_s, _reference_error_s, _room_evidence
    cdef Totals _began_totals

    cdef double size_s           # the queue that it builds on a full link
    cdef double pulse_rate, pulse_end_s
    cdef int times_full          # the latest probes in a row that stayed in the queue
    # With ROOM or FULL:
    cdef double gain             # the part by which the capacity should grow
    cdef double queued_s         # what the probe has left in the queue
    cdef int bins                # how many showed it
    cdef double bet                # the last rise that was made on no evidence
    cdef double confirmed_until_s

    cdef void begin(self, double capacity) noexcept
    cdef void enlarge(self, double capacity) noexcept
    cdef void expect_room(self, bint likely) noexcept
    cdef void confirm_full(self) noexcept
    cdef double own_queue_s(self) noexcept
    cdef double top_up_s(self, double capacity, double pulse_rate) noexcept
    cdef Finding judge(self, double capacity, double recent_capacity) noexcept
    cdef void _send(self, int step, int reference_bins, double capacity) noexcept
    cdef bint _saw_nothing(self, double margin_s) noexcept
    cdef Finding _weigh(self, int bins, double capacity, double recent_capacity) noexcept
