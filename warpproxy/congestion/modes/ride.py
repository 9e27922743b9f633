"""On a link whose capacity comes and goes within a round, the window leads.

    window = capacity x base RTT + mean delivery x cushion

No estimate is quick enough for such a link, but its ACKs are: they stop us in a fade, and the
cushion is there to be sent when the fade ends. Surges empty the queue, so no drain is scheduled.
"""

from dataclasses import dataclass
from math import exp, inf

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import TOLERATED_LOSS
from warpproxy.congestion.reasons import Reason

#: The pace only keeps the window's bursts apart.
RIDE_GAIN = 2
#: Our own queue is the cushion, once the mean has caught up with a fade. That takes less than this.
QUEUE_PATIENCE_S = 4
#: Jitter beyond what a cushion covers would hold the window up.
COVERED_JITTER_S = 0.04


@dataclass(slots=True, eq=False)
class Ride(Mode):
    _held_at_s: float = 0
    _most_bytes: float = inf

    def enter(self, reason: Reason) -> None:
        self._held_at_s = self.model.sample.now_s

    def on_sample(self) -> Reason | None:
        model = self.model
        sample, delay, cushion = model.sample, model.delay, model.cushion
        if not cushion.is_deep:
            return Reason.STEADY
        queue_s = cushion.size_s + model.verdict.contract_s
        if delay.queue_s < queue_s:
            self._held_at_s = sample.now_s
        if sample.now_s - self._held_at_s > QUEUE_PATIENCE_S + delay.lag_s:
            return Reason.QUEUE_STAYS
        queue_s += max(sample.jitter_s - COVERED_JITTER_S, 0)
        rate = max(cushion.mean_rate, model.capacity.rate)
        window_bytes = self._fit_buffer(rate * delay.base_rtt_s + cushion.mean_rate * queue_s)
        self.rate = RIDE_GAIN * rate
        self.flight_s = window_bytes / self.rate - sample.offset_s
        return None

    def _fit_buffer(self, wanted_bytes: float) -> float:
        """A ceiling in bytes, as buffers are, which steers the loss to what we tolerate."""
        model = self.model
        sample = model.sample
        window_bytes = min(wanted_bytes, self._most_bytes)
        allowed_bytes = (TOLERATED_LOSS + model.loss.background) * sample.delivered_bytes
        change = (allowed_bytes - sample.lost_bytes) / max(window_bytes, sample.segment_bytes)
        if change < 0 and model.verdict.is_lossy:
            self._most_bytes = window_bytes
        pipe_bytes = model.cushion.mean_rate * model.delay.base_rtt_s
        self._most_bytes = max(self._most_bytes * exp(max(min(change, 1), -1)), pipe_bytes)
        return min(wanted_bytes, self._most_bytes)
