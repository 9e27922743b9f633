"""Congestion or jitter? The modes act on this, and the operator sees it."""

from dataclasses import dataclass
from math import exp, hypot, inf, sqrt

import cython

from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import CONGESTED_OF_BASE, EMPTY_OF_TARGET, HOST_NOISE_S
from warpproxy.congestion.status import Verdict

#: The contract at 100 Mbit/s. The queue keeps the link busy between bursts, and grows as
#: rate ** -0.5. The loss is for where no queue can stand, and grows as rate ** -0.25.
REFERENCE_RATE = 12.5e6
TARGET_QUEUE_S = 0.0025
TARGET_LOSS = 0.007
#: So that no crowd, however slow its flows, aims at more.
MOST_TARGET_LOSS = 0.04
#: Delayed ACKs and offload move packets in pairs, which a smaller queue would not cover.
TARGET_PACKETS = 3
#: Jitter seldom moves the level by this many errors, so a smaller queue could not be held.
VISIBLE_ERRORS = 1.7
#: Loss within so many rounds of a sure queue is that queue's overflow.
OVERFLOW_ROUNDS = 3
#: Rounds for which other loss is remembered: a policer's bucket takes about as long to empty.
LOSS_MEMORY_ROUNDS = 16
#: The window's room opens again over this time.
HEADROOM_REGROWTH_S = 4
#: Excursions above this part of the base RTT are jitter.
JITTERY_OF_BASE = 0.1
#: While a light sender's burst comes back, the queue that it met rises by no more than this slope.
MOST_UNSEEN_RISE = 1 / 16

_KINDS = (Verdict.CLEAR, Verdict.JITTER, Verdict.CONGESTION, Verdict.BOTH)


@cython.cclass
@dataclass(eq=False)
class Judge:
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
            self.queue_s = sample.delay_s + sample.jitter_s - delay.base.lowest_s
        packet_s: float = sample.segment_bytes / rate
        self._set_targets(sample, delay, packet_s, cushion_s)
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
        self, sample: Sample, delay: DelayModel, packet_s: float, cushion_s: float
    ) -> None:
        slowness: float = sqrt(REFERENCE_RATE * packet_s / sample.segment_bytes)
        self.contract_s = max(TARGET_QUEUE_S * slowness, TARGET_PACKETS * packet_s)
        cushion_s *= self.headroom
        visible_s: float = hypot(self.contract_s, VISIBLE_ERRORS * delay.error_s)
        self.target_queue_s = max(visible_s, cushion_s)
        self.is_fading = cushion_s > visible_s
        # A sixth of what Reno's flows would lose with windows as small as ours.
        packets: float = 2 * delay.base_rtt_s / packet_s / max(sample.hungry_flows, 1)
        self.target_loss = max(
            min(TARGET_LOSS * sqrt(slowness), 2 * TARGET_LOSS),
            min(1 / (packets * packets), MOST_TARGET_LOSS),
        )
        self.empty_s = EMPTY_OF_TARGET * self.target_queue_s

    def _judge_loss(self, sample: Sample, delay: DelayModel, packet_s: float) -> None:
        self.is_lossy = self.excess_loss > EMPTY_OF_TARGET * self.target_loss
        if self.is_lossy:
            self.headroom *= exp(-sample.span_s / delay.round_s)
        else:
            self.headroom = min(self.headroom + sample.span_s / HEADROOM_REGROWTH_S, 1)
        rounds: float = min(sample.span_s / delay.round_s, 1 / 2)
        self._shallow_rounds = 0 if delay.is_sure else self._shallow_rounds + rounds
        if self.is_lossy and self._shallow_rounds < OVERFLOW_ROUNDS:
            # A deep queue has overflowed, and that queue is the guide.
            self._lasting_loss, self.is_shallow = 0, False
            return
        # Long enough for a loss to come again, and for a lone run of them to count for little.
        memory_s: float = max(
            LOSS_MEMORY_ROUNDS * (delay.rtt_s + delay.interval_s), packet_s / self.target_loss
        )
        part: float = min(2 * sample.span_s / memory_s, 1)
        self._lasting_loss += (self.answered_loss() - self._lasting_loss) * part
        self.is_shallow = self.is_lossy or self._lasting_loss > self.target_loss / 4

    def _judge_delay(self, sample: Sample, delay: DelayModel, packet_s: float) -> None:
        limit_s: float = max(CONGESTED_OF_BASE * delay.base_rtt_s, HOST_NOISE_S / 2)
        self.is_congested = self.queue_s > limit_s
        bursts_s: float = HOST_NOISE_S + TARGET_PACKETS * packet_s
        self.is_jittery = self.forced is not Verdict.CONGESTION and (
            sample.jitter_s > JITTERY_OF_BASE * delay.base_rtt_s + bursts_s
        )
        is_fresh: bool = not sample.is_app_limited or sample.follows_pause
        rise_s: float = inf if is_fresh else sample.span_s * MOST_UNSEEN_RISE
        # The lowest delays favour the queue's own low points.
        unseen_s: float = min(delay.error_s, max(self.queue_s, 0)) / 4
        self.standing_s = min(self.queue_s + unseen_s, self.standing_s + rise_s)
        # A lone burst's delays only rise, so the packets that overtake are its one sign of jitter.
        is_overtaken: bool = sample.reordering > 0 and sample.is_app_limited
        self._kind = (self.is_jittery or is_overtaken) + 2 * (self.standing_s > limit_s)
        # The queue is known to within the level's error, and moves on during an interval.
        distance: float = abs(self.standing_s - limit_s) / (delay.error_s + delay.interval_s / 2)
        self.confidence = 1 - exp(-distance) / 2
