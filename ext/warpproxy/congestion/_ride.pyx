"""The window law for a capacity that jumps about, as on a radio link.

Only a queue lets us use what comes without warning, so we keep a cushion, just large enough that
it seldom runs dry.
"""

cimport cython
from libc.math cimport INFINITY, exp, fabs

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._timeline cimport Bin, Timeline
from warpproxy.congestion._window_state cimport WindowState, backed_off

# A delivery rate over less time than this says little of the link.
cdef double RATE_SPAN_S = 0.3
# Through a fade, the window stays sized for this part of the usual rate.
cdef double PART_OF_USUAL = 0.6
# Pacing is so far above delivery that only the window holds us back.
cdef double RIDE_GAIN = 3
cdef double LONGEST_CUSHION_S = 0.11
# A buffer under this is too small for a jitter above it, however short the round trip.
cdef double SHALLOW_UNDER_S = 0.02
# The cushion grows while it is dry and shrinks while it is not: it is dry for 2% of the time.
cdef double CUSHION_GROWTH_PER_S = 5
cdef double CUSHION_DECAY_PER_S = 0.1
# Delivery within this of itself, for long enough, is a capacity that can be paced to.
cdef double STEADY_WITHIN = 0.05
# Long enough grows each time that we have to come back soon after leaving.
cdef double FIRST_PATIENCE_S = 1
cdef double LONGEST_PATIENCE_S = 30


@cython.final
cdef class Ride:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss
        self._patience_s = FIRST_PATIENCE_S

    cdef void begin(self, WindowState *state) noexcept:
        cdef Classifier classifier = self._classifier
        self._steady_since_s = self._rate_checked_s = state.now_s
        if state.now_s - self._left_s < 2 * self._patience_s:
            self._patience_s = min(4 * self._patience_s, LONGEST_PATIENCE_S)
        else:
            self._patience_s = FIRST_PATIENCE_S
        self._cushion_s = max(self._cushion_s, 2 * classifier.queue_s, classifier.base_s)
        self._buffer_s = INFINITY
        self._cushioned_s = state.now_s
        self.stuck = False

    cdef bint step(self, WindowState *state) noexcept:
        """Take in the newest bin. False when pacing would do better again."""
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = self._timeline.back(0)
        cdef double change_per_s = -CUSHION_DECAY_PER_S
        cdef double packet_s = self._timeline.segment_bytes / state.delivery_rate
        if newest.rtt_s > classifier.base_s + min(state.margin_s, self._cushion_s / 3):
            self._queued_s = state.now_s
        elif self._timeline.starved_share(min(8, self._timeline.depth - 1)) == 0:
            change_per_s = CUSHION_GROWTH_PER_S
        self.has_room = state.now_s - self._queued_s > 3 * classifier.mean_rtt_s + 4 * packet_s
        self._cushion_s *= exp(change_per_s * state.elapsed_s)
        if self._loss.alarmed or self._loss.marked:
            if newest.sent_at_s > state.backed_off_s:
                state.backed_off_s = state.now_s
                self._cushion_s = (
                    backed_off(self._cushion_s + classifier.base_s) - classifier.base_s
                )
                self._buffer_s = max(self._cushion_s, packet_s)
                state.usual_rate = min(
                    state.usual_rate, max(backed_off(state.usual_rate), state.delivery_rate)
                )
            self._loss.forgive()
        self._buffer_s *= exp(
            state.elapsed_s / max(32 * classifier.mean_rtt_s, 1000 * packet_s, 0.25)
        )
        cdef double least_s = max(2 * state.margin_s, classifier.base_s, 2 * classifier.jitter_s)
        self._cushion_s = min(
            max(self._cushion_s, min(self._buffer_s, least_s)),
            max(LONGEST_CUSHION_S, 1.5 * classifier.base_s),
            2 * self._buffer_s,
        )
        # A fading link tends to come back, and a window that has shrunk with it would miss that.
        cdef double rate = state.delivery_rate
        if not classifier.is_smooth(state.margin_s):
            rate = max(rate, PART_OF_USUAL * state.usual_rate)
        state.window_bytes = rate * (classifier.base_s + self._cushion_s + 2 * packet_s)
        state.rate = RIDE_GAIN * rate
        # A link that fades throws the delay about. One that has only got longer holds it.
        cdef int age = self._timeline.age_at(state.now_s - 4 * classifier.mean_rtt_s)
        cdef bint held = classifier.is_smooth(state.margin_s) or (
            self._timeline.range_s(age) < min(2 * classifier.jitter_s, newest.rtt_s / 2)
        )
        if not held or (
            newest.rtt_s < 1.25 * state.window_bytes / state.delivery_rate + state.margin_s / 4
            and state.delivery_rate > 0.75 * state.usual_rate
        ):
            self._cushioned_s = state.now_s
        self.stuck = state.now_s - self._cushioned_s > max(8 * newest.rtt_s, 0.2)
        # Between an application's bursts no cushion can be kept, and each would overshoot.
        cdef bint starved = self._timeline.starved_share(
            self._timeline.age_at(state.now_s - max(RATE_SPAN_S, 4 * classifier.mean_rtt_s))
        ) > 0.1
        # Nor can one be kept in a buffer that is shorter than the jitter.
        cdef bint shallow = self._buffer_s < min(
            0.75 * classifier.jitter_s, max(classifier.base_s / 2, SHALLOW_UNDER_S)
        )
        if self.stuck or starved or shallow or self._is_steady(state):
            self._left_s = state.now_s
            return False
        return True

    cdef bint _is_steady(self, WindowState *state) noexcept:
        cdef Classifier classifier = self._classifier
        cdef double span_s = max(RATE_SPAN_S, 2 * classifier.mean_rtt_s)
        if state.now_s - self._rate_checked_s < span_s:
            return False
        cdef double rate = self._timeline.delivery_rate(self._timeline.age_at(self._rate_checked_s))
        cdef double tolerance = STEADY_WITHIN + min(
            4 * classifier.window_error_s / span_s, STEADY_WITHIN
        )
        self._rate_checked_s = state.now_s
        if not self._steady_rate or fabs(rate - self._steady_rate) > tolerance * rate:
            self._steady_since_s = state.now_s
        self._steady_rate = rate
        return state.now_s - self._steady_since_s > max(
            self._patience_s, 2.5 * span_s, 8 * classifier.jitter_peak_s
        )
