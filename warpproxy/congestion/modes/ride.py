"""On a link whose capacity comes and goes within a round, the window leads.

    window = capacity x base RTT + mean delivery x cushion

No estimate is quick enough for such a link, but its ACKs are: they stop us in a fade, and the
cushion is there to be sent when the fade ends.
"""

from dataclasses import dataclass
from math import exp, inf

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Ride(Mode):
    _empty_at_s: float = 0
    _held_at_s: float = 0
    _most_bytes: float = inf

    def enter(self, reason: Reason) -> None:
        self._empty_at_s = self._held_at_s = self.model.sample.now_s

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample, delay, cushion = model.params, model.sample, model.delay, model.cushion
        if not cushion.is_deep:
            return Reason.STEADY
        # The link's surges empty the queue, so it seldom needs a drain.
        if sample.delay_s < delay.base_s + model.verdict.empty_s:
            self._empty_at_s = sample.now_s
        queue_s = cushion.size_s + model.verdict.contract_s
        # Our own queue is the cushion, once the mean has caught up with a fade.
        if delay.queue_s < queue_s:
            self._held_at_s = sample.now_s
        if sample.now_s - self._held_at_s > params.jitter_memory_s + delay.lag_s:
            return Reason.QUEUE_STAYS
        if model.is_drain_due and sample.now_s - self._empty_at_s > params.memory_s / 4:
            return Reason.SCHEDULED
        # Jitter that is longer than any cushion would hold the window up.
        queue_s += max(sample.jitter_s - params.most_cushion_s, 0)
        rate = max(cushion.mean_rate, model.capacity.rate)
        window_bytes = rate * delay.base_rtt_s + cushion.mean_rate * queue_s
        window_bytes = self._fit_buffer(window_bytes)
        # A policer has no queue that would let the window lead.
        self.rate = rate * (1 + (model.verdict.headroom if model.verdict.is_shallow else 1))
        self.flight_s = window_bytes / self.rate - sample.offset_s
        return None

    def _fit_buffer(self, wanted_bytes: float) -> float:
        """A ceiling in bytes, as buffers are, which steers the loss to what we tolerate."""
        model = self.model
        sample, loss = model.sample, model.loss
        window_bytes = min(wanted_bytes, self._most_bytes)
        allowed_bytes = (model.params.tolerated_loss + loss.background) * sample.delivered_bytes
        # An outage's losses count here: a smaller window would have waited in the buffer.
        change = (allowed_bytes - sample.lost_bytes) / max(window_bytes, sample.segment_bytes)
        if change < 0 and model.verdict.is_lossy:
            self._most_bytes = window_bytes
        pipe_bytes = model.cushion.mean_rate * model.delay.base_rtt_s
        self._most_bytes = max(self._most_bytes * exp(max(min(change, 1), -1)), pipe_bytes)
        return min(wanted_bytes, self._most_bytes)
