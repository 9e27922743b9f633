# The usual time between a flow's packets.

from libc.stdint cimport int64_t

from warpproxy.packets.wire cimport NS_PER_MS


cdef enum:
    MEAN_PACKETS = 8
    # What comes after such a pause may be another kind of traffic.
    PAUSE_MS = 200


cdef inline double next_mean_gap_ns(double mean_gap_ns, int64_t gap_ns) noexcept nogil:
    """Zero after a pause."""
    if gap_ns > PAUSE_MS * NS_PER_MS:
        return 0
    return mean_gap_ns + (gap_ns - mean_gap_ns) / <double>MEAN_PACKETS
