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

This is the state machine. The work of the states is in _startup, _probe, _drain and _window.
For a sender that keeps pausing, _tally also moves the capacity.
"""

cimport cython
from libc.math cimport INFINITY, exp, sqrt

from warpproxy.congestion._classifier cimport NOT_FORCED, Classifier
from warpproxy.congestion._drain cimport (
    EMPTIED,
    FULL_START,
    LOSS,
    OUR_PROBE,
    QUEUE,
    REBASED,
    RIVAL,
    RIVAL_IS_BACK,
    STILL_GROWING,
    Cause,
    Drain,
    Outcome,
)
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._probe cimport PENDING, ROOM, UNANSWERED, Finding, Probe, far_below
from warpproxy.congestion._protocol cimport WARP_HUNGRY, WARP_REORDERED
from warpproxy.congestion._scales cimport Scales
from warpproxy.congestion._startup cimport Startup
from warpproxy.congestion._tally cimport Tally
from warpproxy.congestion._timeline cimport Bin, Timeline
from warpproxy.congestion._window cimport WindowLaw

STATE_NAMES = ("startup", "cruise", "probe", "drain", "ride", "compete")

# Sending at 2 / ln 2 times the delivery rate doubles it every round trip.
cdef double STARTUP_GAIN = 2.89
# TCP's initial window.
cdef double INITIAL_PACKETS = 10
# Under capacity, so that an error in it drains away instead of piling up.
cdef double CRUISE_GAIN = 0.99
cdef double CRUISE_GAIN_AFTER_LOSS = 0.98
# A fade is judged against at least this base. A lower one may be jitter's own freak.
cdef double LEAST_FADING_BASE_S = 0.04
# What we advise under congestion while another algorithm sends.
cdef double ADVISED_DRAIN_GAIN = 0.5
# The kernel sends large bursts to a peer that is nearer than this.
cdef double LARGE_BURSTS_UNDER_S = 0.002
# The window covers a stall this long. A longer one is an outage, and a window for it is bloat.
cdef double LONGEST_STALL_S = 0.25
# A probe that finds room jumps towards a capacity that the link had about this recently.
cdef double CAPACITY_MEMORY_S = 20
# The most that a steady link adds to the wait between probes, so that new room is still found.
cdef double LONGEST_REST_S = 2
# A capacity that collapses twice within about a second cannot be paced to.
cdef double COLLAPSE_MEMORY_S = 3
cdef double VOLATILE_COLLAPSES = 1.6
# With no packets there would be no samples to recover by.
cdef double LEAST_PACKETS_PER_S = 8


@cython.final
cdef class Controller:
    def __init__(self, Timeline timeline, Classifier classifier, LossMeter loss):
        self._timeline = timeline
        self._classifier = classifier
        self._loss = loss
        self._scales = Scales(timeline, classifier)
        self._startup = Startup(timeline, classifier, loss)
        self._probe = Probe(timeline, classifier, loss)
        self._drain = Drain(timeline, classifier, loss)
        self._tally = Tally(timeline, classifier, loss)
        self._window_law = WindowLaw(timeline, classifier, loss)
        self.max_rate = INFINITY

    cdef void begin(self, double now_s, double rate) noexcept:
        """Start searching from `rate`, or from an initial window a round trip if that is more."""
        self._now_s = now_s
        self._random = <unsigned long long>(now_s * 1e6)
        self.capacity = max(
            rate,
            INITIAL_PACKETS * self._timeline.segment_bytes / max(self._scales.round_s(), 0.002),
        )
        self._startup.begin(now_s, self.capacity)
        self._enter(STARTUP)

    cdef void resume(self, double now_s) noexcept:
        """After a pause the model stands, but whatever we were waiting to see is gone."""
        self._now_s = now_s
        if self.state == DRAIN and (self._drain.cause == QUEUE or self._drain.cause == LOSS):
            # The cut was never confirmed, and a burst's end is a poor place to measure.
            self.capacity = max(self.capacity, sqrt(self.capacity * self._drain.trusted_capacity))
        if self.state == PROBE or self.state == DRAIN:
            self._enter(CRUISE)
        self._classifier.disturb(now_s, now_s + self._classifier.jitter_s)
        self._loss.forgive()

    cdef void step(self) noexcept:
        """Take in the newest bin, and renew the orders."""
        cdef Bin *newest = self._timeline.back(0)
        self._now_s = newest.end_s
        self._loss.update(self._scales.round_s(), self._had_room())
        if newest.sent_at_s < self._answered_s:
            self._loss.forgive()
        self._follow_bursts()
        if self._is_paced() and self._is_fading():
            self._begin_window_law(RIDE)
        elif self.state == STARTUP:
            self._start()
        elif self.state == CRUISE:
            self._cruise()
        elif self.state == PROBE:
            self._follow_probe()
        elif self.state == DRAIN:
            self._follow_drain()
        else:
            self._follow_window_law()
        self._classifier.paced_capacity = self.capacity if self._is_paced() else 0
        self._finish_orders()

    cdef void observe(self) noexcept:
        """Take in the newest bin while another algorithm sends. The orders are only advice."""
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self._classifier
        self._now_s = timeline.back(0).end_s
        cdef int age = timeline.age_at(self._now_s - max(4 * self._scales.round_s(), 0.25))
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
        # Nor would draining correct a base that one overtaking packet has set too low.
        cdef double level_s
        if classifier.congested and timeline.flags & WARP_REORDERED:
            level_s = timeline.level_s(0, classifier.window_bins)
            if level_s < classifier.lowest_s + 1.25 * classifier.jitter_s:
                classifier.rebase(max(level_s, classifier.base_s), False)
        classifier.paced_capacity = 0
        self.state = DRAIN if classifier.congested else CRUISE
        self._cruise_gain = ADVISED_DRAIN_GAIN if classifier.congested else CRUISE_GAIN
        self._finish_orders()

    cdef double margin_s(self) noexcept:
        return self._scales.margin_s(self.capacity)

    cdef bint _is_paced(self) noexcept:
        """We send at the capacity, give or take a probe or a drain."""
        return CRUISE <= self.state <= DRAIN

    cdef bint _had_room(self) noexcept:
        """The newest bin met no full buffer, so what it lost is the link's own."""
        cdef Classifier classifier = self._classifier
        if self.state == RIDE:
            return self._window_law.ride.has_room
        return (
            (self.state == CRUISE or self.state == DRAIN)
            and self._timeline.back(0).sent_at_s > self._calm_from_s
            and classifier.sure_queue_s < self.margin_s() + 3 * classifier.jitter_s
        )

    cdef bint _is_coarse(self) noexcept:
        """A round trip or the buffer holds so few bursts that only ACKs can space them well."""
        return self._classifier.forced == NOT_FORCED and (
            self._scales.round_s()
            < max(8 * self._timeline.segment_bytes / self.capacity, LARGE_BURSTS_UNDER_S)
            or self._now_s < self._bursts_overflow_until_s
        )

    cdef void _enter(self, State state) noexcept:
        self.state = state
        self.pulse_until_s = 0

    cdef void _follow_bursts(self) noexcept:
        """Where pauses and jitter leave a probe no time, the bursts themselves ask the link."""
        cdef Tally tally = self._tally
        cdef bint paced = self._is_paced()
        cdef bint held_back = (
            self.state == DRAIN and self.pulse_until_s > self._timeline.back(1).end_s
        )
        if not (paced or tally.is_bursty()):
            tally.forget()
        tally.update(self.capacity if paced and not held_back else 0)
        if paced and self.capacity < self.max_rate:
            self._trust(tally.raised(self.capacity, self._overflowed_s))

    cdef void _trust(self, double capacity) noexcept:
        """A change that no drain should take back."""
        if capacity != self.capacity:
            self.capacity = self._drain.trusted_capacity = capacity

    cdef void _start(self) noexcept:
        cdef bint full = self._startup.link_is_full()
        self.capacity = max(self._startup.best_rate, self._startup.guessed_rate)
        self._classifier.disturb(0, self._now_s)
        if full:
            self.capacity = self._startup.capacity()
            self._recent_capacity = min(self._startup.best_rate, 1.25 * self.capacity)
            self._recent_s = self._now_s
            self._probe.expect_room(True)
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
        self._drain.failures = 0
        # At random, so that proxies which share a link do not probe in step.
        self._random = self._random * 6364136223846793005ULL + 1442695040888963407ULL
        cdef double rounds = 0.5 + 2.0 * (self._random >> 40) / (1 << 24)
        cdef double wait_s = rounds * (self._scales.round_s() + 8 * self.margin_s())
        # Where a probe's queue must stand for long, a link that has proved steady is asked less.
        wait_s += min(rounds * self._probe.times_full * self._classifier.window_s, LONGEST_REST_S)
        wait_s *= 1 + self._loss_caution
        if self._classifier.is_blurred(self.margin_s()) and self._is_near_its_best():
            # Such a probe is large, and the answer is known.
            wait_s = max(wait_s, min(rounds, 1) * (self._probe.confirmed_until_s - self._now_s))
        self._next_probe_s = self._now_s + wait_s
        if self._drain.cause != OUR_PROBE and self.capacity < 0.7 * self._drain.trusted_capacity:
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
            self._probe.begin(self.capacity)
            self._send_probe()

    cdef void _send_probe(self) noexcept:
        self._enter(PROBE)
        self.pulse_rate, self.pulse_until_s = self._probe.pulse_rate, self._probe.pulse_end_s
        self._calm_from_s = INFINITY

    cdef void _follow_probe(self) noexcept:
        cdef Probe probe = self._probe
        if self._answer_congestion(probe.own_queue_s()):
            return
        cdef double top_up_s = probe.top_up_s(self.capacity, self.pulse_rate)
        if top_up_s and self._now_s >= self.pulse_until_s:
            self.pulse_until_s = self._now_s + top_up_s
        cdef Finding finding = probe.judge(self.capacity, self._recent_capacity)
        if finding == PENDING:
            return
        if finding == UNANSWERED:
            self._begin_cruise()
            return
        self.capacity *= 1 + probe.gain
        self._loss_caution *= 0.9
        if finding == ROOM:
            probe.enlarge(self.capacity)
            self._send_probe()
        else:
            self._cruise_gain = CRUISE_GAIN
            self._drain.take_back_probe(probe.queued_s, probe.bins)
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
        if cause != OUR_PROBE:
            self._trust(self._tally.lowered(self.capacity))
        self._tally.step /= 4
        self._drain.begin(cause, self.capacity, self.state == DRAIN)
        if cause == LOSS:
            self._cruise_gain = CRUISE_GAIN_AFTER_LOSS
            if self._loss.alarmed:
                self._loss_caution = min(self._loss_caution + 1, 4)
                self._count_overflow()
        self._enter(DRAIN)
        self._plan_drain()

    cdef void _plan_drain(self) noexcept:
        cdef Drain drain = self._drain
        if drain.measure_capacity(self.capacity, self._tally.is_bursty()):
            self.capacity = drain.measured_capacity
            if self.capacity < 0.9 * drain.trusted_capacity:
                self._probe.times_full = 0
            # After a deep cut, the link is more likely than not to have room again.
            self._probe.expect_room(self.capacity < 0.75 * drain.trusted_capacity)
        self.capacity = max(self.capacity, LEAST_PACKETS_PER_S * self._timeline.segment_bytes)
        if drain.plan(self.capacity):
            self.pulse_rate = drain.pulse_rate
        self.pulse_until_s = drain.end_s
        self._calm_from_s = drain.end_s + self._scales.round_s() / 4
        # A loss is noticed late where packets overtake each other.
        if self._timeline.flags & WARP_REORDERED or drain.cause == FULL_START:
            self._calm_from_s += self._scales.round_s() + self._classifier.jitter_s / 2
        if drain.cause != OUR_PROBE:
            self._answered_s = self._calm_from_s
        self._watch_for_collapse()

    cdef void _follow_drain(self) noexcept:
        cdef Drain drain = self._drain
        cdef Classifier classifier = self._classifier
        cdef Bin *newest = self._timeline.back(0)
        if drain.was_false_alarm(self.margin_s()):
            self.capacity = drain.trusted_capacity
            self._calm_from_s = self._now_s
            classifier.disturb(drain.began_s, self._now_s)
            self._begin_cruise()
            return
        if newest.sent_at_s < drain.began_s:
            # Still news from before we backed off.
            drain.add_evidence(self._probe.size_s + self.margin_s())
            self._plan_drain()
            return
        cdef double answered_s = drain.end_s + self._scales.round_s() / 8
        if not classifier.steady_bins or newest.sent_at_s < answered_s:
            return
        if self._noise_is_ours:
            self._noise_is_ours = False
            classifier.noise.forget()
        if self._ride_if_unsteady():
            return
        if self._loss.alarmed:
            self._enter(CRUISE)
            self._begin_drain(LOSS)
        elif drain.has_settled(self.margin_s()):
            self._end_drain()

    cdef void _end_drain(self) noexcept:
        cdef Drain drain = self._drain
        cdef Outcome outcome = drain.judge(self.margin_s(), self._now_s < self._rival_near_until_s)
        if drain.cause == LOSS and drain.was_reordering():
            self.capacity = drain.trusted_capacity
            self._loss_caution = max(self._loss_caution - 1, 0)
        if outcome == EMPTIED:
            if self._was_plainly_full():
                self._probe.confirm_full()
            self._begin_cruise()
        elif outcome == REBASED:
            if drain.cause == QUEUE:
                self.capacity = max(self.capacity, drain.trusted_capacity)
            self._collapses = 0
            self._begin_cruise()
        elif outcome == RIVAL_IS_BACK:
            self.capacity = max(self.capacity, drain.trusted_capacity)
            self._begin_window_law(COMPETE)
        elif outcome == RIVAL:
            self._begin_window_law(COMPETE)
        else:
            self._begin_drain(QUEUE if outcome == STILL_GROWING else FULL_START)

    cdef bint _is_near_its_best(self) noexcept:
        return self.capacity > far_below(self._recent_capacity)

    cdef bint _was_plainly_full(self) noexcept:
        """A bet has failed, or a loss or a queue has trimmed a capacity that was about right."""
        cdef Drain drain = self._drain
        cdef double kept = self.capacity / drain.trusted_capacity
        if self._probe.bet and drain.cause != OUR_PROBE:
            return True
        return self._is_near_its_best() and kept > 0.75 and (kept < 0.995 or drain.cause == LOSS)

    cdef void _count_overflow(self) noexcept:
        """The kernel sends a near peer large bursts, which no lower rate fits to a small buffer."""
        self._overflows = self._overflows * exp(self._overflowed_s - self._now_s) + 1
        self._overflowed_s = self._now_s
        if self._overflows > 4 and self._classifier.lowest_s < LARGE_BURSTS_UNDER_S:
            self._bursts_overflow_until_s = self._now_s + 60

    cdef void _watch_for_collapse(self) noexcept:
        """A sudden, lasting queue. Other senders build theirs more slowly."""
        cdef Timeline timeline = self._timeline
        cdef Bin *newest = timeline.back(0)
        cdef double queue_s = self._classifier.sure_queue_s
        self._collapsed |= (
            self._drain.cause == QUEUE and queue_s > 2 * self.margin_s()
            and self._classifier.noise.swing_s > 2 * self.margin_s()
            and not timeline.flags & WARP_REORDERED and not self._tally.is_bursty()
            and self._classifier.queue_s > (newest.end_s - self._drain.onset_s) / 3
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
        if self.state == DRAIN and self._drain.cause == FULL_START and (
            newest.sent_at_s < self._drain.end_s
        ):
            return False
        cdef double own_s = 0, base_s = max(classifier.base_s, LEAST_FADING_BASE_S)
        if self.state == PROBE or self.state == DRAIN and self._drain.cause == OUR_PROBE:
            own_s = self._probe.size_s
        if self.state == DRAIN and self._drain.cause == FULL_START:
            # The base was seen at a far lower rate.
            own_s = min(2 * classifier.jitter_peak_s, 1.5 * base_s)
        if self._tally.is_bursty():
            # In an exchange our ACKs wait behind the peer's bursts, and a cushion would pass it on.
            own_s += 2 * classifier.base_s
        return timeline.back(timeline.lowest(0, 2)).rtt_s - base_s > (
            own_s + 2 * classifier.jitter_s + min(classifier.noise.swing_s, base_s / 2)
            + max(2 * self.margin_s(), base_s / 2)
        )

    cdef bint _ride_if_unsteady(self) noexcept:
        self._collapses *= exp((self._collapsed_s - self._now_s) / COLLAPSE_MEMORY_S)
        self._collapses += self._collapsed
        self._collapsed, self._collapsed_s = False, self._now_s
        if self._now_s < self._bursts_overflow_until_s or (
            self._collapses > VOLATILE_COLLAPSES and self._classifier.forced == NOT_FORCED
        ):
            self.capacity = max(self.capacity, self._drain.trusted_capacity)
            self._begin_window_law(RIDE)
        return self.state != DRAIN

    cdef void _begin_window_law(self, State state) noexcept:
        if self._now_s < self._rival_near_until_s:
            state = COMPETE
        self._recent_capacity, self._recent_s = self.capacity, self._now_s
        self._enter(state)
        self._window_law.compete.wary = self._tally.is_bursty()
        self._window_law.begin(self.capacity, state == COMPETE, self.margin_s())

    cdef void _follow_window_law(self) noexcept:
        cdef WindowLaw law = self._window_law
        cdef bint needed = law.step(self.margin_s())
        self.capacity = max(
            law.state.delivery_rate, LEAST_PACKETS_PER_S * self._timeline.segment_bytes
        )
        self.state = COMPETE if law.competing else RIDE
        if not needed and (law.ride.stuck or self.state == COMPETE or not self._is_coarse()):
            self.capacity = max(self.capacity, law.state.usual_rate * law.ride.stuck)
            if self.state == COMPETE and not law.compete.alone:
                self._rival_near_until_s = self._now_s + 16 * self._scales.round_s()
            self._collapses, self._collapsed_s = law.unsteady, self._now_s
            self._begin_drain(FULL_START)

    cdef void _finish_orders(self) noexcept:
        cdef Classifier classifier = self._classifier
        self.capacity = max(self.capacity, LEAST_PACKETS_PER_S * self._timeline.segment_bytes)
        if self.state == CRUISE or self.state == RIDE:
            self._recent_capacity = max(
                self.capacity,
                self._recent_capacity * exp((self._recent_s - self._now_s) / CAPACITY_MEMORY_S),
            )
            self._recent_s = self._now_s
        # Jitter widens the window, and never raises the rate.
        cdef double flight_s = 1.25 * classifier.base_s + min(
            2 * classifier.jitter_peak_s, LONGEST_STALL_S + classifier.base_s
        )
        if self.state == STARTUP:
            self.rate = STARTUP_GAIN * self.capacity
            self.window_bytes = self.rate * (classifier.base_s + classifier.jitter_peak_s + 0.001)
        elif self.state == RIDE or self.state == COMPETE:
            self.rate = self._window_law.state.rate
            self.pulse_rate = self._window_law.state.pulse_rate
            self.pulse_until_s = self._window_law.state.pulse_until_s
            self.window_bytes = self._window_law.state.window_bytes
        else:
            self.rate = self.capacity * (
                # Loss that we took for the link's own goes away at this rate if it was ours.
                1 if self.state == PROBE else self._cruise_gain - self._loss.background_ratio / 2
            )
            flight_s += 2 * self.margin_s() + (self._probe.size_s if self.state == PROBE else 0)
            self.window_bytes = self.capacity * flight_s
        self.rate = min(self.rate, self.max_rate)
        self.pulse_rate = min(self.pulse_rate, self.max_rate)
