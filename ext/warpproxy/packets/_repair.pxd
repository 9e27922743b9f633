from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from warpproxy.packets._channel cimport Channel, Session
from warpproxy.packets._stage cimport Output, Ticket
from warpproxy.packets._table cimport Entry, Key, Table
from warpproxy.packets.datagram cimport Datagram, Look
from warpproxy.packets.delay cimport Delay
from warpproxy.packets.messages cimport ENTRY_BYTES, RECORD_BYTES
from warpproxy.packets.ring cimport Ring


cdef enum:
    # Payloads that differ, and arrive as told, show that a flow is the one that we take it for.
    PROVING_MATCHES = 3
    RECENT_DIGESTS = 16


cdef enum GapState:
    # Its digest was lost or overtaken.
    UNTOLD
    MISSING
    ASKED_FOR
    # Not to be repaired, but it may only be late.
    AWAITED
    # Its repair is here.
    MENDED
    ARRIVED
    # Nothing waits for it. It stays for a while, to explain a late packet.
    CLOSED


# A packet that was sent, and that we have not yet seen.
cdef struct Gap:
    GapState state
    uint32_t number
    uint32_t digest
    uint32_t sent_us
    uint16_t size_bytes
    uint8_t pieces
    # Other packets of the flow have the same payload.
    uint8_t is_common
    uint8_t met_queue
    uint8_t is_congestion
    uint8_t is_counted
    int64_t told_ns
    # When a later packet first came.
    int64_t overdue_ns
    # When it came, or its repair.
    int64_t arrived_ns
    int64_t first_asked_ns
    int64_t ask_again_ns
    # Of the repair, and of the message that completed it.
    uint8_t *payload
    Ticket ticket


# A packet that has come, and that no digest explains yet.
cdef struct Seen:
    uint64_t hash
    int64_t at_ns
    Ticket ticket
    uint16_t size_bytes
    uint8_t is_held
    # Its digest may never come, and that is no sign of a path that alters payloads.
    uint8_t is_excused
    # It has the payload of a recent repair. Unless a digest tells of another, it is the original.
    uint8_t is_twin
    # Its flow was silent for long enough to have lost a packet.
    uint8_t follows_silence


# A packet that was repaired, and whose original may yet come.
cdef struct Mended:
    Entry entry
    int64_t overdue_ns


# A packet that waits in the kernel for its turn.
cdef struct Held:
    uint32_t number
    Ticket ticket
    uint16_t size_bytes
    int64_t since_ns
    # The payload of a repair, or NULL.
    uint8_t *repair


cdef struct Inflow:
    # Its key's label is the session's id and the flow's.
    Entry entry
    Session *session
    int64_t told_ns
    int64_t due_ns
    # Packets wait behind a gap. Those of a prompt flow also wait for their own digests.
    bint keeps_order
    bint is_prompt
    bint is_listed

    # How its packets arrive, once that is known, and how well that fits how they left.
    bint is_bound
    Key route
    uint32_t interface
    uint32_t likeness
    # Until then, a record of one digest whose packet may yet come, and when it was sent and came.
    uint8_t sought[RECORD_BYTES + ENTRY_BYTES]
    uint32_t sought_sent_us
    int64_t sought_ns
    # The digests told since have all been the same.
    bint is_constant

    Look look
    int64_t arrival_ns
    double mean_gap_ns
    # Its last packet came by the queue, and not as a copy.
    bint is_queued
    # The largest payloads of this second and of the one before.
    uint16_t largest_bytes[2]
    int64_t largest_since_ns

    # Since when we have seen every packet that came, or 0.
    int64_t watched_since_ns
    uint32_t told_end
    uint32_t last_sent_us
    uint32_t recent_digests[RECENT_DIGESTS]
    # The highest number that has arrived, when it was sent, and its hash.
    uint32_t witness
    uint32_t witness_sent_us
    uint64_t witness_hash
    uint32_t proofs
    # A helper on the way rewrites some of its payloads, so none may be repaired.
    bint is_rewritten
    # Packets that were told and never came, with none after them.
    uint32_t misses
    Delay delay
    double loss_ratio

    Ring gaps
    Ring seen
    Ring held
    int64_t released_ns
    int64_t released_since_ns
    bint is_catching_up


cdef class Repair:
    cdef Output _output
    cdef Channel _channel
    cdef Table _mended
    cdef int64_t _max_hold_ns, _max_repair_ns
    cdef size_t _budget_bytes
    cdef uint32_t _held_packets
    cdef uint64_t held_bytes, over_limit

    # The flow's packets are followed from `number` on.
    cdef void start(self, Inflow *flow, uint32_t number) noexcept nogil
    # Lets go of every packet, and frees the flow's memory.
    cdef void stop(self, Inflow *flow) noexcept nogil
    # These take the ticket. After them and on_digests(), settle() is due at the flow's due_ns.
    cdef void on_packet(self, Inflow *flow, Seen seen) noexcept nogil
    cdef void on_repair(
        self, int64_t now_ns, Inflow *flow, Ticket ticket, const uint8_t *body, uint32_t size_bytes
    ) noexcept nogil
    cdef void on_digests(
        self, int64_t now_ns, Inflow *flow, const uint8_t *record, uint32_t sent_us
    ) noexcept nogil
    cdef void settle(self, int64_t now_ns, Inflow *flow) noexcept nogil

    cdef Gap *_add_gap(self, int64_t now_ns, Inflow *flow) noexcept nogil
    cdef bint _match(
        self, Inflow *flow, Seen *seen, uint32_t start, bint may_be_common
    ) noexcept nogil
    cdef void _on_match(self, Inflow *flow, Gap *gap, Seen *seen) noexcept nogil
    cdef void _hold(self, Inflow *flow, Held held) noexcept nogil
    cdef bint _is_twin(self, Inflow *flow, const Seen *seen) noexcept nogil
    cdef void _note_late(self, Inflow *flow, int64_t late_ns) noexcept nogil
    cdef void _age_unexplained(self, int64_t now_ns, Inflow *flow) noexcept nogil
    cdef void _distrust(self, Inflow *flow) noexcept nogil
    cdef void _mark_overdue(self, Inflow *flow) noexcept nogil
    cdef bint _judge(self, int64_t now_ns, Inflow *flow, Gap *gap) noexcept nogil
    cdef void _close_when_due(self, int64_t now_ns, Inflow *flow, Gap *gap) noexcept nogil
    cdef void _deliver_repair(self, int64_t now_ns, Inflow *flow, Gap *gap) noexcept nogil
    cdef void _discard_repair(self, Gap *gap) noexcept nogil
    cdef void _release(self, int64_t now_ns, Inflow *flow, const Gap *blocker) noexcept nogil
    cdef void _release_unexplained(
        self, int64_t now_ns, Inflow *flow, const Gap *blocker
    ) noexcept nogil
    cdef void _pass_held(self, Inflow *flow, Held *held) noexcept nogil
    cdef void _pass_seen(self, Seen *seen) noexcept nogil
    cdef bint _unhold(self, Seen *seen) noexcept nogil
    cdef int64_t _patience_ns(self, const Inflow *flow) noexcept nogil


# Returns whether the packet follows a silence.
cdef bint note_look(Inflow *flow, int64_t now_ns, const Datagram *datagram) noexcept nogil
