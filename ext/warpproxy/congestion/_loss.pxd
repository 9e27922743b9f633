from warpproxy.congestion._classifier cimport Forced
from warpproxy.congestion._timeline cimport Timeline, Totals


cdef class LossMeter:
    cdef Timeline _timeline
    cdef Forced _forced
    cdef Totals _seen
    cdef double _seen_s, _timed_out_s
    cdef double _calm_lost_packets, _calm_packets
    cdef double _recent_duplicates, _peak_duplicates
    cdef double _surplus_packets

    cdef double tolerated_ratio    # the operator's cap on the background
    cdef double background_ratio   # loss that does not depend on our rate
    cdef double onset_s            # when loss began to run above the background
    cdef bint alarmed, marked

    cdef void update(self, double rtt_s, bint calm) noexcept
    cdef void forgive(self) noexcept
    cdef double doubt_packets(self) noexcept
    cdef double excess_bytes(self, Totals *since) noexcept
