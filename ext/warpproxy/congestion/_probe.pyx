"""Asks whether the link has more room.

A probe sends a few milliseconds more than the capacity, once. If the link is full, the floor of
the RTT rises by just that much and stays there. Any one low sample shows that it is not.
"""

cimport cython
from libc.math cimport hypot

from warpproxy.congestion._classifier cimport ALL_JITTER, Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._scales cimport Scales
from warpproxy.congestion._timeline cimport BINS, Bin, Timeline, clamp, lower_mean

# A first probe goes this part over the capacity. Each one that finds room doubles it.
cdef double PROBE_GAIN = 0.25
# A probe must stand this many standard errors out of the jitter.
cdef double PROBE_ERRORS = 2.2
# The log of the odds at which we believe that the link is far from full.
cdef double ROOM_EVIDENCE = 2
# The least growth for each earlier probe in a row that found room, where jitter hides how much.
cdef double BET_GAIN = 0.15
# Where jitter hides a probe, the capacity rises until a queue or a loss shows. Each bet doubles.
cdef double FIRST_BLIND_BET = 0.05
cdef double LARGEST_BLIND_BET = 0.25
# For this long after the link was plainly full, there are no such bets.
cdef double CONFIRMED_FOR_S = 5


@cython.final
cdef class Probe:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss
        self._scales = Scales(timeline, classifier)

    cdef void begin(self, double capacity) noexcept:
        cdef Classifier classifier = self._classifier
        self._send(0, min(classifier.steady_bins, 2 * classifier.window_bins), capacity)

    cdef void enlarge(self, double capacity) noexcept:
        """Follow a probe that found room with a larger one."""
        self._send(self._step + 1, self.bins, capacity)

    cdef void expect_room(self, bint likely) noexcept:
        """Where room is likely, the next probe needs half the evidence for it."""
        self._room_evidence = ROOM_EVIDENCE / 2 * likely

    cdef void confirm_full(self) noexcept:
        """The link has plainly been full at about this capacity."""
        self.confirmed_until_s = self._timeline.back(0).end_s + CONFIRMED_FOR_S
        self.bet = 0

    cdef double own_queue_s(self) noexcept:
        """The queue that is no news: the probe, and what stood before it."""
        cdef double standing_s = max(self._reference_s - self._classifier.base_s, 0)
        return max(self._timeline.back(0).built_before_s, self.size_s) + standing_s

    cdef double top_up_s(self, double capacity, double pulse_rate) noexcept:
        """How long to pulse again, where a stall or a gap in the data let the queue run out."""
        cdef double missing_s = self.size_s - self._timeline.totals.built_s
        if missing_s > self.size_s / 4 + self._scales.grain_s(capacity) / 2:
            return missing_s / max(pulse_rate / capacity - 1, PROBE_GAIN)
        return 0

    cdef Finding judge(self, double capacity, double recent_capacity) noexcept:
        """Take in the newest bin."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        cdef double patience_s = 4 * (classifier.mean_rtt_s + classifier.window_s) + 1
        cdef int bins = classifier.steady_bins
        if newest.sent_at_s < self.pulse_end_s or not 0 < bins < timeline.depth or (
            timeline.back(bins - 1).sent_at_s < self._began_s
        ):
            return UNANSWERED if newest.end_s > self.pulse_end_s + patience_s else PENDING
        return self._weigh(bins, capacity, recent_capacity)

    cdef void _send(self, int step, int reference_bins, double capacity) noexcept:
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double first_s = max(
            self._scales.margin_s(capacity),
            (PROBE_ERRORS - self.times_full / 4.0) * classifier.window_error_s,
        )
        if step == 0 or reference_bins >= classifier.window_bins:
            self._reference_s = timeline.level_s(0, reference_bins)
            self._reference_error_s = classifier.error_s(reference_bins)
        self._began_s, self._began_totals = timeline.back(0).end_s, timeline.totals
        timeline.totals.built_s = timeline.back(0).totals.built_s = 0
        self._step = step
        self.size_s = min(first_s * (1 << min(step, 8)), max(self._scales.round_s(), 4 * first_s))
        cdef double gain = min(PROBE_GAIN * (1 << min(step, 8)), 1)
        self.pulse_rate = (1 + gain) * capacity
        self.pulse_end_s = self._began_s + self.size_s / gain
        classifier.disturb(self._began_s, self.pulse_end_s)

    cdef bint _saw_nothing(self, double margin_s) noexcept:
        """Neither this probe nor anything of late has plainly shown a full link."""
        cdef Classifier classifier = self._classifier
        return (
            classifier.jitter_s > margin_s and not classifier.floor.sharp
            and classifier.sure_queue_s < self.size_s / 2
            and self._timeline.back(0).end_s > self.confirmed_until_s
        )

    cdef Finding _weigh(self, int bins, double capacity, double recent_capacity) noexcept:
        """Compare the delay since the pulse with the delay before it."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        cdef double margin_s = self._scales.margin_s(capacity)
        cdef int age
        cdef double built_s = 0
        cdef double unbuilt_s[BINS]
        for age in range(bins):
            built_s += max(timeline.back(age).built_before_s, 0) / bins
            unbuilt_s[age] = timeline.back(age).rtt_s - max(timeline.back(age).built_before_s, 0)
        cdef double lost_s = max(
            self._loss.excess_bytes(&self._began_totals)
            - self._loss.doubt_packets() * timeline.segment_bytes / 2,
            0,
        ) / capacity
        # The part of the probe that the link took in its stride.
        cdef double carried_s = self._reference_s - lower_mean(unbuilt_s, bins) - lost_s
        if classifier.forced == ALL_JITTER:
            carried_s = built_s
        cdef double error_s = hypot(classifier.error_s(bins), self._reference_error_s)
        error_s += self._scales.resolution_s(capacity)
        cdef double waited_s = newest.sent_at_s - self.pulse_end_s
        cdef bint enough = bins >= classifier.window_bins and bins >= 4
        # Among other flows part of it vanishes into their share, so we ask for nearly all.
        cdef double left_s = clamp(2 * error_s, built_s / 8, 0.4 * built_s)
        # The log of the odds that the probe vanished, against its having stayed in the queue.
        cdef double evidence = (carried_s - built_s + left_s) * built_s / (error_s * error_s)
        cdef bint no_queue = (
            timeline.level_s(0, bins) - classifier.base_s
            < margin_s / 2 + 2 * error_s + classifier.jitter_s / 2
        )
        cdef bint found_room = built_s > self.size_s / 2 and no_queue and (
            evidence + self._room_evidence > ROOM_EVIDENCE * (1 if enough else 2)
        )
        if not (found_room or enough):
            return PENDING

        self._room_evidence = clamp(self._room_evidence + evidence, 0, 0.75 * ROOM_EVIDENCE)
        # Too low a capacity is the worse mistake, since too high a one soon shows.
        if carried_s < 0:
            error_s *= 3
        carried_s = min(carried_s, built_s) * carried_s ** 2 / (carried_s ** 2 + error_s ** 2)
        cdef double gain = 0
        if carried_s > 0 or built_s > self.size_s / 2:
            gain = max(carried_s / (self.pulse_end_s - self._began_s + 0.7 * waited_s), -0.1)
        # A long wait dilutes what a probe proves, so from the second one on we bet on more.
        if found_room and error_s > margin_s / 4:
            gain = max(gain, min(BET_GAIN * self._step, 0.5))
        if found_room and recent_capacity > 1.2 * capacity:
            gain = max(gain, min(0.9 * recent_capacity / capacity - 1, 0.5))
        if lost_s and not self._step:
            self.confirm_full()
        cdef bint blind = not found_room and self._saw_nothing(margin_s) and (
            classifier.is_blurred(margin_s) or capacity < far_below(recent_capacity)
            or carried_s > 0.4 * built_s
        )
        self.bet = clamp(2 * self.bet, FIRST_BLIND_BET, LARGEST_BLIND_BET) if blind else 0
        if blind:
            gain = max(gain, self.bet)
        self.gain, self.bins = gain, bins
        self.queued_s = built_s - lost_s - max(carried_s, 0)
        self.times_full = 0 if carried_s > built_s / 2 or blind else min(self.times_full + 1, 3)
        return ROOM if found_room else FULL
