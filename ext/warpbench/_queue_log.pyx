"""The record of a bottleneck's queue and drops."""

cimport cython
from libc.math cimport frexp, ldexp
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free

from warpbench._arrays cimport grown
from warpbench._packet cimport NS_PER_MS, Packet

from warpbench.linkspec import QueueInterval

cdef enum:
    BUCKETS_PER_OCTAVE = 256  # quantiles are within 0.2%
    BUCKETS = 64 * BUCKETS_PER_OCTAVE


cdef size_t bucket_of(int64_t queue_ns) noexcept nogil:
    cdef int octave
    if queue_ns <= 0:
        return 0
    cdef double fraction = frexp(<double>queue_ns, &octave)
    return octave * BUCKETS_PER_OCTAVE + <size_t>((2 * fraction - 1) * BUCKETS_PER_OCTAVE)


cdef double middle_of_bucket_ns(size_t bucket) noexcept nogil:
    if bucket == 0:
        return 0
    cdef double fraction = 1 + (bucket % BUCKETS_PER_OCTAVE + 0.5) / <double>BUCKETS_PER_OCTAVE
    return ldexp(fraction, <int>(bucket // BUCKETS_PER_OCTAVE) - 1)


@cython.final
cdef class QueueLog:
    """What packets met at a bottleneck. Totals and quantiles leave out the warm-up."""

    def __cinit__(self, double warmup_ms, double interval_ms):
        self._warmup_ns = <int64_t>(warmup_ms * NS_PER_MS)
        self._interval_ns = max(<int64_t>(interval_ms * NS_PER_MS), 1000)
        self._histogram = <uint64_t *>calloc(BUCKETS, sizeof(uint64_t))
        if self._histogram == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self._histogram)
        free(self._intervals)

    cdef void record(self, int64_t now_ns, Packet *packet, int64_t queue_ns) noexcept nogil:
        cdef size_t index = now_ns // self._interval_ns
        while index >= self._interval_capacity:
            self._intervals = <Interval *>grown(
                self._intervals, &self._interval_capacity, sizeof(Interval)
            )
        self._interval_count = max(self._interval_count, index + 1)

        cdef Interval *interval = &self._intervals[index]
        if packet.dropped:
            interval.dropped += 1
        else:
            if interval.arrived == interval.dropped or queue_ns < interval.queue_min_ns:
                interval.queue_min_ns = queue_ns
            interval.queue_max_ns = max(interval.queue_max_ns, queue_ns)
            interval.queue_sum_ns += queue_ns
            interval.passed_bytes += packet.size_bytes
            interval.marked += packet.ce_marked
        interval.arrived += 1

        if now_ns >= self._warmup_ns:
            self.arrived += 1
            self.dropped += packet.dropped
            self.marked += packet.ce_marked
            if not packet.dropped:
                self._histogram[bucket_of(queue_ns)] += 1

    @property
    def drop_pct(self):
        return 100.0 * self.dropped / self.arrived if self.arrived else 0.0

    def queue_ms(self, double quantile):
        """The time in the queue that this part of the packets did not exceed."""
        cdef double wanted = max(quantile * (self.arrived - self.dropped), 1.0)
        cdef uint64_t seen = 0
        cdef size_t bucket
        for bucket in range(<size_t>BUCKETS):
            seen += self._histogram[bucket]
            if seen >= wanted:
                return middle_of_bucket_ns(bucket) / <double>NS_PER_MS
        return 0.0

    def series(self):
        """Every interval from time zero to the last packet, by the packets' arrival."""
        cdef Interval *interval
        cdef size_t index
        series = []
        for index in range(self._interval_count):
            interval = &self._intervals[index]
            series.append(
                QueueInterval(
                    index * self._interval_ns / 1e9,
                    interval.arrived,
                    interval.dropped,
                    interval.marked,
                    interval.passed_bytes,
                    interval.queue_sum_ns / 1e6 / max(interval.arrived - interval.dropped, 1),
                    interval.queue_min_ns / 1e6,
                    interval.queue_max_ns / 1e6,
                )
            )
        return series
