"""What the link has carried at our full pace, pooled over an application's bursts.

One burst is too short for a probe, or to measure through jitter, and its queue is gone before the
next. But a pace above the capacity stretches every burst alike, while jitter cancels.
"""

cimport cython
from libc.math cimport INFINITY, exp, sqrt

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._protocol cimport WARP_HUNGRY, WARP_REORDERED
from warpproxy.congestion._scales cimport Scales
from warpproxy.congestion._timeline cimport BINS, Bin, Timeline, clamp

# These three count only the time spent at full pace.
cdef double MEMORY_ROUNDS = 32
cdef double ROUNDS_TO_CUT = 3
cdef double ROUNDS_TO_RAISE = 6
# A sender that has paused twice within this time sends in bursts.
cdef double BURSTY_WITHIN_S = 2
# Each step up that finds room doubles the next.
cdef double FIRST_STEP = 0.015
cdef double LARGEST_STEP = 0.12
# A small buffer hides the queue that a step builds, so none is taken soon after a loss, or in much.
cdef double QUIET_ROUNDS = 32
cdef double MOST_LOSS_TO_RAISE = 0.02


@cython.final
cdef class Tally:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss
        self._scales = Scales(timeline, classifier)
        self._paused_s = self._paused_before_s = -INFINITY

    cdef void update(self, double pace) noexcept:
        """Take in the newest bin, during which we paced to that capacity, or 0 if we held back."""
        cdef Timeline timeline = self._timeline
        cdef Bin *newest = timeline.back(0)
        cdef Bin *previous = timeline.back(1)
        cdef bint paused = timeline.depth == 1 or newest.totals.starved_s > self._seen.starved_s
        if paused and pace:
            if newest.end_s - self._paused_s > self._scales.round_s() / 2:
                self._paused_before_s = self._paused_s
            self._paused_s = newest.end_s
        self._paces[timeline.count % BINS] = pace
        self._lost_bytes += newest.totals.lost_bytes - self._seen.lost_bytes
        self._all_bytes += newest.totals.sent_bytes - self._seen.sent_bytes
        cdef double elapsed_s = max(newest.end_s - self._seen_s, 1e-6)
        cdef double starved_s = newest.totals.starved_s - self._seen.starved_s
        self._paused_share += (
            (1 if timeline.depth == 1 else min(starved_s / elapsed_s, 1)) - self._paused_share
        ) * (1 - exp(-elapsed_s / BURSTY_WITHIN_S))
        self._seen, self._seen_s = newest.totals, newest.end_s

        cdef int sent_age = max(timeline.age_at(newest.sent_at_s) - 1, 0)
        pace = self._paces[(timeline.count - sent_age) % BINS]
        cdef bint was_in_run = self._in_run
        self._in_run = (
            timeline.depth > 1 and pace > 0
            and newest.starved_before_s <= previous.starved_before_s
        )
        # A delay that is read from the flight tells nothing once the data has run out.
        if timeline.flags & WARP_REORDERED:
            self._in_run &= timeline.flags & WARP_HUNGRY != 0 and timeline.backlogged and not paused
        if not (self._in_run and was_in_run):
            self._runs += self._in_run
            self._counts_from_s = newest.sent_at_s
            # Packets that wait for each other are delayed more and more as a burst begins.
            if not timeline.flags & WARP_REORDERED:
                self._counts_from_s += self._classifier.jitter_s
            return
        if previous.sent_at_s < self._counts_from_s:
            return

        cdef double sent_s = newest.sent_at_s - previous.sent_at_s
        cdef double kept = exp(-max(sent_s, 0) / (MEMORY_ROUNDS * self._scales.round_s()))
        self._runs *= kept
        self._all_bytes *= kept
        self._lost_bytes *= kept
        self._sent_s = self._sent_s * kept + sent_s
        self._stretch_s = self._stretch_s * kept + newest.rtt_s - previous.rtt_s
        self._queue_s2 = self._queue_s2 * kept + sent_s * (newest.rtt_s - self._classifier.base_s)
        self._paced_bytes = self._paced_bytes * kept + pace * sent_s
        self._sent_bytes = (
            self._sent_bytes * kept + newest.sent_before_bytes - previous.sent_before_bytes
        )

    cdef void forget(self) noexcept:
        self._runs = self._sent_s = self._stretch_s = self._paced_bytes = self._sent_bytes = 0
        self._queue_s2 = self._all_bytes = self._lost_bytes = 0
        self._in_run = False

    cdef bint is_bursty(self) noexcept:
        return self._timeline.back(0).end_s - self._paused_before_s < BURSTY_WITHIN_S

    cdef double lowered(self, double capacity) noexcept:
        """After a sign of congestion: the capacity, or the most that the bursts show it can be."""
        cdef double most = self._carried_rate(1, ROUNDS_TO_CUT)
        if not (self.is_bursty() and 0 < most < 0.98 * capacity):
            return capacity
        self.step = 0
        self.forget()
        return most

    cdef double raised(self, double capacity, double overflowed_s) noexcept:
        """The capacity, or a step more if the bursts have found room."""
        cdef Timeline timeline = self._timeline
        if not (self.is_bursty() and self._has_room(capacity)):
            return capacity
        cdef bint jittery = self._classifier.jitter_s > 2 * self._scales.margin_s(capacity)
        # Heavy reordering counts losses that are none.
        if not (jittery and timeline.flags & WARP_REORDERED) and (
            timeline.back(0).end_s < overflowed_s + QUIET_ROUNDS * self._scales.round_s()
            or self._lost_bytes > MOST_LOSS_TO_RAISE * self._all_bytes
        ):
            return capacity
        # Under jitter a small step proves little, but only pauses drain what a large one queues.
        cdef double first = clamp(jittery * self._paused_share / 4, FIRST_STEP, LARGEST_STEP / 2)
        self.step = clamp(2 * self.step, first, LARGEST_STEP)
        self.forget()
        return (1 + self.step) * capacity

    cdef bint _has_room(self, double capacity) noexcept:
        """We have really sent at about `capacity`, and the link has kept up without a queue."""
        cdef double lift = 0.5 if self._timeline.flags & WARP_REORDERED else 1.5
        cdef double no_queue_s = self._scales.margin_s(capacity) + lift * self._classifier.jitter_s
        return (
            self._sent_bytes > 0.85 * self._paced_bytes
            and self._queue_s2 < no_queue_s * self._sent_s
            and self._carried_rate(0.5, ROUNDS_TO_RAISE) > 0.99 * capacity
        )

    cdef double _carried_rate(self, double errors, double least_rounds) noexcept:
        """With the benefit of that many standard errors."""
        if self._sent_s < least_rounds * self._scales.round_s():
            return 0
        cdef double doubt_s = errors * self._classifier.error_s(1) * sqrt(2 * self._runs)
        cdef double doubt_bytes = self._loss.doubt_packets() * self._timeline.segment_bytes
        cdef double lost = (self._lost_bytes - doubt_bytes) / max(self._all_bytes, 1)
        cdef double kept = 1 - clamp(lost - self._loss.background_ratio, 0, 0.5)
        return kept * max(self._sent_bytes, self._paced_bytes) / (
            self._sent_s + max(self._stretch_s - doubt_s, 0)
        )
