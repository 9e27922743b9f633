"""The experiment: take our bytes out of the queue, and see what delay and loss remain.

empty: send half the capacity, for twice the queue's time
hold:  send just under the capacity. The level is now the base, and the loss the background.
test:  only if some delay stayed. Halve the rate again: a queue moves, and a longer route does not.
"""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf, sqrt

from warpproxy.congestion.model.estimates import Intent
from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import DRAIN_GAIN
from warpproxy.congestion.reasons import Reason

#: While the empty path is measured: clear of the capacity's error, and cheap. Loss lowers it.
HOLD_GAIN = 0.92
LEAST_HOLD_GAIN = 0.7
#: Loss that is not acquitted yet takes more packets to judge than a delay does.
LOSS_HOLD_LAGS = 3
LONGEST_LOSS_HOLD_S = 0.3
#: Other proxies keep the contract's queue too. Only one this many times deeper is a rival's.
RIVAL_CONTRACTS = 2.5
#: A queue that stays through two drains within this time is a rival's.
RIVAL_MEMORY_S = 40
#: Startup runs again if it built no queue, for as long as each run gains this much on the last.
RETRY_GROWTH = 1.25


class _Step(Enum):
    EMPTY = auto()
    HOLD = auto()
    TEST = auto()


@dataclass(slots=True, eq=False)
class Drain(Mode):
    _reason: Reason = Reason.SCHEDULED
    _step: _Step = _Step.EMPTY
    _step_began_s: float = 0
    #: The queue to take out, and the level before the drain if loss did not prove the link full.
    _queue_s: float = 0
    _level_before_s: float = inf
    _loss_before: float = 0
    _stayed_at_s: float = -inf
    _started_rate: float = 0

    def intent(self) -> Intent:
        return Intent.HOLD_BACK

    def enter(self, reason: Reason) -> None:
        model, self._reason = self.model, reason
        verdict, is_first = model.verdict, reason is Reason.FLAT
        self._loss_before = 0 if is_first else model.loss.ratio
        self._level_before_s = model.delay.level_s if is_first else model.delay.usual_level_s
        if verdict.is_lossy or (verdict.is_fading and not is_first):
            self._level_before_s = inf
        self.model.loss.begin_drain()
        self._begin(_Step.EMPTY)

    def on_sample(self) -> Reason | None:
        model, loss = self.model, self.model.loss
        if self._step is _Step.EMPTY:
            self._empty()
        elif reason := self._hold() if self._step is _Step.HOLD else self._test():
            return reason
        # Heavy loss must not be acquitted while any sender's error could still cause it.
        hold_gain = max(HOLD_GAIN - 2 * max(loss.background, self._loss_before), LEAST_HOLD_GAIN)
        gain = hold_gain if self._step is _Step.HOLD else DRAIN_GAIN
        self.rate = gain * model.capacity.rate * (1 - min(loss.background, loss.ratio))
        self.flight_s = (model.flight_s() + self._queue_s) / gain
        return None

    def _begin(self, step: _Step) -> None:
        self._step, self._step_began_s = step, self.model.sample.now_s
        self._queue_s *= step is not _Step.EMPTY

    def _empty(self) -> None:
        sample = self.model.sample
        if sample.sent_at_s < self._step_began_s:
            self._queue_s = max(self._queue_s, self.model.verdict.queue_s)
        if (sample.now_s - self._step_began_s) * (1 - DRAIN_GAIN) >= self._queue_s:
            self._begin(_Step.HOLD)

    def _hold(self) -> Reason | None:
        model = self.model
        sample, delay, loss, verdict = model.sample, model.delay, model.loss, model.verdict
        is_first, is_for_loss = self._reason is Reason.FLAT, self._reason is Reason.LOSS_STAYS
        target_s = verdict.target_queue_s
        hold_s = 2 * delay.lag_s if is_for_loss else delay.window_s
        if (is_for_loss or self._reason is Reason.SCHEDULED) and not verdict.is_congested:
            # A loss is found some time after the ACKs of the packets around it.
            loss.acquit(self._step_began_s + delay.round_s / 2 + sample.jitter_s, sample.now_s)
            if self._loss_before > loss.background:
                hold_s = max(hold_s, min(LOSS_HOLD_LAGS * delay.lag_s, LONGEST_LOSS_HOLD_S))
        if sample.sent_at_s < self._step_began_s + hold_s:
            return None
        if is_first:
            loss.forget()
            verdict.forget_loss()
        elif is_for_loss and not verdict.is_lossy and loss.ratio > verdict.target_loss:
            return Reason.RETURNED
        finding = delay.base.judge_drain(
            sample, self._level_before_s, delay.level_s, delay.error_s, target_s, is_first
        )
        if finding is Reason.UNDECIDED:
            self._begin(_Step.TEST)
            return None
        self._stayed_at_s = -inf
        if finding is not Reason.FALSE_START:
            return finding
        has_grown = model.capacity.rate > RETRY_GROWTH * self._started_rate
        self._started_rate = model.capacity.rate
        return finding if has_grown and sample.hungry_flows else Reason.NO_QUEUE

    def _test(self) -> Reason | None:
        sample, delay = self.model.sample, self.model.delay
        is_over = sample.sent_at_s >= self._step_began_s + delay.lag_s
        if not delay.base.judge_halving(delay.level_s, delay.still_s(), is_over):
            return Reason.REROUTED if is_over else None
        if not self._suggests_rival():
            return Reason.UNDECIDED
        has_stayed_before = sample.now_s - self._stayed_at_s < RIVAL_MEMORY_S
        self._stayed_at_s = sample.now_s
        if has_stayed_before:
            return Reason.RIVAL
        self._begin(_Step.EMPTY)
        return None

    def _suggests_rival(self) -> bool:
        verdict, capacity = self.model.verdict, self.model.capacity
        # The queue that we would keep at the rate that we had before we gave way.
        part = capacity.rate / max(capacity.best_rate, capacity.rate)
        is_deep = self._queue_s > RIVAL_CONTRACTS * verdict.target_queue_s * sqrt(part)
        return is_deep and (capacity.is_far_below_best() or verdict.is_congested)
