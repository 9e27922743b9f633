"""The law: send the capacity, corrected toward the contract's queue and loss.

    rate = capacity x (1 + (target queue - queue) / response time - excess loss)

Where packets are lost before that queue can stand, the first correction is twice the
target loss. The capacity is what gets through, so the loss settles at the target.
"""

from dataclasses import dataclass

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import BACKOFF
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Cruise(Mode):
    #: Lags with no queue at all, and how many call for a probe.
    _room_lags: float = 0
    _needed_lags: float = 0
    _probed_rate: float = 0
    #: The queue's highest since it last fell, and when the queue and the loss were last in hand.
    _high_queue_s: float = 0
    _queue_fell_s: float = 0
    _loss_fell_s: float = 0
    #: There has been a queue since it was last empty, and it was not our probe's.
    _had_queue: bool = False
    _has_probed: bool = False
    _entered_s: float = 0

    def enter(self, reason: Reason) -> None:
        model = self.model
        params, rate = model.params, model.capacity.rate
        self._entered_s = self._queue_fell_s = self._loss_fell_s = model.sample.now_s
        self._high_queue_s = 0
        self._has_probed = reason in (Reason.QUEUED, Reason.LOST)
        if min(rate, self._probed_rate) <= BACKOFF * max(rate, self._probed_rate) or (
            reason in (Reason.QUEUED, Reason.LOST) and rate * params.hold_gain > self._probed_rate
        ):
            self._needed_lags = params.room_lags
        elif reason in (Reason.QUEUED, Reason.LOST):
            # The probe found no room, so the next one can wait.
            self._needed_lags = min(2 * self._needed_lags, 4 * params.room_lags)
        if reason is Reason.NO_QUEUE:
            self._room_lags += params.room_lags
        elif reason is Reason.EMPTIED:
            # The queue takes a while to return.
            self._room_lags = -params.room_lags

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample, verdict = model.params, model.sample, model.verdict
        if model.cushion.is_deep and not verdict.is_shallow:
            return Reason.FADING
        if not sample.is_fed:
            self._queue_fell_s = self._loss_fell_s = sample.now_s
        elif model.was_startup_fooled():
            return Reason.FALSE_START
        elif reason := self._loss_stays():
            return reason
        elif model.is_drain_due:
            return Reason.SCHEDULED
        elif reason := self._queue_stays() or self._has_returned() or self._has_room():
            return reason
        response_s = params.response_lags * model.delay.lag_s
        excess = (verdict.target_queue_s - verdict.queue_s) / response_s
        if verdict.is_shallow and excess > 0:
            excess = (
                2 * verdict.target_loss * min(2 - 2 * verdict.queue_s / verdict.target_queue_s, 1)
            )
        excess -= verdict.answered_loss()
        gain = min(max(1 + excess, params.drain_gain), 1 + params.most_excess)
        self.rate, self.flight_s = model.capacity.rate * gain, model.flight_s()
        return None

    def _queue_stays(self) -> Reason | None:
        model = self.model
        params, verdict, now_s = model.params, model.verdict, model.sample.now_s
        capacity = model.capacity
        is_giving_way = not verdict.is_fading and (
            capacity.rate * params.growth < capacity.top_rate
        )
        allowed_s = max(2 * verdict.target_queue_s, BACKOFF * self._high_queue_s)
        if verdict.queue_s < allowed_s and (verdict.is_shallow or not is_giving_way):
            self._queue_fell_s, self._high_queue_s = now_s, verdict.queue_s
        self._high_queue_s = max(self._high_queue_s, verdict.queue_s)
        stays = now_s - self._queue_fell_s > params.patience_lags * model.delay.lag_s
        return Reason.QUEUE_STAYS if stays else None

    def _loss_stays(self) -> Reason | None:
        model = self.model
        params, capacity, now_s = model.params, model.capacity, model.sample.now_s
        if model.verdict.excess_loss < model.verdict.target_loss:
            self._loss_fell_s = now_s
        stays = now_s - self._loss_fell_s > params.patience_lags * model.delay.lag_s + params.fade_s
        has_given_way = capacity.rate < BACKOFF * capacity.top_rate
        # Loss that stays while only we hold back may be a crowd's, so this drain too is shared.
        is_due = model.has_just_passed(params.drain_every_s / 4)
        return Reason.LOSS_STAYS if stays and has_given_way and is_due else None

    def _has_returned(self) -> Reason | None:
        """What took the capacity away built a queue. When that has gone, so may its cause."""
        model = self.model
        verdict, capacity = model.verdict, model.capacity
        if verdict.queue_s > 2 * verdict.target_queue_s:
            self._had_queue = not self._has_probed
        elif verdict.queue_s < verdict.empty_s and self._has_probed:
            self._has_probed = model.sample.sent_at_s < self._entered_s
        elif self._had_queue and verdict.queue_s < verdict.empty_s and model.delay.has_room:
            self._had_queue = False
            if capacity.is_far_below_best(capacity.rate):
                return Reason.RETURNED
        return None

    def _has_room(self) -> Reason | None:
        model = self.model
        verdict = model.verdict
        # Half the target queue counts neither way.
        emptiness = 1 - 2 * verdict.queue_s / verdict.target_queue_s
        room_lags = self._room_lags + emptiness * model.sample.span_s / model.delay.lag_s
        self._room_lags = 0 if verdict.is_shallow else max(room_lags, min(self._room_lags, 0))
        if self._room_lags <= self._needed_lags:
            return None
        self._probed_rate, self._room_lags = model.capacity.rate, 0
        return Reason.ROOM
