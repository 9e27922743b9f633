"""Turns looks at the paths into answers that change only when a link does. It has no clock."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from warpproxy.congestion import BottleneckStatus, PathStatus
from warpproxy.congestion.meter import HISTORY_S
from warpproxy.diagnosis.evidence import Evidence, Window
from warpproxy.diagnosis.paths import FAULTS, JITTERY, Diagnosis, OwnLoad, diagnose, is_busy
from warpproxy.diagnosis.ranking import RankedPath, worst_first
from warpproxy.diagnosis.site import (
    Link,
    Scope,
    Trouble,
    Uplink,
    UplinkState,
    find_trouble,
    find_uplink,
    links_of,
)
from warpproxy.diagnosis.steady import Steady

# Longer than the pause between two steps of a training job, so that its paths stay in view.
IDLE_AFTER_S = 5.0
#: How long the evidence must be against an answer before that changes.
_PATIENCE_S = 3.0
#: Nothing has been delivered to an unreachable peer for this long.
SILENCE_S = 1.4
#: The repairs and the backlog that follow an outage say nothing of the link.
_RECOVERY_S = 5.0
#: A path has no status while it moves to another bottleneck.
_FORGET_AFTER_S = 10.0
_NEAR_RTT_US = 2000.0
_AT_ONCE = (Diagnosis.IDLE, Diagnosis.UNREACHABLE)


@dataclass(frozen=True, slots=True)
class Survey:
    #: Worst first.
    paths: Sequence[RankedPath]
    #: By id, those with the most paths first.
    bottlenecks: Mapping[int, BottleneckStatus]
    links: Mapping[int, Link]
    uplink: Uplink
    trouble: Trouble

    @classmethod
    def of(cls, paths: Sequence[RankedPath], bottlenecks: Sequence[BottleneckStatus]) -> "Survey":
        ranked = worst_first(paths)
        widest_first = sorted(bottlenecks, key=lambda each: (-len(each.path_ids), each.id))
        by_id = {each.id: each for each in widest_first}
        uplink, trouble = find_uplink(ranked, by_id), find_trouble(ranked)
        return cls(ranked, by_id, links_of(ranked), uplink, trouble)

    @property
    def has_answer(self) -> bool:
        """Some far peer gets enough, and acknowledges it."""
        quiet = (*_AT_ONCE, Diagnosis.UNKNOWN)
        far = (entry for entry in self.paths if not entry.is_inside)
        return any(entry.diagnosis not in quiet or entry.is_in_doubt for entry in far)

    def is_straggler(self, entry: RankedPath) -> bool:
        worst = self.trouble.worst
        return bool(self.trouble.is_straggler and worst and worst.status.id == entry.status.id)


class _Case:
    """What is kept of one path."""

    def __init__(self, now_s: float) -> None:
        self.window = Window(now_s)
        self.evidence = Evidence()
        self.answer = Steady(Diagnosis.UNKNOWN, now_s)
        self.seen_s = self.delivered_at_s = now_s
        self.silent_at_s = now_s - _RECOVERY_S
        self.delivered_bytes = 0.0
        self.is_jittery = False
        #: It has had too little traffic, so its first answer need not wait.
        self.is_unjudged = True
        #: When each of the last minute's diagnoses gave way to the next.
        self.earlier: tuple[tuple[float, Diagnosis], ...] = ()


class Observer:
    """It may look at any intervals, and should do so every half second."""

    def __init__(self) -> None:
        self._cases: dict[int, _Case] = {}
        self._uplink = Uplink(UplinkState.IDLE, "")
        self._trouble = Trouble(Scope.NONE, "")
        self._uplink_state = Steady(self._uplink.state, 0)
        self._trouble_gist = Steady(self._trouble.gist, 0)
        self._was_abrupt = True

    def look(
        self,
        paths: Sequence[PathStatus],
        bottlenecks: Sequence[BottleneckStatus],
        now_s: float,
        *,
        silent_peers: Container[str] = (),
        is_inside: Callable[[PathStatus], bool] = lambda _: False,
    ) -> Survey:
        """`silent_peers` have data waiting for them, which they do not acknowledge."""
        by_id = {each.id: each for each in bottlenecks}
        states = [
            self._gather(path, by_id.get(path.bottleneck_id), path.peer in silent_peers, now_s)
            for path in paths
        ]
        insides = [is_inside(path) for path in paths]
        busy: dict[int | None, list[tuple[Evidence, Diagnosis]]] = defaultdict(list)
        for path, state, inside in zip(paths, states, insides, strict=True):
            case = self._cases[path.id]
            if state is None and not inside and is_busy(case.evidence):
                for key in (path.bottleneck_id, None):
                    busy[key].append((case.evidence, case.answer.value))
        loads = {key: OwnLoad.of(evidences) for key, evidences in busy.items()}
        # A light path may cross the busy paths' link although it is not known to.
        site_load = loads.get(None, OwnLoad())
        ranked = [
            self._judge(path, state, loads.get(path.bottleneck_id, site_load), inside, now_s)
            for path, state, inside in zip(paths, states, insides, strict=True)
        ]
        oldest_s = now_s - _FORGET_AFTER_S
        self._cases = {key: case for key, case in self._cases.items() if case.seen_s > oldest_s}
        return self._steadied(Survey.of(ranked, bottlenecks), now_s)

    def _gather(
        self, path: PathStatus, bottleneck: BottleneckStatus | None, is_silent: bool, now_s: float
    ) -> Diagnosis | None:
        """Returns the diagnosis of a path that gives no evidence."""
        case = self._cases.get(path.id) or self._cases.setdefault(path.id, _Case(now_s))
        case.seen_s = now_s
        if path.counts.delivered_bytes != case.delivered_bytes:
            case.delivered_bytes, case.delivered_at_s = path.counts.delivered_bytes, now_s
        is_unreachable = is_silent and now_s - case.delivered_at_s >= SILENCE_S
        if is_unreachable or self._trouble.gist[:2] == (Scope.UPLINK, Diagnosis.UNREACHABLE):
            case.silent_at_s = now_s
        if now_s - case.silent_at_s < _RECOVERY_S:
            case.window.restart()
        is_idle = path.idle_s > IDLE_AFTER_S
        # An idle path keeps the figures that it last had.
        if not (is_unreachable or is_idle) or not case.evidence.base_rtt_us:
            case.evidence = case.window.look(path, bottleneck, now_s)
        elif case.evidence.delivery_rate_bps:
            case.evidence = replace(case.evidence, delivery_rate_bps=0)
        return Diagnosis.UNREACHABLE if is_unreachable else Diagnosis.IDLE if is_idle else None

    def _judge(
        self,
        path: PathStatus,
        state: Diagnosis | None,
        load: OwnLoad,
        is_inside: bool,
        now_s: float,
    ) -> RankedPath:
        case = self._cases[path.id]
        evidence, stated = case.evidence, case.answer.value
        load = OwnLoad() if is_inside else load
        if state is None:
            # What varies on a leg within the host or the rack is the peer's delayed ACKs.
            floor_us = evidence.base_rtt_us + evidence.queue_us
            is_near = (floor_us if path.state == "local" else evidence.rtt_us) < _NEAR_RTT_US
            state = diagnose(evidence.without_delay() if is_near else evidence, load, stated=stated)
        is_abrupt = state in _AT_ONCE or stated in _AT_ONCE or case.is_unjudged
        diagnosis = case.answer.offer(state, now_s, 0 if is_abrupt else _PATIENCE_S)
        case.is_unjudged = diagnosis is Diagnosis.UNKNOWN and not evidence.is_enough
        if diagnosis is not stated and stated not in (Diagnosis.UNKNOWN, Diagnosis.IDLE):
            kept = (each for each in case.earlier if now_s - each[0] < HISTORY_S)
            case.earlier = (*kept, (now_s, stated))
        if diagnosis not in _AT_ONCE:
            case.is_jittery = diagnosis in JITTERY
        if case.is_jittery:
            evidence = evidence.with_base_at_floor()
        confidence = case.answer.confidence
        return RankedPath(path, evidence, diagnosis, confidence, is_inside, case.earlier)

    def _steadied(self, survey: Survey, now_s: float) -> Survey:
        """Steady paths can still be grouped and ranked differently from one look to the next."""
        uplink, trouble = survey.uplink, survey.trouble
        is_abrupt = not survey.has_answer
        patience_s = 0 if is_abrupt or self._was_abrupt else _PATIENCE_S
        self._was_abrupt = is_abrupt
        if Diagnosis.UNREACHABLE in (trouble.gist[1], self._trouble.gist[1]):
            patience_s = 0
        if self._uplink_state.offer(uplink.state, now_s, patience_s) is uplink.state:
            self._uplink = uplink
        # The paths have been patient already. We wait only to learn which peers share a fault.
        is_over = trouble.scope is Scope.NONE and self._trouble.gist[1] in FAULTS
        peers = {entry.status.peer for entry in survey.paths if entry.is_busy_outside}
        if is_over or (self._trouble.scope is Scope.NONE and trouble.peers == len(peers)):
            patience_s = 0
        if self._trouble_gist.offer(trouble.gist, now_s, patience_s) == trouble.gist:
            self._trouble = trouble
        return replace(survey, uplink=self._uplink, trouble=self._trouble)
