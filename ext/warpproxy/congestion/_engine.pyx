"""Reports in, directives out, for every path. No I/O and no clock: time comes with the reports."""

cimport cython
from libc.math cimport fabs
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from warpproxy.congestion._flow cimport Flow
from warpproxy.congestion._path cimport Path
from warpproxy.congestion._protocol cimport (
    WARP_BINDING_SLOTS,
    WARP_CLOSED,
    WARP_PATH_SLOTS,
    warp_binding,
    warp_board,
    warp_directive,
    warp_peer_slot,
    warp_report,
)

from warpproxy.congestion._flow import find_strangers
from warpproxy.congestion.report import Report

BOARD_BYTES = sizeof(warp_board)
MOST_PATHS = WARP_PATH_SLOTS
MOST_PATHS_PER_PEER = 8
# After this long a link may be another link.
PATH_LIFETIME_S = 300
# A flow that reports again after being forgotten is simply taken for a new one.
FLOW_LIFETIME_S = 60
FORCED_VERDICTS = (None, "jitter", "congestion")

# Above this the flows are asked to report less often, which bounds our share of a core.
cdef double MOST_REPORTS_PER_S = 20000
cdef double EVICT_EVERY_S = 1


@cython.final
cdef class Engine:
    """Not thread-safe: one caller at a time."""

    def __init__(self, board=None, *, bint steers=True, bint splits=True, forced_verdict=None):
        if board is not None:
            self._board_memory = board
            if len(board) < BOARD_BYTES:
                raise ValueError(f"the board needs {BOARD_BYTES} bytes")
            self.board = <warp_board *>&self._board_memory[0]
        self._steers = steers
        self._splits = splits
        self._forced = FORCED_VERDICTS.index(forced_verdict)
        self._flows, self._paths, self._paths_of_peer, self._path_in_slot = {}, {}, {}, {}
        self._limits = []

    def take(self, report):
        cdef warp_report raw
        cdef bytes peer = report.peer.to_bytes(sizeof(raw.peer), "big")
        memcpy(raw.peer, <const char *>peer, sizeof(raw.peer))
        raw.time_us = report.time_us
        raw.flow_id = report.flow_id
        raw.path_id = 0
        raw.span_us = report.span_us
        raw.flags = report.flags
        raw.sent_bytes = report.sent_bytes
        raw.delivered_bytes = report.delivered_bytes
        raw.lost_packets = report.lost_packets
        raw.duplicate_packets = report.duplicate_packets
        raw.marked_packets = report.marked_packets
        raw.retransmitted_packets = report.retransmitted_packets
        raw.rtt_samples = report.rtt_samples
        raw.rtt_min_us = report.rtt_min_us
        raw.rtt_mean_us = report.rtt_mean_us
        raw.rtt_max_us = report.rtt_max_us
        raw.in_flight_bytes = report.in_flight_bytes
        raw.segment_bytes = report.segment_bytes
        self.take_report(&raw)

    def set_limits(self, limits):
        cdef Path path
        self._limits = sorted(limits, key=lambda limit: -limit.network.prefixlen)
        rates_bps = [limit.max_rate_bps for limit in limits if limit.max_rate_bps is not None]
        if self.board != NULL:
            self.board.unknown_path_rate = <uint64_t>(
                max(min(rates_bps) / 8, 1) if rates_bps else 0
            )
        for path in self._paths.values():
            self._apply_limits(path)
            self._publish(path)

    def expire(self, uint64_t now_us):
        cdef double now_s = now_us * 1e-6
        cdef Flow flow
        cdef Path path
        for flow in list(self._flows.values()):
            if now_s - flow.reported_at_s > FLOW_LIFETIME_S:
                (<Path>flow.path).leave(self._flows.pop(flow.id))
        for path in list(self._paths.values()):
            # An emptied twin would keep its part of the peer's rate limit.
            if path.idle_s(now_s) > PATH_LIFETIME_S or (
                not path.flow_count and len(self._paths_of_peer[path.peer]) > 1
            ):
                self._drop_path(path)

    def path_ids(self):
        return list(self._paths)

    def status(self, path_id, uint64_t now_us):
        cdef Path path = self._paths.get(path_id)
        return None if path is None else path.status(now_us * 1e-6)

    def history(self, path_id, uint64_t now_us, double span_s=60):
        cdef Path path = self._paths.get(path_id)
        return [] if path is None else path.meter.history(now_us * 1e-6, span_s)

    def recorders(self, path_id):
        return (<Path>self._paths[path_id]).recorders

    cdef int take_report(self, const warp_report *report) except -1:
        cdef Flow flow = self._flows.get(report.flow_id)
        cdef double now_s = report.time_us * 1e-6
        cdef warp_binding *binding
        cdef Path path
        if flow is None:
            path = None if report.flags & WARP_CLOSED else self._path_for(report)
            if path is None:
                return 0
            flow = self._flows[report.flow_id] = Flow()
            flow.id = report.flow_id
            path.join(flow)
        path = flow.path
        cdef bint renewed = path.take(flow, report)
        for recorder in path.recorders:
            recorder(_to_python(report))
        if report.flags & WARP_CLOSED:
            path.leave(self._flows.pop(flow.id))
            renewed = True
        elif self.board != NULL and report.path_id != path.id:
            binding = &self.board.bindings[flow.id % WARP_BINDING_SLOTS]
            # In this order, so that the slot's last owner never reads the new path as its own.
            binding.flow_id = 0
            _order_writes()
            binding.path_id = path.id
            _order_writes()
            binding.flow_id = flow.id
            renewed = True
        self._throttle(now_s)
        if renewed:
            self._publish(path)
            if self._splits and len(path.active_flows) > 1:
                self._split(path, now_s)
        return 0

    cdef Path _path_for(self, const warp_report *report):
        """A new flow joins the path that the kernel chose for it, or its peer's latest."""
        cdef bytes peer = (<const char *>report.peer)[:sizeof(report.peer)]
        cdef Path path = self._paths.get(report.path_id)
        if path is not None and path.peer == peer:
            return path
        if peer in self._paths_of_peer:
            return self._paths_of_peer[peer][-1]
        return self._new_path(peer, report.time_us * 1e-6)

    cdef Path _new_path(self, bytes peer, double now_s):
        """None while every slot holds a path in use. Such a flow stays under the safe law."""
        cdef Path path
        if len(self._paths) >= MOST_PATHS and now_s - self._evicted_s > EVICT_EVERY_S:
            self._evicted_s = now_s
            idle = sorted([(-path.idle_s(now_s), path.id) for path in self._paths.values()])
            for minus_idle_s, path_id in idle[:MOST_PATHS // 8]:
                if -minus_idle_s > EVICT_EVERY_S:
                    self._drop_path(self._paths[path_id])
        if len(self._paths) >= MOST_PATHS:
            return None
        # The low bits of an id are its slot on the board, and 0 is no path.
        self._last_path_id += 1
        while not self._last_path_id or self._last_path_id % WARP_PATH_SLOTS in self._path_in_slot:
            self._last_path_id += 1
        path = Path(self._last_path_id, peer, now_s, self._steers, self._forced)
        path.set_wall_clock(self.wall_clock_offset_s)
        self._paths[path.id] = self._path_in_slot[path.id % WARP_PATH_SLOTS] = path
        self._paths_of_peer.setdefault(peer, []).append(path)
        self._apply_limits(path)
        return path

    cdef void _drop_path(self, Path path):
        cdef Flow flow
        if path.flow_count:
            for flow in [flow for flow in self._flows.values() if flow.path is path]:
                path.leave(self._flows.pop(flow.id))
        del self._paths[path.id], self._path_in_slot[path.id % WARP_PATH_SLOTS]
        self._paths_of_peer[path.peer].remove(path)
        if not self._paths_of_peer[path.peer]:
            del self._paths_of_peer[path.peer]
        for sibling in self._paths_of_peer.get(path.peer, ()):
            self._apply_limits(sibling)
        if self.board != NULL:
            self.board.directives[path.id % WARP_PATH_SLOTS].path_id = 0

    cdef void _apply_limits(self, Path path):
        """A peer's paths share its rate limit evenly."""
        covering = [limit for limit in self._limits if path.address in limit.network]
        rates = [limit.max_rate_bps for limit in covering if limit.max_rate_bps is not None]
        losses = [limit.max_loss_ratio for limit in covering if limit.max_loss_ratio is not None]
        siblings = self._paths_of_peer[path.peer]
        for path in siblings:
            path.set_limits(
                rates[0] / len(siblings) if rates else None, losses[0] if losses else None
            )

    cdef void _publish(self, Path path) noexcept:
        if self.board == NULL:
            return
        cdef warp_directive *directive = &self.board.directives[path.id % WARP_PATH_SLOTS]
        path.write(directive, self._least_interval_s)
        self.board.path_of_peer[warp_peer_slot(directive.peer)] = path.id

    cdef void _split(self, Path path, double now_s):
        """One address can hide several bottlenecks. Flows that behave apart get a model apart."""
        cdef Path sibling, home = None
        cdef Flow flow
        cdef double rtt_s = path.classifier.mean_rtt_s, offset_s
        if now_s - path.compared_s < max(8 * rtt_s, 0.25) or not path.is_steered():
            return
        path.compared_s = now_s
        # Under reordering each flow times its own selection of packets, and mistakes some for lost.
        cdef double tolerance_s = path.controller.margin_s() / 5
        if path.reorders():
            tolerance_s += path.classifier.jitter_s / 2
        strangers, offset_s = find_strangers(path.active_flows, tolerance_s, not path.reorders())
        if not strangers:
            return
        cdef list siblings = self._paths_of_peer[path.peer]
        cdef double nearest_s = offset_s / 2 if len(siblings) < MOST_PATHS_PER_PEER else 1e9
        for sibling in siblings:
            if sibling is not path and (
                fabs(sibling.classifier.mean_rtt_s - rtt_s - offset_s) < nearest_s
                or not sibling.flow_count and home is None
            ):
                home, nearest_s = sibling, fabs(sibling.classifier.mean_rtt_s - rtt_s - offset_s)
        if home is None:
            home = self._new_path(path.peer, now_s)
            if home is None:
                return
            home.inherit(
                path,
                sum([flow.delivered_packets for flow in strangers])
                / max(sum([flow.delivered_packets for flow in path.active_flows]), 1),
            )
        for flow in strangers:
            if flow.path is path:
                path.leave(flow)
                home.join(flow)

    cdef void _throttle(self, double now_s) noexcept:
        self._reports += 1
        if now_s - self._counted_s < 0.1:
            return
        cdef double load = self._reports / (now_s - self._counted_s) / MOST_REPORTS_PER_S
        self._least_interval_s = min(max(self._least_interval_s, 0.001) * min(load, 4), 0.2)
        self._counted_s, self._reports = now_s, 0


cdef extern from *:
    """
    #define _order_writes() __atomic_thread_fence(__ATOMIC_RELEASE)
    """
    void _order_writes()


cdef object _to_python(const warp_report *raw):
    return Report(
        time_us=raw.time_us,
        peer=int.from_bytes((<const char *>raw.peer)[:sizeof(raw.peer)], "big"),
        flow_id=raw.flow_id,
        span_us=raw.span_us,
        flags=raw.flags,
        sent_bytes=raw.sent_bytes,
        delivered_bytes=raw.delivered_bytes,
        lost_packets=raw.lost_packets,
        duplicate_packets=raw.duplicate_packets,
        marked_packets=raw.marked_packets,
        retransmitted_packets=raw.retransmitted_packets,
        rtt_samples=raw.rtt_samples,
        rtt_min_us=raw.rtt_min_us,
        rtt_mean_us=raw.rtt_mean_us,
        rtt_max_us=raw.rtt_max_us,
        in_flight_bytes=raw.in_flight_bytes,
        segment_bytes=raw.segment_bytes,
    )
