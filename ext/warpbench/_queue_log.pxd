from libc.stdint cimport int64_t, uint32_t, uint64_t

from warpbench._packet cimport Packet


cdef struct Interval:
    uint32_t arrived
    uint32_t dropped
    uint32_t marked
    uint64_t passed_bytes
    int64_t queue_sum_ns
    int64_t queue_min_ns
    int64_t queue_max_ns


cdef class QueueLog:
    cdef int64_t _interval_ns, _warmup_ns
    cdef Interval *_intervals
    cdef size_t _interval_count, _interval_capacity
    cdef uint64_t *_histogram
    cdef readonly uint64_t arrived, dropped, marked

    cdef void record(self, int64_t now_ns, Packet *packet, int64_t queue_ns) noexcept nogil
