"""One answer from several proxies: the host or the link that the bad paths share.

Each proxy knows only its own paths, and a fault shows on the paths both from and to its host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from operator import attrgetter

from warpproxy.diagnosis.units import duration, percent

#: A path is bad if it is this many times worse than the job's usual path.
_MARGIN = 2.5
#: A path with under this part of the busiest one's rate carries only notices, and proves little.
_NOTICES_PART = 0.1
_LEAST_QUEUE_US, _OWN_LIFT_US = 5000, 6000


@dataclass(frozen=True, slots=True)
class Edge:
    """A path in use, between two hosts by name."""

    source: str
    target: str
    diagnosis: str
    finding: str = ""
    delivery_rate_bps: float = 0
    backlogged_share: float = 0
    link_loss_ratio: float = 0
    loss_event_ratio: float = 0
    reordered_share: float = 0
    lowest_rtt_us: float = 0
    lift_us: float = 0
    jitter_us: float = 0
    scatter_us: float = 0
    standing_queue_us: float = 0


class Blame(StrEnum):
    NONE = "none"
    HOST = "host"
    LINK = "link"
    #: There are bad paths, and they share no host.
    SEVERAL = "several"


@dataclass(frozen=True, slots=True)
class Answer:
    scope: Blame
    summary: str
    hosts: tuple[str, ...] = ()
    diagnosis: str | None = None
    paths: tuple[Edge, ...] = ()


@dataclass(frozen=True, slots=True)
class _Fault:
    name: str
    words: str
    measure: Callable[[Edge], float]
    is_shown: Callable[[Edge], bool]
    #: Its evidence on a path, where one proxy alone may have named another cause.
    finding: Callable[[Edge], str] = attrgetter("finding")


# Every rank's bursts make its neighbours' RTTs vary, so `jitter` may hide another fault.
def _is_jittery(edge: Edge) -> bool:
    return edge.diagnosis in ("jitter", "both")


def _is_reordered(edge: Edge) -> bool:
    return _is_jittery(edge) and edge.reordered_share > 0.3


def _is_queued(edge: Edge) -> bool:
    """The job's own bursts lift the floor a little, and leave no queue standing."""
    if edge.diagnosis in ("loss", *_OF_THE_TARGET):
        return False
    is_deep = (
        edge.lift_us > _OWN_LIFT_US + edge.lowest_rtt_us / 4
        or edge.standing_queue_us > _LEAST_QUEUE_US
    )
    return is_deep and edge.lift_us > max(0.8 * edge.jitter_us, _LEAST_QUEUE_US)


def _is_shaken(edge: Edge) -> bool:
    return _is_jittery(edge) and _swing_us(edge) > 0.6 * edge.lowest_rtt_us


def _swing_us(edge: Edge) -> float:
    return min(edge.jitter_us, edge.scatter_us)


def _is_lossy(edge: Edge) -> bool:
    """Loss in a few long runs is the overflow of the job's own bursts."""
    if edge.diagnosis == "loss" and 3 * edge.loss_event_ratio > edge.link_loss_ratio:
        return True
    return edge.diagnosis in ("loss", "jitter") and edge.loss_event_ratio > 0.005


def _is_unreachable(edge: Edge) -> bool:
    return edge.diagnosis == "unreachable"


def _is_blocked(edge: Edge) -> bool:
    """At its start any window is small, and a path keeps its diagnosis for a few seconds."""
    return edge.diagnosis == "slow_receiver" and edge.backlogged_share < 0.3


def _loss_finding(edge: Edge) -> str:
    return f"It loses {percent(edge.link_loss_ratio)} of the packets that meet no queue."


def _queue_finding(edge: Edge) -> str:
    lift, base = duration(edge.lift_us), duration(edge.lowest_rtt_us)
    return f"A queue lifts the RTT's floor by {lift}, from a base of {base}."


#: The gravest and least ambiguous come first.
_FAULTS = (
    _Fault("unreachable", "no answer", _is_unreachable, _is_unreachable),
    _Fault("slow_receiver", "a slow receiver", _is_blocked, _is_blocked),
    _Fault("jitter", "jitter", attrgetter("reordered_share"), _is_reordered),
    _Fault("loss", "loss", attrgetter("loss_event_ratio"), _is_lossy, _loss_finding),
    _Fault("congestion", "congestion", attrgetter("lift_us"), _is_queued, _queue_finding),
    _Fault("jitter", "jitter", _swing_us, _is_shaken),
)
_OF_THE_TARGET = ("unreachable", "slow_receiver")


def explain_job(edges: Sequence[Edge]) -> Answer:
    top_bps = max((edge.delivery_rate_bps for edge in edges), default=0)
    telling = [
        edge
        for edge in edges
        if edge.diagnosis in _OF_THE_TARGET
        or edge.backlogged_share > 0.3
        or (edge.diagnosis != "unknown" and edge.delivery_rate_bps >= _NOTICES_PART * top_bps)
    ]
    if not telling:
        return Answer(Blame.NONE, "There is not enough traffic to tell.")
    for fault in _FAULTS:
        if bad := _outliers(telling, fault):
            return _blame(fault, bad, [edge for edge in telling if edge not in bad])
    for fault in _FAULTS:
        alike = [edge for edge in telling if fault.is_shown(edge)]
        if alike and len(_shared_hosts(telling)) == 2:
            return _blame(fault, alike, [])
        if 2 * len(alike) > len(telling):
            words = f"{len(alike)} of {len(telling)} paths show {fault.words} alike"
            return Answer(Blame.NONE, f"No host stands out: {words}.", diagnosis=fault.name)
    return Answer(Blame.NONE, f"No host stands out among the {len(telling)} busy paths.")


def _outliers(edges: Sequence[Edge], fault: _Fault) -> list[Edge]:
    """Those with the fault, and those that come near them without having been called so."""
    measures = sorted(map(fault.measure, edges))
    # Two of three or four paths can share the bad host, so the usual path is a better one.
    usual = 0 if fault.name in _OF_THE_TARGET else measures[(len(measures) - 1) // 3]
    bad = [edge for edge in edges if fault.is_shown(edge) and fault.measure(edge) > _MARGIN * usual]
    if not bad:
        return []
    worst = max(map(fault.measure, bad))
    limit = max(worst / _MARGIN, _MARGIN * usual)
    return [
        edge
        for edge in edges
        if fault.measure(edge) > limit or (fault.is_shown(edge) and 2 * fault.measure(edge) > worst)
    ]


def _shared_hosts(edges: Sequence[Edge]) -> set[str]:
    return set.intersection(*({edge.source, edge.target} for edge in edges))


def _blame(fault: _Fault, bad: Sequence[Edge], good: Sequence[Edge]) -> Answer:
    suspects = _shared_hosts(bad)
    targets, sources = {edge.target for edge in bad}, {edge.source for edge in bad}
    if fault.name == "slow_receiver" or (fault.name == "unreachable" and len(suspects) == 2):
        suspects = targets if len(targets) == 1 else set()
    elif len(suspects) == 2:
        # An end that does well with another host, in the same direction, is not at fault.
        cleared = {edge.source for edge in good if edge.target not in suspects} & sources
        cleared |= {edge.target for edge in good if edge.source not in suspects} & targets
        suspects = suspects - cleared or suspects
    hosts = tuple(sorted(suspects))
    paths = tuple(replace(edge, finding=fault.finding(edge)) for edge in bad)
    count = f"{len(bad)} of {len(bad) + len(good)} busy paths"
    if len(hosts) == 1:
        words = f"{hosts[0]} is at fault: {fault.words} on {count}, all of them its own."
        return Answer(Blame.HOST, words, hosts, fault.name, paths)
    if hosts:
        words = f"The link between {hosts[0]} and {hosts[1]} is at fault: {fault.words} on {count}."
        return Answer(Blame.LINK, words, hosts, fault.name, paths)
    words = f"No one host or link is at fault: {count} show {fault.words}, and share none."
    return Answer(Blame.SEVERAL, words, (), fault.name, paths)
