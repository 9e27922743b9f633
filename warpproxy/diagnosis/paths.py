"""What is wrong with each path, which is worst, and which peer the others wait for."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from statistics import fmean

from warpproxy.congestion import Limiter, PathSample, PathStatus, Verdict

# Longer than the pause between two steps of a training job, so that its paths stay in view.
IDLE_AFTER_S = 5.0
NOTABLE_LOSS_RATIO = 0.002
# Scheduling noise triples a LAN's RTT and harms nobody, so an RTT under this is no trouble.
_HARMLESS_DELAY_US = 2000.0
# How much worse than every other peer a straggler is.
_STRAGGLER_MARGIN = 1.5
_LEAST_STRAGGLER_SEVERITY = 0.2
# Below this a path carries only small messages, whose few ACKs prove little.
_TRICKLE_BPS = 100e3
# A verdict is about one moment, and bursts make it flicker. The worst paths are judged over longer.
_RECENT_S = 3.0
_LEAST_RECENT_SAMPLES = 10
_STEADIED_PATHS = 16
# A queue that stands for less of the time is one that bursts build and drain. It holds nobody up.
_LASTING_SHARE = 0.8


class Diagnosis(StrEnum):
    """The one thing to know about a path: its verdict and its limiter, combined."""

    IDLE = "idle"
    HEALTHY = "healthy"
    FULL = "full"
    CAPPED = "capped"
    LOSS = "loss"
    JITTER = "jitter"
    CONGESTION = "congestion"
    BOTH = "both"
    SLOW_RECEIVER = "slow_receiver"


@dataclass(frozen=True, slots=True)
class RankedPath:
    status: PathStatus
    #: The evidence for the diagnosis: the status, averaged over a few seconds where possible.
    recent: PathStatus
    diagnosis: Diagnosis
    severity: float
    #: The peer is on our side of the uplink: this host, or a client on the LAN.
    is_inside: bool = False

    @property
    def is_busy_outside(self) -> bool:
        return not self.is_inside and self.diagnosis is not Diagnosis.IDLE

    @property
    def is_troubled(self) -> bool:
        return self.severity >= _LEAST_STRAGGLER_SEVERITY


@dataclass(frozen=True, slots=True)
class Ranking:
    """Paths, worst first."""

    paths: Sequence[RankedPath]
    straggler: RankedPath | None


def diagnose(path: PathStatus) -> Diagnosis:
    if path.idle_s > IDLE_AFTER_S:
        return Diagnosis.IDLE
    # Whatever the network does, it is not what holds these two back.
    if path.limited_by is Limiter.RECEIVER:
        return Diagnosis.SLOW_RECEIVER
    if path.limited_by is Limiter.OPERATOR:
        return Diagnosis.CAPPED
    delay_us = path.base_rtt_us + path.queue_us + path.jitter_us
    # What varies on a leg within the host or the rack is the peer's delayed ACKs.
    is_near = path.state == "local" or delay_us < _HARMLESS_DELAY_US
    if path.verdict is not Verdict.CLEAR and not is_near:
        return Diagnosis(path.verdict.value)
    if path.loss_ratio >= NOTABLE_LOSS_RATIO:
        return Diagnosis.LOSS
    return Diagnosis.FULL if path.limited_by is Limiter.CONGESTION else Diagnosis.HEALTHY


def rank(
    paths: Iterable[PathStatus],
    history: Callable[[int, float], Sequence[PathSample]] = lambda *_: (),
    is_inside: Callable[[PathStatus], bool] = lambda _: False,
    rivalled: Container[int] = (),
) -> Ranking:
    """`rivalled` holds the ids of the bottlenecks whose queue is other traffic's."""

    def judge(status: PathStatus, recent: PathStatus) -> RankedPath:
        diagnosis = diagnose(recent)
        severity = _severity(recent, diagnosis, has_rivals=status.bottleneck_id in rivalled)
        return RankedPath(status, recent, diagnosis, severity, is_inside(status))

    ranked = sorted((judge(path, path) for path in paths), key=_worst_first)
    for index, entry in enumerate(ranked[:_STEADIED_PATHS]):
        if entry.diagnosis is not Diagnosis.IDLE:
            samples = history(entry.status.id, _RECENT_S)
            ranked[index] = judge(entry.status, _averaged(entry.status, samples))
    ranked.sort(key=_worst_first)
    return Ranking(ranked, _straggler(ranked))


def _worst_first(entry: RankedPath) -> tuple[float, int]:
    return -entry.severity, entry.status.id


def _averaged(path: PathStatus, recent: Sequence[PathSample]) -> PathStatus:
    """The verdict of the last few seconds, with the mean queue and jitter while each held."""
    if len(recent) < _LEAST_RECENT_SAMPLES:
        return path
    queued = [sample for sample in recent if sample.verdict in (Verdict.CONGESTION, Verdict.BOTH)]
    shaken = [sample for sample in recent if sample.verdict in (Verdict.JITTER, Verdict.BOTH)]
    queued_share, shaken_share = len(queued) / len(recent), len(shaken) / len(recent)
    jittery = shaken_share > 0.5
    congested = queued_share > (_LASTING_SHARE if jittery else 0.5)
    calm = [sample for sample in recent if sample.verdict in (Verdict.CLEAR, Verdict.JITTER)]
    if congested:
        verdict, confidence = (Verdict.BOTH if jittery else Verdict.CONGESTION), queued_share
    elif jittery:
        verdict, confidence = Verdict.JITTER, shaken_share
    else:
        verdict, confidence = Verdict.CLEAR, 1 - max(queued_share, shaken_share)
    return replace(
        path,
        verdict=verdict,
        confidence=confidence,
        queue_us=fmean(sample.queue_us for sample in (queued if congested else calm)),
        jitter_us=fmean(sample.jitter_us for sample in (shaken if jittery else recent)),
    )


def _severity(path: PathStatus, diagnosis: Diagnosis, *, has_rivals: bool) -> float:
    """0 when idle. Above that, roughly the share of delay and of rate that the path wastes."""
    match diagnosis:
        case Diagnosis.IDLE:
            return 0.0
        case Diagnosis.HEALTHY:
            return 0.01
        case Diagnosis.FULL:
            return 0.02
        case Diagnosis.CAPPED:
            return _LEAST_STRAGGLER_SEVERITY
        case Diagnosis.SLOW_RECEIVER:
            return 1.5
    excess_us = 0 if diagnosis is Diagnosis.LOSS else path.queue_us + path.jitter_us
    delay_share = excess_us / (excess_us + path.base_rtt_us + _HARMLESS_DELAY_US)
    harm = delay_share + min(10 * path.loss_ratio, 0.5)
    if path.limited_by is Limiter.SENDER:
        harm *= 0.1 if path.delivery_rate_bps < _TRICKLE_BPS else 0.5
    if diagnosis is Diagnosis.CONGESTION and _is_slight(path, has_rivals=has_rivals):
        harm = min(harm, _LEAST_STRAGGLER_SEVERITY / 2)
    return round(0.03 + harm, 2)


def _is_slight(congested: PathStatus, *, has_rivals: bool) -> bool:
    """A queue that comes and goes, or a short one with no rival behind it."""
    return congested.confidence < _LASTING_SHARE or (
        not has_rivals and congested.queue_us < congested.base_rtt_us / 2
    )


def _straggler(ranked: Sequence[RankedPath]) -> RankedPath | None:
    if not ranked:
        return None
    worst = ranked[0]
    if not worst.is_troubled:
        return _slowest_link(ranked)
    # Our own clients, and peers that get nothing, are no measure of how good a path could be.
    others = (other for other in ranked if other.status.peer != worst.status.peer)
    runner_up = next((other for other in others if other.is_busy_outside), None)
    if runner_up is None or worst.severity < _STRAGGLER_MARGIN * runner_up.severity:
        return None
    return worst


def _slowest_link(ranked: Sequence[RankedPath]) -> RankedPath | None:
    """Among clean links that are all full, the one that is much narrower than the rest."""
    full = sorted(
        (entry for entry in ranked if entry.diagnosis is Diagnosis.FULL and not entry.is_inside),
        key=lambda entry: entry.status.delivery_rate_bps,
    )
    if len(full) < 2 or full[0].status.peer == full[1].status.peer:
        return None
    shared_id = full[0].status.bottleneck_id
    if shared_id and any(entry.status.bottleneck_id == shared_id for entry in full[1:]):
        return None  # It has a smaller share of one link, and no narrower link.
    slowest_bps, next_bps = (entry.status.delivery_rate_bps for entry in full[:2])
    return full[0] if _STRAGGLER_MARGIN * slowest_bps < next_bps else None
