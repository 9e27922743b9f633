"""Congestion or jitter? The modes act on this, and the operator sees it."""

from dataclasses import dataclass
from math import exp, sqrt

import cython

from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import Params
from warpproxy.congestion.status import Verdict

_KINDS = (Verdict.CLEAR, Verdict.JITTER, Verdict.CONGESTION, Verdict.BOTH)


@cython.cclass
@dataclass(eq=False)
class Judge:
    params: Params
    #: For the ablation: all delay and loss is taken for this.
    forced: Verdict | None = None
    queue_s: float = 0
    excess_loss: float = 0
    #: The contract. Both fall as the rate rises, so senders that see the same link agree on shares.
    target_queue_s: float = 0
    target_loss: float = 0
    is_congested: bool = False
    is_jittery: bool = False
    #: We keep some queue or cause some loss, so the link has no more to give.
    is_full: bool = False
    confidence: float = 0
    cushion_s: float = 0
    _ceiling_s: float = 1

    def update(
        self, sample: Sample, delay: DelayModel, excess_loss: float, rate: float, swing: float
    ) -> None:
        params = self.params
        self.queue_s, self.excess_loss = delay.queue_s, excess_loss
        if self.forced is Verdict.JITTER:
            self.queue_s = self.excess_loss = 0
        elif self.forced is Verdict.CONGESTION:
            self.queue_s = sample.delay_s + sample.jitter_s - delay.lowest_s
        slowness = sqrt(params.reference_rate / rate)
        packets_s = params.target_packets * sample.segment_bytes / rate
        contract_s = max(params.target_queue_s * slowness, packets_s)
        self._ceiling_s = min(
            self._ceiling_s * exp(sample.span_s / params.jitter_memory_s), params.most_cushion_s
        )
        if excess_loss > self.target_loss and self.queue_s > delay.interval_s:
            self._ceiling_s = min(
                self._ceiling_s,
                max(
                    params.ceiling * self.queue_s,
                    self._ceiling_s * exp(-sample.span_s / delay.round_s),
                ),
            )
        # Other senders also take capacity away, but smoothly. A cushion against them feeds itself.
        roughness = min(sample.peak_jitter_s / params.longest_sample_s * 2, 1) ** 2
        self.cushion_s = cushion_s = min(
            params.cushion_s * max(swing - params.fade_floor, 0) * roughness, self._ceiling_s
        )
        self.target_queue_s = max(
            sqrt(contract_s**2 + (params.target_errors * delay.error_s) ** 2), cushion_s
        )
        self.target_loss = min(params.target_loss * sqrt(slowness), params.most_target_loss)

        congested_above_s = max(
            params.congested_of_base * delay.base_rtt_s, params.shortest_sample_s / 2
        )
        self.is_congested = self.queue_s > congested_above_s
        self.is_jittery = self.forced is not Verdict.CONGESTION and (
            sample.jitter_s
            > params.jittery_of_base * delay.base_rtt_s + params.shortest_sample_s + packets_s
        )
        self.is_full = (
            self.queue_s > params.empty_of_target * self.target_queue_s
            or self.excess_loss > params.empty_of_target * self.target_loss
        )
        distance = abs(self.queue_s - congested_above_s) / (delay.error_s + congested_above_s / 4)
        self.confidence = 1 - exp(-distance) / 2

    def kind(self) -> Verdict:
        return _KINDS[self.is_jittery + 2 * self.is_congested]
