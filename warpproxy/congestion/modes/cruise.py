"""The law: send the capacity, corrected toward the contract's queue and loss.

    rate = capacity x (1 + (target queue - queue) / response time - excess loss)

Where packets are lost before that queue can stand, the first correction is held to twice the
target loss. The capacity is what gets through, so the loss settles at the target.
"""

from dataclasses import dataclass
from math import inf

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Cruise(Mode):
    _room: float = 0
    _caution: float = 1
    _probed_rate: float = 0
    _lost_at_s: float = -inf
    _high_queue_s: float = 0
    _high_at_s: float = 0
    _low_loss_at_s: float = 0

    def enter(self, reason: Reason) -> None:
        self._high_at_s = self._low_loss_at_s = self.model.sample.now_s
        self._high_queue_s = 0
        params, rate = self.model.params, self.model.capacity.rate
        if reason in (Reason.QUEUED, Reason.LOST):
            # A probe that found no room makes the next one wait twice as long.
            in_vain = rate < self._probed_rate * (1 + 2 * params.first_excess)
            self._room, self._caution = 0, min(2 * self._caution, 4) if in_vain else 1
        elif reason is Reason.NO_QUEUE:
            self._room += params.room_lags
        if rate < params.backoff * self._probed_rate:
            self._caution = 1

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample, verdict = model.params, model.sample, model.verdict
        now_s, lag_s = sample.now_s, model.delay.lag_s
        patience_s = params.probe_after_lags * lag_s
        if verdict.excess_loss > params.empty_of_target * verdict.target_loss:
            # Where a queue comes first, the queue is the better guide.
            self._lost_at_s = -inf if model.delay.is_sure else now_s
        is_lossy = now_s - self._lost_at_s < params.loss_lags * model.delay.round_s
        # In lags with no queue at all. Half the target queue adds nothing.
        self._room += (1 - 2 * verdict.queue_s / verdict.target_queue_s) * sample.span_s / lag_s
        if is_lossy or self._room < 0 or not sample.is_fed:
            self._room = 0
        if verdict.queue_s < max(2 * verdict.target_queue_s, params.backoff * self._high_queue_s):
            self._high_at_s, self._high_queue_s = now_s, verdict.queue_s
        self._high_queue_s = max(self._high_queue_s, verdict.queue_s)

        if model.is_drain_due and sample.is_fed:
            return Reason.SCHEDULED
        if now_s - self._high_at_s > patience_s and sample.is_fed:
            return Reason.QUEUE_STAYS
        if verdict.excess_loss < verdict.target_loss or not sample.is_fed:
            self._low_loss_at_s = now_s
        if (
            now_s - self._low_loss_at_s > 2 * patience_s
            and model.capacity.rate < params.backoff * model.capacity.settled_rate
        ):
            return Reason.LOSS_STAYS
        if self._room > params.room_lags * self._caution:
            self._probed_rate, self._room = model.capacity.rate, 0
            return Reason.ROOM
        gain = (verdict.target_queue_s - verdict.queue_s) / (params.response_lags * lag_s)
        if is_lossy:
            gain = min(gain, 2 * verdict.target_loss)
        gain = min(1 + gain - min(verdict.excess_loss, 4 * verdict.target_loss), params.most_gain)
        self.rate = model.capacity.rate * max(gain, params.drain_gain)
        self.flight_s = model.flight_s()
        return None
