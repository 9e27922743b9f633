"""The memory that is shared with the eBPF program: the board, and the ring buffer of reports."""

cimport cython
from libc.stdint cimport int32_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from warpproxy.congestion.report import Introduction, Report


cdef extern from *:
    """
    #define load_acquire(at) __atomic_load_n(at, __ATOMIC_ACQUIRE)
    #define store_release(at, value) __atomic_store_n(at, value, __ATOMIC_RELEASE)
    """
    uint64_t load_position "load_acquire"(const uint64_t *at)
    uint32_t load_header "load_acquire"(const uint32_t *at)
    void store_position "store_release"(uint64_t *at, uint64_t value)
    void store_id "store_release"(uint32_t *at, uint32_t value)

BOARD_BYTES = sizeof(warp_board)
EXEMPT = WARP_EXEMPT

cdef uint32_t BEING_WRITTEN = 1U << 31
cdef uint32_t DISCARDED = 1U << 30
cdef uint64_t HEADER_BYTES = 8
cdef Py_ssize_t FIELDS = len(Report._fields)
# Times and rates are held to what the kernel's products of them can take.
cdef double MOST_S = 60
cdef double MOST_RATE = 1e11


cdef object decode(const warp_report *report):
    """The time has 64 bits, the peer 128 and every later field 32."""
    cdef const char *raw = <const char *>report
    cdef const uint32_t *counts = <const uint32_t *>(raw + 24)
    cdef list fields = [(<const uint64_t *>raw)[0], int.from_bytes(raw[8:24], "big")]
    cdef Py_ssize_t index
    for index in range(FIELDS - 2):
        fields.append(counts[index])
    return tuple.__new__(Report, fields)


cdef object decode_introduction(const warp_introduction *record):
    return Introduction(
        record.time_us,
        record.flow_id,
        int.from_bytes((<const char *>record.peer)[:16], "big"),
        int.from_bytes((<const char *>record.local)[:16], "big"),
        record.peer_port,
        record.local_port,
        record.is_near != 0,
    )


cdef inline int32_t to_us(double seconds) noexcept:
    return <int32_t>(min(max(seconds, -MOST_S), MOST_S) * 1e6)


@cython.final
cdef class Board:
    def __init__(self, memory):
        if len(memory) < BOARD_BYTES:
            raise ValueError(f"the board needs {BOARD_BYTES} bytes")
        self._memory = memory
        self.shared = <warp_board *>&self._memory[0]

    def direct(
        self, uint32_t bottleneck_id, bint is_local, double rate, double flow_rate,
        double flight_s, uint32_t hungry_flows, double report_every_s, double least_patience_s,
    ):
        cdef warp_directive *directive = &self.shared.directives[bottleneck_id % WARP_SLOTS]
        directive.rate = <uint64_t>min(rate, MOST_RATE)
        directive.flow_rate = <uint64_t>min(flow_rate, MOST_RATE)
        directive.flight_us = to_us(flight_s)
        directive.hungry_flows = hungry_flows
        directive.report_every_us = to_us(report_every_s)
        directive.least_patience_us = to_us(least_patience_s)
        directive.mode = WARP_LOCAL if is_local else WARP_DIRECTED if flow_rate else WARP_UNDIRECTED

    def route(
        self, uint32_t path_id, peer, uint32_t bottleneck_id, double flow_cap, bint is_limited,
        double extra_flight_s,
    ):
        cdef warp_path *path = &self.shared.paths[path_id % WARP_SLOTS]
        cdef bytes address
        path.bottleneck_id = bottleneck_id
        path.flow_cap = <uint64_t>max(min(flow_cap, MOST_RATE), 1)
        path.is_limited = is_limited
        path.extra_flight_us = to_us(extra_flight_s)
        if path.id != path_id:
            address = peer.to_bytes(sizeof(path.peer), "big")
            memcpy(path.peer, <const char *>address, sizeof(path.peer))
            store_id(&path.id, path_id)
        self.shared.path_of_peer[warp_peer_slot(path.peer)] = path_id

    def forget(self, uint32_t path_id):
        self.shared.paths[path_id % WARP_SLOTS].id = 0

    def bind(self, uint32_t flow_id, uint32_t path_id):
        cdef warp_binding *binding = &self.shared.bindings[flow_id % WARP_BINDING_SLOTS]
        # In this order, so that the slot's last owner never reads the new path as its own.
        binding.flow_id = 0
        store_id(&binding.path_id, path_id)
        store_id(&binding.flow_id, flow_id)

    def set_divided(self, bint is_divided):
        """Whether flows are to ask for a portion. Either way, those that there were are void."""
        if self.shared.is_divided:
            memset(self.shared.portions, 0, WARP_SLOTS * sizeof(warp_portion))
            memset(self.shared.assignments, 0, WARP_BINDING_SLOTS * sizeof(warp_assignment))
        self.shared.is_divided = is_divided

    def apportion(
        self, uint32_t portion_id, uint32_t bottleneck_id, double flow_part, double flow_cap
    ):
        cdef warp_portion *portion = &self.shared.portions[portion_id % WARP_SLOTS]
        portion.bottleneck_id = bottleneck_id
        portion.flow_part = <uint32_t>(min(flow_part, 1) * (1 << WARP_PART_BITS))
        portion.flow_cap = <uint64_t>max(flow_cap, 1) if flow_cap < MOST_RATE else 0
        store_id(&portion.id, portion_id)

    def withdraw(self, uint32_t portion_id):
        self.shared.portions[portion_id % WARP_SLOTS].id = 0

    def assign(self, uint32_t flow_id, uint32_t portion_id):
        """With portion 0 the flow introduces itself again."""
        cdef warp_assignment *letter = &self.shared.assignments[flow_id % WARP_BINDING_SLOTS]
        letter.flow_id = 0
        store_id(&letter.portion_id, portion_id)
        store_id(&letter.flow_id, flow_id)

    def limit_unknown_paths(self, double rate):
        self.shared.unknown_path_rate = <uint64_t>max(rate, 1) if rate < MOST_RATE else 0

    def mark_read(self):
        self.shared.unread_since_us = 0

    def ask_for_wakeups(self, bint wanted):
        """A wake-up costs the ACK path an interrupt, so it is for a reader that would sleep."""
        self.shared.reader_sleeps = wanted


@cython.final
cdef class RingReader:
    """Reads the ring as the kernel's BPF ring buffer documentation lays it out."""

    cdef unsigned char[::1] _consumer_page
    cdef const unsigned char[::1] _producer_pages

    def __init__(self, consumer_page, producer_pages):
        """`producer_pages` holds one page and then the data twice over, so no record wraps."""
        self._consumer_page = consumer_page
        self._producer_pages = producer_pages

    def read(self, Py_ssize_t most):
        """Introductions and reports, of which there are at most `most`."""
        cdef uint64_t page_bytes = self._consumer_page.shape[0]
        cdef uint64_t mask = (self._producer_pages.shape[0] - page_bytes) // 2 - 1
        cdef uint64_t *consumed = <uint64_t *>&self._consumer_page[0]
        cdef uint64_t position = consumed[0]
        cdef const unsigned char *record
        cdef uint32_t header
        cdef list introductions = [], reports = []
        cdef uint64_t end = load_position(<const uint64_t *>&self._producer_pages[0])
        while position < end and len(reports) < most:
            record = &self._producer_pages[page_bytes + (position & mask)]
            header = load_header(<const uint32_t *>record)
            if header & BEING_WRITTEN:
                break
            if header == sizeof(warp_introduction):
                introductions.append(
                    decode_introduction(<const warp_introduction *>(record + HEADER_BYTES))
                )
            elif not header & DISCARDED:
                reports.append(decode(<const warp_report *>(record + HEADER_BYTES)))
            position += (HEADER_BYTES + (header & ~DISCARDED) + 7) // 8 * 8
            store_position(consumed, position)
        return introductions, reports
