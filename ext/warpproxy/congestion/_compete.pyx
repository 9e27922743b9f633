"""The window law for a link on which someone else keeps a queue.

Backing off would only hand them the link. A pause of T lowers the RTT by T times our share, so we
can measure that share. We steer it to a half, and give way on loss as the other flows do.
"""

cimport cython
from libc.math cimport exp

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._protocol cimport WARP_HUNGRY, WARP_TIMED_OUT
from warpproxy.congestion._timeline cimport Bin, Timeline, clamp
from warpproxy.congestion._window_state cimport WindowState, backed_off

cdef double FAIR_SHARE = 0.5
# With a share above this, the queue is our own.
cdef double ALONE_ABOVE = 0.85
# The part of the way to a fair share that one round trip goes.
cdef double SHARE_GAIN = 0.06
# A flow that heeds loss cannot hold a link that loses this much, so the rival does not heed it.
cdef double HEEDLESS_LOSS = 0.002
# Round trips between dips. Such a rival takes the room in each for new capacity, and remembers it
# for ten round trips, so beside one we dip rarely once the share is known.
cdef double DIP_EVERY_ROUNDS = 2.7
cdef double HEEDLESS_DIP_EVERY_ROUNDS = 24
cdef double DIPS_TO_KNOW = 8


@cython.final
cdef class Compete:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss

    cdef void begin(self, WindowState *state) noexcept:
        self._window_bytes = state.delivery_rate * self._timeline.back(0).rtt_s
        self._dip_until_s = self._dips = self._lost_bytes = self._carried_bytes = 0
        self._seconds_per_byte = FAIR_SHARE / state.delivery_rate
        self._seen = self._timeline.totals

    cdef void forget_dip(self) noexcept:
        """Something else has moved the queue, so a dip that is under way would mislead."""
        self._dip_until_s = 0

    cdef bint step(self, WindowState *state) noexcept:
        """Take in the newest bin. False when the rival has gone."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        cdef double rtt_s = classifier.mean_rtt_s
        self._measure_share(state)
        cdef double share = state.delivery_rate * self._seconds_per_byte
        cdef double lost_bytes = self._loss.excess_bytes(&self._seen)
        cdef double kept = exp(-state.elapsed_s / (32 * rtt_s))
        if timeline.flags & WARP_TIMED_OUT:
            lost_bytes = 0
        self._lost_bytes = self._lost_bytes * kept + lost_bytes
        self._carried_bytes = (
            self._carried_bytes * kept
            + timeline.totals.delivered_bytes - self._seen.delivered_bytes
        )
        self._seen = timeline.totals
        cdef double loss_ratio = self._lost_bytes / max(self._carried_bytes, 1)
        cdef bint doubtless = self._loss.alarmed or not self._loss.doubt_packets()
        if self._loss.marked or lost_bytes and doubtless and not (
            HEEDLESS_LOSS < loss_ratio < self._loss.tolerated_ratio
        ):
            if newest.sent_at_s > state.backed_off_s:
                state.backed_off_s = state.now_s
                # Just over the cap, a full back-off would hand the link to a heedless rival.
                self._window_bytes *= (
                    backed_off(1) if self._loss.marked or loss_ratio <= HEEDLESS_LOSS
                    else max(1 - 0.8 * loss_ratio, backed_off(1))
                )
            self._loss.forgive()
        if share > FAIR_SHARE or timeline.flags & WARP_HUNGRY and not self.wary:
            self._window_bytes *= exp(
                SHARE_GAIN * (1 - share / FAIR_SHARE) * 2 * state.elapsed_s / rtt_s
            )
        self._window_bytes = clamp(
            self._window_bytes,
            4 * timeline.segment_bytes,
            2 * state.delivery_rate * (rtt_s + classifier.jitter_peak_s),
        )
        state.window_bytes = self._window_bytes
        state.rate = 1.25 * max(state.delivery_rate, self._window_bytes / newest.rtt_s)
        self.alone = self._dips >= 4 and share > ALONE_ABOVE
        if self.alone:
            return False
        # The queue has been gone for two round trips.
        cdef int age = timeline.age_at(state.now_s - 2 * rtt_s)
        cdef double empty_s = classifier.base_s + state.margin_s + classifier.jitter_s / 2
        while age >= 0 and timeline.back(age).rtt_s < empty_s:
            age -= 1
        return age >= 0

    cdef void _measure_share(self, WindowState *state) noexcept:
        """Pause for a moment, and see how far the RTT falls for each byte held back."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double rtt_s = classifier.mean_rtt_s
        cdef double rounds = DIP_EVERY_ROUNDS
        if self._dips >= DIPS_TO_KNOW and self._lost_bytes > HEEDLESS_LOSS * self._carried_bytes:
            rounds = HEEDLESS_DIP_EVERY_ROUNDS
        if not self._dip_until_s or (
            not self._dip_from_s and state.now_s > self._dip_until_s + rounds * rtt_s
        ):
            if timeline.flags & WARP_HUNGRY:
                self._dip_from_s = state.now_s
                self._dip_until_s = state.pulse_until_s = state.now_s + clamp(
                    classifier.queue_s, rtt_s / 6, rtt_s / 3
                )
                state.pulse_rate = state.delivery_rate / 4
            return
        cdef Bin *after = timeline.back(0)
        if not self._dip_from_s or after.sent_at_s < self._dip_until_s:
            return
        cdef int age = 1
        while age < timeline.depth - 1 and timeline.back(age).sent_at_s > self._dip_from_s:
            age += 1
        self._dip_from_s = 0
        if age >= timeline.depth:
            return
        cdef Bin *before = timeline.back(age)
        after = timeline.back(timeline.lowest(0, min(1, age - 1)))
        cdef double sent_rate = state.delivery_rate * (
            1 + self._lost_bytes / max(self._carried_bytes, 1)
        )
        cdef double held_bytes = sent_rate * (after.sent_at_s - before.sent_at_s) - (
            after.sent_before_bytes - before.sent_before_bytes
        )
        if held_bytes < state.delivery_rate * rtt_s / 20:
            return
        self._dips += 1
        self._seconds_per_byte += (
            clamp(
                (before.rtt_s - after.rtt_s) / held_bytes,
                -0.25 / state.delivery_rate,
                1.5 / state.delivery_rate,
            )
            - self._seconds_per_byte
        ) / min(self._dips + 1, 12)
