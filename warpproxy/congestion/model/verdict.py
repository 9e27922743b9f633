"""Congestion or jitter? The modes act on this, and the operator sees it."""

from dataclasses import dataclass
from math import exp, hypot, inf, sqrt

import cython

from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import REFERENCE_RATE, Params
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
    is_congested: bool = False
    is_jittery: bool = False
    #: What the operator sees. A light sender's is the queue that its burst met, and not made.
    standing_s: float = 0
    confidence: float = 0
    #: The contract. Both fall as the rate rises, so senders that see the same link agree on shares.
    contract_s: float = 0
    #: The contract's queue, or more where jitter would hide it or the link needs a cushion.
    target_queue_s: float = 0
    target_loss: float = 0
    #: The capacity comes and goes, so the target is the cushion that this calls for.
    is_fading: bool = False
    #: A queue under this may be none.
    empty_s: float = 0
    #: We cause loss now. Or did so lately with no deep queue, as at a policer or a small buffer.
    is_lossy: bool = False
    is_shallow: bool = False
    #: We keep some queue or cause some loss, so the link has no more to give.
    is_full: bool = False
    #: How much of the window's room for bursts the buffer can take, from 0 to 1.
    headroom: float = 1
    _kind: int = 0
    _lasting_loss: float = 0
    _shallow_rounds: float = inf

    def update(
        self, sample: Sample, delay: DelayModel, excess_loss: float, rate: float, cushion_s: float
    ) -> None:
        self.queue_s, self.excess_loss = delay.queue_s, excess_loss
        if self.forced is Verdict.JITTER:
            self.queue_s = self.excess_loss = 0
        elif self.forced is Verdict.CONGESTION:
            self.queue_s = sample.delay_s + sample.jitter_s - delay.lowest_s
        packet_s: float = sample.segment_bytes / rate
        self._set_targets(sample, delay, rate, cushion_s)
        self._judge_loss(sample, delay, packet_s)
        self._judge_delay(sample, delay, packet_s)
        self.is_full = self.queue_s > self.empty_s or self.is_lossy or self.is_shallow

    def kind(self) -> Verdict:
        return _KINDS[self._kind]

    def answered_loss(self) -> float:
        """The capacity already leaves out what is lost, so heavy loss needs no more than this."""
        return min(self.excess_loss, 4 * self.target_loss)

    def forget_loss(self) -> None:
        self._lasting_loss, self.headroom = 0, 1

    def _set_targets(
        self, sample: Sample, delay: DelayModel, rate: float, cushion_s: float
    ) -> None:
        params = self.params
        packet_s: float = sample.segment_bytes / rate
        slowness: float = sqrt(REFERENCE_RATE / rate)
        self.contract_s = max(params.target_queue_s * slowness, params.target_packets * packet_s)
        cushion_s *= self.headroom
        visible_s: float = hypot(self.contract_s, params.sure_errors * delay.error_s)
        self.target_queue_s = max(visible_s, cushion_s)
        self.is_fading = cushion_s > visible_s
        # A sixth of what Reno's flows would lose with windows as small as ours.
        packets: float = 2 * delay.base_rtt_s / packet_s / max(sample.hungry_flows, 1)
        self.target_loss = max(
            min(params.target_loss * sqrt(slowness), 2 * params.target_loss),
            min(1 / (packets * packets), params.most_target_loss),
        )
        self.empty_s = params.empty_of_target * self.target_queue_s

    def _judge_loss(self, sample: Sample, delay: DelayModel, packet_s: float) -> None:
        params = self.params
        self.is_lossy = self.excess_loss > params.empty_of_target * self.target_loss
        if self.is_lossy:
            self.headroom *= exp(-sample.span_s / delay.round_s)
        else:
            self.headroom = min(self.headroom + sample.span_s / params.jitter_memory_s, 1)
        rounds: float = min(sample.span_s / delay.round_s, 1 / 2)
        self._shallow_rounds = 0 if delay.is_sure else self._shallow_rounds + rounds
        if self.is_lossy and self._shallow_rounds < params.patience_lags:
            # A deep queue has overflowed, and that queue is the guide.
            self._lasting_loss, self.is_shallow = 0, False
            return
        # Long enough for a loss to come again, and for a lone run of them to count for little.
        memory_s: float = max(
            params.loss_rounds * (delay.rtt_s + delay.interval_s), packet_s / self.target_loss
        )
        part: float = min(2 * sample.span_s / memory_s, 1)
        self._lasting_loss += (self.answered_loss() - self._lasting_loss) * part
        self.is_shallow = self.is_lossy or self._lasting_loss > self.target_loss / 4

    def _judge_delay(self, sample: Sample, delay: DelayModel, packet_s: float) -> None:
        params = self.params
        limit_s: float = params.congested_of_base * delay.base_rtt_s
        limit_s = max(limit_s, params.shortest_sample_s / 2)
        self.is_congested = self.queue_s > limit_s
        bursts_s: float = params.shortest_sample_s + params.target_packets * packet_s
        self.is_jittery = self.forced is not Verdict.CONGESTION and (
            sample.jitter_s > params.jittery_of_base * delay.base_rtt_s + bursts_s
        )
        is_fresh: bool = sample.is_fed or sample.follows_pause
        rise_s: float = inf if is_fresh else sample.span_s / params.loss_rounds
        # The lowest delays favour the queue's own low points.
        unseen_s: float = min(delay.error_s, max(self.queue_s, 0)) / 4
        self.standing_s = min(self.queue_s + unseen_s, self.standing_s + rise_s)
        # A lone burst's delays only rise, so the packets that overtake are its one sign of jitter.
        is_overtaken: bool = sample.reordering > 0 and not sample.is_fed
        self._kind = (self.is_jittery or is_overtaken) + 2 * (self.standing_s > limit_s)
        # The queue is known to within the level's error, and moves on during an interval.
        distance: float = abs(self.standing_s - limit_s) / (delay.error_s + delay.interval_s / 2)
        self.confidence = 1 - exp(-distance) / 2
