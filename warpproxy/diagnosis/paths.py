"""What a path's evidence says is wrong with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import inf

from warpproxy.diagnosis.evidence import LEAST_SPAN_S, Evidence

NOTABLE_LOSS_RATIO = 0.002
#: Loss beyond this is the cause, however the delay varies.
_CRIPPLING_LOSS_RATIO = 0.1
#: Fewer may be chance, or one passing overflow.
_LEAST_LOSSES = 4
#: Where a queue stands, even its lower RTTs meet some overflows.
_LEAST_LOSSES_IN_QUEUE, _STANDING_QUEUE_US, _BURST_OF_BASE = 12, 1400.0, 0.35
#: A smaller part of all the loss may be an overflow's, noticed only once the queue had gone.
_CALM_PART = 1 / 3
#: Of the link's own loss, at least this part remains when we send less.
_REMAINING_PART = 0.7
#: A queue or a jitter is notable above this much, and this part of the base RTT.
_LEAST_QUEUE_US, _QUEUE_OF_BASE = 5000.0, 0.25
_LEAST_JITTER_US, _JITTER_OF_BASE = 2500.0, 0.08
#: A sender that fills a link keeps about this many packets queued, and their number varies.
_OWN_PACKETS = 4
_TRACE_OF_QUEUE_US = 350.0
_PACKET_BITS = 12_000
_LONGEST_PACKET_US = 6000.0
#: The lowest RTT ever seen lies up to this many scatters, or falls, under jitter's usual floor.
_FLOOR_SCATTERS, _FLOOR_FALLS = 3.5, 1.5
#: Overflows prove a queue. Many of them, or rivals, also scatter the RTT.
_OVERFLOW_RATIO, _BLURRING_OVERFLOW_RATIO = 0.015, 0.08
_CROWDED_LOSS_RATIO, _CROWDED_OWN_US = 0.02, 4000.0
#: Our own queue empties now and then, to under this part of its mean.
_EMPTIED_PART = 0.2
#: A peer may hold back the ACK of a lone packet for this long.
_DELAYED_ACK_US = 45_000.0
#: A path with under this part of another's fault is spared it.
SPARED_PART = 0.3
#: A fault that has been stated holds until its measure falls to this part of its threshold.
_STAYING_PART = 0.6


class Diagnosis(StrEnum):
    """The one thing to know about a path."""

    IDLE = "idle"
    UNKNOWN = "unknown"
    HEALTHY = "healthy"
    FULL = "full"
    CAPPED = "capped"
    LOSS = "loss"
    JITTER = "jitter"
    CONGESTION = "congestion"
    BOTH = "both"
    SLOW_RECEIVER = "slow_receiver"
    UNREACHABLE = "unreachable"


QUEUED = (Diagnosis.CONGESTION, Diagnosis.BOTH)
JITTERY = (Diagnosis.JITTER, Diagnosis.BOTH)
LINK_FAULTS = (*QUEUED, Diagnosis.JITTER, Diagnosis.LOSS, Diagnosis.UNREACHABLE)
FAULTS = (*LINK_FAULTS, Diagnosis.SLOW_RECEIVER)


@dataclass(frozen=True, slots=True)
class OwnLoad:
    """What our own busy paths do to a link. None of it is the link's fault, or a peer's."""

    #: How much delay their few queued packets explain.
    delay_us: float = 0
    #: The path that knows most of the link, and what it shows.
    busiest: Evidence | None = None
    diagnosis: Diagnosis = Diagnosis.UNKNOWN

    @classmethod
    def of(cls, busy: Sequence[tuple[Evidence, Diagnosis]]) -> "OwnLoad":
        """Each path comes with what was last said of it."""
        rate_bps = sum(evidence.delivery_rate_bps for evidence, _ in busy)
        packet_us = min(_PACKET_BITS * 1e6 / max(rate_bps, 1), _LONGEST_PACKET_US)
        busiest = max(busy, key=lambda each: each[0].delivery_rate_bps)
        return cls(_OWN_PACKETS * packet_us, *busiest)


def is_busy(evidence: Evidence) -> bool:
    """It sends enough to build a queue."""
    return evidence.backlogged_share > 0.3


def diagnose(
    evidence: Evidence, load: OwnLoad, *, stated: Diagnosis = Diagnosis.UNKNOWN
) -> Diagnosis:
    """For a path that is in use and answers. `stated` is what was last said of it."""
    if evidence.span_s < LEAST_SPAN_S:
        return Diagnosis.UNKNOWN

    def part(*diagnoses: Diagnosis) -> float:
        return _STAYING_PART if stated in diagnoses else 1

    # Whatever the network does, it is not what holds these two back.
    least_share = max(evidence.backlogged_share, 0.4)
    if evidence.blocked_share > least_share * part(Diagnosis.SLOW_RECEIVER):
        return Diagnosis.SLOW_RECEIVER
    if evidence.capped_share > least_share * part(Diagnosis.CAPPED):
        return Diagnosis.CAPPED
    if not evidence.is_enough:
        return Diagnosis.UNKNOWN
    busiest = load.busiest
    if busiest and evidence.backlogged_share < 0.75 * busiest.backlogged_share:
        return _diagnose_light(evidence, busiest, load, part(*FAULTS))

    is_lossy = _is_lossy(evidence, part(Diagnosis.LOSS))
    is_reordered = _is_reordered(evidence, part(*JITTERY))
    # Repairs blur the RTT too.
    is_jittery = is_reordered or _swings(evidence, load, (1 + is_lossy) * part(*JITTERY))
    # A queue that comes with much loss is more than our own few packets.
    own_us = min(
        load.delay_us, _CROWDED_OWN_US if evidence.loss_ratio > _CROWDED_LOSS_RATIO else inf
    )
    is_lifted = evidence.queue_us > _queue_limit_us(evidence, own_us) * part(*QUEUED)
    if is_lifted and _jitter_explains_lift(evidence, part(*QUEUED)):
        is_jittery = is_jittery or not is_lossy
    elif is_lifted and not _is_own_queue(evidence):
        if not _may_be_delayed_acks(evidence):
            return Diagnosis.BOTH if is_reordered else Diagnosis.CONGESTION
        return Diagnosis.LOSS if is_lossy else Diagnosis.UNKNOWN
    is_proven = is_lossy and not _may_be_brimming(evidence)
    if is_jittery and not (is_proven and evidence.link_loss_ratio > _CRIPPLING_LOSS_RATIO):
        return Diagnosis.JITTER
    if is_proven:
        return Diagnosis.LOSS
    if is_lossy or _may_be_lossy(evidence):
        return Diagnosis.UNKNOWN
    return Diagnosis.FULL if fills_link(evidence, part(Diagnosis.FULL)) else Diagnosis.HEALTHY


def _diagnose_light(evidence: Evidence, busiest: Evidence, load: OwnLoad, part: float) -> Diagnosis:
    """Its bursts land on top of our own queue, so it needs a fault that this cannot explain."""
    is_delayed_alike = evidence.excess_rtt_us > SPARED_PART * busiest.excess_rtt_us * part
    is_spared = load.diagnosis is Diagnosis.JITTER and is_spared_jitter(evidence, busiest)
    if load.diagnosis in (*QUEUED, *JITTERY) and is_delayed_alike and not is_spared:
        return load.diagnosis
    own_us = load.delay_us + 3 * busiest.excess_rtt_us
    is_lifted = evidence.queue_us > max(_queue_limit_us(evidence, own_us), own_us) * part
    if is_lifted and not _jitter_explains_lift(evidence, part):
        return Diagnosis.UNKNOWN if _may_be_delayed_acks(evidence) else Diagnosis.CONGESTION
    if _is_reordered(evidence, part):
        return Diagnosis.JITTER
    overflows = busiest.loss_ratio > 0 and load.diagnosis is not Diagnosis.LOSS
    return Diagnosis.LOSS if _is_lossy(evidence, part) and not overflows else Diagnosis.HEALTHY


def is_spared_jitter(evidence: Evidence, jittery: Evidence) -> bool:
    """Its RTT may be just as high, since we keep more queued on a link where one peer jitters."""
    if _is_reordered(jittery, 1):
        # A light sender's packets may be too far apart to overtake each other.
        is_smoother = max(evidence.jitter_us, evidence.scatter_us) < jittery.jitter_us / 2
        return not _is_reordered(evidence, 0.1) and (is_busy(evidence) or is_smoother)
    return is_busy(evidence) and evidence.scatter_us < SPARED_PART * jittery.scatter_us


def fills_link(evidence: Evidence, part: float = 1, least_backlog: float = 0.5) -> bool:
    """Data waits, and for want of capacity. Loss with no trace of a queue shows no such want."""
    has_queue = evidence.lift_us > _TRACE_OF_QUEUE_US * part
    overflows = evidence.overflow_ratio > _OVERFLOW_RATIO * part
    return (
        evidence.backlogged_share > least_backlog * part
        and evidence.full_share > 0.3 * part
        and (has_queue or overflows or not _is_lossy(evidence, 1))
    )


def _is_reordered(evidence: Evidence, part: float) -> bool:
    return evidence.reordered_share > 0.3 * part


def _swings(evidence: Evidence, load: OwnLoad, part: float) -> bool:
    """A busy sender's own queue makes the RTT fall too, but does not scatter it."""
    limit_us = (_LEAST_JITTER_US + _JITTER_OF_BASE * evidence.base_rtt_us) * part
    if is_busy(evidence):
        return min(evidence.jitter_us, evidence.scatter_us) > limit_us
    return evidence.jitter_us > limit_us + load.delay_us * part


def _is_own_queue(evidence: Evidence) -> bool:
    return (
        is_busy(evidence)
        and evidence.rivals_share <= 0.5
        and evidence.standing_queue_us < _EMPTIED_PART * evidence.queue_us
    )


def _may_be_brimming(evidence: Evidence) -> bool:
    """A buffer that is always full overflows at what looks like a low RTT."""
    if evidence.lift_us > max(0.15 * evidence.base_rtt_us, 0.7 * evidence.excess_rtt_us):
        return True
    if evidence.lift_us < _TRACE_OF_QUEUE_US:
        return False
    part = _REMAINING_PART if _is_queue_standing(evidence) else _REMAINING_PART / 2
    return is_busy(evidence) and evidence.background_loss_ratio < part * evidence.link_loss_ratio


def _is_queue_standing(evidence: Evidence) -> bool:
    return is_busy(evidence) and evidence.standing_queue_us > _STANDING_QUEUE_US


def _may_be_lossy(evidence: Evidence) -> bool:
    """Packets are lost, and too few have met no queue to tell whose fault that is."""
    if evidence.calm_losses >= 1 and evidence.link_loss_ratio > NOTABLE_LOSS_RATIO:
        return not is_busy(evidence) or _has_link_loss(evidence, _STAYING_PART)
    is_untested = evidence.calm_packets * evidence.loss_ratio < _LEAST_LOSSES
    return evidence.loss_ratio > NOTABLE_LOSS_RATIO and is_untested


def _may_be_delayed_acks(evidence: Evidence) -> bool:
    return evidence.prompt_share < 0.5 and evidence.queue_us < _DELAYED_ACK_US


def _is_lossy(evidence: Evidence, part: float) -> bool:
    is_queued = (
        _is_queue_standing(evidence)
        or evidence.excess_rtt_us > _BURST_OF_BASE * evidence.base_rtt_us
    )
    least = _LEAST_LOSSES_IN_QUEUE if is_queued else _LEAST_LOSSES
    return evidence.calm_losses >= least * part and _has_link_loss(evidence, part)


def _has_link_loss(evidence: Evidence, part: float) -> bool:
    return (
        evidence.link_loss_ratio >= max(NOTABLE_LOSS_RATIO, _CALM_PART * evidence.loss_ratio) * part
    )


def _queue_limit_us(evidence: Evidence, own_us: float) -> float:
    if evidence.rivals_share > 0.5:
        return _LEAST_QUEUE_US
    return _LEAST_QUEUE_US + _QUEUE_OF_BASE * evidence.base_rtt_us + own_us


def _jitter_explains_lift(evidence: Evidence, part: float) -> bool:
    reach_us = _FLOOR_SCATTERS * evidence.scatter_us
    if evidence.rivals_share > 0.3 or evidence.overflow_ratio > _BLURRING_OVERFLOW_RATIO:
        reach_us /= 2
    elif not is_busy(evidence) and evidence.overflow_ratio < _OVERFLOW_RATIO:
        # A light sender has too few ACKs in a row to show all of the scatter.
        falls = _FLOOR_FALLS * (2 if _is_reordered(evidence, 0.5) else 1)
        reach_us = max(reach_us, falls * evidence.jitter_us)
    return evidence.queue_us < reach_us * (1 + part) / 2
