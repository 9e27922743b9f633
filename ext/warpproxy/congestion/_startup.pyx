"""Finds a first capacity: send well above the best delivery rate, until that stops growing.

Neither delay nor loss ends the search by itself, since nothing is known yet of the link's own.
"""

cimport cython

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._protocol cimport WARP_HUNGRY, WARP_REORDERED
from warpproxy.congestion._timeline cimport Bin, Timeline, Totals, clamp

# Delivery doubles each round until the link is full. Less than this is no growth.
cdef double GROWTH = 1.25
# Loss above this part of a round means that the buffer overflows.
cdef double HEAVY_LOSS = 0.2


@cython.final
cdef class Startup:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss

    cdef void begin(self, double now_s, double rate) noexcept:
        self.guessed_rate = rate
        self.best_rate = self._grown_rate = self._timeline.segment_bytes
        self._grown_at_s, self._grown_totals = now_s, self._timeline.totals
        self._flat_rounds = 0
        self._queued_bytes = self._queued_s = 0
        self._begin_round(now_s)

    cdef bint link_is_full(self) noexcept:
        """Take in the newest bin."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        self._sample()
        self._count_queued()
        self._round_held_back |= not timeline.flags & WARP_HUNGRY
        if self.best_rate >= GROWTH * self._grown_rate:
            self._grown_rate, self._grown_at_s = self.best_rate, newest.end_s
            self._grown_totals = timeline.totals
            self._flat_rounds = 0
            self._queued_bytes /= 2
            self._queued_s /= 2
            self._begin_round(newest.end_s)
        if (
            newest.end_s - self._round_start_s
            < classifier.base_s + min(classifier.queue_s, classifier.base_s / 2)
            + classifier.jitter_peak_s
            + 4 * timeline.segment_bytes / max(self.best_rate, self.guessed_rate / 4)
        ):
            return False

        cdef double delivered_bytes = (
            timeline.totals.delivered_bytes - self._round_totals.delivered_bytes
        )
        cdef bint overflowing = self._loss.marked or self._overflowed(
            &self._round_totals, delivered_bytes
        )
        cdef bint strained = overflowing or classifier.sure_queue_s > classifier.base_s / 2
        # A sender with too little data proves nothing, unless the link showed the strain.
        if not self._round_held_back or strained and self._round_best_rate > 0.7 * self.best_rate:
            self._flat_rounds += 1
        self._begin_round(newest.end_s)
        return self._flat_rounds >= (2 if strained else 4) or self._bursts_strain()

    cdef double capacity(self) noexcept:
        """The best rate was a short sample and may be lucky. The plateau is a long one."""
        cdef int age = self._timeline.age_at(self._grown_at_s)
        if self._timeline.starved_share(age) > 0.1 or age < 2:
            # Bursts have no plateau, and ACKs that waited on the way back inflate the best rate.
            if self._queued_s < self._classifier.base_s / 2:
                return self.best_rate
            return clamp(self._queued_bytes / self._queued_s, self.best_rate / 3, self.best_rate)
        cdef double span_s = self._timeline.back(0).end_s - self._timeline.back(age).end_s
        # Jitter blurs the span's ends. Err high: that shows at once, and erring low does not.
        cdef double error = self._classifier.jitter_s / 2 / span_s
        # Under reordering the best rate was a long sample, and holes stall the plateau.
        cdef double least = 0.93 if self._timeline.flags & WARP_REORDERED else 0.5
        return clamp(
            self._timeline.delivery_rate(age) * (1 + error), least * self.best_rate, self.best_rate
        )

    cdef void _sample(self) noexcept:
        cdef Timeline timeline = self._timeline
        cdef Bin *newest = timeline.back(0)
        cdef Bin *earlier
        cdef double span_s = max(
            self._classifier.base_s / 2,
            min(self._classifier.jitter_peak_s, self._classifier.mean_rtt_s),
            0.002,
        )
        if timeline.flags & WARP_REORDERED:
            span_s = max(span_s, self._classifier.base_s + self._classifier.jitter_peak_s / 2)
            # What arrives behind many holes is reported late, and then in one heap.
            earlier = timeline.back(timeline.age_at(newest.end_s - 4 * span_s))
            if self._overflowed(&earlier.totals, self.best_rate * span_s):
                span_s *= 2
        cdef Bin *first = timeline.back(timeline.age_at(newest.end_s - span_s))
        # ACKs can come in a heap, but the link cannot have carried data faster than we sent it.
        span_s = max(span_s, newest.end_s - first.end_s, newest.sent_at_s - first.sent_at_s)
        cdef double rate = (newest.totals.delivered_bytes - first.totals.delivered_bytes) / span_s
        self._round_best_rate = max(self._round_best_rate, rate)
        self.best_rate = max(self.best_rate, rate)

    cdef bint _bursts_strain(self) noexcept:
        """Bursts leave no whole round to judge by, but their queues and losses add up."""
        cdef Timeline timeline = self._timeline
        cdef double base_s = self._classifier.base_s
        cdef double bytes_since = timeline.totals.sent_bytes - self._grown_totals.sent_bytes
        # With a queue to back it, less loss will do.
        cdef double part = 0.25 if self._queued_s > base_s / 2 else 0.75
        return (
            timeline.back(0).end_s - self._grown_at_s > 6 * self._classifier.mean_rtt_s
            and timeline.totals.starved_s > self._grown_totals.starved_s
            and (
                self._queued_s > 4 * base_s
                or self._overflowed(&self._grown_totals, bytes_since * part)
            )
        )

    cdef void _count_queued(self) noexcept:
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = self._timeline.back(0)
        cdef Bin *previous = self._timeline.back(1)
        if (
            self._timeline.depth > 1
            and newest.starved_before_s - previous.starved_before_s
            < (newest.end_s - previous.end_s) / 2
            and min(newest.rtt_s, previous.rtt_s) > 1.25 * classifier.base_s + classifier.jitter_s
        ):
            self._queued_bytes += newest.totals.delivered_bytes - previous.totals.delivered_bytes
            self._queued_s += newest.end_s - previous.end_s

    cdef bint _overflowed(self, Totals *since, double round_bytes) noexcept:
        cdef double doubt_bytes = self._loss.doubt_packets() * self._timeline.segment_bytes
        return self._loss.excess_bytes(since) > HEAVY_LOSS * round_bytes + doubt_bytes

    cdef void _begin_round(self, double now_s) noexcept:
        self._round_start_s = now_s
        self._round_totals = self._timeline.totals
        self._round_best_rate = 0
        self._round_held_back = False
