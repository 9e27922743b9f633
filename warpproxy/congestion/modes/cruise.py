"""The law: send the capacity, corrected toward the contract's queue and loss.

    rate = capacity x (1 + (target queue - queue) / response time - excess loss)

Where packets are lost before that queue can stand, the first correction is twice the target loss.
The capacity is what gets through, so the loss settles at the target.

If neither a queue nor loss comes, there is room. A probe then takes the corrections' place, and
doubles until one does. Only time with data to send counts, so it outlasts a sender's pauses.
"""

from dataclasses import dataclass

from warpproxy.congestion.model.estimates import Intent
from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import DRAIN_EVERY_S, DRAIN_GAIN
from warpproxy.congestion.reasons import Reason

#: The queue's error is removed over this many lags. Fewer would ring.
RESPONSE_LAGS = 2
#: The most that we send above a capacity that the link has not had lately.
MOST_EXCESS = 0.4
#: Lags with an empty queue before a probe, and those in which it doubles.
ROOM_LAGS = 2
DOUBLING_LAGS = 1.5
#: Where loss has lately shown a small buffer, a probe begins at this part of its size.
LOSSY_PROBE = 0.2
#: Further lags after a drain, in which the queue returns, and after a probe that met one.
REFILL_LAGS = 2
REST_LAGS = 4
#: Lags in which a queue must fall to this part of its peak, or else it calls for a drain.
QUEUE_PATIENCE_LAGS = 3
FALLEN_OF_PEAK = 0.7
#: At this part of the rate that we had, we have given way to a queue, and at that to loss.
YIELDED_TO_QUEUE = 0.8
YIELDED_TO_LOSS = 0.7
#: Loss that stays calls for a drain at multiples of this, so that a crowd makes it together.
LOSS_DRAIN_EVERY_S = DRAIN_EVERY_S / 4
LOSS_PATIENCE_LAGS = 3
LOSS_PATIENCE_S = 0.25


@dataclass(slots=True, eq=False)
class Cruise(Mode):
    #: The probe, as a part of the capacity, and the lags with no queue that lead up to one.
    _probe: float = 0
    _room_lags: float = 0
    #: The highest capacity since the last drain or probe, and queue since it last fell.
    _top_rate: float = 0
    _top_queue_s: float = 0
    #: When the queue and the loss were last in hand.
    _queue_fell_s: float = 0
    _loss_fell_s: float = 0
    _had_queue: bool = False

    def intent(self) -> Intent:
        return Intent.SEARCH if self._probe else Intent.STEADY

    def enter(self, reason: Reason) -> None:
        self._queue_fell_s = self._loss_fell_s = self.model.sample.now_s
        self._top_rate = self._top_queue_s = 0
        if reason is Reason.RETURNED or reason is Reason.REROUTED:
            self._begin_probe(has_returned=True)
        elif reason is Reason.NO_QUEUE:
            self._room_lags += ROOM_LAGS
        else:
            self._probe, self._room_lags = 0, -REFILL_LAGS * (reason is Reason.EMPTIED)

    def on_sample(self) -> Reason | None:
        model = self.model
        sample, verdict, rate = model.sample, model.verdict, model.capacity.rate
        if model.cushion.is_deep and not verdict.is_shallow:
            return Reason.FADING
        self._top_rate = rate if self._probe else max(self._top_rate, rate)
        if sample.is_app_limited:
            self._queue_fell_s = self._loss_fell_s = sample.now_s
        elif self._does_loss_stay():
            return Reason.LOSS_STAYS
        elif model.is_drain_due:
            return Reason.SCHEDULED
        elif self._does_queue_stay():
            return Reason.QUEUE_STAYS
        self._look_for_room()
        excess = (verdict.target_queue_s - verdict.queue_s) / (RESPONSE_LAGS * model.delay.lag_s)
        if verdict.is_shallow and excess > 0:
            emptiness = min(2 - 2 * verdict.queue_s / verdict.target_queue_s, 1)
            excess = 2 * verdict.target_loss * emptiness
        excess = min(max(excess - verdict.answered_loss(), DRAIN_GAIN - 1), MOST_EXCESS)
        self.rate = rate * (1 + (self._probe or excess))
        self.flight_s = model.flight_s() + self._probe * model.delay.lag_s
        return None

    def _does_queue_stay(self) -> bool:
        model = self.model
        verdict, now_s = model.verdict, model.sample.now_s
        has_yielded = model.capacity.rate < YIELDED_TO_QUEUE * self._top_rate
        has_yielded &= not (verdict.is_fading or verdict.is_shallow)
        allowed_s = max(2 * verdict.target_queue_s, FALLEN_OF_PEAK * self._top_queue_s)
        if verdict.queue_s < allowed_s and not has_yielded:
            self._queue_fell_s, self._top_queue_s = now_s, verdict.queue_s
        self._top_queue_s = max(self._top_queue_s, verdict.queue_s)
        return now_s - self._queue_fell_s > QUEUE_PATIENCE_LAGS * model.delay.lag_s

    def _does_loss_stay(self) -> bool:
        model, now_s = self.model, self.model.sample.now_s
        if model.verdict.excess_loss < model.verdict.target_loss:
            self._loss_fell_s = now_s
        return (
            now_s - self._loss_fell_s > LOSS_PATIENCE_LAGS * model.delay.lag_s + LOSS_PATIENCE_S
            and model.capacity.rate < YIELDED_TO_LOSS * self._top_rate
            and model.has_just_passed(LOSS_DRAIN_EVERY_S)
        )

    def _look_for_room(self) -> None:
        model = self.model
        sample, verdict, delay, capacity = model.sample, model.verdict, model.delay, model.capacity
        is_busy = not (sample.is_app_limited or sample.follows_gap)
        lags = min(sample.span_s / delay.lag_s, 1) * is_busy
        if self._probe and (verdict.is_lossy or verdict.queue_s > verdict.target_queue_s):
            self._probe, self._room_lags = 0, -REST_LAGS
        elif self._probe:
            # Far below what the link has had, room is so likely that it doubles twice.
            is_far = capacity.rate * (1 + 4 * self._probe) < capacity.best_rate
            self._probe *= (4 if is_far else 2) ** (lags / DOUBLING_LAGS)
            self._probe = min(self._probe, 1 if is_far else MOST_EXCESS)
        elif verdict.queue_s > 2 * verdict.target_queue_s:
            # Just after a probe the queue is our own, unless it takes capacity from us.
            has_yielded = capacity.rate < YIELDED_TO_QUEUE * self._top_rate
            self._had_queue |= has_yielded or self._room_lags >= 0
            self._room_lags = min(self._room_lags, 0)
        elif self._had_queue and verdict.queue_s < verdict.empty_s and delay.has_room:
            # What took the capacity away built a queue. When that has gone, so may its cause.
            self._had_queue = False
            if capacity.is_far_below_best():
                self._begin_probe(has_returned=True)
        else:
            # Half the target queue counts neither way.
            room_lags = self._room_lags + (1 - 2 * verdict.queue_s / verdict.target_queue_s) * lags
            rest_lags = min(self._room_lags, 0)
            self._room_lags = rest_lags if verdict.is_shallow else max(room_lags, rest_lags)
            if self._room_lags > ROOM_LAGS:
                self._begin_probe(has_returned=False)

    def _begin_probe(self, *, has_returned: bool) -> None:
        """It is just large enough to be seen. A leap queues a round trip's worth if it is wrong."""
        delay, capacity, verdict = self.model.delay, self.model.capacity, self.model.verdict
        visible_s = verdict.target_queue_s + delay.error_s / 2
        leap = min(capacity.best_rate / capacity.rate - 1, delay.base_rtt_s / delay.lag_s)
        least = min(visible_s / delay.lag_s, MOST_EXCESS) * max(verdict.headroom, LOSSY_PROBE)
        self._probe = max(least, leap * has_returned)
