"""The experiment: take our bytes out of the queue, and see what delay and loss remain.

empty: send at half the capacity, for twice the queue
hold:  send just under it. The level is now the base, and the loss the background.
test:  only if some delay stayed. Halve the rate again: a queue shrinks, and a route does not.
"""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.reasons import Reason


class _Step(Enum):
    EMPTY = auto()
    HOLD = auto()
    TEST = auto()


@dataclass(slots=True, eq=False)
class Drain(Mode):
    _step: _Step = _Step.EMPTY
    _step_began_s: float = 0
    _reason: Reason = Reason.SCHEDULED
    _capacity: float = 0
    _settled_capacity: float = 0
    _queue_s: float = 0
    _full_level_s: float = 0
    _was_lossy: bool = False
    _held_level_s: float = 0
    _stayed_at_s: float = -inf

    def enter(self, reason: Reason) -> None:
        model = self.model
        self._begin(_Step.EMPTY)
        self._reason = reason
        self._capacity, self._settled_capacity = model.capacity.rate, model.capacity.settled_rate
        self._queue_s, self._full_level_s = 0, model.delay.usual_level_s
        self._was_lossy = model.verdict.excess_loss > 0
        model.is_drain_due = False

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample, delay, verdict = model.params, model.sample, model.delay, model.verdict
        has_shown = sample.sent_at_s > self._step_began_s + delay.window_s
        if self._reason is Reason.LOSS_STAYS:
            has_shown = sample.sent_at_s > self._step_began_s + 2 * delay.lag_s
        if self._step is _Step.EMPTY:
            if sample.sent_at_s < self._step_began_s:
                # Startup's queue was still growing, and jitter hides some of it.
                unseen_s = sample.peak_jitter_s if self._reason is Reason.FLAT else 0
                self._queue_s = max(self._queue_s, verdict.queue_s + unseen_s)
            if (sample.now_s - self._step_began_s) * (1 - params.drain_gain) >= self._queue_s:
                self._begin(_Step.HOLD)
        elif verdict.queue_s > self._queue_s + model.flight_s() - delay.base_s:
            return Reason.OVERTAKEN
        elif self._step is _Step.HOLD:
            # A loss is found some time after the ACKs of the packets around it.
            found_s = delay.round_s / 2 + sample.jitter_s
            if self._reason in (Reason.SCHEDULED, Reason.LOSS_STAYS) and not verdict.is_congested:
                model.loss.acquit(self._step_began_s + found_s, sample.now_s)
            if has_shown and (reason := self._judge_hold()):
                return reason
        elif sample.sent_at_s > self._step_began_s + delay.window_s + delay.round_s / 2 and (
            reason := self._judge_test()
        ):
            return reason
        gain = params.hold_gain if self._step is _Step.HOLD else params.drain_gain
        self.rate = gain * self._capacity * (1 - min(model.loss.background, model.loss.ratio))
        self.flight_s = (model.flight_s() + self._queue_s) / gain
        return None

    def _begin(self, step: _Step) -> None:
        self._step, self._step_began_s = step, self.model.sample.now_s

    def _judge_hold(self) -> Reason | None:
        model = self.model
        delay, verdict = model.delay, model.verdict
        if (
            self._reason is Reason.LOSS_STAYS
            and verdict.excess_loss < verdict.target_loss < model.loss.ratio
        ):
            self._capacity = self._settled_capacity
        if self._reason is Reason.FLAT:
            model.loss.forget()
        params = model.params
        lift_s = (
            params.lift_jitters * model.sample.peak_jitter_s / (1 + 2 * model.sample.reordering)
        )
        is_empty = verdict.queue_s < verdict.target_queue_s / 2 + delay.error_s
        if is_empty or (verdict.is_jittery and delay.level_s < delay.lowest_s + lift_s):
            self._stayed_at_s = -inf
            model.capacity.restore(max(model.capacity.rate, self._capacity))
            if self._reason is Reason.FLAT:
                delay.rebase(delay.level_s, rerouted=False)
                return Reason.NO_QUEUE
            if (
                self._full_level_s - delay.level_s < verdict.target_queue_s / 3
                and not self._was_lossy
            ):
                delay.rebase((self._full_level_s + delay.level_s) / 2, rerouted=False)
                return Reason.NO_QUEUE
            rise_s = min(
                verdict.queue_s / 2, params.sure_errors * delay.error_s + params.shortest_sample_s
            )
            delay.rebase(delay.base_s + rise_s, rerouted=False)
            return Reason.EMPTIED if is_empty else Reason.LIFTED
        self._held_level_s = delay.level_s
        self._begin(_Step.TEST)
        return None

    def _judge_test(self) -> Reason | None:
        model = self.model
        params, delay, verdict = model.params, model.delay, model.verdict
        now_s = model.sample.now_s
        stayed_s = self._held_level_s - delay.base_s
        if abs(self._held_level_s - delay.level_s) < delay.error_s + min(
            stayed_s / 16, delay.round_s / 64
        ):
            delay.rebase(delay.level_s, rerouted=True)
            model.capacity.restore(max(self._capacity, self._settled_capacity))
            return Reason.REROUTED
        model.capacity.restore(self._capacity)
        if stayed_s < max(
            verdict.target_queue_s * params.backoff,
            verdict.cushion_s,
            params.congested_of_base * delay.base_rtt_s / 2,
        ):
            return Reason.UNDECIDED
        is_second = now_s - self._stayed_at_s < params.memory_s
        self._stayed_at_s = now_s
        if is_second:
            return Reason.RIVAL
        self._begin(_Step.EMPTY)
        self._queue_s = 0
        return None
