"""Beside traffic that keeps the queue full, the delay says nothing: run CUBIC for each flow.

A rival such as BBR takes no heed of loss, so giving way to it would never end. Beside it the window
is steered to the loss that we tolerate.
"""

from dataclasses import dataclass, field
from math import cbrt, inf, sqrt

from warpproxy.congestion.model.rivals import RivalModel
from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import BACKOFF, CUBIC_C, INITIAL_PACKETS
from warpproxy.congestion.reasons import Reason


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
    _last_rate: float = 0
    _seen_at_s: float = -inf
    _is_slow_start: bool = False

    def enter(self, reason: Reason) -> None:
        model = self.model
        sample = model.sample
        if sample.now_s - self._seen_at_s > 2 * model.params.drain_every_s:
            # Until now we have given way. Take half of that back, and the buffer's room after it.
            flow_rate = sqrt(model.capacity.best_rate * model.capacity.rate)
            flow_rate /= max(sample.hungry_flows, 1)
            self._restart(flow_rate * self._rtt_s() / sample.segment_bytes)
            self._drain_every_s, self._is_slow_start = 2 * model.params.drain_every_s, True
        self._drain_every_s = min(2 * self._drain_every_s, 8 * model.params.drain_every_s)
        self._last_rate = inf
        self._entered_s = self._queued_at_s = sample.now_s
        self._losses, self._lost_at_s = 0, inf
        self._rivals.interrupt()

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample, delay = model.params, model.sample, model.delay
        self._seen_at_s = sample.now_s
        if model.is_drain_due and self._may_be_alone():
            return Reason.SCHEDULED
        if self._has_left():
            return Reason.RETURNED
        flows = max(sample.hungry_flows, 1)
        rounds = min(sample.span_s / delay.round_s, 1)
        self._mean_loss += (model.loss.excess - self._mean_loss) * rounds / params.loss_rounds
        self._answer_losses(flows)
        self._rivals.update(params, sample, delay, self._lost_at_s < inf)
        room = max(params.tolerated_loss - self._mean_loss, -params.max_loss)
        if room < 0 or self._rivals.is_heedless:
            self._restart(self._packets * (1 + rounds * max(room, 2 * room)))
        elif sample.is_fed and self._is_slow_start:
            self._restart(self._packets * params.growth**rounds)
        elif sample.is_fed:
            self._grow(sample.now_s - self._epoch_s, rounds)
        # The window leads, and the pace only spreads it.
        rtt_s = self._rtt_s()
        self.rate = params.growth * flows * self._packets * sample.segment_bytes / rtt_s
        self.flight_s = rtt_s / params.growth - sample.offset_s
        return None

    def _may_be_alone(self) -> bool:
        """A rival takes each drain for room, so they are rare unless it seems to have left."""
        model = self.model
        params, rate = model.params, model.cushion.mean_rate
        has_grown, self._last_rate = rate > params.growth * self._last_rate, rate
        if model.sample.now_s - self._entered_s < params.drain_every_s:
            return False
        return has_grown or model.has_just_passed(self._drain_every_s)

    def _has_left(self) -> bool:
        """The queue has been empty for a lag, and we send far less than the link has had."""
        model = self.model
        sample, verdict, capacity = model.sample, model.verdict, model.capacity
        if verdict.is_lossy or not sample.is_timed or verdict.queue_s > verdict.empty_s:
            self._queued_at_s = sample.now_s
        is_empty = sample.now_s - self._queued_at_s > model.delay.lag_s
        return is_empty and capacity.is_far_below_best(capacity.rate)

    def _rtt_s(self) -> float:
        return self.model.delay.rtt_s + self.model.sample.jitter_s

    def _answer_losses(self, flows: int) -> None:
        """A round after the first, when their number is known."""
        model = self.model
        params, sample, round_s = model.params, model.sample, model.delay.round_s
        signal_bytes = model.loss.lost_bytes + sample.marked_bytes * params.mark_weight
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
        holds = self._rivals.is_heedless and model.loss.excess < params.max_loss
        if self._losses > max(1.5 * params.tolerated_loss * self._packets, INITIAL_PACKETS / 4):
            self._rivals.on_burst(sample.now_s)
        if not holds and self._lost_at_s - self._backed_off_s > round_s:
            self._back_off(self._packets)
        self._losses, self._lost_at_s = 0, inf

    def _back_off(self, peak_packets: float) -> None:
        # A window that is losing ground aims lower, which lets newcomers in: RFC 9438, 4.7.
        aim = (1 + BACKOFF) / 2 if peak_packets < self._peak_packets else 1
        self._restart(BACKOFF * peak_packets)
        self._peak_packets, self._backed_off_s = aim * peak_packets, self._epoch_s
        self._mean_loss = 0

    def _restart(self, packets: float) -> None:
        self._packets = self._peak_packets = self._reno_packets = packets
        self._start_packets, self._epoch_s = packets, self.model.sample.now_s

    def _grow(self, age_s: float, rounds: float) -> None:
        """RFC 9438, sections 4.2 and 4.3."""
        params = self.model.params
        plateau_s = cbrt((self._peak_packets - self._start_packets) / CUBIC_C)
        cubic_packets = self._peak_packets + CUBIC_C * (age_s - plateau_s) ** 3
        self._reno_packets += 3 * (1 - BACKOFF) / (1 + BACKOFF) * rounds
        target_packets = min(max(cubic_packets, self._reno_packets), params.growth * self._packets)
        # Reno's loss grows as the window ** -2, so a crowd of tiny windows would flood the link.
        caution = min(self._packets / INITIAL_PACKETS, 1) ** 2
        self._packets += max(target_packets - self._packets, 0) * rounds * caution
