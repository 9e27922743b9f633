"""Two laws for paths on which no rate is right for long. In both, ACKs clock out a window.

RIDE    The capacity itself jumps about, as on a radio link. Only a queue lets us use what comes
        without warning, so we keep a cushion, just large enough that it seldom runs dry.
COMPETE Someone else keeps a queue, and backing off would only hand them the link. A pause of T
        lowers the RTT by T times our share, so we can measure that share. We steer it to a half,
        and give way on loss as the other flows do.

Every few seconds we take our own bytes out of the queue, at a time set by the wall clock so that
all proxies do it together. A queue that stays is someone else's.
"""

cimport cython
from libc.math cimport INFINITY, exp, fabs, floor

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._protocol cimport WARP_HUNGRY, WARP_REORDERED, WARP_TIMED_OUT
from warpproxy.congestion._timeline cimport Bin, Timeline, clamp

cdef double RATE_MEMORY_S = 0.3
cdef double USUAL_MEMORY_S = 8
cdef double PART_OF_USUAL = 0.6
cdef double RIDE_GAIN = 3
cdef double LONGEST_CUSHION_S = 0.11
# The cushion grows while it is dry and shrinks while it is not: it is dry for 2% of the time.
cdef double CUSHION_GROWTH_PER_S = 5
cdef double CUSHION_DECAY_PER_S = 0.1
# Delivery within this of itself, for long enough, is a capacity that can be paced to.
cdef double STEADY_WITHIN = 0.05
cdef double FIRST_PATIENCE_S = 1
cdef double LONGEST_PATIENCE_S = 30

cdef double FAIR_SHARE = 0.5
cdef double ALONE_ABOVE = 0.85
# The part of the way to a fair share that one round trip goes.
cdef double SHARE_GAIN = 0.06
cdef double BACK_OFF = 0.85
# A flow that heeds loss cannot hold a link that loses this much, so the rival does not heed it.
cdef double HEEDLESS_LOSS = 0.002
cdef double HEEDLESS_BIAS = 0.7
cdef double ASIDE_EVERY_S = 2


@cython.final
cdef class WindowLaw:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss
        self._patience_s = FIRST_PATIENCE_S

    cdef void begin(self, double rate, bint competing, double margin_s) noexcept:
        self._now_s = self._timeline.back(0).end_s
        self._began_s = self._steady_since_s = self._rate_checked_s = self._now_s
        self._seen_empty_s = self._now_s
        self._aside_until_s = self._next_aside_s = self.pulse_until_s = 0
        cdef Classifier classifier = self._classifier
        if self._now_s - self._left_s < 2 * self._patience_s:
            self._patience_s = min(4 * self._patience_s, LONGEST_PATIENCE_S)
        else:
            self._patience_s = FIRST_PATIENCE_S
        if not competing:
            classifier.base_s = min(
                classifier.base_s, classifier.lowest_s + 2 * classifier.jitter_s
            )
        self._cushion_s = max(self._cushion_s, 2 * classifier.queue_s, classifier.base_s)
        self._buffer_s = INFINITY
        self._cushioned_s = self._now_s
        self.stuck = False
        self.delivery_rate = self.usual_rate = rate
        self.competing, self.unsteady = False, not competing
        if competing:
            self._begin_competing()
        self.step(margin_s)

    cdef bint step(self, double margin_s) noexcept:
        """Take in the newest bin. False when pacing would do better again."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        self._elapsed_s = min(newest.end_s - self._now_s, classifier.mean_rtt_s)
        self._now_s, self._margin_s = newest.end_s, margin_s
        if newest.rtt_s < classifier.base_s + margin_s / 2 + classifier.window_error_s:
            self._seen_empty_s = self._now_s
        if self._aside_until_s:
            return self._step_aside()

        cdef int age = timeline.age_at(self._now_s - classifier.mean_rtt_s)
        cdef double rate = timeline.delivery_rate(age)
        cdef double memory_s = (
            classifier.mean_rtt_s if self.competing
            else min(RATE_MEMORY_S, 8 * classifier.mean_rtt_s + classifier.jitter_peak_s)
        )
        if age and (rate > self.delivery_rate or timeline.starved_share(age) < 0.1):
            if rate > self.delivery_rate and not self.competing:
                memory_s /= 2
            self.delivery_rate += (rate - self.delivery_rate) * (
                1 - exp(-self._elapsed_s / memory_s)
            )
            memory_s = min(USUAL_MEMORY_S, self._now_s - self._began_s + memory_s)
            self.usual_rate += (rate - self.usual_rate) * (1 - exp(-self._elapsed_s / memory_s))
        cdef bint needed = self._compete() if self.competing else self._ride()

        cdef double period_s = ASIDE_EVERY_S * (4 if classifier.base_s > 0.2 else 1)
        if self._now_s >= self._next_aside_s:
            if self._next_aside_s and self._now_s - self._seen_empty_s > period_s / 2:
                self._aside_from_s = self._now_s
                self._aside_until_s = self._now_s + classifier.mean_rtt_s + classifier.base_s / 2
                self._aside_bytes = self.window_bytes
                self.window_bytes = 0.9 * self.delivery_rate * classifier.base_s
            self._next_aside_s = -self.wall_clock_offset_s + period_s * (
                floor((self._now_s + self.wall_clock_offset_s) / period_s) + 1
            )
        return needed

    cdef bint _step_aside(self) noexcept:
        cdef Classifier classifier = self._classifier
        self._loss.forgive()
        if self._now_s >= self._aside_until_s:
            self.window_bytes = self._aside_bytes
        cdef bint emptied = self._seen_empty_s > self._aside_from_s
        cdef double answered_s = self._aside_until_s + classifier.base_s / 4
        if not emptied and self._timeline.back(0).sent_at_s < answered_s:
            return True
        self._aside_until_s = self._dip_until_s = 0
        cdef double level_s = self._timeline.level_s(0, 4)
        if not emptied and classifier.jitter_s > 2 * self._margin_s and (
            level_s < classifier.lowest_s + min(3 * classifier.jitter_s, 2 * classifier.lowest_s)
        ) and not self._timeline.flags & WARP_REORDERED:
            # No more than packets add by waiting for each other.
            classifier.rebase(level_s, False)
            self._seen_empty_s, emptied = self._now_s, True
        if self.competing:
            # Other proxies have stepped aside with us, and none of them will be back.
            self.alone = emptied
            return not emptied
        # On a link that fades, the queue may have been ours all the same.
        if not emptied and (
            classifier.is_smooth(self._margin_s)
            or self._now_s - self._seen_empty_s > 2.5 * ASIDE_EVERY_S
        ):
            self._begin_competing()
        return True

    cdef bint _ride(self) noexcept:
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = self._timeline.back(0)
        cdef double change_per_s = -CUSHION_DECAY_PER_S
        cdef double packet_s = self._timeline.segment_bytes / self.delivery_rate
        if newest.rtt_s > classifier.base_s + min(self._margin_s, self._cushion_s / 3):
            self._queued_s = self._now_s
        elif self._timeline.starved_share(min(8, self._timeline.depth - 1)) == 0:
            change_per_s = CUSHION_GROWTH_PER_S
        self.has_room = self._now_s - self._queued_s > 3 * classifier.mean_rtt_s + 4 * packet_s
        self._cushion_s *= exp(change_per_s * self._elapsed_s)
        if self._loss.alarmed or self._loss.marked:
            if newest.sent_at_s > self._backed_off_s:
                self._backed_off_s = self._now_s
                self._cushion_s = (
                    BACK_OFF * (self._cushion_s + classifier.base_s) - classifier.base_s
                )
                self._buffer_s = max(self._cushion_s, packet_s)
                self.usual_rate = min(
                    self.usual_rate, max(BACK_OFF * self.usual_rate, self.delivery_rate)
                )
            self._loss.forgive()
        self._buffer_s *= exp(
            self._elapsed_s / max(32 * classifier.mean_rtt_s, 1000 * packet_s, 0.25)
        )
        cdef double least_s = max(2 * self._margin_s, classifier.base_s, 2 * classifier.jitter_s)
        self._cushion_s = min(
            max(self._cushion_s, min(self._buffer_s, least_s)),
            max(LONGEST_CUSHION_S, 1.5 * classifier.base_s),
            2 * self._buffer_s,
        )
        # A fading link tends to come back, and a window that has shrunk with it would miss that.
        cdef double rate = self.delivery_rate
        if not classifier.is_smooth(self._margin_s):
            rate = max(rate, PART_OF_USUAL * self.usual_rate)
        self.window_bytes = rate * (classifier.base_s + self._cushion_s + 2 * packet_s)
        self.rate = RIDE_GAIN * rate
        # A link that fades throws the delay about. One that has only got longer holds it.
        cdef int age = self._timeline.age_at(self._now_s - 4 * classifier.mean_rtt_s)
        cdef bint held = classifier.is_smooth(self._margin_s) or (
            self._timeline.range_s(age) < min(2 * classifier.jitter_s, newest.rtt_s / 2)
        )
        if not held or (
            newest.rtt_s < 1.25 * self.window_bytes / self.delivery_rate + self._margin_s / 4
            and self.delivery_rate > 0.75 * self.usual_rate
        ):
            self._cushioned_s = self._now_s
        self.stuck = self._now_s - self._cushioned_s > max(8 * newest.rtt_s, 0.2)
        # Between an application's bursts no cushion can be kept, and each would overshoot.
        cdef bint starved = self._timeline.starved_share(
            self._timeline.age_at(self._now_s - max(RATE_MEMORY_S, 4 * classifier.mean_rtt_s))
        ) > 0.1
        # Nor can one be kept in a buffer that is shorter than the jitter.
        cdef bint shallow = self._buffer_s < min(classifier.jitter_s, classifier.base_s) / 2
        if self.stuck or starved or shallow or self._is_steady():
            self._left_s = self._now_s
            return False
        return True

    cdef bint _is_steady(self) noexcept:
        cdef Classifier classifier = self._classifier
        cdef double span_s = max(RATE_MEMORY_S, 2 * classifier.mean_rtt_s)
        if self._now_s - self._rate_checked_s < span_s:
            return False
        cdef double rate = self._timeline.delivery_rate(self._timeline.age_at(self._rate_checked_s))
        cdef double tolerance = STEADY_WITHIN + min(
            4 * classifier.window_error_s / span_s, STEADY_WITHIN
        )
        self._rate_checked_s = self._now_s
        if not self._steady_rate or fabs(rate - self._steady_rate) > tolerance * rate:
            self._steady_since_s = self._now_s
        self._steady_rate = rate
        return self._now_s - self._steady_since_s > max(
            self._patience_s, 2.5 * span_s, 8 * classifier.jitter_peak_s
        )

    cdef void _begin_competing(self) noexcept:
        self.competing = True
        self._compete_bytes = self.delivery_rate * self._timeline.back(0).rtt_s
        self._dip_until_s = self._dips = self._lost_bytes = self._carried_bytes = 0
        self._seconds_per_byte = FAIR_SHARE / self.delivery_rate
        self._seen = self._timeline.totals

    cdef bint _compete(self) noexcept:
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        cdef double rtt_s = classifier.mean_rtt_s
        self._measure_share()
        cdef double share = self.delivery_rate * self._seconds_per_byte
        cdef double lost_bytes = self._loss.excess_bytes(&self._seen)
        cdef double kept = exp(-self._elapsed_s / (32 * rtt_s))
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
            if newest.sent_at_s > self._backed_off_s:
                self._backed_off_s = self._now_s
                self._compete_bytes *= BACK_OFF
            self._loss.forgive()
        # A rival that overflows the buffer moves the queue so much that our dips read deep.
        if loss_ratio > HEEDLESS_LOSS:
            share *= HEEDLESS_BIAS
        if share > FAIR_SHARE or timeline.flags & WARP_HUNGRY:
            self._compete_bytes *= exp(
                SHARE_GAIN * (1 - share / FAIR_SHARE) * 2 * self._elapsed_s / rtt_s
            )
        self._compete_bytes = clamp(
            self._compete_bytes,
            4 * timeline.segment_bytes,
            2 * self.delivery_rate * (rtt_s + classifier.jitter_peak_s),
        )
        self.window_bytes = self._compete_bytes
        self.rate = 1.25 * max(self.delivery_rate, self._compete_bytes / newest.rtt_s)
        self.alone = self._dips >= 4 and share > ALONE_ABOVE
        if self.alone:
            return False
        # The queue has been gone for two round trips.
        cdef int age = timeline.age_at(self._now_s - 2 * rtt_s)
        cdef double empty_s = classifier.base_s + self._margin_s + classifier.jitter_s / 2
        while age >= 0 and timeline.back(age).rtt_s < empty_s:
            age -= 1
        return age >= 0

    cdef void _measure_share(self) noexcept:
        """Pause for a moment, and see how far the RTT falls for each byte held back."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double rtt_s = classifier.mean_rtt_s
        if not self._dip_until_s or (
            not self._dip_from_s and self._now_s > self._dip_until_s + 2.7 * rtt_s
        ):
            if timeline.flags & WARP_HUNGRY:
                self._dip_from_s = self._now_s
                self._dip_until_s = self.pulse_until_s = self._now_s + clamp(
                    classifier.queue_s, rtt_s / 6, rtt_s / 3
                )
                self.pulse_rate = self.delivery_rate / 4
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
        cdef double sent_rate = self.delivery_rate * (
            1 + self._lost_bytes / max(self._carried_bytes, 1)
        )
        cdef double held_bytes = sent_rate * (after.sent_at_s - before.sent_at_s) - (
            after.sent_before_bytes - before.sent_before_bytes
        )
        if held_bytes < self.delivery_rate * rtt_s / 20:
            return
        self._dips += 1
        self._seconds_per_byte += (
            clamp(
                (before.rtt_s - after.rtt_s) / held_bytes,
                -0.25 / self.delivery_rate,
                1.5 / self.delivery_rate,
            )
            - self._seconds_per_byte
        ) / min(self._dips + 1, 12)
