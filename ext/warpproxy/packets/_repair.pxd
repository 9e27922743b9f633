from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from warpproxy.packets._stage cimport Output, Ticket
from warpproxy.packets.delay cimport Delay
from warpproxy.packets.frames cimport WINDOW_FRAMES, Body
from warpproxy.packets.lateness cimport Lateness
from warpproxy.packets.losses cimport Losses


cdef enum State:
    MISSING
    ASKED_FOR
    GIVEN_UP
    ARRIVED


cdef struct Slot:
    State state
    # When this frame or a later one first came, and when this one came or was given up.
    int64_t known_ns
    int64_t settled_ns
    bint met_queue
    bint is_congestion
    bint was_resent
    Ticket ticket
    Body body


cdef struct Question:
    uint32_t number
    int64_t again_ns


cdef struct RepairCounts:
    uint64_t reordered
    uint64_t repaired
    uint64_t congestion_losses
    uint64_t gaps_given_up
    uint64_t held_bytes


cdef class Repair:
    cdef Output _output
    cdef int64_t _max_hold_ns, _max_repair_ns, _last_known_ns, _last_out_ns, _due_ns
    cdef uint8_t _version
    # _next <= _judged <= _highest: what has gone on, what has been looked at, and what is known of.
    cdef uint32_t _next, _judged, _highest
    cdef uint32_t _questions_first, _questions_end, _frames_until_clean
    cdef Slot _slots[WINDOW_FRAMES]
    cdef Question _questions[WINDOW_FRAMES]
    cdef Losses _losses
    cdef int64_t rtt_ns
    cdef Delay delay
    cdef Lateness lateness
    cdef RepairCounts counts

    cdef void restart(self, int64_t now_ns, uint32_t number) noexcept nogil
    # The partner has sent every frame before `number`.
    cdef void learn_of(self, int64_t now_ns, uint32_t number) noexcept nogil
    # Takes the ticket.
    cdef void on_data(
        self, int64_t now_ns, Ticket ticket, const uint8_t *frame, uint32_t body_bytes,
        uint8_t traffic_class,
    ) noexcept nogil
    # Writes up to `most` numbers to ask for, and returns how many.
    cdef uint32_t judge(self, int64_t now_ns, uint8_t *numbers, uint32_t most) noexcept nogil
    # After judge(). Returns when there will be more to do for either.
    cdef int64_t release(self, int64_t now_ns) noexcept nogil
    cdef void release_all(self) noexcept nogil
    cdef bint is_needed(self) noexcept nogil

    cdef bint _ask(self, int64_t now_ns, uint32_t number) noexcept nogil
    cdef void _release_next(self) noexcept nogil
    cdef void _deliver(self, uint32_t number, Ticket ticket) noexcept nogil
