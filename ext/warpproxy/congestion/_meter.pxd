from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._timeline cimport Timeline, Totals


cdef enum Limit:
    SENDER
    RECEIVER
    CONGESTION
    OPERATOR
    LIMITS


cdef struct Point:
    double time_s
    float rtt_s, floor_s, base_s, queue_s, jitter_s, delivery_rate
    unsigned char verdict, limit


cdef class Meter:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef double _limited_s[4]
    cdef double _charged_s
    cdef double _point_s, _rtt_sum_s, _rtt_count
    cdef Totals _point_totals
    cdef double _recent_s, _recent_bytes, _lately_bytes, _lately_lost_bytes
    cdef Point *_points
    cdef long _point_count, _point_room

    cdef Limit limit             # what holds the path back now

    cdef void charge(self, double now_s) noexcept
    cdef int update(self) except -1
    cdef Limit usual_limit(self, double now_s) noexcept
    cdef double delivery_rate(self, double now_s) noexcept
    cdef double loss_ratio(self) noexcept
    cdef list history(self, double now_s, double span_s)
    cdef object verdict(self)
    cdef object limiter(self, double now_s)
