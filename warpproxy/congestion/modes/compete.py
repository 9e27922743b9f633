"""Beside traffic that keeps the queue full, the delay says nothing: run CUBIC for each flow."""

from dataclasses import dataclass
from math import cbrt, inf

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Compete(Mode):
    #: One flow's window, that at its last loss, and what Reno's would be.
    _packets: float = 0
    _peak_packets: float = 0
    _reno_packets: float = 0
    _epoch_s: float = 0
    _losses: float = 0
    _loss_ratio: float = 0
    _lost_at_s: float = 0
    _heedless_until_s: float = 0
    _seen_at_s: float = -inf

    def enter(self, reason: Reason) -> None:
        model = self.model
        sample, capacity = model.sample, model.capacity
        if sample.now_s - self._seen_at_s > 2 * model.params.drain_every_s + model.delay.lag_s:
            # Until now we have given way. Start as if the first loss had just come.
            rate = max(capacity.rate, model.params.backoff * capacity.best_rate) / max(
                sample.hungry_flows, 1
            )
            self._packets = rate * model.delay.round_s / sample.segment_bytes
            self._peak_packets = self._reno_packets = self._packets
            self._epoch_s, self._losses = sample.now_s, 0

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample, delay = model.params, model.sample, model.delay
        self._seen_at_s = sample.now_s
        if model.is_drain_due:
            return Reason.SCHEDULED
        flows = max(sample.hungry_flows, 1)
        signal_bytes = model.loss.lost_bytes + sample.marked_bytes
        signal_bytes -= 2 * model.loss.background * sample.delivered_bytes
        self._losses = max(self._losses + signal_bytes / sample.segment_bytes / flows, 0)
        rounds = min(sample.span_s / delay.round_s, 1)
        refill_s = params.refill_rounds * delay.round_s
        self._loss_ratio += (model.loss.excess - self._loss_ratio) * rounds / params.refill_rounds
        if sample.sent_at_s < self._epoch_s + delay.round_s / 2:
            self._losses = 0
        elif sample.now_s < self._heedless_until_s and sample.now_s - self._lost_at_s < refill_s:
            if self._losses > 1 / 2:
                self._losses, self._lost_at_s = 0, sample.now_s
            self._packets *= (
                1
                + rounds
                * max(params.tolerated_loss - self._loss_ratio, -params.max_loss)
                * params.tolerated_gain
            )
            self._peak_packets = self._reno_packets = self._packets
        elif self._losses > 1 / 2:
            self._lost_at_s = sample.now_s
            if sample.now_s - self._epoch_s < refill_s and self._loss_ratio > params.heedless_loss:
                # The rivals took what we gave up at once, so they do not heed loss.
                self._heedless_until_s = sample.now_s + params.jitter_memory_s
                self._packets = self._peak_packets
            else:
                self._peak_packets, self._epoch_s = self._packets, sample.now_s
                self._packets = self._reno_packets = params.backoff * self._packets
        elif sample.is_fed:
            self._grow(sample.now_s - self._epoch_s, rounds)
        round_s = delay.round_s - delay.interval_s + sample.jitter_s
        self.rate = params.growth * flows * self._packets * sample.segment_bytes / round_s
        self.flight_s = round_s / params.growth - sample.offset_s
        return None

    def _grow(self, age_s: float, rounds: float) -> None:
        """RFC 9438, sections 4.2 and 4.3."""
        params = self.model.params
        plateau_s = cbrt(self._peak_packets * (1 - params.backoff) / params.cubic_c)
        cubic_packets = self._peak_packets + params.cubic_c * (age_s - plateau_s) ** 3
        self._reno_packets += 3 * (1 - params.backoff) / (1 + params.backoff) * rounds
        target_packets = min(max(cubic_packets, self._reno_packets), params.growth * self._packets)
        self._packets += max(target_packets - self._packets, 0) * rounds
