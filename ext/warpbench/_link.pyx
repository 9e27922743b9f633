"""One direction of a degraded link, with no I/O and no clock of its own.

    random loss -> bottleneck -> delay line -> a far bottleneck, if the lane has one

All packets share the bottleneck. The rest belongs to a lane, so that peers can differ. One heap
holds every packet until it is due.
"""

from array import array

from cpython.object cimport PyObject
from libc.math cimport sqrt
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memmove, memset

from warpbench._arrays cimport grown
from warpbench._bottleneck cimport Bottleneck
from warpbench._packet cimport NS_PER_MS, Packet
from warpbench._queue_log cimport QueueLog
from warpbench._random cimport (
    random_branch, random_exponential, random_normal, random_uniform, stream_seed,
)
from warpbench._schedule cimport Episodes, Handovers, handover_factor, in_episode

from warpbench.linkspec import read_delays

cdef double LONGEST_TAIL = 50  # times its scale
cdef int64_t RECORDED_STEP_NS = 10 * NS_PER_MS


cdef Lane new_lane(spec, seed, index, bint carries_data) except *:
    cdef Lane lane
    memset(&lane, 0, sizeof(lane))
    loss = (spec.loss_pct if carries_data else spec.return_loss_pct) / 100
    lane.loss_after_success = lane.loss_after_loss = loss
    if carries_data and spec.burst_packets:
        # Gilbert's two states, with the share of losses and the mean run that were asked for.
        lane.loss_after_success = loss / (1 - loss) / spec.burst_packets
        lane.loss_after_loss = 1 - 1 / spec.burst_packets
    lane.delay_ns = spec.rtt_ms / 2.0 * NS_PER_MS
    lane.later_delay_ns = (spec.later_rtt_ms or spec.rtt_ms) / 2.0 * NS_PER_MS
    lane.later_from_ns = <int64_t>(spec.later_from_ms * NS_PER_MS)
    lane.jitter_ns = spec.jitter_ms * NS_PER_MS
    lane.tail_ns = spec.tail_ms * NS_PER_MS
    lane.late_chance = spec.late_pct / 100 if carries_data else 0
    lane.late_ns = spec.late_ms * NS_PER_MS
    lane.routes, lane.spread_ns = spec.routes, spec.spread_ms * NS_PER_MS
    lane.hold_ns = <int64_t>(spec.hold_ms * NS_PER_MS)
    lane.reorders = spec.reorder
    name = f"{seed} {index} {bool(carries_data)}"
    lane.loss_random = stream_seed(f"{name} loss")
    lane.jitter_random = stream_seed(f"{name} jitter")
    lane.tail_random = stream_seed(f"{name} tail")
    lane.late_random = stream_seed(f"{name} late")
    # Slots and stalls come from the medium, so lanes that have them have them together.
    name = f"{seed} 0 {bool(carries_data)}"
    lane.slot_ns = <int64_t>(spec.slot_ms * NS_PER_MS)
    lane.slot_phase_ns = stream_seed(f"{name} slot") % <uint64_t>max(lane.slot_ns, 1)
    lane.stalls = Episodes(
        int(spec.stall_ms * NS_PER_MS),
        (spec.stall_every_ms - spec.stall_ms) * NS_PER_MS,
        stream_seed(f"{name} stall"),
        0,
    )
    return lane


cdef bint loses(Lane *lane) noexcept nogil:
    cdef double chance = lane.loss_after_loss if lane.lost_last else lane.loss_after_success
    lane.lost_last = chance > 0 and random_uniform(&lane.loss_random) <= chance
    return lane.lost_last


cdef int64_t delayed_until_ns(Lane *lane, Handovers *handovers, int64_t now_ns) noexcept nogil:
    cdef double delay_ns = lane.later_delay_ns if now_ns >= lane.later_from_ns else lane.delay_ns
    cdef uint64_t held_random
    cdef int route
    if lane.recorded_count:
        delay_ns = NS_PER_MS * lane.recorded_ms[
            (lane.recorded_first + now_ns // RECORDED_STEP_NS) % lane.recorded_count
        ]
    delay_ns *= handover_factor(handovers, now_ns, 0.75, 1.5)
    if lane.jitter_ns and lane.hold_ns:
        held_random = random_branch(lane.jitter_random, now_ns // lane.hold_ns)
        delay_ns += lane.jitter_ns * random_normal(&held_random)
    elif lane.jitter_ns:
        delay_ns += lane.jitter_ns * random_normal(&lane.jitter_random)
    if lane.spread_ns:
        route = min(<int>(random_uniform(&lane.jitter_random) * lane.routes), lane.routes - 1)
        delay_ns += lane.spread_ns * route / (lane.routes - 1)
    if lane.tail_ns:
        now_ns += <int64_t>(
            lane.tail_ns * min(1 / sqrt(random_uniform(&lane.tail_random)), LONGEST_TAIL)
        )
        if lane.reorders:  # the jitter alone may reorder
            now_ns = lane.last_due_ns = max(now_ns, lane.last_due_ns)
    cdef int64_t due_ns = now_ns + <int64_t>max(delay_ns, 0.0)
    if not lane.reorders:
        due_ns = lane.last_due_ns = max(due_ns, lane.last_due_ns)
    if lane.late_chance and random_uniform(&lane.late_random) <= lane.late_chance:
        due_ns += <int64_t>(lane.late_ns * random_exponential(&lane.late_random))
    if lane.slot_ns:
        due_ns += lane.slot_ns - 1 - (due_ns + lane.slot_phase_ns) % lane.slot_ns
    return due_ns


cdef inline bint is_before(Event *first, Event *second) noexcept nogil:
    if first.due_ns != second.due_ns:
        return first.due_ns < second.due_ns
    return first.order < second.order


cdef class Direction:
    """`spec` gives the bottleneck and lane 0. Each of `other_lanes` adds a delay line and loss.

    `far_links` gives some lanes, by number, a bottleneck of their own for the data to cross last.
    """

    def __cinit__(
        self, spec, seed, *, carries_data, other_lanes=(), far_links=None, warmup_ms=3000,
        interval_ms=100,
    ):
        self._bottleneck = Bottleneck(spec, seed, carries_data, QueueLog(warmup_ms, interval_ms))
        self._delay_first, self._drops_head = spec.delay_first, spec.drops_head
        self._outage_from_ns = <int64_t>(spec.outage_from_ms * NS_PER_MS)
        self._outage_until_ns = self._outage_from_ns + <int64_t>(spec.outage_ms * NS_PER_MS)
        self._handovers = Handovers(int(spec.handover_ms * NS_PER_MS), stream_seed(f"{seed} RTTs"))
        self._handover_gap_ns = <int64_t>(spec.handover_gap_ms * NS_PER_MS)
        lanes = (spec, *other_lanes)
        self._lane_count = len(lanes)
        self._lanes = <Lane *>calloc(self._lane_count, sizeof(Lane))
        if self._lanes == NULL:
            raise MemoryError
        self._far_bottlenecks, self._recordings = [], []
        for index, lane in enumerate(lanes):
            self._lanes[index] = new_lane(lane, seed, index, carries_data)
            if lane.delays:
                delays_ms = array("q", read_delays(lane.delays))
                self._recordings.append(delays_ms.tobytes())
                self._lanes[index].recorded_ms = <const int64_t *><const char *>self._recordings[-1]
                self._lanes[index].recorded_count = len(delays_ms)
                self._lanes[index].recorded_first = int(lane.trace_phase * len(delays_ms))
            if carries_data and far_links and index in far_links:
                log = QueueLog(warmup_ms, interval_ms)
                far = Bottleneck(far_links[index], f"{seed} far {index}", True, log)
                self._far_bottlenecks.append(far)
                self._lanes[index].far_bottleneck = <PyObject *>far

    def __dealloc__(self):
        free(self._lanes)
        free(self._events)
        free(self._queue)

    @property
    def log(self):
        return self._bottleneck.log

    @property
    def far_logs(self):
        return [bottleneck.log for bottleneck in self._far_bottlenecks]

    cdef void send(self, int64_t now_ns, Packet packet) noexcept nogil:
        if packet.lane >= self._lane_count:
            packet.lane = 0
        cdef Lane *lane = &self._lanes[packet.lane]
        packet.ce_marked = False
        packet.dropped = self._is_dark(now_ns) or loses(lane)
        if not packet.dropped and self._drops_head:
            self._join_queue(now_ns, packet)
            return
        if not packet.dropped and not self._delay_first:
            now_ns = self._bottleneck.enqueue(now_ns, &packet)
        if packet.dropped:
            self._schedule(now_ns, DONE, packet)
        else:
            self._schedule(
                delayed_until_ns(lane, &self._handovers, now_ns),
                ENTERING_BOTTLENECK if self._delay_first else LEAVING_DELAY_LINE,
                packet,
            )

    cdef void _join_queue(self, int64_t now_ns, Packet packet) noexcept nogil:
        """A packet that finds no room takes the last turn, and the head of the queue is dropped."""
        cdef size_t count = self._queue_end - self._queue_first
        if self._queue_end == self._queue_capacity:
            if 2 * count >= self._queue_capacity:
                self._queue = <Packet *>grown(self._queue, &self._queue_capacity, sizeof(Packet))
            memmove(self._queue, self._queue + self._queue_first, count * sizeof(Packet))
            self._queue_first, self._queue_end = 0, count
        self._queue[self._queue_end] = packet
        self._queue_end += 1
        cdef int64_t left_ns = self._bottleneck.enqueue(now_ns, &packet)
        if not packet.dropped:
            self._schedule(left_ns, TAKING_HEAD, packet)
            return
        packet = self._queue[self._queue_first]
        self._queue_first += 1
        packet.dropped = True
        self._schedule(now_ns, DONE, packet)

    cdef bint _is_dark(self, int64_t now_ns) noexcept nogil:
        if self._handover_gap_ns and now_ns >= self._handovers.every_ns:
            if now_ns % self._handovers.every_ns < self._handover_gap_ns:
                return True
        return self._outage_from_ns <= now_ns < self._outage_until_ns

    cdef int64_t next_event_ns(self) noexcept nogil:
        return self._events[0].due_ns if self._event_count else INT64_MAX

    cdef bint receive(self, int64_t now_ns, Packet *packet) noexcept nogil:
        cdef Event event
        cdef Lane *lane
        cdef int64_t left_ns
        while self._event_count and self._events[0].due_ns <= now_ns:
            event = self._pop()
            if event.stage == TAKING_HEAD:
                event.packet = self._queue[self._queue_first]
                self._queue_first += 1
            lane = &self._lanes[event.packet.lane]
            if event.stage == TAKING_HEAD:
                left_ns = delayed_until_ns(lane, &self._handovers, event.due_ns)
                self._schedule(left_ns, LEAVING_DELAY_LINE, event.packet)
            elif event.stage <= LEAVING_DELAY_LINE and in_episode(&lane.stalls, event.due_ns):
                # Held packets leave first, in the order in which they came due.
                self._order += 1
                self._push(
                    Event(lane.stalls.end_ns, INT64_MIN + self._order, event.stage, event.packet)
                )
            elif event.stage == ENTERING_BOTTLENECK:
                left_ns = self._bottleneck.enqueue(event.due_ns, &event.packet)
                self._schedule(
                    left_ns, DONE if event.packet.dropped else LEAVING_BOTTLENECK, event.packet
                )
            elif event.stage != DONE and lane.far_bottleneck:
                left_ns = (<Bottleneck>lane.far_bottleneck).enqueue(event.due_ns, &event.packet)
                self._schedule(left_ns, DONE, event.packet)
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
