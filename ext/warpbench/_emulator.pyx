# cython: boundscheck=False, wraparound=False
"""Carries real packets between two devices through the link model, in real time, without the GIL.

Nothing here decides a packet's fate. This loop only reads, waits, writes, and measures how late
it was, since a late emulator adds jitter that nobody asked for.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec
from posix.unistd cimport read, write

from warpbench._link cimport Direction
from warpbench._linux cimport POLLIN, PR_SET_TIMERSLACK, pollfd, ppoll, prctl
from warpbench._packet cimport Packet

cdef enum:
    NS_PER_S = 1000000000
    MAX_BOTTLENECKS = 64
    MAX_FRAME_BYTES = 65600
    READ_BATCH = 64  # so that a flood on one side cannot hold up what is due on the other
    IDLE_NS = 20000000  # how soon an idle loop notices stop()
    TCP = 6
    ECN_BITS = 3


cdef struct Route:
    uint8_t bottleneck
    uint16_t lane


cdef inline timespec as_timespec(int64_t duration_ns) noexcept nogil:
    cdef timespec duration
    duration.tv_sec = duration_ns // NS_PER_S
    duration.tv_nsec = duration_ns % NS_PER_S
    return duration


cdef inline bint is_ipv4(const uint8_t *ip) noexcept nogil:
    return ip[0] >> 4 == 4


cdef inline bint is_ecn_capable(const uint8_t *ip) noexcept nogil:
    return (ip[1] if is_ipv4(ip) else ip[1] >> 4) & ECN_BITS != 0


cdef void mark_congestion(uint8_t *ip) noexcept nogil:
    if not is_ipv4(ip):
        ip[1] |= ECN_BITS << 4
        return
    # The incremental checksum update of RFC 1624.
    cdef uint32_t total = (0xFFFF - (ip[10] << 8 | ip[11])) + (ip[1] | ECN_BITS) - ip[1]
    total = 0xFFFF - ((total & 0xFFFF) + (total >> 16))
    ip[1] |= ECN_BITS
    ip[10], ip[11] = total >> 8, total & 0xFF


cdef uint32_t far_port(const uint8_t *ip, uint32_t size_bytes, bint outbound) noexcept nogil:
    """The TCP port at the far end, or 0."""
    cdef uint32_t offset = (ip[0] & 15) * 4 if is_ipv4(ip) else 40
    if (ip[9] if is_ipv4(ip) else ip[6]) != TCP or size_bytes < offset + 4:
        return 0
    offset += 2 if outbound else 0
    return ip[offset] << 8 | ip[offset + 1]


@cython.final
cdef class Emulator:
    """Side 0 is the near end, which sends the data. `routes` maps a port to (bottleneck, lane)."""

    cdef int _descriptors[2]
    cdef PyObject *_directions[2][MAX_BOTTLENECKS]
    cdef object _owned_directions
    cdef int _bottlenecks
    cdef Route _routes[65536]
    cdef uint8_t _frame[MAX_FRAME_BYTES]
    cdef int64_t _header_bytes, _tick_ns, _tolerance_ns, _epoch_ns
    cdef bint _stopping
    cdef readonly uint64_t delivered, delivered_late, failed
    cdef readonly int64_t total_late_ns, max_late_ns

    def __cinit__(self, descriptors, bottlenecks, routes, *, header_bytes, tick_ns, tolerance_ns):
        if not 1 <= len(bottlenecks) <= MAX_BOTTLENECKS:
            raise ValueError(f"an emulator has 1 to {MAX_BOTTLENECKS} bottlenecks")
        self._owned_directions = [tuple(pair) for pair in bottlenecks]
        self._bottlenecks = len(bottlenecks)
        cdef Direction direction
        for side in range(2):
            self._descriptors[side] = descriptors[side]
            for index, pair in enumerate(self._owned_directions):
                direction = pair[side]
                self._directions[side][index] = <PyObject *>direction
        for port, (bottleneck, lane) in routes.items():
            if not (0 < port < 65536 and 0 <= bottleneck < self._bottlenecks):
                raise ValueError(f"no route from port {port} to bottleneck {bottleneck}")
            self._routes[port] = Route(bottleneck, lane)
        self._header_bytes = header_bytes
        self._tick_ns = tick_ns
        self._tolerance_ns = tolerance_ns

    def run(self, int64_t epoch_ns):
        """Until stop(). The link's time zero is `epoch_ns` on the monotonic clock."""
        self._epoch_ns = epoch_ns
        with nogil:
            prctl(PR_SET_TIMERSLACK, 1)
            self._loop()
            self._discard()

    def stop(self):
        self._stopping = True

    cdef int64_t _now_ns(self) noexcept nogil:
        cdef timespec now
        clock_gettime(CLOCK_MONOTONIC, &now)
        return now.tv_sec * <int64_t>NS_PER_S + now.tv_nsec - self._epoch_ns

    cdef void _loop(self) noexcept nogil:
        cdef pollfd devices[2]
        cdef timespec timeout
        cdef int64_t woke_ns, wait_ns
        cdef int side, moved
        for side in range(2):
            devices[side] = pollfd(self._descriptors[side], POLLIN, 0)
        while not self._stopping:
            woke_ns = self._now_ns()
            # Reading comes last, to take at once what a delivery made the kernel send.
            moved = self._deliver(0) + self._deliver(1)
            moved += self._admit(0) + self._admit(1)
            if moved:
                # Waking for every packet costs several times more than moving it.
                wait_ns = woke_ns + self._tick_ns - self._now_ns()
                if wait_ns > 0:
                    timeout = as_timespec(wait_ns)
                    nanosleep(&timeout, NULL)
            else:
                wait_ns = min(self._next_event_ns() - self._now_ns(), <int64_t>IDLE_NS)
                if wait_ns > 0:
                    timeout = as_timespec(wait_ns)
                    ppoll(devices, 2, &timeout, NULL)

    cdef int64_t _next_event_ns(self) noexcept nogil:
        cdef int64_t next_ns = INT64_MAX
        cdef int side, index
        for side in range(2):
            for index in range(self._bottlenecks):
                next_ns = min(next_ns, (<Direction>self._directions[side][index]).next_event_ns())
        return next_ns

    cdef int _admit(self, int side) noexcept nogil:
        cdef const uint8_t *ip = self._frame + self._header_bytes
        cdef Packet packet
        cdef Route route
        cdef ssize_t frame_bytes
        cdef void *copy
        cdef int count
        for count in range(READ_BATCH):
            frame_bytes = read(self._descriptors[side], self._frame, MAX_FRAME_BYTES)
            if frame_bytes < self._header_bytes + 20:
                return count
            copy = malloc(frame_bytes)
            if copy == NULL:
                self.failed += 1
                continue
            packet.tag = <uintptr_t>memcpy(copy, self._frame, frame_bytes)
            packet.size_bytes = frame_bytes - self._header_bytes
            packet.ecn_capable = is_ecn_capable(ip)
            route = self._routes[far_port(ip, packet.size_bytes, side == 0)]
            packet.lane = route.lane
            (<Direction>self._directions[side][route.bottleneck]).send(self._now_ns(), packet)
        return READ_BATCH

    cdef int _deliver(self, int side) noexcept nogil:
        cdef int64_t now_ns = self._now_ns(), due_ns
        cdef PyObject *direction
        cdef Packet packet
        cdef int index, count = 0
        for index in range(self._bottlenecks):
            direction = self._directions[side][index]
            due_ns = (<Direction>direction).next_event_ns()
            while due_ns <= now_ns:
                if (<Direction>direction).receive(due_ns, &packet):
                    if not packet.dropped:
                        self._write(1 - side, &packet, now_ns - due_ns)
                        count += 1
                    free(<void *><uintptr_t>packet.tag)
                due_ns = (<Direction>direction).next_event_ns()
        return count

    cdef void _write(self, int side, Packet *packet, int64_t late_ns) noexcept nogil:
        cdef uint8_t *frame = <uint8_t *><uintptr_t>packet.tag
        if packet.ce_marked:
            mark_congestion(frame + self._header_bytes)
        if write(self._descriptors[side], frame, self._header_bytes + packet.size_bytes) < 0:
            self.failed += 1
        self.delivered += 1
        self.delivered_late += late_ns > self._tolerance_ns
        self.total_late_ns += late_ns
        self.max_late_ns = max(self.max_late_ns, late_ns)

    cdef void _discard(self) noexcept nogil:
        cdef Packet packet
        cdef int side, index
        for side in range(2):
            for index in range(self._bottlenecks):
                while (<Direction>self._directions[side][index]).receive(INT64_MAX, &packet):
                    free(<void *><uintptr_t>packet.tag)
