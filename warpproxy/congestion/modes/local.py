"""Within the site the kernel runs Reno, unpaced, unless it meets a long queue or steady loss."""

from dataclasses import dataclass

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import INITIAL_PACKETS
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Local(Mode):
    _calm_at_s: float = 0
    _fast_at_s: float = 0
    #: Since the last loss, and how many bunches of losses have come close together.
    _packets: float = 0
    _bunches: int = 0
    _bunch_at_s: float = 0

    def enter(self, reason: Reason) -> None:
        self._calm_at_s = self.model.sample.now_s

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample = model.params, model.sample
        if model.capacity.rate > params.local_rate:
            self._fast_at_s = sample.now_s
        # So near, the ACKs fit a sender to a short buffer sooner than any estimate could.
        # A longer delay is a queue, or shows that the first RTT was a freak.
        if not (sample.delay_s > 2 * params.rough_s and sample.hungry_flows):
            self._calm_at_s = sample.now_s
        # One late sample is a busy processor.
        is_queued = sample.now_s - self._calm_at_s > sample.span_s
        is_slow = sample.now_s - self._fast_at_s > params.drain_every_s
        self.rate, self.flight_s = model.capacity.rate, model.flight_s()
        return Reason.TROUBLED if (self._keeps_losing() or is_queued) and is_slow else None

    def _keeps_losing(self) -> bool:
        """Reno's own losses come in bunches, with many packets between them."""
        params, sample = self.model.params, self.model.sample
        self._packets += sample.delivered_bytes / sample.segment_bytes
        if sample.lost_bytes <= 0:
            return False
        if self._packets > 2 / params.assumed_background:
            self._bunches = 0
        if sample.now_s - self._bunch_at_s > params.longest_sample_s:
            self._bunches, self._bunch_at_s = self._bunches + 1, sample.now_s
        self._packets = 0
        return self._bunches > INITIAL_PACKETS
