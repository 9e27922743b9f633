from libc.stdint cimport uint32_t

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._controller cimport Controller
from warpproxy.congestion._flow cimport Flow
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._meter cimport Meter
from warpproxy.congestion._protocol cimport warp_directive, warp_report
from warpproxy.congestion._timeline cimport Timeline


cdef class Path:
    cdef Timeline _timeline
    cdef LossMeter _loss
    cdef bint _steers, _local, _idle
    cdef double _reported_s, _bin_start_s, _troubled_s, _fast_s, _reordered_s
    # The bin under way
    cdef double _samples, _rtt_sum_s, _acked_at_sum_s, _rtt_max_s, _rtt_min_s
    cdef double _light_bytes, _lead_s, _sampled_rtt_s
    cdef unsigned _flags
    # Sharing out the orders
    cdef int _delayed_bins, _hungry_now, _claimants
    cdef double _light_rate, _share, _inherited_rate
    cdef long long _retransmitted_packets

    cdef readonly uint32_t id
    cdef readonly bytes peer
    cdef readonly object address
    cdef Classifier classifier
    cdef Controller controller
    cdef Meter meter
    cdef list active_flows
    cdef int flow_count
    cdef double compared_s
    cdef list recorders

    cdef void set_limits(self, object max_rate_bps, object max_loss_ratio)
    cdef void set_wall_clock(self, double offset_s) noexcept
    cdef void inherit(self, Path parent, double share) noexcept
    cdef bint reorders(self) noexcept
    cdef bint is_steered(self) noexcept
    cdef void join(self, Flow flow)
    cdef void leave(self, Flow flow)
    cdef bint take(self, Flow flow, const warp_report *report) except -1
    cdef void write(self, warp_directive *directive, double least_interval_s) noexcept
    cdef double idle_s(self, double now_s) noexcept
    cdef object status(self, double now_s)
    cdef double _bin_s(self) noexcept
    cdef void _set_flags(self, Flow flow, unsigned flags) noexcept
    cdef void _pass_time(self, const warp_report *report) noexcept
    cdef void _resume(self, double now_s) noexcept
    cdef int _close_bin(self, double now_s) except -1
    cdef double _mean_delay_s(self, double now_s) noexcept
    cdef void _count_slack(self, double span_s) noexcept
    cdef void _share_out(self, double now_s, double span_s)
    cdef void _judge_locality(self, double now_s)
