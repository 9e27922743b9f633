"""Beside traffic that keeps the queue full, the delay says nothing: run CUBIC for each flow.

A rival such as BBR takes no heed of loss, so giving way to it would never end. Beside it the window
is steered to the loss that we tolerate.
"""

from dataclasses import dataclass, field
from math import cbrt, inf

from warpproxy.congestion.model.estimates import Intent
from warpproxy.congestion.model.rivals import CUBIC_BETA, RivalModel
from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import DRAIN_EVERY_S, MARK_WEIGHT, TOLERATED_LOSS
from warpproxy.congestion.reasons import Reason

#: CUBIC's C, in packets per second cubed: RFC 9438.
CUBIC_C = 0.4
#: The window leads, and the pace only spreads it.
PACE_GAIN = 1.25
#: The most that the window grows in a round.
MOST_GROWTH = 1.25
#: After a drain, and until a loss, we take back what we gave: up to this part of our best rate.
RECLAIMED_OF_BEST = 0.7
#: After this long in other modes, a rival is a new one.
RIVAL_GONE_S = 4
#: A rival takes each drain for room, so the first waits this long, and the others twice as long.
FIRST_DRAIN_EVERY_S = 4 * DRAIN_EVERY_S
#: The loss that steers the window is a mean over so many rounds, and shrinks it by this in one.
LOSS_ROUNDS = 16
MOST_SHRINK = 0.1
#: So many losses in a round, and this part of the window, have met every flow.
BURST_PACKETS = 2.5
BURST_OF_WINDOW = 0.0225
#: Reno's loss grows as the window ** -2, so a crowd of smaller windows than this would flood.
CAUTIOUS_PACKETS = 10


@dataclass(slots=True, eq=False)
class Compete(Mode):
    #: One flow's window, that after and before its last loss, and what Reno's would be.
    _packets: float = 0
    _start_packets: float = 0
    _peak_packets: float = 0
    _reno_packets: float = 0
    _epoch_s: float = 0
    #: One flow's losses since the last were answered, and when the first of them came.
    _losses: float = 0
    _lost_at_s: float = inf
    _backed_off_s: float = -inf
    _rivals: RivalModel = field(default_factory=RivalModel)
    _queued_at_s: float = 0
    _mean_loss: float = 0
    _entered_s: float = 0
    _drain_every_s: float = 0
    _seen_at_s: float = -inf
    _is_slow_start: bool = False

    def intent(self) -> Intent:
        return Intent.COMPETE

    def enter(self, reason: Reason) -> None:
        sample = self.model.sample
        self._drain_every_s = 2 * FIRST_DRAIN_EVERY_S
        if sample.now_s - self._seen_at_s > RIVAL_GONE_S:
            flow_rate = self.model.capacity.rate / max(sample.hungry_flows, 1)
            self._restart(flow_rate * self._rtt_s() / sample.segment_bytes)
            self._drain_every_s = FIRST_DRAIN_EVERY_S
        self._is_slow_start = True
        self._entered_s = self._queued_at_s = sample.now_s
        self._losses, self._lost_at_s = 0, inf

    def on_sample(self) -> Reason | None:
        model = self.model
        sample, delay = model.sample, model.delay
        self._seen_at_s = sample.now_s
        is_due = model.is_drain_due and sample.now_s - self._entered_s >= DRAIN_EVERY_S
        if is_due and model.has_just_passed(self._drain_every_s):
            return Reason.SCHEDULED
        if self._has_left():
            return Reason.RETURNED
        flows = max(sample.hungry_flows, 1)
        rounds = min(sample.span_s / delay.round_s, 1)
        self._mean_loss += (model.loss.excess - self._mean_loss) * rounds / LOSS_ROUNDS
        self._answer_losses(flows)
        overflow = model.loss.ratio - model.loss.acquitted
        self._rivals.update(sample, delay, overflow, self._lost_at_s < inf)
        room = max(TOLERATED_LOSS - self._mean_loss, -MOST_SHRINK)
        may_reclaim = self.rate < PACE_GAIN * RECLAIMED_OF_BEST * model.capacity.best_rate
        if room < 0 or self._rivals.is_heedless:
            self._restart(self._packets * (1 + rounds * max(room, 2 * room)))
        elif self._is_slow_start and may_reclaim and not sample.is_app_limited:
            self._restart(self._packets * MOST_GROWTH**rounds)
        elif not sample.is_app_limited:
            self._grow(sample.now_s - self._epoch_s, rounds)
        rtt_s = self._rtt_s()
        self.rate = PACE_GAIN * flows * self._packets * sample.segment_bytes / rtt_s
        self.flight_s = rtt_s / PACE_GAIN - sample.offset_s
        return None

    def _has_left(self) -> bool:
        """The queue has been empty for a lag, and we send far less than the link has had."""
        model = self.model
        sample, verdict = model.sample, model.verdict
        if verdict.is_lossy or not sample.is_timed or verdict.queue_s > verdict.empty_s:
            self._queued_at_s = sample.now_s
        is_empty = sample.now_s - self._queued_at_s > model.delay.lag_s
        return is_empty and model.capacity.is_far_below_best()

    def _rtt_s(self) -> float:
        return self.model.delay.rtt_s + self.model.sample.jitter_s

    def _answer_losses(self, flows: int) -> None:
        """A round after the first, when their number is known."""
        model = self.model
        sample, round_s = model.sample, model.delay.round_s
        signal_bytes = model.loss.lost_bytes + sample.marked_bytes * MARK_WEIGHT
        signal_bytes -= 2 * model.loss.acquitted * sample.delivered_bytes
        self._losses = max(self._losses + signal_bytes / sample.segment_bytes / flows, 0)
        self._is_slow_start &= self._losses < 1 / 2 and not model.verdict.is_lossy
        if self._losses < 1 / 2:
            self._lost_at_s = inf
            return
        self._lost_at_s = min(self._lost_at_s, sample.now_s)
        if sample.now_s - self._lost_at_s < round_s:
            return
        # Whoever causes a flood, we take no part in it.
        holds = self._rivals.is_heedless and model.loss.excess < sample.max_loss
        if self._losses > max(BURST_OF_WINDOW * self._packets, BURST_PACKETS):
            self._rivals.on_burst(sample.now_s)
        if not holds and self._lost_at_s - self._backed_off_s > round_s:
            self._back_off(self._packets)
        self._losses, self._lost_at_s = 0, inf

    def _back_off(self, peak_packets: float) -> None:
        # A window that is losing ground aims lower, which lets newcomers in: RFC 9438, 4.7.
        aim = (1 + CUBIC_BETA) / 2 if peak_packets < self._peak_packets else 1
        self._restart(CUBIC_BETA * peak_packets)
        self._peak_packets, self._backed_off_s = aim * peak_packets, self._epoch_s
        self._mean_loss = 0

    def _restart(self, packets: float) -> None:
        self._packets = self._peak_packets = self._reno_packets = packets
        self._start_packets, self._epoch_s = packets, self.model.sample.now_s

    def _grow(self, age_s: float, rounds: float) -> None:
        """RFC 9438, sections 4.2 and 4.3."""
        plateau_s = cbrt((self._peak_packets - self._start_packets) / CUBIC_C)
        cubic_packets = self._peak_packets + CUBIC_C * (age_s - plateau_s) ** 3
        self._reno_packets += 3 * (1 - CUBIC_BETA) / (1 + CUBIC_BETA) * rounds
        target_packets = min(max(cubic_packets, self._reno_packets), MOST_GROWTH * self._packets)
        caution = min(self._packets / CAUTIOUS_PACKETS, 1) ** 2
        self._packets += max(target_packets - self._packets, 0) * rounds * caution
