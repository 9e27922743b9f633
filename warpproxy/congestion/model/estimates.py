"""All that is known of one bottleneck. The models read each other only as this passes them on."""

from dataclasses import dataclass
from math import ceil, log2

import cython

from warpproxy.congestion.model.capacity import CapacityModel
from warpproxy.congestion.model.cushion import CushionModel
from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.loss import LossModel
from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.model.verdict import Judge
from warpproxy.congestion.params import INITIAL_PACKETS, Params


@cython.cclass
@dataclass(eq=False)
class Estimates:
    params: Params
    sample: Sample
    delay: DelayModel
    loss: LossModel
    capacity: CapacityModel
    cushion: CushionModel
    verdict: Judge
    #: This is the first sample after an instant at which every proxy drains.
    is_drain_due: bool = False
    #: Until then, a jitter this large would explain the queue that ended startup.
    _doubt_until_s: float = 0
    _doubt_jitter_s: float = 0
    _wall_s: float = 0

    def update(
        self,
        sample: Sample,
        wall_offset_s: float,
        ordered_rate: float,
        window_bytes: float,
        is_steady: bool,
    ) -> None:
        delay, loss, capacity, verdict = self.delay, self.loss, self.capacity, self.verdict
        self.sample, cushion = sample, self.cushion
        if not capacity.rate:
            first_rtt_s = max(sample.delay_s + sample.offset_s, self.params.shortest_sample_s)
            capacity.restore(sample.segment_bytes / first_rtt_s)
        delay.update(sample, is_steady, cushion.size_s)
        loss.update(
            sample, delay.rtt_s + delay.interval_s + sample.jitter_s, window_bytes, delay.has_room
        )
        cushion.update(sample, delay, is_steady)
        verdict.update(sample, delay, loss.excess, capacity.rate, cushion.size_s)
        background = min(loss.ratio, loss.background)
        free_rate = max(min(ordered_rate, window_bytes / delay.rtt_s), sample.segment_bytes)
        capacity.update(sample, delay, free_rate, background, verdict)
        self._wall_s = sample.now_s + wall_offset_s
        self.is_drain_due = self._is_drain_due(self._wall_s)

    def end_startup(self) -> None:
        params, sample = self.params, self.sample
        is_early = self.capacity.delivered_bytes < INITIAL_PACKETS**3 * sample.segment_bytes
        self._doubt_until_s = sample.now_s + params.jitter_memory_s * is_early
        known_s = params.beyond_jitters * sample.peak_jitter_s + params.shortest_sample_s
        self._doubt_jitter_s = max(self.verdict.queue_s, known_s)

    def was_startup_fooled(self) -> bool:
        """Jitter takes many packets to show. The buffer's overflow would have been proof."""
        sample, capacity = self.sample, self.capacity
        if sample.now_s > self._doubt_until_s or sample.peak_jitter_s < self._doubt_jitter_s:
            return False
        few_bytes = 3 * INITIAL_PACKETS * sample.segment_bytes
        few_bytes += self.params.tolerated_loss * capacity.delivered_bytes
        return self.loss.claimed_bytes < few_bytes and not self.verdict.is_shallow

    def has_just_passed(self, period_s: float) -> bool:
        """This is the first sample after a multiple of the period on the wall clock."""
        return self._wall_s % period_s < min(self.sample.span_s, self.delay.lag_s)

    def _is_drain_due(self, wall_s: float) -> bool:
        params, lag_s = self.params, self.delay.lag_s
        if not self.has_just_passed(params.drain_every_s):
            return False
        cost_s = lag_s + 2 * self.verdict.target_queue_s
        # Powers of two, so that a slow loop's drains coincide with the others'.
        doublings = ceil(log2(max(params.drain_every_lags * cost_s / params.drain_every_s, 1)))
        return bool(wall_s % (params.drain_every_s * 2**doublings) < params.drain_every_s)

    def flight_s(self) -> float:
        """The delay that a window must cover. Jitter widens the window, and never the rate."""
        params, delay, verdict = self.params, self.delay, self.verdict
        jitter_s = params.room_jitters * self.sample.peak_jitter_s
        room_s = jitter_s + params.shortest_sample_s + 2 * verdict.target_queue_s
        # Linux sends a near peer bursts of up to 64 KB at any pace. Only the window can fit
        # them to a small buffer, and the jitter that they cause is no reason to widen it.
        is_near = delay.base_rtt_s < 2 * params.shortest_sample_s
        lasting_s = 0 if is_near else max(jitter_s - params.rough_s, 0)
        room_s = lasting_s + verdict.headroom * (room_s - lasting_s)
        return delay.base_s + params.congested_of_base * delay.base_rtt_s + room_s
