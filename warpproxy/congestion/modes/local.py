"""Within the site the kernel runs Reno, unpaced, for as long as that does no harm."""

from dataclasses import dataclass

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Local(Mode):
    _calm_at_s: float = 0
    _fast_at_s: float = 0

    def enter(self, reason: Reason) -> None:
        self._calm_at_s = self.model.sample.now_s

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample = model.params, model.sample
        if model.capacity.rate > params.local_rate:
            self._fast_at_s = sample.now_s
        if not (model.verdict.is_congested and sample.hungry_flows):
            self._calm_at_s = sample.now_s
        # One late sample is a busy processor.
        is_queued = sample.now_s - self._calm_at_s > sample.span_s
        is_lossy = sample.lost_bytes > 0 or sample.marked_bytes > 0
        is_slow = sample.now_s - self._fast_at_s > params.drain_every_s
        self.rate, self.flight_s = model.capacity.rate, model.flight_s()
        return Reason.TROUBLED if (is_queued or is_lossy) and is_slow else None
