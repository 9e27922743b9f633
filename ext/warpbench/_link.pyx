# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""One direction of a degraded link, with no I/O and no clock of its own.

    random loss -> bottleneck (drop-tail queue, policer or trace) -> delay line

Capacity is a known function of time and the queue is first in, first out, so a packet's departure
is computed when it arrives. One heap then holds every packet until it is due.
"""

import hashlib
from array import array

cimport cython
from libc.math cimport frexp, ldexp
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint32_t, uint64_t
from libc.stdlib cimport abort, calloc, free, realloc
from libc.string cimport memmove, memset

from warpbench._random cimport random_bits, random_exponential, random_normal, random_uniform

from warpbench.linkspec import QueueInterval, read_trace

cdef enum:
    NS_PER_MS = 1000000
    OPPORTUNITY_BYTES = 1500
    BUCKETS_PER_OCTAVE = 256  # quantiles are within 0.2%
    BUCKETS = 64 * BUCKETS_PER_OCTAVE


cdef void *grown(void *items, size_t *capacity, size_t item_bytes) noexcept nogil:
    """Doubles an array and zeroes the new half."""
    cdef size_t before = capacity[0]
    capacity[0] = max(2 * before, <size_t>256)
    items = realloc(items, capacity[0] * item_bytes)
    if items == NULL:
        abort()  # a link that lost packets of its own would report false figures
    memset(<char *>items + before * item_bytes, 0, (capacity[0] - before) * item_bytes)
    return items


cdef size_t bucket_of(int64_t queue_ns) noexcept nogil:
    cdef int octave
    if queue_ns <= 0:
        return 0
    cdef double fraction = frexp(<double>queue_ns, &octave)
    return octave * BUCKETS_PER_OCTAVE + <size_t>((2 * fraction - 1) * BUCKETS_PER_OCTAVE)


cdef double middle_of_bucket_ns(size_t bucket) noexcept nogil:
    if bucket == 0:
        return 0
    cdef double fraction = 1 + (bucket % BUCKETS_PER_OCTAVE + 0.5) / <double>BUCKETS_PER_OCTAVE
    return ldexp(fraction, <int>(bucket // BUCKETS_PER_OCTAVE) - 1)


@cython.final
cdef class QueueLog:
    """What packets met at a bottleneck. Totals and quantiles leave out the warm-up."""

    def __cinit__(self, double warmup_ms, double interval_ms):
        self._warmup_ns = <int64_t>(warmup_ms * NS_PER_MS)
        self._interval_ns = max(<int64_t>(interval_ms * NS_PER_MS), 1000)
        self._histogram = <uint64_t *>calloc(BUCKETS, sizeof(uint64_t))
        if self._histogram == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self._histogram)
        free(self._intervals)

    cdef void record(self, int64_t now_ns, Packet *packet, int64_t queue_ns) noexcept nogil:
        cdef size_t index = now_ns // self._interval_ns
        while index >= self._interval_capacity:
            self._intervals = <Interval *>grown(
                self._intervals, &self._interval_capacity, sizeof(Interval)
            )
        self._interval_count = max(self._interval_count, index + 1)

        cdef Interval *interval = &self._intervals[index]
        if packet.dropped:
            interval.dropped += 1
        else:
            if interval.arrived == interval.dropped or queue_ns < interval.queue_min_ns:
                interval.queue_min_ns = queue_ns
            interval.queue_max_ns = max(interval.queue_max_ns, queue_ns)
            interval.queue_sum_ns += queue_ns
            interval.passed_bytes += packet.size_bytes
            interval.marked += packet.ce_marked
        interval.arrived += 1

        if now_ns >= self._warmup_ns:
            self.arrived += 1
            self.dropped += packet.dropped
            self.marked += packet.ce_marked
            if not packet.dropped:
                self._histogram[bucket_of(queue_ns)] += 1

    @property
    def drop_pct(self):
        return 100.0 * self.dropped / self.arrived if self.arrived else 0.0

    def queue_ms(self, double quantile):
        """The time in the queue that this part of the packets did not exceed."""
        cdef double wanted = max(quantile * (self.arrived - self.dropped), 1.0)
        cdef uint64_t seen = 0
        cdef size_t bucket
        for bucket in range(<size_t>BUCKETS):
            seen += self._histogram[bucket]
            if seen >= wanted:
                return middle_of_bucket_ns(bucket) / <double>NS_PER_MS
        return 0.0

    def series(self):
        """Every interval from time zero to the last packet, by the packets' arrival."""
        cdef Interval *interval
        cdef size_t index
        series = []
        for index in range(self._interval_count):
            interval = &self._intervals[index]
            series.append(
                QueueInterval(
                    index * self._interval_ns / 1e9,
                    interval.arrived,
                    interval.dropped,
                    interval.marked,
                    interval.passed_bytes,
                    interval.queue_sum_ns / 1e6 / max(interval.arrived - interval.dropped, 1),
                    interval.queue_min_ns / 1e6,
                    interval.queue_max_ns / 1e6,
                )
            )
        return series


@cython.final
cdef class Bottleneck:
    """The narrow point of a direction."""

    def __cinit__(self, spec, bint carries_data, QueueLog log):
        self.log = log
        self._ns_per_byte = 8000.0 / spec.rate_mbps
        self._second_ns_per_byte = 8000.0 / (spec.second_rate_mbps or spec.rate_mbps)
        self._period_ns = <int64_t>(spec.period_ms * NS_PER_MS)
        self._mark_above_ns = <int64_t>(spec.ecn_ms * NS_PER_MS) if spec.ecn_ms else INT64_MAX
        self._buffer_bytes = spec.buffer_bytes
        self._bucket_bytes = self._tokens_bytes = spec.police_kb * 1000
        if carries_data and spec.trace:
            self._trace_ms = array("q", read_trace(spec.trace))
            self._trace_length = len(self._trace_ms)
            self._opportunity_bytes = OPPORTUNITY_BYTES

    def __dealloc__(self):
        free(self._waiting)

    cdef int64_t enqueue(self, int64_t now_ns, Packet *packet) noexcept nogil:
        """Returns when the packet has left, after dropping or marking it as needed."""
        cdef int64_t served_ns = now_ns, left_ns = now_ns
        if self._bucket_bytes:
            packet.dropped = not self._police(now_ns, packet.size_bytes)
        elif not self._has_room(now_ns, packet.size_bytes):
            packet.dropped = True
        else:
            if self._trace_length:
                served_ns = left_ns = self._send_on_trace(now_ns, packet.size_bytes)
            else:
                served_ns = max(now_ns, self._free_at_ns)
                left_ns = served_ns + <int64_t>(
                    packet.size_bytes * self._ns_per_byte_at(served_ns) + 0.5
                )
            self._free_at_ns = left_ns
            self._wait(served_ns, packet.size_bytes)
            packet.ce_marked = packet.ecn_capable and served_ns - now_ns > self._mark_above_ns
        self.log.record(now_ns, packet, served_ns - now_ns)
        return left_ns

    cdef double _ns_per_byte_at(self, int64_t now_ns) noexcept nogil:
        if self._period_ns and (now_ns // self._period_ns) % 2:
            return self._second_ns_per_byte
        return self._ns_per_byte

    cdef bint _police(self, int64_t now_ns, uint32_t size_bytes) noexcept nogil:
        cdef double earned_bytes = (now_ns - self._filled_at_ns) / self._ns_per_byte_at(now_ns)
        self._tokens_bytes = min(self._tokens_bytes + earned_bytes, self._bucket_bytes)
        self._filled_at_ns = now_ns
        if self._tokens_bytes < size_bytes:
            return False
        self._tokens_bytes -= size_bytes
        return True

    cdef bint _has_room(self, int64_t now_ns, uint32_t size_bytes) noexcept nogil:
        while (
            self._waiting_first < self._waiting_end
            and self._waiting[self._waiting_first].until_ns <= now_ns
        ):
            self._backlog_bytes -= self._waiting[self._waiting_first].size_bytes
            self._waiting_first += 1
        # An idle link takes a packet however small its buffer is.
        return self._free_at_ns <= now_ns or self._backlog_bytes + size_bytes <= self._buffer_bytes

    cdef void _wait(self, int64_t until_ns, uint32_t size_bytes) noexcept nogil:
        cdef size_t count = self._waiting_end - self._waiting_first
        if self._waiting_end == self._waiting_capacity:
            if 2 * count >= self._waiting_capacity:
                self._waiting = <Waiting *>grown(
                    self._waiting, &self._waiting_capacity, sizeof(Waiting)
                )
            memmove(self._waiting, self._waiting + self._waiting_first, count * sizeof(Waiting))
            self._waiting_first, self._waiting_end = 0, count
        self._waiting[self._waiting_end] = Waiting(until_ns, size_bytes)
        self._waiting_end += 1
        self._backlog_bytes += size_bytes

    cdef int64_t _opportunity_ns(self) noexcept nogil:
        cdef int64_t laps = self._opportunity // self._trace_length
        cdef int64_t lap_ms = self._trace_ms[self._trace_length - 1]
        return (laps * lap_ms + self._trace_ms[self._opportunity % self._trace_length]) * NS_PER_MS

    cdef int64_t _send_on_trace(self, int64_t now_ns, uint32_t size_bytes) noexcept nogil:
        """Packets share an opportunity's bytes. Those that find no packet waiting are lost."""
        while self._opportunity_ns() < now_ns:
            self._opportunity += 1
            self._opportunity_bytes = OPPORTUNITY_BYTES
        while self._opportunity_bytes < size_bytes:
            self._opportunity += 1
            self._opportunity_bytes += OPPORTUNITY_BYTES
        self._opportunity_bytes -= size_bytes
        return self._opportunity_ns()


cdef uint64_t stream_seed(name):
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


cdef DelayLine new_delay_line(spec, bint carries_data, name) except *:
    cdef DelayLine line
    memset(&line, 0, sizeof(line))
    line.loss_ratio = spec.loss_pct / 100.0 if carries_data else 0
    line.delay_ns = spec.rtt_ms / 2.0 * NS_PER_MS
    line.later_delay_ns = (spec.later_rtt_ms or spec.rtt_ms) / 2.0 * NS_PER_MS
    line.later_from_ns = <int64_t>(spec.later_from_ms * NS_PER_MS)
    line.jitter_ns = spec.jitter_ms * NS_PER_MS
    line.hold_ns = <int64_t>(spec.hold_ms * NS_PER_MS)
    line.reorders = spec.reorder
    line.stall_ns = <int64_t>(spec.stall_ms * NS_PER_MS)
    line.mean_stall_gap_ns = (spec.stall_every_ms - spec.stall_ms) * NS_PER_MS
    line.loss_random = stream_seed(f"{name} loss")
    line.jitter_random = stream_seed(f"{name} jitter")
    line.stall_random = stream_seed(f"{name} stall")
    return line


cdef int64_t delayed_until_ns(DelayLine *line, int64_t now_ns) noexcept nogil:
    cdef double delay_ns = line.later_delay_ns if now_ns >= line.later_from_ns else line.delay_ns
    cdef uint64_t slot_random
    if line.jitter_ns and line.hold_ns:
        slot_random = line.jitter_random + now_ns // line.hold_ns
        slot_random = random_bits(&slot_random)
        delay_ns += line.jitter_ns * random_normal(&slot_random)
    elif line.jitter_ns:
        delay_ns += line.jitter_ns * random_normal(&line.jitter_random)
    cdef int64_t due_ns = now_ns + <int64_t>max(delay_ns, 0.0)
    if not line.reorders:
        due_ns = line.last_due_ns = max(due_ns, line.last_due_ns)
    return due_ns


cdef int64_t stalled_until_ns(DelayLine *line, int64_t now_ns) noexcept nogil:
    if not line.stall_ns:
        return now_ns
    while line.stall_end_ns <= now_ns:
        line.stall_end_ns += line.stall_ns + <int64_t>(
            line.mean_stall_gap_ns * random_exponential(&line.stall_random)
        )
    return line.stall_end_ns if now_ns >= line.stall_end_ns - line.stall_ns else now_ns


cdef inline bint is_before(Event *first, Event *second) noexcept nogil:
    if first.due_ns != second.due_ns:
        return first.due_ns < second.due_ns
    return first.order < second.order


cdef class Direction:
    """`spec` gives the bottleneck and lane 0. Each of `other_lanes` adds a delay line and loss."""

    def __cinit__(
        self, spec, seed, *, carries_data, other_lanes=(), warmup_ms=3000, interval_ms=100
    ):
        self._bottleneck = Bottleneck(spec, carries_data, QueueLog(warmup_ms, interval_ms))
        self._delay_first = spec.delay_first
        self._outage_from_ns = <int64_t>(spec.outage_from_ms * NS_PER_MS)
        self._outage_until_ns = self._outage_from_ns + <int64_t>(spec.outage_ms * NS_PER_MS)
        lanes = (spec, *other_lanes)
        self._line_count = len(lanes)
        self._lines = <DelayLine *>calloc(self._line_count, sizeof(DelayLine))
        if self._lines == NULL:
            raise MemoryError
        for index, lane in enumerate(lanes):
            name = f"{seed} {index} {bool(carries_data)}"
            self._lines[index] = new_delay_line(lane, carries_data, name)

    def __dealloc__(self):
        free(self._lines)
        free(self._events)

    @property
    def log(self):
        return self._bottleneck.log

    cdef void send(self, int64_t now_ns, Packet packet) noexcept nogil:
        if packet.lane >= self._line_count:
            packet.lane = 0
        cdef DelayLine *line = &self._lines[packet.lane]
        packet.ce_marked = False
        packet.dropped = self._outage_from_ns <= now_ns < self._outage_until_ns or (
            line.loss_ratio > 0 and random_uniform(&line.loss_random) <= line.loss_ratio
        )
        if not packet.dropped and not self._delay_first:
            now_ns = self._bottleneck.enqueue(now_ns, &packet)
        if packet.dropped:
            self._schedule(now_ns, DONE, packet)
        elif self._delay_first:
            self._schedule(delayed_until_ns(line, now_ns), ENTERING_BOTTLENECK, packet)
        else:
            self._schedule(delayed_until_ns(line, now_ns), LEAVING_DELAY_LINE, packet)

    cdef int64_t next_event_ns(self) noexcept nogil:
        return self._events[0].due_ns if self._event_count else INT64_MAX

    cdef bint receive(self, int64_t now_ns, Packet *packet) noexcept nogil:
        cdef Event event
        cdef int64_t free_ns
        while self._event_count and self._events[0].due_ns <= now_ns:
            event = self._pop()
            free_ns = event.due_ns
            if event.stage != DONE:
                free_ns = stalled_until_ns(&self._lines[event.packet.lane], event.due_ns)
            if free_ns > event.due_ns:
                # Held packets leave first, in the order in which they came due.
                self._order += 1
                self._push(Event(free_ns, INT64_MIN + self._order, event.stage, event.packet))
            elif event.stage == ENTERING_BOTTLENECK:
                free_ns = self._bottleneck.enqueue(event.due_ns, &event.packet)
                self._schedule(free_ns, DONE, event.packet)
            else:
                packet[0] = event.packet
                return True
        return False

    def transmit(self, packets):
        """Sends (time_ns, size_bytes, lane) in order of time, and runs until the link is empty.

        Returns (index, time_ns, ce_marked) of each packet that is delivered, in that order.
        """
        cdef Packet packet
        cdef int64_t now_ns
        delivered = []
        for index, (sent_ns, size_bytes, lane) in enumerate([*packets, (INT64_MAX, 0, 0)]):
            while self._event_count and self.next_event_ns() <= sent_ns:
                now_ns = self.next_event_ns()
                if self.receive(now_ns, &packet) and not packet.dropped:
                    delivered.append((packet.tag, now_ns, packet.ce_marked))
            if size_bytes:
                self.send(sent_ns, Packet(index, size_bytes, lane, True, False, False))
        return delivered

    cdef void _schedule(self, int64_t due_ns, Stage stage, Packet packet) noexcept nogil:
        self._order += 1
        self._push(Event(due_ns, self._order, stage, packet))

    cdef void _push(self, Event event) noexcept nogil:
        if self._event_count == self._event_capacity:
            self._events = <Event *>grown(self._events, &self._event_capacity, sizeof(Event))
        cdef size_t hole = self._event_count
        self._event_count += 1
        while hole and is_before(&event, &self._events[(hole - 1) // 2]):
            self._events[hole] = self._events[(hole - 1) // 2]
            hole = (hole - 1) // 2
        self._events[hole] = event

    cdef Event _pop(self) noexcept nogil:
        cdef Event *events = self._events
        cdef Event first = events[0]
        cdef size_t hole = 0, child = 1
        self._event_count -= 1
        cdef Event last = events[self._event_count]
        while child < self._event_count:
            if child + 1 < self._event_count and is_before(&events[child + 1], &events[child]):
                child += 1
            if not is_before(&events[child], &last):
                break
            events[hole] = events[child]
            hole, child = child, 2 * child + 1
        events[hole] = last
        return first
