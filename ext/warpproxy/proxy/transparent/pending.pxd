# The handshakes under way, by the ends of either SYN and in order of age.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from warpproxy.proxy.transparent.headers cimport Ends, Segment, are_same, hash_of
from warpproxy.proxy.transparent.netfilter cimport Logged


cdef enum:
    # The most that `capture.max_held_syns` allows.
    CAPACITY = 4096
    BUCKETS = 4096
    BY_CLIENT = 0
    BY_SERVER = 1


cdef enum State:
    FREE
    TRYING_SYN
    TRYING_ANSWER
    TRYING_ACK
    DIALLING
    ADMITTING
    ANSWERING


cdef struct Handshake:
    State state
    uint32_t serial
    int server_fd
    int tries_left
    bint is_connected
    bint is_overdue
    double began_s
    double entered_s
    double due_s
    double patience_s
    Logged held
    Segment sent            # our SYN, and later our answer
    Segment greeting        # the server's SYN-ACK
    Ends ends[2]            # the server's have no version until we have dialled
    Handshake *next_in_bucket[2]
    Handshake *older
    Handshake *newer        # in a free slot, the next free one


cdef struct Pending:
    uint64_t secret
    long count
    int slots_used
    uint32_t last_serial
    Handshake *free
    Handshake *newest
    Handshake *buckets[2][<int>BUCKETS]
    Handshake slots[<int>CAPACITY]


cdef inline Handshake **bucket(Pending *pending, int side, const Ends *ends) noexcept nogil:
    return &pending.buckets[side][hash_of(ends, pending.secret) & (BUCKETS - 1)]


cdef inline Handshake *find(Pending *pending, int side, Ends ends) noexcept nogil:
    cdef Handshake *handshake = bucket(pending, side, &ends)[0]
    while handshake != NULL and not are_same(&handshake.ends[side], &ends):
        handshake = handshake.next_in_bucket[side]
    return handshake


cdef inline void file_under(
    Pending *pending, Handshake *handshake, int side, Ends ends
) noexcept nogil:
    cdef Handshake **first = bucket(pending, side, &ends)
    handshake.ends[side] = ends
    handshake.next_in_bucket[side] = first[0]
    first[0] = handshake


cdef inline Handshake *add(Pending *pending, const Logged *held) noexcept nogil:
    """There must be room."""
    cdef Handshake *handshake = pending.free
    if handshake != NULL:
        pending.free = handshake.newer
    else:
        handshake = &pending.slots[pending.slots_used]
        pending.slots_used += 1
    memset(handshake, 0, sizeof(Handshake))
    pending.last_serial += 1
    handshake.serial, handshake.server_fd = pending.last_serial, -1
    handshake.held = held[0]
    handshake.older = pending.newest
    if pending.newest != NULL:
        pending.newest.newer = handshake
    pending.newest = handshake
    pending.count += 1
    file_under(pending, handshake, BY_CLIENT, held.segment.ends)
    return handshake


cdef inline void remove(Pending *pending, Handshake *handshake) noexcept nogil:
    cdef Handshake **link
    cdef int side
    for side in range(2):
        if handshake.ends[side].version:
            link = bucket(pending, side, &handshake.ends[side])
            while link[0] != handshake:
                link = &link[0].next_in_bucket[side]
            link[0] = handshake.next_in_bucket[side]
    if handshake.older != NULL:
        handshake.older.newer = handshake.newer
    if handshake.newer != NULL:
        handshake.newer.older = handshake.older
    else:
        pending.newest = handshake.older
    handshake.state, handshake.newer = FREE, pending.free
    pending.free = handshake
    pending.count -= 1
