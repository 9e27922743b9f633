"""Finds a first capacity: send well above the best delivery, until that stops growing.

Neither delay nor loss ends the search by itself, since nothing is known yet of the link's own.
"""

from dataclasses import dataclass

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Startup(Mode):
    _best_rate: float = 0
    _grown_rate: float = 0
    _grown_at_s: float = 0
    _grown_bytes: float = 0
    _round_ends_s: float = 0
    _flat_rounds: float = 0

    def enter(self, reason: Reason) -> None:
        self._best_rate = self._grown_rate = 0

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample, delay, capacity = model.params, model.sample, model.delay, model.capacity
        round_s = delay.base_rtt_s + sample.peak_jitter_s + delay.interval_s
        step_s = max(round_s + sample.peak_jitter_s, params.longest_sample_s / 2)
        is_strained = (
            model.verdict.queue_s > sample.peak_jitter_s + delay.base_rtt_s / 2
            and model.verdict.is_congested
        ) or model.verdict.excess_loss > params.max_loss / 2
        self._best_rate = max(self._best_rate, capacity.newest_rate)
        if self._best_rate >= params.growth * self._grown_rate or sample.follows_pause:
            if not sample.follows_pause:
                self._grown_rate, self._flat_rounds = self._best_rate, 0
                self._round_ends_s = sample.now_s + step_s
            self._grown_at_s, self._grown_bytes = sample.now_s, capacity.delivered_bytes
        if sample.now_s >= self._round_ends_s:
            self._round_ends_s = sample.now_s + step_s
            # A sender with too little data proves nothing.
            if sample.is_fed:
                self._flat_rounds += 2 if is_strained else bool(sample.hungry_flows)
        if self._flat_rounds >= params.flat_rounds:
            # The best rate was a short sample and may be lucky. The plateau is a long one.
            plateau_s = sample.now_s - self._grown_at_s
            rate = self._best_rate
            if plateau_s >= round_s:
                rate = min((capacity.delivered_bytes - self._grown_bytes) / plateau_s, rate)
            capacity.restore(max(rate, self._best_rate / params.startup_gain))
            return Reason.FLAT
        if is_strained:
            self.rate = params.growth * self._best_rate
        else:
            initial_bytes = params.initial_packets * sample.segment_bytes
            initial_rate = (
                max(sample.hungry_flows / params.startup_gain, 1) * initial_bytes / round_s
            )
            self.rate = params.startup_gain * max(self._best_rate, initial_rate)
        self.flight_s = (step_s - sample.offset_s) * (2 if is_strained else 1)
        return None
