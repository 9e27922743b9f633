"""Answers a queue or a loss: measures the capacity, holds the queue back, and judges the result.

A queue of ours falls by as much as we hold back. A delay that stays flat is the path's own, and
one that does neither is a rival's queue.
"""

cimport cython
from libc.math cimport fabs

from warpproxy.congestion._classifier cimport ALL_CONGESTION, ALL_JITTER, NOT_FORCED, Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._protocol cimport WARP_HUNGRY, WARP_REORDERED, WARP_TIMED_OUT
from warpproxy.congestion._scales cimport Scales
from warpproxy.congestion._timeline cimport BINS, Bin, Timeline, Totals, clamp, lower_mean

# A drain sends at most this part of the capacity, and less where the queue is long.
cdef double DRAIN_GAIN = 0.5
# Packets that stay in order wait for the slowest, which lifts them all by up to this much jitter.
cdef double LIFT_OF_JITTER = 2.5
# The most that one doubtful sign cuts. It grows with the square of their number in a row.
cdef double DOUBTFUL_CUT = 0.035


@cython.final
cdef class Drain:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss
        self._scales = Scales(timeline, classifier)

    cdef void take_back_probe(self, double queued_s, int bins) noexcept:
        """Before a drain of OUR_PROBE: what the probe has left, and how many bins showed it."""
        self._least_s, self._evidence_bins = queued_s, bins

    cdef void begin(self, Cause cause, double capacity, bint again) noexcept:
        """`again` if the drain before this one has just failed."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double now_s = timeline.back(0).end_s
        cdef double margin_s = self._scales.margin_s(capacity)
        cdef double empty_s = classifier.base_s + margin_s / 4
        cdef int age = min(classifier.sure_bins, timeline.depth) - 1
        while age < timeline.depth - 1 and timeline.back(age).rtt_s > empty_s:
            age += 1
        self.onset_s = timeline.back(age).end_s
        if cause != OUR_PROBE:
            self._least_s *= again
            self._evidence_bins = classifier.sure_bins
        if cause == LOSS:
            # The buffer is full, though the base that we believe in may hide that.
            self._least_s = classifier.base_s - classifier.lowest_s
            self._least_s = min(self._least_s, 2 * margin_s)
        if again:
            self._evidence_bins = classifier.steady_bins
            self.onset_s = timeline.back(max(classifier.steady_bins - 1, 0)).end_s
        else:
            self.trusted_capacity = capacity
            self.failures = 0
        if cause == LOSS:
            self.onset_s = min(self._loss.onset_s, now_s - self._scales.round_s())
            self._losses_in_a_row *= now_s - self._lost_s < 8 * self._scales.round_s()
            self._losses_in_a_row, self._lost_s = self._losses_in_a_row + 1, now_s
        self.began_s, self._began_totals = now_s, timeline.totals
        self.cause = cause
        self._capacity_before = capacity

    cdef void add_evidence(self, double allowed_s) noexcept:
        """Take in a bin sent before the drain. A queue over `allowed_s` is more than our probe."""
        cdef Classifier classifier = self._classifier
        if self.cause == OUR_PROBE and classifier.sure_queue_s > allowed_s:
            self.cause = QUEUE
            self.onset_s = self._timeline.back(0).end_s - classifier.sure_bins * (
                classifier.window_s / classifier.window_bins
            )
        self._evidence_bins = (
            classifier.sure_bins if classifier.sure_queue_s and self.cause != OUR_PROBE
            else self._evidence_bins + 1
        )

    cdef bint measure_capacity(self, double capacity, bint bursty) noexcept:
        """While the link is full, it delivers its capacity. False if there is no telling."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double margin_s = self._scales.margin_s(capacity)
        if self.cause == OUR_PROBE or self.cause == FULL_START or timeline.depth < 3:
            return False
        if timeline.flags & WARP_TIMED_OUT:
            return False
        cdef int age = min(max(timeline.age_at(self.onset_s), 2), timeline.depth - 1)
        cdef Bin *first = timeline.back(age)
        cdef Bin *newest = timeline.back(0)
        cdef double span_s = max(newest.end_s - first.end_s, 1e-4)
        cdef double sent_bytes = max(newest.sent_before_bytes - first.sent_before_bytes, 1)
        cdef double sent_rate = sent_bytes / max(newest.sent_at_s - first.sent_at_s, 1e-4)
        cdef double kept = 1 - self._loss.background_ratio
        cdef double grain_s = timeline.segment_bytes / self._capacity_before + 2e-4
        cdef double carried = max(1 - self._loss.excess_bytes(&first.totals) / sent_bytes, 0.1)
        if timeline.flags & WARP_REORDERED:
            # Real losses stay unreceived for a round trip more. Overtaken packets do not.
            carried = max(carried, min(classifier.base_s / max(timeline.unreceived_s, 1e-6), 1))
        cdef double rate = timeline.delivery_rate(age) / kept
        cdef double error = (2 * classifier.error_s(age // 4) + grain_s) / span_s
        cdef double late_rate
        cdef int late_age = min(max(3, age // 3), age)
        cdef double late_floor_s = timeline.back(timeline.lowest(0, late_age)).rtt_s
        cdef bint starved = timeline.starved_share(age) > 0.1
        cdef bint plain = (
            late_floor_s >= classifier.base_s + 2 * classifier.jitter_peak_s + 2 * margin_s
        )
        # Bursts blur every measure, so they must show something plain.
        if (
            bursty or starved or not timeline.flags & WARP_HUNGRY
            or timeline.busy_s() < 6 * self._scales.round_s()
        ) and not plain and (self.cause != LOSS or timeline.flags & WARP_REORDERED):
            return False
        if starved and sent_rate < self._capacity_before / 3 and self.cause != LOSS:
            return False
        if self.cause == LOSS and classifier.sure_queue_s < margin_s:
            # Loss is counted exactly, whereas a rate of ACKs has the jitter in it. Yet what
            # arrived was not lost, whatever the sender took it for.
            rate = max(max(sent_rate, self._capacity_before) * carried, rate * (1 - error))
            error = 0
        elif starved or late_floor_s < classifier.base_s + classifier.noise.swing_s:
            # The link may have idled, so only the shortfall against what we sent tells anything.
            rate *= max(self._capacity_before / sent_rate, 1)
        else:
            # The latest part alone, where the capacity has plainly changed within the span.
            late_rate = timeline.delivery_rate(late_age) / kept
            span_s = max(newest.end_s - timeline.back(late_age).end_s, 1e-4)
            grain_s = timeline.segment_bytes / max(late_rate, 1) + 2e-4
            if fabs(late_rate / max(rate, 1) - 1) > (
                2 * (2 * classifier.error_s(late_age // 4) + grain_s) / span_s
            ):
                rate = late_rate
        # A slower link must stretch the round trip in proportion, or else lose the difference.
        rate = max(rate, self._capacity_before * carried * classifier.base_s / max(
            timeline.level_s(0, 3), classifier.base_s
        ))
        if not plain:
            rate = max(rate, self._least_rate(carried, margin_s))
        # Believe a change as far as it stands out from the error of measuring it.
        cdef double change = min(rate / self._capacity_before - 1, 0)
        cdef double size = max(-change / max(1 + change, 0.01), 0.02)
        self.measured_capacity = self._capacity_before * (
            1 + change * size * size / (size * size + error * error)
        )
        return True

    cdef double _least_rate(self, double carried, double margin_s) noexcept:
        """Heavy jitter mimics one loss or one queue, but too high a rate soon brings another."""
        cdef Classifier classifier = self._classifier
        cdef bint overtaken = (
            self._timeline.flags & WARP_REORDERED and classifier.jitter_s > 2 * margin_s
        )
        if self.cause == LOSS and overtaken:
            return self._capacity_before * (1 - DOUBTFUL_CUT * self._losses_in_a_row ** 2)
        if self.cause == QUEUE and classifier.is_blurred(margin_s):
            return self._capacity_before * carried * (1 - DOUBTFUL_CUT * (1 + self.failures) ** 2)
        return 0

    cdef bint plan(self, double capacity) noexcept:
        """Hold back the queue that was seen, and what has been added to it since. False if none."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double now_s = timeline.back(0).end_s
        cdef double margin_s = self._scales.margin_s(capacity)
        cdef double round_s = self._scales.round_s()
        cdef int age, bins = max(min(self._evidence_bins, timeline.depth), 1)
        cdef double queues_s[BINS]
        cdef double ahead_bytes
        cdef Bin *seen
        for age in range(bins):
            seen = timeline.back(age)
            ahead_bytes = (
                timeline.totals.sent_bytes - seen.sent_before_bytes
                - self._loss.excess_bytes(&seen.totals)
            )
            queues_s[age] = (
                seen.rtt_s - classifier.base_s
                + ahead_bytes / capacity - (now_s - seen.sent_at_s)
            )
        self._level_before_s = timeline.level_s(0, bins)
        cdef double queue_s = max(
            lower_mean(queues_s, bins),
            self._least_s - (timeline.totals.slack_s - self._began_totals.slack_s)
            if now_s == self.began_s or now_s < self.end_s else 0,
        )
        if classifier.forced == ALL_JITTER:
            queue_s = 0
        elif classifier.forced == ALL_CONGESTION:
            queue_s = max(queue_s, classifier.queue_s)
        # A little more than all of it, so that the base RTT is seen again.
        queue_s += margin_s / 8
        if self.cause == OUR_PROBE and not classifier.floor.sharp:
            # A lifted base may hide as much queue as it is unsure.
            queue_s += min(classifier.base_s - classifier.lowest_s, classifier.window_error_s)
        if now_s == self.began_s:
            self.end_s = now_s
        cdef bint holding = queue_s > 0 and (now_s <= self.end_s or queue_s > margin_s)
        if holding:
            self.pulse_rate = capacity * clamp(1 - queue_s / round_s, 0.2, DRAIN_GAIN)
            self.end_s = now_s + queue_s / (1 - self.pulse_rate / capacity)
        else:
            self.end_s = min(self.end_s, now_s)
        classifier.disturb(self.began_s, self.end_s)
        return holding

    cdef bint was_false_alarm(self, double margin_s) noexcept:
        """The delay has come down to the base, by far more than we have drained."""
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = self._timeline.back(0)
        cdef double drained_s = max(newest.slack_before_s - self._began_totals.slack_s, 0)
        return (
            self.cause == QUEUE and not self.failures and classifier.forced == NOT_FORCED
            and newest.rtt_s + drained_s < min(
                classifier.base_s + margin_s / 4 + classifier.error_s(1),
                self._level_before_s - 3 * classifier.error_s(1),
            )
            and not self._loss.alarmed
        )

    cdef bint was_reordering(self) noexcept:
        """Most of the packets that we took for lost have turned up twice."""
        cdef Totals *totals = &self._timeline.totals
        cdef Totals *before = &self._timeline.back(self._timeline.age_at(self.onset_s)).totals
        return self._timeline.flags & WARP_REORDERED and (
            totals.duplicate_bytes - before.duplicate_bytes > 2 * self._loss.excess_bytes(before)
        )

    cdef bint has_settled(self, double margin_s) noexcept:
        """The delay since the drain is known well, or is plainly low, or plainly high."""
        cdef Classifier classifier = self._classifier
        cdef int bins = classifier.steady_bins
        cdef double left_s = self._timeline.level_s(0, bins) - classifier.base_s - margin_s / 2
        return (
            bins >= classifier.window_bins or left_s < -3 * classifier.error_s(bins)
            or bins >= 4
            and left_s > LIFT_OF_JITTER * classifier.jitter_peak_s + 4 * classifier.error_s(bins)
        )

    cdef Outcome judge(self, double margin_s, bint rival_is_near) noexcept:
        """What draining did to the delay says whose it is."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double level_s = timeline.level_s(0, classifier.steady_bins)
        cdef double left_s = level_s - classifier.base_s
        cdef double error_s = classifier.error_s(classifier.steady_bins)
        if classifier.forced != NOT_FORCED or left_s < margin_s / 2 + 2 * error_s:
            return EMPTIED

        self.failures += 1
        cdef double drained_s = timeline.totals.slack_s - self._began_totals.slack_s
        cdef double fall_s = self._level_before_s - level_s
        cdef int age = timeline.age_at(self.began_s + level_s)
        cdef double range_s = timeline.range_s(age)
        # One cliff may have been another flow's leaving.
        cdef double swing_s = min(classifier.noise.swing_s, 1.5 * classifier.jitter_s)
        cdef bint lifted = (
            min(swing_s, classifier.jitter_s) > margin_s
            and level_s < classifier.lowest_s + LIFT_OF_JITTER * min(
                classifier.jitter_peak_s, 1.5 * classifier.jitter_s
            ) * (
                # The more packets there are to wait for, the higher, but then it is also steady.
                2 if self.failures > 1 and fall_s < 3 * error_s else 1
            )
            and -3 * error_s < fall_s < 0.7 * drained_s
            and self._loss.excess_bytes(&timeline.back(classifier.steady_bins // 2).totals)
            <= (self._loss.doubt_packets() + 1) * timeline.segment_bytes
        )
        cdef bint flat = (
            fabs(fall_s) < 3 * error_s + margin_s / 4
            and range_s < 1.5 * swing_s + margin_s / 4
            and self._loss.excess_bytes(&self._began_totals)
            <= (self._loss.doubt_packets() + 1) * timeline.segment_bytes
        )
        # Only a long pause would show in a queue of which little is ours.
        cdef double telling_s = level_s / 3 + 2 * (swing_s + margin_s)
        cdef bint rerouted = flat and drained_s > 0.8 * telling_s
        # The delay read from the flight drifts a little with the sender's own mistakes.
        if timeline.flags & WARP_REORDERED and fall_s < 0.7 * drained_s and (
            left_s < max(0.6 * classifier.jitter_s, 0.85 * classifier.jitter_peak_s)
            and level_s < classifier.lowest_s + 1.75 * classifier.jitter_peak_s
        ):
            rerouted, lifted = True, True
        if not rerouted and rival_is_near:
            return RIVAL_IS_BACK
        if lifted or rerouted:
            classifier.rebase(level_s, not lifted)
            return REBASED
        if self.failures < (5 if flat or fall_s > left_s else 3):
            self._least_s = telling_s if flat else 0
            return STILL_GROWING if fall_s < 0 else STILL_QUEUED
        return RIVAL
