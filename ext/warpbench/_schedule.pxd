"""What happens to a link at times that no traffic can change."""

from libc.stdint cimport int64_t, uint64_t

from warpbench._random cimport random_branch, random_exponential, random_uniform


cdef struct Episodes:
    # Stalls or fades: one length, with exponential gaps between them.
    int64_t length_ns
    double mean_gap_ns
    uint64_t random
    int64_t end_ns


cdef inline bint in_episode(Episodes *episodes, int64_t now_ns) noexcept nogil:
    """Time must not go back. While this is true, `end_ns` is the episode's end."""
    if not episodes.length_ns:
        return False
    while episodes.end_ns <= now_ns:
        episodes.end_ns += episodes.length_ns + <int64_t>(
            episodes.mean_gap_ns * random_exponential(&episodes.random)
        )
    return now_ns >= episodes.end_ns - episodes.length_ns


cdef struct Handovers:
    int64_t every_ns
    uint64_t random


cdef inline double handover_factor(
    Handovers *handovers, int64_t now_ns, double least, double most
) noexcept nogil:
    """1 until the first handover, and then what the latest one drew."""
    if not handovers.every_ns or now_ns < handovers.every_ns:
        return 1
    cdef uint64_t state = random_branch(handovers.random, now_ns // handovers.every_ns)
    return least + (most - least) * random_uniform(&state)
