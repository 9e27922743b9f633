"""Models of the stock algorithms, from RFC 9438 (CUBIC) and the BBR version 1 draft.

They are cross traffic for the simulator. Figures that compare us with them come from the kernel.
"""

from libc.math cimport INFINITY, cbrt
from libc.stdint cimport int64_t

from warpbench.sim._tcp cimport Algorithm, Connection

cdef double CUBIC_C = 0.4
cdef double CUBIC_BETA = 0.7
cdef double BBR_STARTUP_GAIN = 2.885
cdef double[8] BBR_CYCLE = [1.25, 0.75, 1, 1, 1, 1, 1, 1]
cdef int64_t SECOND = 1000000000


cdef class Cubic(Algorithm):
    cdef double _threshold, _peak, _reno, _plateau_s, _prior_window, _prior_threshold
    cdef int64_t _epoch_ns, _delayed_acks

    def __init__(self):
        self._threshold = INFINITY

    cdef int reduce(self, Connection connection, int64_t now_ns) except -1:
        cdef double window = connection.window_packets
        self._prior_window, self._prior_threshold = window, self._threshold
        self._peak = window * (1 + CUBIC_BETA) / 2 if window < self._peak else window
        self._threshold = connection.window_packets = max(window * CUBIC_BETA, 2)
        self._epoch_ns = 0
        return 0

    cdef int undo(self, Connection connection, int64_t now_ns) except -1:
        connection.window_packets = max(connection.window_packets, self._prior_window)
        self._threshold = max(
            self._threshold, self._prior_threshold, 0.75 * self._prior_window
        )
        return 0

    cdef int time_out(self, Connection connection, int64_t now_ns) except -1:
        self._peak = 0
        return 0

    cdef int ack(self, Connection connection, int64_t now_ns) except -1:
        cdef double window = connection.window_packets
        if connection.reducing or not connection.has_data() or connection.peer_is_full():
            return 0
        if window < self._threshold:
            # HyStart: eight samples in a row show a queue.
            if connection.rtt_ns > connection.min_rtt_ns + min(
                max(connection.min_rtt_ns // 8, 4000000), 16000000
            ):
                self._delayed_acks += 1
            else:
                self._delayed_acks = 0
            if self._delayed_acks >= 8 and window >= 16:
                self._threshold = window
            connection.window_packets += connection.acked_now
            return 0
        if not self._epoch_ns:
            self._epoch_ns, self._reno = now_ns, window
            self._peak = max(self._peak, window)
            self._plateau_s = cbrt((self._peak - window) / CUBIC_C)
        cdef double time_s = (now_ns - self._epoch_ns + connection.min_rtt_ns) / 1e9
        cdef double target = self._peak + CUBIC_C * (time_s - self._plateau_s) ** 3
        self._reno += 3 * (1 - CUBIC_BETA) / (1 + CUBIC_BETA) * connection.acked_now / window
        target = min(max(target, self._reno, window), 1.5 * window)
        connection.window_packets += (target - window) / window * connection.acked_now
        return 0


cdef enum Phase:
    STARTUP
    DRAIN
    PROBE_BANDWIDTH
    PROBE_RTT


cdef class Bbr(Algorithm):
    cdef Phase _phase
    cdef double _rates[10]
    cdef double _extra_acked[2]
    cdef double _full_rate, _window, _epoch_acked, _segment_bytes
    cdef int64_t _round, _round_end, _flat_rounds, _cycle, _phase_ns
    cdef int64_t _min_rtt_ns, _min_rtt_at_ns, _epoch_ns

    cdef int open(self, Connection connection, int64_t now_ns) except -1:
        self._min_rtt_ns, self._min_rtt_at_ns = connection.min_rtt_ns, now_ns
        self._window = connection.window_packets
        self._segment_bytes = connection.segment_bytes
        connection.rate = (
            BBR_STARTUP_GAIN * self._window * self._segment_bytes * 1e9 / self._min_rtt_ns
        )
        return 0

    cdef int ack(self, Connection connection, int64_t now_ns) except -1:
        cdef bint new_round = connection.sample_delivered_before >= self._round_end
        cdef double rate = 0, gain = 1
        cdef int index
        if new_round:
            self._round += 1
            self._round_end = connection.delivered
            self._rates[self._round % 10] = 0
            if self._round % 5 == 0:
                self._extra_acked[self._round // 5 % 2] = 0
        index = self._round % 10
        self._rates[index] = max(self._rates[index], connection.sample_rate)
        if self._phase == PROBE_RTT:
            self._rates[index] = max(self._rates[index], self._rates[(index + 9) % 10])
        for index in range(10):
            rate = max(rate, self._rates[index])
        if not rate:
            return 0
        cdef double pipe_packets = rate * self._min_rtt_ns / 1e9 / self._segment_bytes
        self._advance(connection, now_ns, new_round, rate, pipe_packets)

        if self._phase == STARTUP:
            connection.rate = max(connection.rate, BBR_STARTUP_GAIN * rate)
        else:
            if self._phase == DRAIN:
                gain = 1 / BBR_STARTUP_GAIN
            elif self._phase == PROBE_BANDWIDTH:
                gain = BBR_CYCLE[self._cycle % 8]
            connection.rate = 0.99 * gain * rate
        cdef double target = 6 + pipe_packets * (2 if self._phase > DRAIN else BBR_STARTUP_GAIN)
        target += self._aggregation_packets(connection, now_ns, rate)
        self._window = max(min(self._window + connection.acked_now, target), 4)
        connection.window_packets = 4 if self._phase == PROBE_RTT else self._window
        return 0

    cdef void _advance(
        self, Connection connection, int64_t now_ns, bint new_round, double rate,
        double pipe_packets,
    ) noexcept:
        cdef bint expired = now_ns - self._min_rtt_at_ns > 10 * SECOND
        cdef bint lasted = now_ns - self._phase_ns > self._min_rtt_ns
        if connection.rtt_ns >= 0 and (connection.rtt_ns < self._min_rtt_ns or expired):
            self._min_rtt_ns, self._min_rtt_at_ns = connection.rtt_ns, now_ns
        if expired and self._phase != PROBE_RTT:
            self._phase, self._phase_ns = PROBE_RTT, now_ns
        elif self._phase == PROBE_RTT:
            if connection.in_flight > 4:
                self._phase_ns = now_ns
            elif lasted and now_ns - self._phase_ns > SECOND // 5:
                self._phase, self._min_rtt_at_ns = PROBE_BANDWIDTH, now_ns
        elif self._phase == STARTUP:
            if rate >= 1.25 * self._full_rate:
                self._full_rate, self._flat_rounds = rate, 0
            elif new_round:
                self._flat_rounds += 1
                if self._flat_rounds == 3:
                    self._phase = DRAIN
        elif self._phase == DRAIN:
            if connection.in_flight <= pipe_packets + 6:
                self._phase, self._phase_ns = PROBE_BANDWIDTH, now_ns
                self._cycle = 2 + connection.delivered % 6
        elif (
            lasted and (connection.lost_now or connection.in_flight >= 1.25 * pipe_packets)
            if self._cycle % 8 == 0
            else lasted or self._cycle % 8 == 1 and connection.in_flight <= pipe_packets + 6
        ):
            self._cycle += 1
            self._phase_ns = now_ns

    cdef double _aggregation_packets(self, Connection connection, int64_t now_ns, double rate):
        cdef double expected = rate * (now_ns - self._epoch_ns) / 1e9 / self._segment_bytes
        cdef int index = self._round // 5 % 2
        if self._epoch_acked <= expected:
            self._epoch_ns, self._epoch_acked, expected = now_ns, 0, 0
        self._epoch_acked += connection.acked_now
        self._extra_acked[index] = max(
            self._extra_acked[index], min(self._epoch_acked - expected, self._window)
        )
        if self._phase == STARTUP:
            return 0
        return min(
            max(self._extra_acked[0], self._extra_acked[1]), 0.1 * rate / self._segment_bytes
        )
