"""Looks for more room, in steps that double.

Each step sends its extra bytes first and then waits at the capacity. If the link is full they stand
in the queue for a whole window, so that jitter hides them least and the queue grows no further.

A sender of bursts is never busy for a whole step, and empties its queue in each pause. So its steps
are large from the first, and delivery alone judges them.
"""

from dataclasses import dataclass

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Probe(Mode):
    _capacity: float = 0
    #: The step, as a part of the capacity.
    _excess: float = 0
    #: The best delivery during the step. One sample of a slow link is a packet or two.
    _delivered_rate: float = 0
    _pulse_gain: float = 0
    _pulse_ends_s: float = 0
    _step_ends_s: float = 0
    _has_paused: bool = False

    def enter(self, reason: Reason) -> None:
        model = self.model
        visible_s = model.verdict.target_queue_s + model.delay.error_s / 2
        self._capacity, self._has_paused = model.capacity.rate, False
        if reason is Reason.RETURNED:
            # If it is wrong, it queues a round trip's worth.
            most = model.delay.base_rtt_s / model.delay.lag_s
            self._begin_step(min(model.capacity.best_rate / self._capacity - 1, most))
        else:
            self._begin_step(min(visible_s / model.delay.lag_s, model.params.most_excess))

    def on_sample(self) -> Reason | None:
        model = self.model
        sample, verdict = model.sample, model.verdict
        # So large a step would lose far more than chance does.
        if verdict.is_lossy and verdict.excess_loss > self._has_paused * self._excess / 8:
            return Reason.LOST
        if model.is_drain_due and model.loss.background > model.params.tolerated_loss:
            return Reason.SCHEDULED
        if model.cushion.is_deep:
            return Reason.FADING
        if not (sample.is_fed or self._has_paused):
            self._has_paused = True
            self._begin_step(model.params.growth - 1)
        self._delivered_rate = max(self._delivered_rate, model.capacity.newest_rate)
        has_shown = sample.sent_at_s > self._step_ends_s
        step_s = 0 if self._has_paused else self._excess * model.delay.lag_s
        allowed_s = verdict.target_queue_s / 2 + model.delay.error_s
        if verdict.queue_s > (allowed_s if has_shown else 2 * allowed_s + step_s):
            return Reason.QUEUED
        if has_shown and self._has_paused and self._delivered_rate < self._capacity:
            return Reason.SATED
        if has_shown:
            self._take_room()
        is_pulse = sample.now_s < self._pulse_ends_s
        self.rate = self._capacity * (self._pulse_gain if is_pulse else 1 + self._excess / 2)
        self.flight_s = model.flight_s() + self._excess * model.delay.lag_s
        return None

    def _take_room(self) -> None:
        params, capacity = self.model.params, self.model.capacity
        # No queue is no proof that the step was sent: a window or a stall may have held it back.
        most_rate = max(self._capacity, params.growth * self._delivered_rate)
        self._capacity = min(max(capacity.rate, self._capacity * (1 + self._excess)), most_rate)
        capacity.restore(self._capacity)
        # Far below what the link has had, room is so likely that the step doubles twice.
        if self._capacity * (1 + 4 * self._excess) < capacity.best_rate:
            self._begin_step(min(4 * self._excess, 1))
        else:
            self._begin_step(min(2 * self._excess, params.most_excess))

    def _begin_step(self, excess: float) -> None:
        delay = self.model.delay
        self._excess, self._delivered_rate = excess, 0
        self._pulse_gain = max(self.model.params.growth, 1 + excess)
        pulse_s = excess * delay.lag_s / (self._pulse_gain - 1)
        self._pulse_ends_s = self.model.sample.now_s + pulse_s
        self._step_ends_s = self.model.sample.now_s + min(pulse_s + delay.window_s, delay.lag_s)
