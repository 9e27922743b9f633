"""One sender for the paths that share a bottleneck: samples in, a rate for each flow out."""

from math import inf

import cython

from warpproxy.congestion.model.base import Base
from warpproxy.congestion.model.capacity import CapacityModel
from warpproxy.congestion.model.cushion import CushionModel
from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.estimates import Estimates
from warpproxy.congestion.model.loss import LossModel
from warpproxy.congestion.model.sampler import Sample, Sampler
from warpproxy.congestion.model.verdict import Judge
from warpproxy.congestion.modes.compete import PACE_GAIN, Compete
from warpproxy.congestion.modes.cruise import Cruise
from warpproxy.congestion.modes.drain import Drain
from warpproxy.congestion.modes.guard import Guard
from warpproxy.congestion.modes.local import Local
from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.modes.observe import Observe
from warpproxy.congestion.modes.ride import Ride
from warpproxy.congestion.modes.startup import Startup
from warpproxy.congestion.params import BEYOND_JITTERS, HOST_NOISE_S, SHORTEST_SAMPLE_S
from warpproxy.congestion.reasons import Reason
from warpproxy.congestion.sharing.allocator import Allocator
from warpproxy.congestion.status import Verdict

# A slow flow's ACK waits for a second packet, but no longer than this.
_DELAYED_ACK_S = 0.05
# With no packets there would be no samples to recover by.
_LEAST_PACKETS_PER_S = 10
# Timeouts are shortened from this loss ratio on, once the path's stalls have had this long to show.
_QUICK_REPAIR_LOSS, _QUICK_REPAIR_AFTER_S = 0.002, 1


@cython.cclass
class Bottleneck:
    id: int
    interface: int
    path_ids: set[int]
    began_s: float
    competed_at_s: float
    full_at_s: float
    rejoin_at_s: float
    sampler: Sampler
    model: Estimates
    guard: Guard
    allocator: Allocator
    reason: Reason
    mode: Mode
    rate: float
    flight_s: float
    _modes: dict[str, Mode]

    def __init__(
        self,
        bottleneck_id: int,
        interface: int,
        now_s: float,
        reason: Reason,
        forced: Verdict | None,
        base: Base,
    ) -> None:
        self.id, self.interface, self.began_s = bottleneck_id, interface, now_s
        self.path_ids = set()
        self.competed_at_s = self.full_at_s = self.rejoin_at_s = -inf
        self.sampler = Sampler(Sample(now_s=now_s - SHORTEST_SAMPLE_S))
        self.allocator, self.guard = Allocator(), Guard()
        self.model = model = Estimates(
            self.sampler.sample,
            DelayModel(base),
            LossModel(),
            CapacityModel(),
            CushionModel(),
            Judge(forced),
        )
        self._modes = {}
        if reason is Reason.OBSERVED_CLEAR:
            self._modes = dict.fromkeys(("cruise", "drain"), Observe(model))
        self.rate = self.flight_s = 0.0
        self.enter(reason)

    def step(self, now_s: float, wall_offset_s: float, least_report_s: float) -> bool:
        """Close a sample if it is time, and renew the orders. True if it was."""
        model, allocator = self.model, self.allocator
        delay = model.delay
        report_s = max(delay.interval_s, least_report_s)
        hungry_flows = 0 if allocator.held_rate and self._has_room() else allocator.hungry_flows
        if not self.sampler.close(
            now_s, delay.interval_s, report_s, hungry_flows, self.rate or inf
        ):
            return False
        sample = self.sampler.sample
        model.update(
            sample,
            wall_offset_s,
            max(self.mode.rate, self.rate, sample.segment_bytes),
            self.rate * (self.flight_s + sample.offset_s),
            self.mode.intent(),
        )
        # The new mode gives its orders at once. Modes that disagree cannot go round in a circle.
        for _ in range(2):
            if not (reason := self.mode.on_sample()):
                break
            self.enter(reason)
            model.is_drain_due = False
        self.guard.update(sample, delay.lag_s, self.mode.rate)
        least_rate = max(allocator.hungry_flows, _LEAST_PACKETS_PER_S) * sample.segment_bytes
        self.rate = max(min(self.mode.rate, self.guard.most_rate), least_rate)
        self.flight_s = self.mode.flight_s
        allocator.update(sample.span_s, delay.round_s)
        allocator.divide(self.rate)
        if model.verdict.is_full and not sample.is_app_limited and self.is_settled():
            self.full_at_s = now_s
        if self.reason is Reason.RIVAL:
            self.competed_at_s = now_s
        return True

    def _has_room(self) -> bool:
        """Held flows say nothing of the capacity, unless the link cannot carry even that much."""
        sample, verdict = self.model.sample, self.model.verdict
        pair_s = 2 * self.allocator.hungry_flows * sample.segment_bytes / self.allocator.held_rate
        noise_s = BEYOND_JITTERS * sample.peak_jitter_s + min(pair_s, _DELAYED_ACK_S)
        is_queued = verdict.is_congested and verdict.queue_s > noise_s
        # A packet that was overtaken passes for lost at first.
        is_lossy = verdict.is_lossy and verdict.excess_loss > sample.reordering * sample.max_loss
        return not (is_queued or is_lossy)

    def least_patience_s(self) -> float:
        """How long beyond the RTT a small flight waits for its ACK. With 0, Linux decides."""
        model, age_s = self.model, self.model.sample.now_s - self.began_s
        if model.loss.ratio < _QUICK_REPAIR_LOSS or age_s < _QUICK_REPAIR_AFTER_S:
            return 0
        return max(model.sample.peak_jitter_s + HOST_NOISE_S, model.delay.base_rtt_s / 4)

    def usable_rate(self) -> float:
        """Beside a rival the window sets the rate, and the pace is well above it."""
        return self.rate / (PACE_GAIN if self.reason is Reason.RIVAL else 1)

    def is_settled(self) -> bool:
        """Startup shakes each path differently, which is no sign that they are apart."""
        return self.reason.mode not in ("startup", "local") and self.reason is not Reason.FLAT

    def enter(self, reason: Reason) -> None:
        """A mode is made when it is first needed, since most paths never leave startup."""
        if reason.mode not in self._modes:
            self._modes[reason.mode] = _MODES[reason.mode](self.model)
        self.reason, self.mode = reason, self._modes[reason.mode]
        self.mode.rate, self.mode.flight_s = self.rate, self.flight_s
        self.mode.enter(reason)


_MODES: dict[str, type[Mode]] = {
    "startup": Startup,
    "cruise": Cruise,
    "drain": Drain,
    "compete": Compete,
    "ride": Ride,
    "local": Local,
}
