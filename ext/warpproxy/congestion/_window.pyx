"""For paths on which no rate is right for long: ACKs clock out a window, sized by one of two laws.

This measures delivery for both, and chooses between them: _ride where the capacity jumps about,
_compete where someone else keeps a queue.

Every few seconds we take our own bytes out of the queue, at a time set by the wall clock so that
all proxies do it together. A queue that stays is someone else's.
"""

cimport cython
from libc.math cimport exp, floor

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._compete cimport Compete
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._protocol cimport WARP_REORDERED
from warpproxy.congestion._ride cimport Ride
from warpproxy.congestion._timeline cimport Bin, Timeline
from warpproxy.congestion._window_state cimport WindowState

# The delivery rate follows a fade, and the usual rate outlasts it.
cdef double RATE_MEMORY_S = 0.3
cdef double USUAL_MEMORY_S = 8
cdef double ASIDE_EVERY_S = 2


@cython.final
cdef class WindowLaw:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss
        self.ride = Ride(timeline, classifier, loss)
        self.compete = Compete(timeline, classifier, loss)

    cdef void begin(self, double rate, bint competing, double margin_s) noexcept:
        cdef Classifier classifier = self._classifier
        cdef WindowState *state = &self.state
        state.now_s = self._began_s = self._seen_empty_s = self._timeline.back(0).end_s
        self._aside_until_s = self._next_aside_s = state.pulse_until_s = 0
        if not competing:
            classifier.base_s = min(
                classifier.base_s, classifier.lowest_s + 2 * classifier.jitter_s
            )
        self.ride.begin(state)
        state.delivery_rate = state.usual_rate = rate
        self.competing, self.unsteady = False, not competing
        if competing:
            self._begin_competing()
        self.step(margin_s)

    cdef bint step(self, double margin_s) noexcept:
        """Take in the newest bin. False when pacing would do better again."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        cdef WindowState *state = &self.state
        state.elapsed_s = min(newest.end_s - state.now_s, classifier.mean_rtt_s)
        state.now_s, state.margin_s = newest.end_s, margin_s
        # The least window, four packets, is itself a queue where a round trip holds fewer.
        cdef double empty_s = max(
            classifier.base_s,
            4 * timeline.segment_bytes / max(state.usual_rate, state.delivery_rate),
        )
        if newest.rtt_s < empty_s + margin_s / 2 + classifier.window_error_s:
            self._seen_empty_s = state.now_s
        if self._aside_until_s:
            return self._step_aside()

        cdef int age = timeline.age_at(state.now_s - classifier.mean_rtt_s)
        cdef double rate = timeline.delivery_rate(age)
        cdef double memory_s = (
            classifier.mean_rtt_s if self.competing
            else min(RATE_MEMORY_S, 8 * classifier.mean_rtt_s + classifier.jitter_peak_s)
        )
        if age and (rate > state.delivery_rate or timeline.starved_share(age) < 0.1):
            if rate > state.delivery_rate and not self.competing:
                memory_s /= 2
            state.delivery_rate += (rate - state.delivery_rate) * (
                1 - exp(-state.elapsed_s / memory_s)
            )
            memory_s = min(USUAL_MEMORY_S, state.now_s - self._began_s + memory_s)
            state.usual_rate += (rate - state.usual_rate) * (1 - exp(-state.elapsed_s / memory_s))
        cdef bint needed = self.compete.step(state) if self.competing else self.ride.step(state)

        cdef double period_s = ASIDE_EVERY_S * (4 if classifier.base_s > 0.2 else 1)
        if state.now_s >= self._next_aside_s:
            if self._next_aside_s and state.now_s - self._seen_empty_s > period_s / 2:
                self._aside_from_s = state.now_s
                self._aside_until_s = state.now_s + classifier.mean_rtt_s + classifier.base_s / 2
                self._aside_bytes = state.window_bytes
                state.window_bytes = 0.9 * state.delivery_rate * classifier.base_s
            self._next_aside_s = -self._timeline.wall_clock_offset_s + period_s * (
                floor((state.now_s + self._timeline.wall_clock_offset_s) / period_s) + 1
            )
        return needed

    cdef bint _step_aside(self) noexcept:
        cdef Classifier classifier = self._classifier
        cdef WindowState *state = &self.state
        self._loss.forgive()
        if state.now_s >= self._aside_until_s:
            state.window_bytes = self._aside_bytes
        cdef bint emptied = self._seen_empty_s > self._aside_from_s
        cdef double answered_s = self._aside_until_s + classifier.base_s / 4
        if not emptied and self._timeline.back(0).sent_at_s < answered_s:
            return True
        self._aside_until_s = 0
        self.compete.forget_dip()
        cdef double level_s = self._timeline.level_s(0, 4)
        cdef double lift = 1.25 if self._timeline.flags & WARP_REORDERED else 3
        if not emptied and classifier.jitter_s > 2 * state.margin_s and (
            level_s < classifier.lowest_s + min(lift * classifier.jitter_s, 2 * classifier.lowest_s)
        ):
            # No more than packets add by waiting for each other.
            classifier.rebase(level_s, False)
            self._seen_empty_s, emptied = state.now_s, True
        if self.competing:
            # Other proxies have stepped aside with us, and none of them will be back.
            self.compete.alone, self.compete.wary = emptied, False
            return not emptied
        # On a link that fades, the queue may have been ours all the same.
        if not emptied and (
            classifier.is_smooth(state.margin_s)
            or state.now_s - self._seen_empty_s > 2.5 * ASIDE_EVERY_S
        ):
            self._begin_competing()
        return True

    cdef void _begin_competing(self) noexcept:
        self.competing = True
        self.compete.begin(&self.state)
