"""SplitMix64: a seeded generator whose whole state is one integer."""

from libc.math cimport M_PI, cos, log, sqrt
from libc.stdint cimport uint64_t


cdef inline uint64_t random_bits(uint64_t *state) noexcept nogil:
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = state[0]
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)


cdef inline double random_uniform(uint64_t *state) noexcept nogil:
    """In (0, 1], so that its logarithm is finite."""
    return ((random_bits(state) >> 11) + 1) / 9007199254740992.0


cdef inline double random_normal(uint64_t *state) noexcept nogil:
    cdef double radius = sqrt(-2 * log(random_uniform(state)))
    return radius * cos(2 * M_PI * random_uniform(state))


cdef inline double random_exponential(uint64_t *state) noexcept nogil:
    return -log(random_uniform(state))


cdef inline uint64_t random_branch(uint64_t seed, uint64_t index) noexcept nogil:
    """The state of a stream's numbered branch, for draws that depend on the time alone."""
    seed += index
    return random_bits(&seed)


cdef inline uint64_t stream_seed(name):
    import hashlib
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")
