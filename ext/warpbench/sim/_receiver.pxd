"""What Linux's receiver tells the sender, and when. Sequence numbers count packets."""

from libc.stdint cimport INT64_MAX, int64_t

from warpbench._packet cimport NS_PER_MS


cdef enum:
    KEPT_BLOCKS = 4
    SENT_BLOCKS = 3      # beside the timestamps
    QUICK_ACKS = 16      # at the start, and again after a duplicate
    DELAYED_ACK_NS = 40 * NS_PER_MS
    PROMPT_DUPLICATE_ACKS = 3
    MOST_COMPRESSED = 44


cdef struct Block:
    int64_t start, end


cdef struct Receiver:
    int64_t expected, acknowledged, highest
    Block blocks[KEPT_BLOCKS]   # the latest first
    int block_count, quick_acks, duplicate_acks, compressed
    int64_t ack_at_ns, recent_stamp_ns
    bint echoes_congestion


cdef inline bint fails_paws(int64_t stamp_ns, int64_t recent_stamp_ns) noexcept:
    """Timestamps count milliseconds, and Linux forgives one."""
    return recent_stamp_ns // NS_PER_MS - stamp_ns // NS_PER_MS > 1


cdef inline int adjoining_block(Receiver *receiver, int64_t sequence) noexcept:
    """Its place, or the number of blocks if there is none."""
    cdef int place
    for place in range(receiver.block_count):
        if receiver.blocks[place].start - 1 <= sequence <= receiver.blocks[place].end:
            return place
    return receiver.block_count


cdef inline void add_to_blocks(Receiver *receiver, int64_t sequence) noexcept:
    cdef Block latest = Block(sequence, sequence + 1), block
    cdef int place, kept = 0
    cdef Block[KEPT_BLOCKS] others
    for place in range(receiver.block_count):
        block = receiver.blocks[place]
        if block.start <= latest.end and latest.start <= block.end:
            latest = Block(min(block.start, latest.start), max(block.end, latest.end))
        else:
            others[kept] = block
            kept += 1
    receiver.blocks[0] = latest
    receiver.block_count = min(kept + 1, <int>KEPT_BLOCKS)
    for place in range(1, receiver.block_count):
        receiver.blocks[place] = others[place - 1]


cdef inline void drop_passed_blocks(Receiver *receiver) noexcept:
    cdef int place, kept = 0
    for place in range(receiver.block_count):
        if receiver.blocks[place].start > receiver.expected:
            receiver.blocks[kept] = receiver.blocks[place]
            kept += 1
    receiver.block_count = kept


cdef inline int64_t ack_time_ns(Receiver *receiver, int64_t now_ns, int64_t rtt_ns) noexcept:
    """For a new packet: every second one in order, and past a hole, compressed SACKs."""
    if receiver.quick_acks or receiver.expected - receiver.acknowledged > 1:
        return now_ns
    if receiver.highest < receiver.expected:
        return now_ns + DELAYED_ACK_NS
    if receiver.duplicate_acks < PROMPT_DUPLICATE_ACKS or receiver.compressed >= MOST_COMPRESSED:
        receiver.duplicate_acks += 1
        return now_ns
    receiver.compressed += 1
    return min(receiver.ack_at_ns, now_ns + min(rtt_ns // 20, <int64_t>NS_PER_MS))


cdef inline void note_ack_sent(Receiver *receiver) noexcept:
    receiver.acknowledged, receiver.ack_at_ns = receiver.expected, INT64_MAX
    receiver.compressed = 0
    receiver.quick_acks = max(receiver.quick_acks - 1, 0)
