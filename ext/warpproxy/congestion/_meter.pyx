"""A path's figures for people: smoothed over seconds, and kept for a minute."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.math cimport exp

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._timeline cimport Bin, Timeline, clamp

from warpproxy.congestion.status import Limiter, PathSample, Verdict

cdef tuple VERDICTS = (Verdict.CLEAR, Verdict.JITTER, Verdict.CONGESTION, Verdict.BOTH)
cdef tuple LIMITERS = (Limiter.SENDER, Limiter.RECEIVER, Limiter.CONGESTION, Limiter.OPERATOR)

cdef double POINT_EVERY_S = 0.1
cdef long MOST_POINTS = 600
cdef double RATE_MEMORY_S = 1
cdef double LIMIT_MEMORY_S = 2
cdef double LOSS_MEMORY_S = 4


@cython.final
cdef class Meter:
    def __init__(self, Timeline timeline, Classifier classifier, double now_s):
        self._timeline = timeline
        self._classifier = classifier
        self._charged_s = self._point_s = now_s

    def __dealloc__(self):
        PyMem_Free(self._points)

    cdef void charge(self, double now_s) noexcept:
        """Put the time since the last call down to the present limit."""
        cdef double kept = exp(min(self._charged_s - now_s, 0) / LIMIT_MEMORY_S)
        cdef int limit
        for limit in range(<int>LIMITS):
            self._limited_s[limit] *= kept
        self._limited_s[<int>self.limit] += LIMIT_MEMORY_S * (1 - kept)
        self._charged_s = max(now_s, self._charged_s)

    cdef int update(self) except -1:
        """Take in the newest bin."""
        cdef Bin *newest = self._timeline.back(0)
        cdef Classifier classifier = self._classifier
        cdef double span_s = newest.end_s - self._point_s
        self._rtt_sum_s += newest.rtt_s
        self._rtt_count += 1
        if span_s < POINT_EVERY_S:
            return 0
        cdef double delivered_bytes = (
            newest.totals.delivered_bytes - self._point_totals.delivered_bytes
        )
        cdef double lost_bytes = newest.totals.lost_bytes - self._point_totals.lost_bytes
        cdef double kept = exp(-span_s / RATE_MEMORY_S)
        self._recent_s = self._recent_s * kept + span_s
        self._recent_bytes = self._recent_bytes * kept + delivered_bytes
        kept = exp(-span_s / LOSS_MEMORY_S)
        self._lately_bytes = self._lately_bytes * kept + delivered_bytes + lost_bytes
        self._lately_lost_bytes = self._lately_lost_bytes * kept + lost_bytes

        cdef void *larger
        if self._point_count == self._point_room < MOST_POINTS:
            larger = PyMem_Realloc(self._points, (self._point_room + 50) * sizeof(Point))
            if larger == NULL:
                raise MemoryError
            self._points, self._point_room = <Point *>larger, self._point_room + 50
        cdef Point *point = &self._points[self._point_count % MOST_POINTS]
        self._point_count += 1
        point.time_s = newest.end_s
        point.rtt_s = self._rtt_sum_s / self._rtt_count
        point.floor_s = classifier.empty_s + classifier.lasting_queue_s
        point.base_s = classifier.empty_s
        point.queue_s = classifier.lasting_queue_s
        point.jitter_s = classifier.jitter_s
        point.delivery_rate = delivered_bytes / span_s
        point.verdict = classifier.jittery + 2 * classifier.congested
        point.limit = self.usual_limit(newest.end_s)
        self._point_s, self._point_totals = newest.end_s, newest.totals
        self._rtt_sum_s = self._rtt_count = 0
        return 0

    cdef Limit usual_limit(self, double now_s) noexcept:
        """What has held the path back for most of the last two seconds."""
        cdef double kept = exp(min(self._charged_s - now_s, 0) / LIMIT_MEMORY_S)
        cdef double held_s, longest_s = -1
        cdef int limit, usual = 0
        for limit in range(<int>LIMITS):
            held_s = self._limited_s[limit] * kept
            if limit == <int>self.limit:
                held_s += LIMIT_MEMORY_S * (1 - kept)
            if held_s > longest_s:
                usual, longest_s = limit, held_s
        return <Limit>usual

    cdef double delivery_rate(self, double now_s) noexcept:
        cdef double span_s = max(now_s - self._point_s, 0)
        cdef double kept = exp(-span_s / RATE_MEMORY_S)
        cdef double delivered_bytes = (
            self._timeline.totals.delivered_bytes - self._point_totals.delivered_bytes
        )
        return (self._recent_bytes * kept + delivered_bytes) / max(
            self._recent_s * kept + span_s, 1e-3
        )

    cdef double loss_ratio(self) noexcept:
        return clamp(self._lately_lost_bytes / max(self._lately_bytes, 1), 0, 1)

    cdef object verdict(self):
        return VERDICTS[self._classifier.jittery + 2 * self._classifier.congested]

    cdef object limiter(self, double now_s):
        return LIMITERS[<int>self.usual_limit(now_s)]

    cdef list history(self, double now_s, double span_s):
        cdef list samples = []
        cdef Point point
        cdef long index
        for index in range(max(self._point_count - MOST_POINTS, 0), self._point_count):
            point = self._points[index % MOST_POINTS]
            if now_s - point.time_s <= span_s:
                samples.append(
                    PathSample(
                        age_s=max(now_s - point.time_s, 0),
                        verdict=VERDICTS[point.verdict],
                        limited_by=LIMITERS[point.limit],
                        rtt_us=point.rtt_s * 1e6,
                        floor_us=point.floor_s * 1e6,
                        base_rtt_us=point.base_s * 1e6,
                        queue_us=point.queue_s * 1e6,
                        jitter_us=point.jitter_s * 1e6,
                        delivery_rate_bps=point.delivery_rate * 8,
                    )
                )
        return samples
