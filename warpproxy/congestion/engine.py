"""Reports in, directives out, for every path. No I/O and no clock: time comes with the reports."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import cython

from warpproxy.congestion import views
from warpproxy.congestion.kernel._board import Board
from warpproxy.congestion.limits import Limits
from warpproxy.congestion.meter import Meter
from warpproxy.congestion.model.jitter import JitterModel
from warpproxy.congestion.model.return_path import ReturnPath
from warpproxy.congestion.params import DEFAULT_MAX_LOSS, SHORTEST_SAMPLE_S
from warpproxy.congestion.reasons import Reason
from warpproxy.congestion.report import Introduction, Report, ReportFlag
from warpproxy.congestion.sharing.bottleneck import Bottleneck
from warpproxy.congestion.sharing.divergence import Divergence
from warpproxy.congestion.sharing.divider import Divider
from warpproxy.congestion.sharing.grouping import Grouping
from warpproxy.congestion.sharing.path import Path
from warpproxy.congestion.sharing.policy import Policy
from warpproxy.congestion.slots import SLOTS, Slots
from warpproxy.congestion.status import (
    BottleneckStatus,
    GroupStatus,
    Limiter,
    PathSample,
    PathStatus,
    Verdict,
)

# One slot stays free for the bottleneck that a split makes.
MOST_PATHS = SLOTS - 1
MOST_PATHS_PER_PEER = 8
# After this long a link may be another link.
PATH_LIFETIME_S = 300
# A flow that reports again after being forgotten is simply taken for a new one.
FLOW_LIFETIME_S = 60
# Above this the flows are asked to report less often, which bounds our share of a core.
MOST_REPORTS_PER_S = 4000
MOST_REPORT_EVERY_S = 2.5
REVIEW_EVERY_S = 0.25
# A hungry flow that has not reported for this long has lost its peer, and must not keep its share.
SILENT_AFTER_S = 2
# Flows that leave a path within this time join each other.
SIBLINGS_WITHIN_S = 2
# A multiple of every interval between drains, and small enough for a report's field.
WALL_CYCLE_US = 2**11 * 1_000_000

_HUNGRY, _CLOSED, _NEAR = int(ReportFlag.HUNGRY), int(ReportFlag.CLOSED), int(ReportFlag.NEAR)
_RECEIVER_LIMITED = int(ReportFlag.RECEIVER_LIMITED)
# Looking a member up in its enum costs as much as the rest of a small step.
_LOCAL, _CONGESTION = Reason.NEAR, Limiter.CONGESTION


@cython.cclass
@dataclass(eq=False)
class _Flow:
    path: Path
    divergence: Divergence
    return_path: ReturnPath
    is_hungry: bool = False
    hungry_at_s: float = -inf
    reported_s: float = 0
    unrepaired_packets: float = 0
    #: Its last report's lowest RTT, less the ACK's wait on the way back.
    delay_s: float = 0


@cython.cclass
class Engine:
    """Not thread-safe: one caller at a time."""

    #: The wall clock's lead over the reports' clock, modulo WALL_CYCLE_US.
    wall_offset_us: int
    _board: Board | None
    _steers: bool
    _grouping: Grouping
    _limits: Limits
    _divider: Divider | None
    _flows: dict[int, _Flow]
    _paths: Slots[Path]
    _paths_of_peer: dict[int, list[Path]]
    _taps: dict[int, list[Callable[[Report], None]]]
    _now_s: float
    _reviewed_s: float
    _least_report_s: float
    _reports: float

    def __init__(
        self,
        board: Board | None = None,
        *,
        steers: bool = True,
        forced_verdict: Verdict | None = None,
    ) -> None:
        self.wall_offset_us = 0
        self._board, self._steers = board, steers
        self._grouping = Grouping(forced_verdict, steers=steers)
        self._limits = Limits()
        self._divider = None
        self._flows, self._paths, self._paths_of_peer, self._taps = {}, Slots(), {}, {}
        self._now_s = self._reviewed_s = self._least_report_s = 0.0
        self._reports = 0

    def take(self, report: Report) -> None:
        # Reports from different processors can be a little out of order.
        now_s: float = max(report.time_us * 1e-6, self._now_s)
        self._now_s = now_s
        flags: int = report.flags
        flow: _Flow | None = self._flows.get(report.flow_id) or self._add_flow(report, now_s)
        if flow is None:
            if self._divider and flags & _CLOSED:
                self._divider.forget(report.flow_id)
            return
        path, bottleneck = flow.path, flow.path.bottleneck
        reason = bottleneck.reason
        is_news = self._set_hungry(flow, flags & _HUNGRY != 0)
        if flow.is_hungry:
            flow.hungry_at_s = now_s
        flow.reported_s = now_s
        # A packet that was only overtaken is taken back when it arrives, or its duplicate does.
        lost_packets: float = report.retransmitted_packets - report.duplicate_packets
        lost_packets += report.unrepaired_packets - flow.unrepaired_packets
        flow.unrepaired_packets = report.unrepaired_packets
        flow.delay_s = report.rtt_min_us * 1e-6
        flow.delay_s -= flow.return_path.wait_s(
            now_s, flow.delay_s, report.forward_min_us * 1e-6, path.return_s, path.jitter.peak_s
        )
        is_claimant: bool = now_s - flow.hungry_at_s < bottleneck.model.delay.round_s
        if path.take(report, now_s, flow.delay_s, lost_packets, is_claimant):
            bottleneck.step(now_s, self.wall_offset_us * 1e-6, self._least_report_s)
            is_news = True
        divider = self._divider
        is_held = divider is not None and divider.take(report, path, flow.is_hungry, now_s)
        self._measure(path, report, now_s, is_held)
        for tap in self._taps.get(path.id, ()):
            decision = bottleneck.reason if bottleneck.reason is not reason else 0
            tap(report._replace(wall_offset_us=self.wall_offset_us, decision=int(decision)))

        if flags & _CLOSED:
            self._drop_flow(report.flow_id)
        elif self._steers and path.is_apart and len(bottleneck.path_ids) > 1:
            self._grouping.split(path, now_s)
        elif self._steers and path.hungry_flows > 1 and self._is_apart(flow, report, lost_packets):
            self._split_flow(flow, now_s)
        if is_news or flow.path is not path:
            self._publish(flow.path)
        if self._board and report.path_id != flow.path.id:
            self._board.bind(report.flow_id, flow.path.id)
        self._reports += 1
        if now_s - self._reviewed_s > REVIEW_EVERY_S:
            self._review(now_s)

    def discard(self, report: Report) -> None:
        """Forget the models that a report which raised may have left half changed."""
        siblings = self._paths_of_peer.get(report.peer, ())
        bottlenecks = {path.bottleneck for path in siblings}
        for flow_id, flow in list(self._flows.items()):
            if flow.path.bottleneck in bottlenecks:
                self._drop_flow(flow_id)
        for path in [path for path in self._paths.values() if path.bottleneck in bottlenecks]:
            self._drop_path(path)

    def least_report_s(self) -> float:
        """How seldom the flows are asked to report, so that there are not too many reports."""
        return self._least_report_s

    def set_limits(self, limits: Limits) -> None:
        """For new paths. Give each of the others to `apply_limits`."""
        self._limits = limits
        if self._board:
            self._board.limit_unknown_paths(limits.lowest_rate)

    def apply_limits(self, path_id: int) -> None:
        """A peer's paths share its rate limit evenly."""
        if not (path := self._paths.get(path_id)):
            return
        siblings = self._paths_of_peer[path.peer]
        for sibling in siblings:
            sibling.max_rate = self._limits.max_rate(path.peer) / len(siblings)
            sibling.max_loss = self._limits.max_loss(path.peer, DEFAULT_MAX_LOSS)
            if sibling.max_rate < inf and sibling.bottleneck.reason is Reason.NEAR:
                sibling.bottleneck.enter(Reason.NEW)
            self._publish(sibling)

    def set_policy(self, policy: Policy | None) -> None:
        """Divide the uplink by it, for live flows too. That takes a board."""
        if self._divider and policy:
            self._divider.set_policy(policy)
        elif self._board:
            if self._divider:
                self._divider.release_bottlenecks()
            self._divider = Divider(self._board, policy) if policy else None
            self._board.set_divided(policy is not None)

    def introduce(self, ends: Introduction) -> None:
        if self._divider:
            siblings = self._paths_of_peer.get(ends.peer)
            self._divider.introduce(ends, siblings[-1] if siblings else None)

    def groups(self, now_us: int) -> list[GroupStatus]:
        return self._divider.statuses(now_us * 1e-6) if self._divider else []

    def expire(self, now_us: int) -> None:
        now_s = now_us * 1e-6
        if self._divider:
            self._divider.expire(now_s - FLOW_LIFETIME_S)
        for flow_id, flow in list(self._flows.items()):
            if now_s - flow.reported_s > FLOW_LIFETIME_S:
                self._drop_flow(flow_id)
        # A full table makes room for new peers. An emptied twin would keep its part of a limit.
        lifetime_s = PATH_LIFETIME_S if len(self._paths) < MOST_PATHS * 7 // 8 else 0
        for path in [path for path in self._paths.values() if not path.flows]:
            if now_s - path.meter.reported_s > lifetime_s or self._paths_of_peer[path.peer][1:]:
                self._drop_path(path)

    def path_ids(self) -> list[int]:
        return list(self._paths)

    def bottleneck_ids(self) -> list[int]:
        return list(self._grouping.bottlenecks)

    def status(self, path_id: int, now_us: int) -> PathStatus | None:
        path = self._paths.get(path_id)
        return views.path_status(path, now_us * 1e-6) if path else None

    def bottleneck_status(self, bottleneck_id: int, now_us: int) -> BottleneckStatus | None:
        if not (bottleneck := self._grouping.bottlenecks.get(bottleneck_id)):
            return None
        paths = [self._paths[path_id] for path_id in bottleneck.path_ids]
        return views.bottleneck_status(bottleneck, paths, now_us * 1e-6)

    def history(self, path_id: int, now_us: int, span_s: float = 60) -> list[PathSample]:
        path = self._paths.get(path_id)
        return path.meter.history(now_us * 1e-6, span_s) if path else []

    def recorders(self, path_id: int) -> list[Callable[[Report], None]]:
        """Each is given the path's reports. Raises KeyError for an unknown path."""
        return self._taps.setdefault(self._paths[path_id].id, [])

    def _add_flow(self, report: Report, now_s: float) -> _Flow | None:
        """It joins the path that the kernel chose for it, or its peer's latest, or a new one.

        While every slot holds a path in use, a flow to a new peer stays under the safe law.
        """
        siblings = self._paths_of_peer.get(report.peer)
        if report.flags & _CLOSED or not (siblings or len(self._paths) < MOST_PATHS):
            return None
        if siblings:
            path = next((path for path in siblings if path.id == report.path_id), siblings[-1])
        else:
            is_near = report.flags & _NEAR != 0
            bottleneck = self._grouping.place(report.interface, now_s, is_near=is_near)
            path = self._add_path(report.peer, bottleneck, now_s)
        path.flows += 1
        flow = self._flows[report.flow_id] = _Flow(path, Divergence(), ReturnPath())
        return flow

    def _drop_flow(self, flow_id: int) -> None:
        flow = self._flows.pop(flow_id)
        if self._divider:
            self._divider.forget(flow_id)
        self._set_hungry(flow, False)
        flow.path.flows -= 1
        if not flow.path.flows:
            flow.path.meter.set_limiter(self._now_s, Limiter.SENDER)

    def _set_hungry(self, flow: _Flow, is_hungry: bool) -> bool:
        """True if that is news."""
        if flow.is_hungry == is_hungry:
            return False
        flow.is_hungry = is_hungry
        flow.path.hungry_flows += 1 if is_hungry else -1
        flow.path.flow_cap()
        return True

    def _add_path(self, peer: int, bottleneck: Bottleneck, now_s: float) -> Path:
        path_id = self._paths.free_id()
        path = self._paths[path_id] = Path(
            path_id, peer, bottleneck, JitterModel(), Divergence(), Meter(now_s)
        )
        bottleneck.path_ids.add(path_id)
        self._paths_of_peer.setdefault(peer, []).append(path)
        self.apply_limits(path_id)
        return path

    def _drop_path(self, path: Path) -> None:
        del self._paths[path.id]
        self._taps.pop(path.id, None)
        self._grouping.remove(path)
        siblings = self._paths_of_peer[path.peer]
        siblings.remove(path)
        if siblings:
            self.apply_limits(siblings[0].id)
        else:
            del self._paths_of_peer[path.peer]
        if self._board:
            self._board.forget(path.id)

    def _is_apart(self, flow: _Flow, report: Report, lost_packets: float) -> bool:
        """One address can hide several bottlenecks, as with NAT or ECMP."""
        path, model = flow.path, flow.path.bottleneck.model
        if not (report.rtt_samples and flow.is_hungry) or not path.bottleneck.is_settled():
            return False
        excess_s = flow.delay_s - path.sample.delay_s - path.route_s
        # The difference between two queues would pass for jitter in the sum of the flows.
        jitter_s = min(path.jitter.peak_s * path.sample.reordering, 4 * flow.divergence.wobble_s)
        allowed_s = 2 * model.verdict.target_queue_s + jitter_s + max(model.delay.queue_s, 0)
        return flow.divergence.has_own_queue(
            excess_s, report.span_us * 1e-6, allowed_s, model.delay.round_s
        ) or (
            not path.sample.reordering
            and flow.divergence.has_own_loss(
                min(lost_packets, report.delivered_bytes / path.sample.segment_bytes),
                model.loss.ratio * report.delivered_bytes / path.sample.segment_bytes,
            )
        )

    def _split_flow(self, flow: _Flow, now_s: float) -> None:
        """To the peer's newest path if that was just made for its like, or else to a new one."""
        path, siblings = flow.path, self._paths_of_peer[flow.path.peer]
        flow.divergence = Divergence()
        home = siblings[-1]
        if home is path or now_s - home.bottleneck.began_s > SIBLINGS_WITHIN_S:
            if len(siblings) == MOST_PATHS_PER_PEER or len(self._paths) == MOST_PATHS:
                return
            home = self._add_path(path.peer, path.bottleneck, now_s)
            home.inherit(path)
            self._grouping.split(home, now_s)
        self._set_hungry(flow, False)
        path.flows -= 1
        flow.path = home
        home.flows += 1
        self._set_hungry(flow, True)

    def _measure(self, path: Path, report: Report, now_s: float, is_held: bool) -> None:
        meter, bottleneck = path.meter, path.bottleneck
        if not path.hungry_flows:
            is_blocked = report.flags & _RECEIVER_LIMITED
            meter.set_limiter(now_s, Limiter.RECEIVER if is_blocked else Limiter.SENDER)
        elif is_held or (
            path.max_rate <= bottleneck.allocator.flow_rate * path.hungry_flows and self._steers
        ):
            meter.set_limiter(now_s, Limiter.OPERATOR)
        else:
            meter.set_limiter(now_s, _CONGESTION)
        meter.counter.take(report, now_s, meter.limiter)
        resent = report.retransmitted_packets
        lost_bytes = (resent - report.duplicate_packets) * report.segment_bytes
        is_due = meter.count(
            now_s, report.delivered_bytes, lost_bytes, resent, report.rtt_mean_us * 1e-6
        )
        if is_due and bottleneck.rate:
            verdict = bottleneck.model.verdict
            meter.add_point(
                verdict.kind(),
                views.base_rtt_s(path),
                max(verdict.standing_s, 0),
                path.jitter.usual_s,
            )

    def _publish(self, path: Path) -> None:
        bottleneck, flow_cap = path.bottleneck, path.flow_cap()
        if not self._board:
            return
        allocator = bottleneck.allocator
        allocator.divide(bottleneck.rate)
        self._board.direct(
            bottleneck.id,
            bottleneck.reason is _LOCAL,
            bottleneck.rate,
            allocator.flow_rate,
            bottleneck.flight_s,
            allocator.hungry_flows,
            max(bottleneck.mode.report_s(), self._least_report_s),
            bottleneck.least_patience_s(),
        )
        self._board.route(
            path.id, path.peer, bottleneck.id, flow_cap, path.max_rate < inf, path.extra_flight_s()
        )

    def _review(self, now_s: float) -> None:
        load = self._reports / (now_s - self._reviewed_s) / MOST_REPORTS_PER_S
        least_s = max(self._least_report_s, SHORTEST_SAMPLE_S) * min(load, 4)
        self._least_report_s = min(least_s, MOST_REPORT_EVERY_S)
        self._reviewed_s, self._reports = now_s, 0
        silent_s = now_s - SILENT_AFTER_S - 2 * self._least_report_s
        flow: _Flow
        for flow in self._flows.values():
            if flow.reported_s < silent_s and flow.is_hungry:
                self._set_hungry(flow, False)
        if self._divider:
            self._divider.review(now_s - REVIEW_EVERY_S - self._least_report_s, silent_s)
        for path in self._grouping.review(self._paths, now_s):
            self._publish(path)
