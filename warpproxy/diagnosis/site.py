"""The site as a whole: is its uplink full, and who is in trouble?"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from warpproxy.congestion import BottleneckStatus, Verdict
from warpproxy.diagnosis.paths import NOTABLE_LOSS_RATIO, Diagnosis, RankedPath, Ranking
from warpproxy.diagnosis.units import duration, percent, rate

#: When this share of the peers suffer, the cause is what they have in common.
_NEARLY_ALL = 0.75
_FAULTS_OF_A_LINK = (Diagnosis.CONGESTION, Diagnosis.JITTER, Diagnosis.BOTH, Diagnosis.LOSS)


class UplinkState(StrEnum):
    IDLE = "idle"
    UNKNOWN = "unknown"
    FULL = "full"
    NOT_FULL = "not_full"


@dataclass(frozen=True, slots=True)
class Uplink:
    state: UplinkState
    summary: str
    bottleneck: BottleneckStatus | None = None


class Scope(StrEnum):
    NONE = "none"
    PEER = "peer"
    UPLINK = "uplink"


@dataclass(frozen=True, slots=True)
class Trouble:
    scope: Scope
    summary: str
    peers: int = 0
    worst: RankedPath | None = None


def bottleneck_finding(bottleneck: BottleneckStatus) -> str:
    paths = len(bottleneck.path_ids)
    carried = f"{rate(bottleneck.delivery_rate_bps)} on {paths} path{'' if paths == 1 else 's'}"
    if bottleneck.is_full:
        words = [f"It carries {carried}, of a capacity of about {rate(bottleneck.capacity_bps)}."]
    else:
        words = [f"It carries {carried}, with room for more."]
    if bottleneck.verdict in (Verdict.CONGESTION, Verdict.BOTH):
        whose = " is other traffic's" if bottleneck.has_rivals else " stands in it"
        words.append(f"A queue of {duration(bottleneck.queue_us)}{whose}.")
    if bottleneck.loss_ratio >= NOTABLE_LOSS_RATIO:
        background = min(bottleneck.background_loss_ratio, bottleneck.loss_ratio)
        even = f", and {percent(background)} even when we send less" if background else ""
        words.append(f"It loses {percent(bottleneck.loss_ratio)}{even}.")
    return " ".join(words)


def find_uplink(ranking: Ranking, bottlenecks: Mapping[int, BottleneckStatus]) -> Uplink:
    """The uplink is the bottleneck that has the most busy peers behind it."""
    peers = {(e.status.bottleneck_id, e.status.peer) for e in ranking.paths if e.is_busy_outside}
    behind = Counter(key for key, _ in peers if key in bottlenecks)
    if not peers:
        return Uplink(UplinkState.IDLE, "Nothing is being sent to far peers.")
    if not behind:
        return Uplink(UplinkState.UNKNOWN, "No bottleneck has been found yet.")
    widest = bottlenecks[max(behind, key=lambda key: (behind[key], bottlenecks[key].is_full, -key))]
    if behind[widest.id] == 1 and len(behind) > 1:
        full = sum(bottlenecks[key].is_full for key in behind)
        if full == len(behind):
            words = f"A full link holds back all {full} busy peers, and it may be the same one."
            return Uplink(UplinkState.UNKNOWN, words)
        words = f"The {len(behind)} busy peers share no bottleneck, and {full} fill their own."
        return Uplink(UplinkState.NOT_FULL, words)
    words = bottleneck_finding(widest)
    if widest.is_full and behind[widest.id] == 1:
        words += " With one peer, the full link may also be the peer's."
    return Uplink(UplinkState.FULL if widest.is_full else UplinkState.NOT_FULL, words, widest)


def find_trouble(ranking: Ranking) -> Trouble:
    troubled = [entry for entry in ranking.paths if entry.is_troubled]
    peers = len({entry.status.peer for entry in troubled})
    if straggler := ranking.straggler:
        words = f"{straggler.status.peer} is much worse off than the other peers."
        return Trouble(Scope.PEER, words, max(peers, 1), straggler)
    if not troubled:
        return Trouble(Scope.NONE, "No peer is in trouble.")
    far = [entry for entry in ranking.paths if entry.is_busy_outside]
    busy = {entry.status.peer for entry in far}
    suffering = {entry.status.peer for entry in far if entry.diagnosis in _FAULTS_OF_A_LINK}
    if len(suffering) >= max(2, _NEARLY_ALL * len(busy)):
        words = (
            f"{len(suffering)} of {len(busy)} peers suffer alike: look at the uplink they share."
        )
        return Trouble(Scope.UPLINK, words, len(suffering), troubled[0])
    worst = troubled[0].status.peer
    words = (
        f"{worst} is the worst of {peers} in trouble." if peers > 1 else f"{worst} is in trouble."
    )
    return Trouble(Scope.PEER, words, peers, troubled[0])
