"""Models of the stock algorithms, from RFC 9438 (CUBIC) and the BBR version 1 draft.

They are cross traffic for the simulator. Figures that compare us with them come from the kernel.
"""

from libc.math cimport INFINITY, cbrt
from libc.stdint cimport INT64_MAX, int64_t

from warpbench.sim._tcp cimport Algorithm, Connection

cdef double CUBIC_C = 0.4
cdef double CUBIC_BETA = 0.7
cdef double BBR_STARTUP_GAIN = 2.885
cdef double[8] BBR_CYCLE = [1.25, 0.75, 1, 1, 1, 1, 1, 1]
cdef int64_t MS = 1000000
cdef int64_t SECOND = 1000 * MS


cdef class Cubic(Algorithm):
    cdef double _threshold, _peak, _origin, _reno, _plateau_s, _prior_window, _prior_threshold
    cdef int64_t _epoch_ns, _round_end, _round_ns, _train_ns, _round_rtt_ns, _round_samples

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
            if self._sees_queue(connection, now_ns):
                self._threshold = window
            connection.window_packets += connection.acked_now
            return 0
        if not self._epoch_ns:
            self._epoch_ns, self._reno = now_ns, window
            self._origin = max(self._peak, window)
            self._plateau_s = cbrt((self._origin - window) / CUBIC_C)
        cdef double time_s = (now_ns - self._epoch_ns + connection.min_rtt_ns) / 1e9
        cdef double target = self._origin + CUBIC_C * (time_s - self._plateau_s) ** 3
        self._reno += 3 * (1 - CUBIC_BETA) / (1 + CUBIC_BETA) * connection.acked_now / window
        # Until its first loss, Linux grows by at least a twentieth each round.
        target = min(max(target, self._reno, window * (1 if self._peak else 1.05)), 1.5 * window)
        connection.window_packets += (target - window) / window * connection.acked_now
        return 0

    cdef bint _sees_queue(self, Connection connection, int64_t now_ns) noexcept:
        """HyStart: a train of ACKs lasts half an RTT, or a whole round's RTTs are high."""
        cdef int64_t least_ns = connection.min_rtt_ns
        if connection.delivered > self._round_end:
            self._round_end = connection.delivered + connection.in_flight
            self._round_ns = self._train_ns = now_ns
            self._round_rtt_ns, self._round_samples = INT64_MAX, 0
        if connection.window_packets < 16 or connection.rtt_ns < 0:
            return False
        if now_ns - self._train_ns <= 2 * MS:
            self._train_ns = now_ns
            if now_ns - self._round_ns > (least_ns + MS) // 2:
                return True
        self._round_rtt_ns = min(self._round_rtt_ns, connection.rtt_ns)
        self._round_samples += 1
        return self._round_samples > 8 and (
            self._round_rtt_ns > least_ns + min(max(least_ns // 8, 4 * MS), 16 * MS)
        )


cdef struct Policer:
    # Linux's long-term estimate: two lossy spans at one rate mean a token bucket.
    bint sampling, found
    int64_t from_ns, delivered, lost, rounds
    double rate


cdef void watch_for_policer(
    Policer *policer, Connection connection, int64_t now_ns, bint new_round
) noexcept:
    cdef int64_t delivered = connection.delivered - policer.delivered
    cdef double rate
    policer.rounds += new_round
    if policer.found or policer.sampling:
        if policer.rounds > (48 if policer.found else 16):
            policer.found = policer.sampling = False
            policer.rate = 0
        if not policer.sampling or policer.rounds < 4 or not connection.lost_now:
            return
        if connection.lost - policer.lost < 0.195 * delivered or now_ns == policer.from_ns:
            return
        rate = delivered * connection.segment_bytes * 1e9 / (now_ns - policer.from_ns)
        policer.found = abs(rate - policer.rate) <= policer.rate / 8
        policer.rate = (rate + policer.rate) / 2 if policer.found else rate
    elif not connection.lost_now:
        return
    policer.sampling, policer.from_ns, policer.rounds = not policer.found, now_ns, 0
    policer.delivered, policer.lost = connection.delivered, connection.lost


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
    cdef Policer _policer
    cdef double _prior_window
    cdef bint _recovered, _conserving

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
        watch_for_policer(&self._policer, connection, now_ns, new_round)
        if self._policer.found:
            rate = self._policer.rate
        if not rate:
            return 0
        cdef double pipe_packets = rate * self._min_rtt_ns / 1e9 / self._segment_bytes
        self._advance(connection, now_ns, new_round, rate, pipe_packets)

        if self._phase == STARTUP:
            connection.rate = max(connection.rate, BBR_STARTUP_GAIN * rate)
        else:
            if self._phase == DRAIN:
                gain = 1 / BBR_STARTUP_GAIN
            elif self._phase == PROBE_BANDWIDTH and not self._policer.found:
                gain = BBR_CYCLE[self._cycle % 8]
            connection.rate = 0.99 * gain * rate
        cdef double target = 6 + pipe_packets * (2 if self._phase > DRAIN else BBR_STARTUP_GAIN)
        target += self._aggregation_packets(connection, now_ns, rate)
        self._conserving &= not new_round
        self._set_window(connection, target)
        connection.window_packets = 4 if self._phase == PROBE_RTT else self._window
        return 0

    cdef int time_out(self, Connection connection, int64_t now_ns) except -1:
        self._prior_window = max(self._prior_window, self._window)
        self._window, self._recovered = connection.in_flight + 1, True
        return 0

    cdef void _set_window(self, Connection connection, double target) noexcept:
        """A recovery's first round sends a packet for each that is delivered."""
        cdef bint recovers = connection.recovering or connection.timed_out
        cdef double conserved = connection.in_flight + connection.acked_now
        if recovers and not self._recovered:
            self._prior_window, self._window, self._conserving = self._window, conserved, True
            self._round_end = connection.delivered
        elif recovers:
            self._window = max(self._window - connection.lost_now, 1)
        elif self._recovered:
            self._window, self._conserving = max(self._window, self._prior_window), False
            self._prior_window = 0
        self._recovered = recovers
        if self._conserving:
            self._window = max(self._window, conserved)
        elif self._phase != STARTUP:
            self._window = max(min(self._window + connection.acked_now, target), 4)
        elif self._window < target:
            self._window += connection.acked_now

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
