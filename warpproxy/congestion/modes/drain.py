"""The experiment: take our bytes out of the queue, and see what delay and loss remain.

empty: send half the capacity, for twice the queue's time
hold:  send just under the capacity. The level is now the base, and the loss the background.
test:  only if some delay stayed. Halve the rate again: a queue moves, and a longer route does not.
"""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf, sqrt

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import BACKOFF
from warpproxy.congestion.reasons import Reason


class _Step(Enum):
    EMPTY = auto()
    HOLD = auto()
    TEST = auto()


@dataclass(slots=True, eq=False)
class Drain(Mode):
    _reason: Reason = Reason.SCHEDULED
    _step: _Step = _Step.EMPTY
    _step_began_s: float = 0
    #: When the last sample that could not be timed was sent.
    _timed_from_s: float = 0
    #: The capacity as the drain began, and before we gave way.
    _capacity: float = 0
    _top_capacity: float = 0
    #: The queue to take out, and the level before the drain if loss did not prove the link full.
    _queue_s: float = 0
    _loss_before: float = 0
    _level_before_s: float = inf
    #: The level's range since the queue should have gone.
    _lowest_s: float = inf
    _highest_s: float = -inf
    _stayed_at_s: float = -inf
    _rivalries: int = 0
    _has_restarted: bool = False

    def enter(self, reason: Reason) -> None:
        model = self.model
        self._reason = reason
        self._loss_before = 0 if reason is Reason.FLAT else model.loss.ratio
        self._capacity, self._top_capacity = model.capacity.rate, model.capacity.top_rate
        self._level_before_s = model.delay.usual_level_s
        if model.verdict.is_lossy:
            self._level_before_s = inf
        elif reason is Reason.FLAT:
            self._level_before_s = model.delay.level_s
        self._begin_emptying()

    def on_sample(self) -> Reason | None:
        model = self.model
        params, loss = model.params, model.loss
        if self._step is _Step.EMPTY:
            self._empty()
        elif model.delay.level_s > self._queue_s + model.flight_s():
            if self._reason is not Reason.FLAT or self._has_restarted:
                return Reason.OVERTAKEN
            # Startup's queue was deeper than it seemed, and there is no base yet to cruise by.
            self._begin_emptying()
            self._queue_s, self._has_restarted = model.verdict.queue_s, True
        elif reason := self._hold() if self._step is _Step.HOLD else self._test():
            return reason
        # Heavy loss must not be acquitted while any sender's error could still cause it.
        hold_gain = max(params.hold_gain - 2 * max(loss.background, self._loss_before), BACKOFF)
        gain = hold_gain if self._step is _Step.HOLD else params.drain_gain
        self.rate = gain * self._capacity * (1 - min(loss.background, loss.ratio))
        self.flight_s = (model.flight_s() + self._queue_s) / gain
        return None

    def _begin(self, step: _Step) -> None:
        self._step, self._step_began_s = step, self.model.sample.now_s

    def _begin_emptying(self) -> None:
        self._queue_s, self._lowest_s, self._highest_s = 0, inf, -inf
        self._begin(_Step.EMPTY)

    def _has_given_way(self) -> bool:
        return self.model.capacity.is_far_below_best(self._capacity)

    def _empty(self) -> None:
        model = self.model
        sample, spare = model.sample, 1 - model.params.drain_gain
        queue_s, empty_s = model.verdict.queue_s, model.verdict.empty_s
        if sample.sent_at_s < self._step_began_s:
            # Startup's queue was still growing, and jitter hides some of it.
            unseen_s = (
                sample.peak_jitter_s
                if self._reason is Reason.FLAT and model.verdict.is_jittery
                else 0
            )
            self._queue_s = max(self._queue_s, queue_s + unseen_s)
        elif sample.is_timed and max(queue_s, sample.delay_s - model.delay.base_s) < empty_s:
            # It went sooner than it could have drained: it was a stall of the link's.
            self._queue_s = min(self._queue_s, (sample.sent_at_s - self._step_began_s) * spare)
        if (sample.now_s - self._step_began_s) * spare >= self._queue_s:
            self._begin(_Step.HOLD)

    def _hold(self) -> Reason | None:
        model = self.model
        sample, delay, verdict = model.sample, model.delay, model.verdict
        # A loss is found some time after the ACKs of the packets around it.
        found_s = delay.round_s / 2 + sample.jitter_s
        if self._reason in (Reason.SCHEDULED, Reason.LOSS_STAYS) and not verdict.is_congested:
            model.loss.acquit(self._step_began_s + found_s, sample.now_s)
        if (
            not sample.is_timed
            and sample.now_s < self._step_began_s + model.params.patience_lags * delay.lag_s
        ):
            self._timed_from_s = sample.sent_at_s
        if sample.sent_at_s < self._step_began_s:
            return None
        self._lowest_s = min(self._lowest_s, delay.level_s)
        hold_s = 2 * delay.lag_s if self._reason is Reason.LOSS_STAYS else delay.window_s
        if sample.sent_at_s < max(self._step_began_s, self._timed_from_s) + hold_s:
            return None
        if self._reason is Reason.FLAT:
            model.loss.forget()
            verdict.forget_loss()
        elif (
            self._reason is Reason.LOSS_STAYS
            and not verdict.is_lossy
            and model.loss.ratio > verdict.target_loss
        ):
            self._capacity = self._top_capacity
        if self._has_given_way() or model.verdict.is_jittery:
            return self._judge_level(delay.level_s)
        # A proxy with a shorter round has ended its hold by now.
        return self._judge_level(min(delay.level_s, self._lowest_s + 2 * delay.error_s))

    def _judge_level(self, level_s: float) -> Reason | None:
        model = self.model
        params, delay, capacity, verdict = model.params, model.delay, model.capacity, model.verdict
        if self._reason is not Reason.FLAT:
            self._queue_s += delay.doubt_base(model.sample)
        is_empty = level_s - delay.base_s < verdict.empty_s + delay.error_s
        # So far the base is a minimum, perhaps a freak, and little of the jitter has shown. Too
        # high a base falls at the next drain. Too low a one would starve us.
        is_first = self._reason is Reason.FLAT and (
            level_s - delay.base_s < 2 * params.room_jitters * model.sample.peak_jitter_s
        )
        if not (is_empty or is_first or delay.may_be_lift(level_s, model.sample)):
            self._lowest_s = self._highest_s = delay.level_s
            self._begin(_Step.TEST)
            return None
        # A rival drains too, now and then. Only a second empty queue says that it has gone.
        self._stayed_at_s = -inf if self._rivalries < 2 else self._stayed_at_s
        self._rivalries = 0
        capacity.restore(max(capacity.rate, self._capacity))
        seeming_s, fall_s = self._level_before_s - delay.base_s, self._level_before_s - level_s
        was_false = verdict.target_queue_s < seeming_s < inf and fall_s < seeming_s / 2
        if self._reason is Reason.FLAT:
            delay.rebase(level_s, rerouted=False)
            return Reason.FALSE_START if was_false else Reason.NO_QUEUE
        if fall_s < verdict.target_queue_s / 2 and not verdict.is_fading:
            if was_false:
                capacity.restore(min(self._top_capacity, capacity.rate / BACKOFF))
            delay.rebase((self._level_before_s + level_s) / 2, rerouted=False)
            return Reason.NO_QUEUE
        most_rise_s = 2 * delay.error_s + params.still_of_round * delay.base_rtt_s / 2
        delay.rebase(delay.base_s + min((level_s - delay.base_s) / 2, most_rise_s), rerouted=False)
        return Reason.EMPTIED if is_empty else Reason.LIFTED

    def _test(self) -> Reason | None:
        model = self.model
        params, sample, delay, capacity = model.params, model.sample, model.delay, model.capacity
        self._lowest_s = min(self._lowest_s, delay.level_s)
        self._highest_s = max(self._highest_s, delay.level_s)
        if self._highest_s - self._lowest_s < delay.still_s():
            if sample.sent_at_s < self._step_began_s + delay.lag_s:
                return None
            delay.rebase(delay.level_s, rerouted=True)
            capacity.restore(max(self._capacity, self._top_capacity))
            return Reason.REROUTED
        capacity.restore(self._capacity)
        if not self._suggests_rival():
            return Reason.UNDECIDED
        has_stayed_before = sample.now_s - self._stayed_at_s < params.memory_s
        self._stayed_at_s = sample.now_s
        if has_stayed_before:
            self._rivalries += 1
            return Reason.RIVAL
        self._begin_emptying()
        return None

    def _suggests_rival(self) -> bool:
        model = self.model
        verdict, capacity = model.verdict, model.capacity
        if model.cushion.is_deep and self._reason is not Reason.QUEUE_STAYS:
            return False
        # The queue that we would keep at the rate that we had before we gave way.
        kept_s = verdict.target_queue_s * sqrt(
            capacity.rate / max(capacity.best_rate, capacity.rate)
        )
        # A thin flow has few packets to find the lowest delays with, so jitter lifts its level.
        lift_s = model.sample.reordering * model.sample.peak_jitter_s
        # Proxies share a scheduled drain. What stays through one, and has halved us, is not theirs.
        is_halved = self._reason is Reason.SCHEDULED and 2 * self._capacity < capacity.best_rate
        contracts = 1 if is_halved else model.params.rival_contracts
        is_deep = self._queue_s > max(contracts * kept_s, lift_s)
        return is_deep and (self._has_given_way() or verdict.is_congested)
