"""Within the site the kernel runs Reno, unpaced, unless it meets a long queue or steady loss."""

from dataclasses import dataclass

from warpproxy.congestion.model.estimates import Intent
from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.reasons import Reason

#: A path that has carried 1 Gbit/s this lately is left alone: pacing would cost more than it gains.
FAST_RATE = 125e6
FAST_FOR_S = 2
#: How often a fast path's flows report, and a slow one's.
FAST_REPORT_S = 0.25
SLOW_REPORT_S = 0.04
#: So near, the ACKs fit a sender to a short buffer sooner than any estimate could. A longer delay
#: is a queue, or shows that the first RTT was a freak.
LONGEST_DELAY_S = 0.02
#: Reno's own losses come in bunches this long, with more packets than this between them.
BUNCH_S = 0.04
CALM_PACKETS = 400
MOST_BUNCHES = 10


@dataclass(slots=True, eq=False)
class Local(Mode):
    _calm_at_s: float = 0
    _fast_at_s: float = 0
    #: Since the last loss, and how many bunches of losses have come close together.
    _packets: float = 0
    _bunches: int = 0
    _bunch_at_s: float = 0

    def intent(self) -> Intent:
        return Intent.WATCH

    def report_s(self) -> float:
        return FAST_REPORT_S if self.model.capacity.rate > FAST_RATE else SLOW_REPORT_S

    def enter(self, reason: Reason) -> None:
        self._calm_at_s = self.model.sample.now_s

    def on_sample(self) -> Reason | None:
        model, sample = self.model, self.model.sample
        if model.capacity.rate > FAST_RATE:
            self._fast_at_s = sample.now_s
        if not (sample.delay_s > LONGEST_DELAY_S and sample.hungry_flows):
            self._calm_at_s = sample.now_s
        # One late sample is a busy processor.
        is_queued = sample.now_s - self._calm_at_s > sample.span_s
        is_slow = sample.now_s - self._fast_at_s > FAST_FOR_S
        self.rate, self.flight_s = model.capacity.rate, model.flight_s()
        return Reason.TROUBLED if (self._keeps_losing() or is_queued) and is_slow else None

    def _keeps_losing(self) -> bool:
        """Reno's own losses come in bunches, with many packets between them."""
        sample = self.model.sample
        self._packets += sample.delivered_bytes / sample.segment_bytes
        if sample.lost_bytes <= 0:
            return False
        if self._packets > CALM_PACKETS:
            self._bunches = 0
        if sample.now_s - self._bunch_at_s > BUNCH_S:
            self._bunches, self._bunch_at_s = self._bunches + 1, sample.now_s
        self._packets = 0
        return self._bunches > MOST_BUNCHES
