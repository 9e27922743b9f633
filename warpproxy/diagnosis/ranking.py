"""Which path is worst, and whether the other peers share its fault or are spared."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from warpproxy.congestion import PathStatus, Verdict
from warpproxy.diagnosis.evidence import Evidence
from warpproxy.diagnosis.paths import (
    FAULTS,
    JITTERY,
    NOTABLE_LOSS_RATIO,
    QUEUED,
    SPARED_PART,
    Diagnosis,
    is_spared_jitter,
)

#: A path that would have met this many losses, and has not, is spared them.
_TELLING_LOSSES = 6
#: How much worse than every other peer a straggler is.
_STRAGGLER_MARGIN = 1.5
# Scheduling noise triples a LAN's RTT and harms nobody.
_HARMLESS_DELAY_US = 2000.0
_TRICKLE_BPS = 100e3
_DOUBT_SEVERITY = 0.028
_FIXED_SEVERITIES = {
    Diagnosis.IDLE: 0.0,
    Diagnosis.UNKNOWN: 0.005,
    Diagnosis.HEALTHY: 0.01,
    Diagnosis.FULL: 0.02,
    Diagnosis.CAPPED: 0.025,
    Diagnosis.SLOW_RECEIVER: 1.6,
    Diagnosis.UNREACHABLE: 3.0,
}


@dataclass(frozen=True, slots=True)
class RankedPath:
    status: PathStatus
    recent: Evidence
    diagnosis: Diagnosis
    #: The share of the last few seconds in which the evidence was for the diagnosis.
    confidence: float = 1
    #: The peer is on our side of the uplink: this host, or a client on the LAN.
    is_inside: bool = False
    #: The diagnoses before this one, each with the time at which it ended.
    earlier: Sequence[tuple[float, Diagnosis]] = ()

    @property
    def is_busy_outside(self) -> bool:
        return not self.is_inside and self.diagnosis is not Diagnosis.IDLE

    @property
    def is_troubled(self) -> bool:
        return self.diagnosis in FAULTS

    @property
    def is_in_doubt(self) -> bool:
        """It loses packets, and the link may be at fault, or our own overflow."""
        is_losing = self.recent.is_enough and self.recent.loss_ratio >= NOTABLE_LOSS_RATIO
        return self.diagnosis is Diagnosis.UNKNOWN and is_losing

    def verdict_at(self, time_s: float = inf) -> Verdict:
        """What the diagnosis said of the delay."""
        then = next((each for until_s, each in self.earlier if time_s < until_s), self.diagnosis)
        return Verdict(then.value) if then in (*QUEUED, *JITTERY) else Verdict.CLEAR

    @property
    def severity(self) -> float:
        """For a fault of the link, roughly the share of delay and of rate that it wastes."""
        if self.is_in_doubt:
            return _DOUBT_SEVERITY
        if self.diagnosis in _FIXED_SEVERITIES:
            return _FIXED_SEVERITIES[self.diagnosis]
        recent = self.recent
        excess_us = 0 if self.diagnosis is Diagnosis.LOSS else recent.queue_us + recent.jitter_us
        harm = excess_us / (excess_us + recent.base_rtt_us + _HARMLESS_DELAY_US)
        harm += min(10 * recent.link_loss_ratio, 0.5)
        if recent.backlogged_share < 0.5:
            harm *= 0.1 if recent.delivery_rate_bps < _TRICKLE_BPS else 0.5
        return round(0.03 + harm, 2)


def worst_first(paths: Iterable[RankedPath]) -> list[RankedPath]:
    """Among equals the busiest come first, in steps of two so that they seldom change places."""

    def place(entry: RankedPath) -> tuple[float, int, int, str, int]:
        status, rate_bps = entry.status, round(entry.recent.delivery_rate_bps)
        return -entry.severity, -rate_bps.bit_length(), len(status.peer), status.peer, status.id

    return sorted(paths, key=place)


def shares_fault(other: RankedPath, worst: RankedPath) -> bool | None:
    """None if the other path has too little traffic to tell."""
    theirs, fault = other.recent, worst.recent
    if worst.diagnosis is Diagnosis.JITTER and theirs.is_enough and is_spared_jitter(theirs, fault):
        return False
    if other.diagnosis is worst.diagnosis:
        return True
    if worst.diagnosis in (Diagnosis.UNREACHABLE, Diagnosis.SLOW_RECEIVER):
        # A peer that has been sent nothing since would not show an outage.
        return False if other.status.idle_s < max(worst.status.idle_s - 1, 2) else None
    if other.diagnosis is Diagnosis.UNKNOWN:
        return None
    if worst.diagnosis is Diagnosis.LOSS:
        if theirs.calm_losses and theirs.link_loss_ratio > SPARED_PART * fault.link_loss_ratio:
            return True
        return False if theirs.calm_packets * fault.link_loss_ratio > _TELLING_LOSSES else None
    # Few packets show a jitter as a floor that is lifted, and many as a spread above it.
    return theirs.excess_rtt_us > SPARED_PART * fault.excess_rtt_us


def stands_out(worst: RankedPath, others: Sequence[RankedPath]) -> bool:
    """`others` are the paths to the other far peers that are in use."""
    verdicts = [shares_fault(other, worst) for other in others]
    rivals = (other.severity for other in others if other.is_troubled)
    return (
        False in verdicts
        and True not in verdicts
        and worst.severity >= _STRAGGLER_MARGIN * max(rivals, default=0)
    )


def slowest_link(ranked: Sequence[RankedPath]) -> RankedPath | None:
    """Among clean links that are all full, the one that is much narrower than the rest."""
    full = sorted(
        (entry for entry in ranked if entry.diagnosis is Diagnosis.FULL and not entry.is_inside),
        key=lambda entry: entry.recent.delivery_rate_bps,
    )
    if len(full) < 2 or full[0].status.peer == full[1].status.peer:
        return None
    shared_id = full[0].status.bottleneck_id
    if shared_id and any(entry.status.bottleneck_id == shared_id for entry in full[1:]):
        return None  # It has a smaller share of one link, and no narrower link.
    slowest_bps, next_bps = (entry.recent.delivery_rate_bps for entry in full[:2])
    return full[0] if _STRAGGLER_MARGIN * slowest_bps < next_bps else None
