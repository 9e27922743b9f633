# How late a path's overtaken packets come, and so for how long a gap is worth waiting on.

from libc.stdint cimport int64_t, uint32_t

from warpproxy.packets.wire cimport NS_PER_MS, NS_PER_S, NS_PER_US


cdef enum:
    # A path is forgiven after one to two windows in order. Silence shows nothing, so a window
    # needs both the time and the packets.
    WINDOW_S = 5
    WINDOW_PACKETS = 256
    # Senders ride out less than this by themselves, and a fast path would lose by the detour.
    LEAST_LATENESS_US = 500
    # One stray packet, as from a route change, is no reason to hold.
    LEAST_LATE_PACKETS = 3
    # The worst of fewer than this says little about the next one.
    ENOUGH_LATE_PACKETS = 64
    # One needless recovery in its first flights slows CUBIC for many seconds.
    PROBATION_MS = 30


cdef struct Lateness:
    int64_t window_start_ns
    uint32_t window_packets
    # Set this, and a path's next so many packets are treated as if it reordered.
    uint32_t probation_packets
    # Of this window and the one before.
    int64_t worst_ns[2]
    uint32_t late_packets[2]


cdef inline void note_packet(Lateness *lateness, int64_t now_ns) noexcept nogil:
    lateness.probation_packets -= lateness.probation_packets > 0
    if lateness.window_packets < WINDOW_PACKETS:
        lateness.window_packets += 1
    elif now_ns - lateness.window_start_ns >= <int64_t>WINDOW_S * NS_PER_S:
        lateness.worst_ns[1] = lateness.worst_ns[0]
        lateness.late_packets[1] = lateness.late_packets[0]
        lateness.worst_ns[0] = lateness.late_packets[0] = lateness.window_packets = 0
        lateness.window_start_ns = now_ns


cdef inline void note_lateness(Lateness *lateness, int64_t late_ns) noexcept nogil:
    if late_ns >= LEAST_LATENESS_US * NS_PER_US:
        lateness.worst_ns[0] = max(lateness.worst_ns[0], late_ns)
        lateness.late_packets[0] += 1


cdef inline int64_t worst_lateness_ns(const Lateness *lateness) noexcept nogil:
    """Zero on a path that keeps its order."""
    if lateness.late_packets[0] + lateness.late_packets[1] < LEAST_LATE_PACKETS:
        return 0
    return max(lateness.worst_ns[0], lateness.worst_ns[1])


cdef inline int64_t patience_ns(const Lateness *lateness) noexcept nogil:
    """With a margin: waiting too long costs only when a packet is lost."""
    cdef int64_t wait_ns = 3 * worst_lateness_ns(lateness)
    if lateness.late_packets[0] + lateness.late_packets[1] >= ENOUGH_LATE_PACKETS:
        wait_ns //= 2
    return max(wait_ns, PROBATION_MS * NS_PER_MS) if lateness.probation_packets else wait_ns
