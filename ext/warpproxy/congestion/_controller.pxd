from libc.stdint cimport uint64_t

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._drain cimport Cause, Drain
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._probe cimport Probe
from warpproxy.congestion._scales cimport Scales
from warpproxy.congestion._startup cimport Startup
from warpproxy.congestion._tally cimport Tally
from warpproxy.congestion._timeline cimport Timeline
from warpproxy.congestion._window cimport WindowLaw


cdef enum State:
    STARTUP
    CRUISE
    PROBE
    DRAIN
    RIDE
    COMPETE


cdef class Controller:
    cdef Timeline _timeline
    cdef Classifier _classifier
    cdef LossMeter _loss
    cdef Scales _scales
    cdef Startup _startup
    cdef Probe _probe
    cdef Drain _drain
    cdef Tally _tally
    cdef WindowLaw _window_law
    cdef uint64_t _random
    cdef double _now_s, _calm_from_s, _answered_s, _next_probe_s
    cdef double _cruise_gain, _loss_caution
    cdef double _recent_capacity, _recent_s
    cdef bint _noise_is_ours
    # Signs that a window law would do better
    cdef bint _collapsed
    cdef double _collapses, _collapsed_s
    cdef double _overflows, _overflowed_s, _bursts_overflow_until_s
    cdef double _rival_near_until_s

    cdef State state
    cdef double capacity         # bytes a second that we can send without building a queue
    cdef double max_rate         # the operator's
    # The orders: pace at pulse_rate until pulse_until_s and at rate after it, within the window.
    cdef double rate, pulse_rate, pulse_until_s, window_bytes

    cdef void begin(self, double now_s, double rate) noexcept
    cdef void resume(self, double now_s) noexcept
    cdef void step(self) noexcept
    cdef void observe(self) noexcept
    cdef double margin_s(self) noexcept
    cdef bint _is_paced(self) noexcept
    cdef bint _had_room(self) noexcept
    cdef bint _is_coarse(self) noexcept
    cdef void _enter(self, State state) noexcept
    cdef void _follow_bursts(self) noexcept
    cdef void _trust(self, double capacity) noexcept
    cdef void _start(self) noexcept
    cdef void _begin_cruise(self) noexcept
    cdef void _cruise(self) noexcept
    cdef void _send_probe(self) noexcept
    cdef void _follow_probe(self) noexcept
    cdef bint _answer_congestion(self, double own_queue_s) noexcept
    cdef void _begin_drain(self, Cause cause) noexcept
    cdef void _plan_drain(self) noexcept
    cdef void _follow_drain(self) noexcept
    cdef void _end_drain(self) noexcept
    cdef void _watch_for_collapse(self) noexcept
    cdef bint _ride_if_unsteady(self) noexcept
    cdef bint _is_fading(self) noexcept
    cdef bint _is_near_its_best(self) noexcept
    cdef bint _was_plainly_full(self) noexcept
    cdef void _count_overflow(self) noexcept
    cdef void _begin_window_law(self, State state) noexcept
    cdef void _follow_window_law(self) noexcept
    cdef void _finish_orders(self) noexcept
