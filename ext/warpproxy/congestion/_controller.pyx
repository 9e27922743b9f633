"""Turns a path's verdicts into a rate and a window.

The path is a bottleneck of some capacity, a base RTT, and jitter that our rate does not change.
We pace just under the capacity, and give the window room for the jitter.

    STARTUP --> DRAIN <--- queue, loss or ECN mark ---+
                |  ^ \\                                |
                |  |  +--- the queue is gone ---> CRUISE
                |  |                                  |  now and then
                |  +------ the link was full ---- PROBE <--+
                |                                     +----+ it was not: a larger probe
                +--- capacity keeps changing ----> RIDE     } the window leads:
                +--- the queue is someone else's -> COMPETE } see _window.pyx

A probe sends a few milliseconds more than the capacity, once. If the link is full, the floor of
the RTT rises by just that much and stays there. Any one low sample shows that it is not.
"""

cimport cython
from libc.math cimport INFINITY, exp, fabs, hypot, sqrt

from warpproxy.congestion._classifier cimport ALL_CONGESTION, ALL_JITTER, NOT_FORCED, Classifier
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._protocol cimport WARP_HUNGRY, WARP_REORDERED, WARP_TIMED_OUT
from warpproxy.congestion._startup cimport Startup
from warpproxy.congestion._timeline cimport BINS, Bin, Timeline, Totals, clamp, lower_mean
from warpproxy.congestion._window cimport WindowLaw

STATE_NAMES = ("startup", "cruise", "probe", "drain", "ride", "compete")

# Sending at 2 / ln 2 times the delivery rate doubles it every round trip.
cdef double STARTUP_GAIN = 2.89
cdef double INITIAL_PACKETS = 10
# The queue that we may cause at 100 Mbit/s. It goes with 1 / sqrt(rate), so that slower flows
# probe harder, and shares converge.
cdef double MARGIN_S = 0.004
cdef double MARGIN_RATE = 12e6
# Under capacity, so that an error in it drains away instead of piling up.
cdef double CRUISE_GAIN = 0.99
cdef double CRUISE_GAIN_AFTER_LOSS = 0.98
cdef double PROBE_GAIN = 0.25
# A probe must stand this many standard errors out of the jitter.
cdef double PROBE_ERRORS = 2.2
cdef double BURST_S = 0.001
cdef double LARGE_BURSTS_UNDER_S = 0.004
# The window covers a stall this long. A longer one is an outage, and a window for it is bloat.
cdef double LONGEST_STALL_S = 0.25
cdef double DRAIN_GAIN = 0.5
# The log of the odds at which we believe that the link is far from full.
cdef double ROOM_EVIDENCE = 2
cdef double CAPACITY_MEMORY_S = 20
cdef double LONGEST_REST_S = 2
cdef double BET_GAIN = 0.15
# A capacity that collapses twice within about a second cannot be paced to.
cdef double COLLAPSE_MEMORY_S = 3
cdef double VOLATILE_COLLAPSES = 1.6
# Packets that stay in order wait for the slowest, which lifts them all by up to this much jitter.
cdef double LIFT_OF_JITTER = 2.5
cdef double LEAST_PACKETS_PER_S = 8


@cython.final
cdef class Controller:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss
        self._startup = Startup(timeline, classifier, loss)
        self._window_law = WindowLaw(timeline, classifier, loss)
        self.max_rate = INFINITY

    cdef void begin(self, double now_s, double rate) noexcept:
        """Start searching from `rate`, or from an initial window a round trip if that is more."""
        self._now_s = now_s
        self._random = <unsigned long long>(now_s * 1e6)
        self.capacity = max(
            rate, INITIAL_PACKETS * self._timeline.segment_bytes / max(self._round_s(), 0.002)
        )
        self._startup.begin(now_s, self.capacity)
        self._enter(STARTUP)

    cdef void resume(self, double now_s) noexcept:
        """After a pause the model stands, but whatever we were waiting to see is gone."""
        self._now_s = now_s
        if self.state == DRAIN and (self._cause == QUEUE or self._cause == LOSS):
            # The cut was never confirmed, and a burst's end is a poor place to measure.
            self.capacity = max(self.capacity, sqrt(self.capacity * self._trusted_capacity))
        if self.state == PROBE or self.state == DRAIN:
            self._enter(CRUISE)
        self._classifier.disturb(now_s, now_s + self._classifier.jitter_s)
        self._loss.forgive()

    cdef void step(self) noexcept:
        """Take in the newest bin, and renew the orders."""
        cdef Bin *newest = self._timeline.back(0)
        self._now_s = newest.end_s
        self._loss.update(
            self._round_s(),
            (self.state == CRUISE or self.state == DRAIN) and newest.sent_at_s > self._calm_from_s
            and self._classifier.sure_queue_s < self.margin_s() + 3 * self._classifier.jitter_s
            or self.state == RIDE and self._window_law.has_room,
        )
        if newest.sent_at_s < self._answered_s:
            self._loss.forgive()
        if CRUISE <= self.state <= DRAIN and self._is_fading():
            self._begin_window_law(RIDE)
        elif self.state == STARTUP:
            self._start()
        elif self.state == CRUISE:
            self._cruise()
        elif self.state == PROBE:
            self._probe()
        elif self.state == DRAIN:
            self._drain()
        else:
            self._follow_window_law()
        self._finish_orders()

    cdef void observe(self) noexcept:
        """Take in the newest bin while another algorithm sends. The orders are only advice."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        self._now_s = timeline.back(0).end_s
        cdef int age = timeline.age_at(self._now_s - max(4 * self._round_s(), 0.25))
        cdef double rate = timeline.delivery_rate(age)
        if age >= 2 and (
            rate > self.capacity or classifier.congested and timeline.starved_share(age) < 0.1
        ):
            self.capacity = rate
        # We cannot drain, so a delay that has not moved for the whole timeline is the path's.
        cdef int oldest = timeline.depth - 1
        cdef double floor_s = timeline.back(timeline.lowest(0, oldest)).rtt_s
        if (
            classifier.congested
            and self._now_s - timeline.back(oldest).end_s > 3
            and classifier.mean_rtt_s - floor_s < classifier.jitter_s + floor_s / 50
            and timeline.starved_share(oldest) > 0.5
        ):
            classifier.rebase(floor_s, True)
        self.state = DRAIN if classifier.congested else CRUISE
        self._cruise_gain = DRAIN_GAIN if classifier.congested else CRUISE_GAIN
        self._finish_orders()

    cdef double margin_s(self) noexcept:
        """The queue that a first probe builds: small, yet clear of the packets' own grain."""
        cdef double round_s = self._round_s()
        cdef double margin_s = MARGIN_S * sqrt(MARGIN_RATE / self.capacity)
        return max(min(margin_s, round_s / 5), self._grain_s(), round_s / 16)

    cdef double _grain_s(self) noexcept:
        return max(4 * self._timeline.segment_bytes / self.capacity, 2 * BURST_S)

    cdef bint _is_coarse(self) noexcept:
        """A round trip or the buffer holds so few bursts that only ACKs can space them well."""
        return self._classifier.forced == NOT_FORCED and (
            self._round_s() < 2 * self._grain_s() or self._now_s < self._bursts_overflow_until_s
        )

    cdef double _round_s(self) noexcept:
        """A usual round trip with no queue."""
        return max(self._classifier.base_s + self._classifier.jitter_s / 4, 1e-4)

    cdef void _enter(self, State state) noexcept:
        self.state = state
        self._entered_s = self._now_s
        self._entered_totals = self._timeline.totals
        self.pulse_until_s = 0

    cdef void _start(self) noexcept:
        cdef bint full = self._startup.link_is_full()
        self.capacity = max(self._startup.best_rate, self._startup.guessed_rate)
        self._classifier.disturb(0, self._now_s)
        if full:
            self.capacity = self._startup.capacity()
            self._room_evidence = ROOM_EVIDENCE / 2
            # The repair of the overshoot's losses shakes a delay that is read from the flight.
            self._noise_is_ours = self._timeline.flags & WARP_REORDERED
            self._cruise_gain = CRUISE_GAIN
            if self._is_coarse() or self._is_fading() and (
                self._classifier.noise.swing_s > self._classifier.base_s / 2
                and self._classifier.sure_queue_s
                > 2 * self._classifier.base_s + self._classifier.jitter_peak_s
            ):
                self._begin_window_law(RIDE)
            else:
                self._begin_drain(FULL_START)

    cdef void _begin_cruise(self) noexcept:
        self._enter(CRUISE)
        self._failed_drains = 0
        # At random, so that proxies which share a link do not probe in step.
        self._random = self._random * 6364136223846793005ULL + 1442695040888963407ULL
        cdef double rounds = 0.5 + 2.0 * (self._random >> 40) / (1 << 24)
        cdef double wait_s = rounds * (self._round_s() + 8 * self.margin_s())
        # Where a probe's queue must stand for long, a link that has proved steady is asked less.
        wait_s += min(rounds * self._full_probes * self._classifier.window_s, LONGEST_REST_S)
        self._next_probe_s = self._now_s + wait_s * (1 + self._loss_caution)
        if self._cause != OUR_PROBE and self.capacity < 0.7 * self._trusted_capacity:
            # A deep cut may be a mistake, and that would cost more than one probe.
            self._next_probe_s = self._now_s

    cdef void _cruise(self) noexcept:
        cdef Classifier classifier = self._classifier
        if self._answer_congestion(0):
            return
        if self._is_coarse():
            self._begin_window_law(RIDE)
        elif (
            self._now_s >= self._next_probe_s
            and classifier.steady_bins >= classifier.window_bins
            and self._timeline.flags & WARP_HUNGRY
            and self.capacity < self.max_rate
        ):
            self._begin_probe(0, min(classifier.steady_bins, 2 * classifier.window_bins))

    cdef void _begin_probe(self, int step, int reference_bins) noexcept:
        cdef Classifier classifier = self._classifier
        cdef double first_s = max(
            self.margin_s(), (PROBE_ERRORS - self._full_probes / 4.0) * classifier.window_error_s
        )
        if step == 0 or reference_bins >= classifier.window_bins:
            self._reference_s = self._timeline.level_s(0, reference_bins)
            self._reference_error_s = classifier.error_s(reference_bins)
        self._enter(PROBE)
        self._timeline.totals.built_s = self._timeline.back(0).totals.built_s = 0
        self._probe_step = step
        self._probe_s = min(first_s * (1 << min(step, 8)), max(self._round_s(), 4 * first_s))
        cdef double gain = min(PROBE_GAIN * (1 << min(step, 8)), 1)
        self.pulse_rate = (1 + gain) * self.capacity
        self.pulse_until_s = self._pulse_end_s = self._now_s + self._probe_s / gain
        classifier.disturb(self._now_s, self._pulse_end_s)
        self._calm_from_s = INFINITY

    cdef void _probe(self) noexcept:
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        cdef double standing_s = max(self._reference_s - classifier.base_s, 0)
        if self._answer_congestion(max(newest.built_before_s, self._probe_s) + standing_s):
            return
        # A stall or a gap in the data lets the probe's queue run out, so top it up.
        cdef double missing_s = self._probe_s - timeline.totals.built_s
        cdef double pulse_gain = max(self.pulse_rate / self.capacity - 1, PROBE_GAIN)
        cdef bint sagging = missing_s > self._probe_s / 4 + self._grain_s() / 2
        if sagging and self._now_s >= self.pulse_until_s:
            self.pulse_until_s = self._now_s + missing_s / pulse_gain
        cdef double patience_s = 4 * (classifier.mean_rtt_s + classifier.window_s) + 1
        cdef int age, bins = classifier.steady_bins
        if newest.sent_at_s < self._pulse_end_s or not 0 < bins < timeline.depth or (
            timeline.back(bins - 1).sent_at_s < self._entered_s
        ):
            if self._now_s > self._pulse_end_s + patience_s:
                self._begin_cruise()
            return

        cdef double built_s = 0
        cdef double unbuilt_s[BINS]
        for age in range(bins):
            built_s += max(timeline.back(age).built_before_s, 0) / bins
            unbuilt_s[age] = timeline.back(age).rtt_s - max(timeline.back(age).built_before_s, 0)
        cdef double lost_s = max(
            self._loss.excess_bytes(&self._entered_totals)
            - self._loss.doubt_packets() * timeline.segment_bytes / 2,
            0,
        ) / self.capacity
        # The part of the probe that the link took in its stride.
        cdef double carried_s = self._reference_s - lower_mean(unbuilt_s, bins) - lost_s
        if classifier.forced == ALL_JITTER:
            carried_s = built_s
        cdef double error_s = hypot(classifier.error_s(bins), self._reference_error_s)
        error_s += max(timeline.segment_bytes / self.capacity, BURST_S / 2) / 2
        cdef double waited_s = newest.sent_at_s - self._pulse_end_s
        cdef bint enough = bins >= classifier.window_bins and bins >= 4
        # The log of the odds that the probe vanished, against its having stayed in the queue.
        # Among other flows part of it vanishes into their share, so we ask for nearly all.
        cdef double left_s = clamp(2 * error_s, built_s / 8, 0.4 * built_s)
        cdef double evidence = (carried_s - built_s + left_s) * built_s / (error_s * error_s)
        cdef bint no_queue = (
            timeline.level_s(0, bins) - classifier.base_s
            < self.margin_s() / 2 + 2 * error_s + classifier.jitter_s / 2
        )
        cdef bint found_room = built_s > self._probe_s / 2 and no_queue and (
            evidence + self._room_evidence > ROOM_EVIDENCE * (1 if enough else 2)
        )
        if not (found_room or enough):
            return

        self._room_evidence = clamp(self._room_evidence + evidence, 0, 0.75 * ROOM_EVIDENCE)
        # Too low a capacity is the worse mistake, since too high a one soon shows.
        if carried_s < 0:
            error_s *= 3
        carried_s = min(carried_s, built_s) * carried_s ** 2 / (carried_s ** 2 + error_s ** 2)
        cdef double gain = 0
        if carried_s > 0 or built_s > self._probe_s / 2:
            gain = max(carried_s / (self._pulse_end_s - self._entered_s + 0.7 * waited_s), -0.1)
        # A long wait dilutes what a probe proves, so from the second one on we bet on more.
        if found_room and error_s > self.margin_s() / 4:
            gain = max(gain, min(BET_GAIN * self._probe_step, 0.5))
        if found_room and self._recent_capacity > 1.2 * self.capacity:
            gain = max(gain, min(0.9 * self._recent_capacity / self.capacity - 1, 0.5))
        self.capacity *= 1 + gain
        self._loss_caution *= 0.9
        self._full_probes = 0 if carried_s > built_s / 2 else min(self._full_probes + 1, 3)
        if found_room:
            self._begin_probe(self._probe_step + 1, bins)
        else:
            self._cruise_gain = CRUISE_GAIN
            self._least_drain_s = built_s - lost_s - max(carried_s, 0)
            self._evidence_bins = bins
            self._begin_drain(OUR_PROBE)

    cdef bint _answer_congestion(self, double own_queue_s) noexcept:
        """Back off if the link holds or drops more than our probe accounts for."""
        cdef Classifier classifier = self._classifier
        cdef double allowed_s = own_queue_s + 0.6 * self.margin_s()
        if classifier.sure_queue_s > allowed_s:
            self._begin_drain(QUEUE)
        elif self._loss.alarmed or self._loss.marked:
            self._begin_drain(LOSS)
        return self.state == DRAIN

    cdef void _begin_drain(self, Cause cause) noexcept:
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double empty_s = classifier.base_s + self.margin_s() / 4
        cdef int age = min(classifier.sure_bins, timeline.depth) - 1
        while age < timeline.depth - 1 and timeline.back(age).rtt_s > empty_s:
            age += 1
        self._onset_s = timeline.back(age).end_s
        if cause != OUR_PROBE:
            self._least_drain_s *= self.state == DRAIN
        if cause == LOSS:
            # The buffer is full, though the base that we believe in may hide that.
            self._least_drain_s = classifier.base_s - classifier.lowest_s
            self._least_drain_s = min(self._least_drain_s, 2 * self.margin_s())
        if cause != OUR_PROBE:
            self._evidence_bins = classifier.sure_bins
        if self.state == DRAIN:
            self._evidence_bins = classifier.steady_bins
            self._onset_s = timeline.back(max(classifier.steady_bins - 1, 0)).end_s
        else:
            self._trusted_capacity = self.capacity
            self._failed_drains = 0
        if cause == LOSS:
            self._onset_s = min(self._loss.onset_s, self._now_s - self._round_s())
            self._cruise_gain = CRUISE_GAIN_AFTER_LOSS
            if self._loss.alarmed:
                self._loss_caution = min(self._loss_caution + 1, 4)
                self._count_overflow()
        self._enter(DRAIN)
        self._cause = cause
        self._capacity_before = self.capacity
        self._measure_capacity()
        self._plan_drain()
        self._watch_for_collapse()

    cdef void _drain(self) noexcept:
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        if self._was_false_alarm():
            self.capacity = self._trusted_capacity
            self._calm_from_s = self._now_s
            classifier.disturb(self._entered_s, self._now_s)
            self._begin_cruise()
            return
        if newest.sent_at_s < self._entered_s:
            # Still news from before we backed off.
            if self._cause == OUR_PROBE and (
                classifier.sure_queue_s > self._probe_s + self.margin_s()
            ):
                self._cause, self._onset_s = QUEUE, self._now_s - classifier.sure_bins * (
                    classifier.window_s / classifier.window_bins
                )
            self._evidence_bins = (
                classifier.sure_bins if classifier.sure_queue_s and self._cause != OUR_PROBE
                else self._evidence_bins + 1
            )
            self._measure_capacity()
            self._plan_drain()
            self._watch_for_collapse()
            return
        cdef int bins = classifier.steady_bins
        if not bins or newest.sent_at_s < self._drain_end_s + self._round_s() / 8:
            return
        if self._noise_is_ours:
            self._noise_is_ours = False
            classifier.noise.forget()
        if self._ride_if_unsteady():
            return
        if self._loss.alarmed:
            self._enter(CRUISE)
            self._begin_drain(LOSS)
            return
        cdef double level_s = timeline.level_s(0, bins)
        cdef double left_s = level_s - classifier.base_s - self.margin_s() / 2
        if (
            bins >= classifier.window_bins or left_s < -3 * classifier.error_s(bins)
            or bins >= 4
            and left_s > LIFT_OF_JITTER * classifier.jitter_peak_s + 4 * classifier.error_s(bins)
        ):
            self._judge_drain(level_s)

    cdef void _count_overflow(self) noexcept:
        """The kernel sends a near peer large bursts, which no lower rate fits to a small buffer."""
        self._overflows = self._overflows * exp(self._overflowed_s - self._now_s) + 1
        self._overflowed_s = self._now_s
        if self._overflows > 4 and self._classifier.lowest_s < LARGE_BURSTS_UNDER_S:
            self._bursts_overflow_until_s = self._now_s + 60

    cdef bint _was_false_alarm(self) noexcept:
        """The delay has come down to the base, by far more than we have drained."""
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = self._timeline.back(0)
        cdef double drained_s = max(newest.slack_before_s - self._entered_totals.slack_s, 0)
        return (
            self._cause == QUEUE and not self._failed_drains and classifier.forced == NOT_FORCED
            and newest.rtt_s + drained_s < min(
                classifier.base_s + self.margin_s() / 4 + classifier.error_s(1),
                self._level_before_s - 3 * classifier.error_s(1),
            )
            and not self._loss.alarmed
        )

    cdef bint _was_reordering(self) noexcept:
        """Most of the packets that we took for lost have turned up twice."""
        cdef Totals *totals = &self._timeline.totals
        cdef Totals *before = &self._timeline.back(self._timeline.age_at(self._onset_s)).totals
        return self._timeline.flags & WARP_REORDERED and (
            totals.duplicate_bytes - before.duplicate_bytes > 2 * self._loss.excess_bytes(before)
        )

    cdef void _watch_for_collapse(self) noexcept:
        """A sudden, lasting queue. Other senders build theirs more slowly."""
        cdef Timeline timeline = self._timeline
        cdef Bin *newest = timeline.back(0)
        cdef double queue_s = self._classifier.sure_queue_s
        self._collapsed |= (
            self._cause == QUEUE and queue_s > 2 * self.margin_s()
            and self._classifier.noise.swing_s > 2 * self.margin_s()
            and not timeline.flags & WARP_REORDERED
            and self._classifier.queue_s > (newest.end_s - self._onset_s) / 3
        )

    cdef bint _is_fading(self) noexcept:
        """A rough link that keeps packets in order has built a queue far beyond our doing."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = timeline.back(0)
        if classifier.forced != NOT_FORCED or timeline.depth < 2 or timeline.flags & WARP_REORDERED:
            return False
        if newest.rtt_max_s > 2 * classifier.base_s + LONGEST_STALL_S and (
            newest.end_s - timeline.back(1).end_s > LONGEST_STALL_S
        ):
            return True
        if classifier.is_smooth(self.margin_s()):
            return False
        if self.state == DRAIN and self._cause == FULL_START and (
            newest.sent_at_s < self._drain_end_s
        ):
            return False
        cdef double own_s = 0
        if self.state == PROBE or self.state == DRAIN and self._cause == OUR_PROBE:
            own_s = self._probe_s
        if self.state == DRAIN and self._cause == FULL_START:
            # The base was seen at a far lower rate.
            own_s = min(2 * classifier.jitter_peak_s, 1.5 * classifier.base_s)
        return timeline.back(timeline.lowest(0, 2)).rtt_s - classifier.base_s > (
            own_s + 2 * classifier.jitter_s + min(classifier.noise.swing_s, classifier.base_s / 2)
            + max(2 * self.margin_s(), classifier.base_s / 2)
        )

    cdef bint _ride_if_unsteady(self) noexcept:
        self._collapses *= exp((self._collapsed_s - self._now_s) / COLLAPSE_MEMORY_S)
        self._collapses += self._collapsed
        self._collapsed, self._collapsed_s = False, self._now_s
        if self._now_s < self._bursts_overflow_until_s or (
            self._collapses > VOLATILE_COLLAPSES and self._classifier.forced == NOT_FORCED
        ):
            self.capacity = max(self.capacity, self._trusted_capacity)
            self._begin_window_law(RIDE)
        return self.state != DRAIN

    cdef void _measure_capacity(self) noexcept:
        """While the link is full, it delivers its capacity."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        if self._cause == OUR_PROBE or self._cause == FULL_START or timeline.depth < 3:
            return
        if timeline.flags & WARP_TIMED_OUT:
            return
        cdef int age = min(max(timeline.age_at(self._onset_s), 2), timeline.depth - 1)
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
        # Bursts blur every measure, so they must show something plain.
        if (
            starved or not timeline.flags & WARP_HUNGRY or timeline.busy_s() < 6 * self._round_s()
        ) and (
            late_floor_s < classifier.base_s + 2 * classifier.jitter_peak_s + 2 * self.margin_s()
            and (self._cause != LOSS or timeline.flags & WARP_REORDERED)
        ):
            return
        if starved and sent_rate < self._capacity_before / 3 and self._cause != LOSS:
            return
        if self._cause == LOSS and classifier.sure_queue_s < self.margin_s():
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
        # Believe a change as far as it stands out from the error of measuring it.
        cdef double change = min(rate / self._capacity_before - 1, 0)
        cdef double size = max(-change / max(1 + change, 0.01), 0.02)
        self.capacity = self._capacity_before * (
            1 + change * size * size / (size * size + error * error)
        )
        if self.capacity < 0.9 * self._trusted_capacity:
            self._full_probes = 0
        # After a deep cut, the link is more likely than not to have room again.
        self._room_evidence = ROOM_EVIDENCE / 2 * (self.capacity < 0.75 * self._trusted_capacity)

    cdef void _plan_drain(self) noexcept:
        """Hold back the queue that was seen, and what has been added to it since."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef int age, bins = max(min(self._evidence_bins, timeline.depth), 1)
        cdef double queues_s[BINS]
        cdef double ahead_bytes
        cdef Bin *seen
        self.capacity = max(self.capacity, LEAST_PACKETS_PER_S * timeline.segment_bytes)
        for age in range(bins):
            seen = timeline.back(age)
            ahead_bytes = (
                timeline.totals.sent_bytes - seen.sent_before_bytes
                - self._loss.excess_bytes(&seen.totals)
            )
            queues_s[age] = (
                seen.rtt_s - classifier.base_s
                + ahead_bytes / self.capacity - (self._now_s - seen.sent_at_s)
            )
        self._level_before_s = timeline.level_s(0, bins)
        cdef double queue_s = max(
            lower_mean(queues_s, bins),
            self._least_drain_s - (timeline.totals.slack_s - self._entered_totals.slack_s)
            if self._now_s == self._entered_s or self._now_s < self._drain_end_s else 0,
        )
        if classifier.forced == ALL_JITTER:
            queue_s = 0
        elif classifier.forced == ALL_CONGESTION:
            queue_s = max(queue_s, classifier.queue_s)
        # A little more than all of it, so that the base RTT is seen again.
        queue_s += self.margin_s() / 8
        if self._now_s == self._entered_s:
            self._drain_end_s = self._now_s
        if queue_s > 0 and (self._now_s <= self._drain_end_s or queue_s > self.margin_s()):
            self.pulse_rate = self.capacity * clamp(1 - queue_s / self._round_s(), 0.2, DRAIN_GAIN)
            self._drain_end_s = self._now_s + queue_s / (1 - self.pulse_rate / self.capacity)
        else:
            self._drain_end_s = min(self._drain_end_s, self._now_s)
        self.pulse_until_s = self._drain_end_s
        classifier.disturb(self._entered_s, self._drain_end_s)
        # A loss is noticed late where packets overtake each other.
        self._calm_from_s = self._drain_end_s + self._round_s() / 4
        if timeline.flags & WARP_REORDERED or self._cause == FULL_START:
            self._calm_from_s += self._round_s() + classifier.jitter_s / 2
        if self._cause != OUR_PROBE:
            self._answered_s = self._calm_from_s

    cdef void _judge_drain(self, double level_s) noexcept:
        """What draining did to the delay says whose it is."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        cdef double left_s = level_s - classifier.base_s
        cdef double margin_s = self.margin_s()
        cdef double error_s = classifier.error_s(classifier.steady_bins)
        if self._cause == LOSS and self._was_reordering():
            self.capacity = self._trusted_capacity
            self._loss_caution = max(self._loss_caution - 1, 0)
        if classifier.forced != NOT_FORCED or left_s < margin_s / 2 + 2 * error_s:
            self._begin_cruise()
            return

        self._failed_drains += 1
        cdef double drained_s = timeline.totals.slack_s - self._entered_totals.slack_s
        cdef double fall_s = self._level_before_s - level_s
        cdef int age = timeline.age_at(self._entered_s + level_s)
        cdef double range_s = timeline.range_s(age)
        # One cliff may have been another flow's leaving.
        cdef double swing_s = min(classifier.noise.swing_s, 1.5 * classifier.jitter_s)
        cdef bint lifted = (
            min(swing_s, classifier.jitter_s) > margin_s
            and level_s < classifier.lowest_s + LIFT_OF_JITTER * min(
                classifier.jitter_peak_s, 1.5 * classifier.jitter_s
            ) * (
                # The more packets there are to wait for, the higher, but then it is also steady.
                2 if self._failed_drains > 1 and fall_s < 3 * error_s else 1
            )
            and -3 * error_s < fall_s < 0.7 * drained_s
            and self._loss.excess_bytes(&timeline.back(classifier.steady_bins // 2).totals)
            <= (self._loss.doubt_packets() + 1) * timeline.segment_bytes
        )
        cdef bint flat = (
            fabs(fall_s) < 3 * error_s + margin_s / 4
            and range_s < 1.5 * swing_s + margin_s / 4
            and self._loss.excess_bytes(&self._entered_totals)
            <= (self._loss.doubt_packets() + 1) * timeline.segment_bytes
        )
        # Only a long pause would show in a queue of which little is ours.
        cdef double telling_s = level_s / 3 + 2 * (swing_s + margin_s)
        cdef bint rerouted = flat and drained_s > 0.8 * telling_s
        # The delay read from the flight drifts a little with the sender's own mistakes.
        if timeline.flags & WARP_REORDERED and fall_s < 0.7 * drained_s and (
            left_s < classifier.jitter_s * 0.6
            and level_s < classifier.lowest_s + 1.25 * classifier.jitter_peak_s
        ):
            rerouted, lifted = True, True
        if not rerouted and self._now_s < self._rival_near_until_s:
            # The rival only paused.
            self.capacity = max(self.capacity, self._trusted_capacity)
            self._begin_window_law(COMPETE)
        elif lifted or rerouted:
            classifier.rebase(level_s, not lifted)
            if self._cause == QUEUE:
                self.capacity = max(self.capacity, self._trusted_capacity)
            self._collapses = 0
            self._begin_cruise()
        elif self._failed_drains < (5 if flat or fall_s > left_s else 3):
            self._least_drain_s = telling_s if flat else 0
            self._begin_drain(QUEUE if fall_s < 0 else FULL_START)
        else:
            self._begin_window_law(COMPETE)

    cdef void _begin_window_law(self, State state) noexcept:
        if self._now_s < self._rival_near_until_s:
            state = COMPETE
        self._recent_capacity, self._recent_s = self.capacity, self._now_s
        self._enter(state)
        self._window_law.begin(self.capacity, state == COMPETE, self.margin_s())

    cdef void _follow_window_law(self) noexcept:
        cdef bint needed = self._window_law.step(self.margin_s())
        self.capacity = max(
            self._window_law.delivery_rate, LEAST_PACKETS_PER_S * self._timeline.segment_bytes
        )
        self.state = COMPETE if self._window_law.competing else RIDE
        if not needed and (
            self._window_law.stuck or self.state == COMPETE or not self._is_coarse()
        ):
            self.capacity = max(self.capacity, self._window_law.usual_rate * self._window_law.stuck)
            if self.state == COMPETE and not self._window_law.alone:
                self._rival_near_until_s = self._now_s + 16 * self._round_s()
            self._collapses, self._collapsed_s = self._window_law.unsteady, self._now_s
            self._begin_drain(FULL_START)

    cdef void _finish_orders(self) noexcept:
        cdef Classifier classifier = self._classifier
        self.capacity = max(self.capacity, LEAST_PACKETS_PER_S * self._timeline.segment_bytes)
        if self.state == CRUISE:
            self._recent_capacity = max(
                self.capacity,
                self._recent_capacity * exp((self._recent_s - self._now_s) / CAPACITY_MEMORY_S),
            )
            self._recent_s = self._now_s
        # A first probe of a link that has been full is a queue, however jitter may hide it.
        classifier.expected_queue_s = 0
        if self.state == PROBE and self._probe_step == 0 and self._full_probes:
            classifier.expected_queue_s = self._timeline.totals.built_s
        # Jitter widens the window, and never raises the rate.
        cdef double flight_s = 1.25 * classifier.base_s + min(
            2 * classifier.jitter_peak_s, LONGEST_STALL_S + classifier.base_s
        )
        if self.state == STARTUP:
            self.rate = STARTUP_GAIN * self.capacity
            self.window_bytes = self.rate * (classifier.base_s + classifier.jitter_peak_s + 0.001)
        elif self.state == RIDE or self.state == COMPETE:
            self.rate = self._window_law.rate
            self.pulse_rate = self._window_law.pulse_rate
            self.pulse_until_s = self._window_law.pulse_until_s
            self.window_bytes = self._window_law.window_bytes
        else:
            self.rate = self.capacity * (
                # Loss that we took for the link's own goes away at this rate if it was ours.
                1 if self.state == PROBE else self._cruise_gain - self._loss.background_ratio / 2
            )
            flight_s += 2 * self.margin_s() + (self._probe_s if self.state == PROBE else 0)
            self.window_bytes = self.capacity * flight_s
        self.rate = min(self.rate, self.max_rate)
        self.pulse_rate = min(self.pulse_rate, self.max_rate)
