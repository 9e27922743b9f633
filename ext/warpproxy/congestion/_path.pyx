"""One bottleneck's model, shared by all the flows that cross it."""

cimport cython
from libc.math cimport INFINITY, exp
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from warpproxy.congestion._classifier cimport Classifier
from warpproxy.congestion._controller cimport RIDE, STARTUP, Controller
from warpproxy.congestion._flow cimport Flow
from warpproxy.congestion._loss cimport LossMeter
from warpproxy.congestion._meter cimport CONGESTION, OPERATOR, RECEIVER, SENDER, Meter
from warpproxy.congestion._protocol cimport (
    WARP_DIRECTED,
    WARP_HUNGRY,
    WARP_LOCAL,
    WARP_NEAR,
    WARP_NEAR_RTT_US,
    WARP_RECEIVER_LIMITED,
    WARP_REORDERED,
    WARP_TIMED_OUT,
    WARP_UNDIRECTED,
    WARP_WHOLE_SHARE,
    warp_directive,
    warp_report,
)
from warpproxy.congestion._timeline cimport Bin, Timeline, Totals, clamp

from ipaddress import IPv6Address

from warpproxy.congestion._controller import STATE_NAMES
from warpproxy.congestion._loss import DEFAULT_TOLERATED_RATIO
from warpproxy.congestion.status import PathStatus

cdef double BINS_PER_RTT = 6
cdef double SHORTEST_BIN_S = 0.002
cdef double LONGEST_BIN_S = 0.04
cdef double LOCAL_REPORT_EVERY_S = 0.05
# A near path that carries this much is left alone: pacing would cost more than it could gain.
cdef double FAST_RATE = 125e6
# How long a near path must be fast and lose nothing before it is left alone again.
cdef double CALM_S = 2
cdef double LARGEST_BURST_BYTES = 65536
cdef double REORDERING_MEMORY_S = 30
cdef double OUTAGE_S = 1
cdef unsigned BACKLOGGED = WARP_HUNGRY | WARP_RECEIVER_LIMITED


@cython.final
@cython.no_gc_clear
cdef class Path:
    def __init__(self, uint32_t path_id, bytes peer, double now_s, bint steers, int forced):
        self.id = path_id
        self.peer = peer
        address = IPv6Address(peer)
        self.address = address.ipv4_mapped or address
        self._steers = steers
        self._idle = True
        self._share = 1
        self._reported_s = self.compared_s = now_s
        self._fast_s = self._troubled_s = self._reordered_s = -INFINITY
        self._rtt_min_s = INFINITY
        self._timeline = Timeline()
        self.classifier = Classifier(self._timeline, forced)
        self._loss = LossMeter(self._timeline, forced)
        self.controller = Controller(self._timeline, self.classifier, self._loss)
        self.meter = Meter(self._timeline, self.classifier, now_s)
        self.active_flows = []
        self.recorders = []

    cdef void set_limits(self, object max_rate_bps, object max_loss_ratio):
        self.controller.max_rate = INFINITY if max_rate_bps is None else max_rate_bps / 8
        self._loss.tolerated_ratio = (
            DEFAULT_TOLERATED_RATIO if max_loss_ratio is None else max_loss_ratio
        )

    cdef void set_wall_clock(self, double offset_s) noexcept:
        self._timeline.wall_clock_offset_s = offset_s

    cdef void inherit(self, Path parent, double share) noexcept:
        """Begin with the flows that `parent` gives up, at the rate that they had there."""
        self._inherited_rate = parent.controller.capacity * share
        # The flows that stay were held to the others' pace, and the mixture passed for jitter.
        parent.classifier.noise.forget()
        parent.controller.begin(parent._reported_s, parent.controller.capacity * (1 - share) / 2)

    cdef bint reorders(self) noexcept:
        return self._reported_s - self._reordered_s < REORDERING_MEMORY_S

    cdef bint is_steered(self) noexcept:
        return self._steers and not self._local

    cdef void join(self, Flow flow):
        flow.path = self
        flow.offsets = flow.offset_sum_s = flow.offset_square_sum_s2 = 0
        flow.delivered_packets = flow.lost_packets = 0
        self.flow_count += 1

    cdef void leave(self, Flow flow):
        self.meter.charge(max(flow.reported_at_s, self._reported_s))
        self._set_flags(flow, 0)
        self._timeline.in_flight_bytes -= flow.in_flight_bytes
        flow.in_flight_bytes = 0
        if flow.active:
            self.active_flows.remove(flow)
            flow.active = False
        flow.path = None
        self.flow_count -= 1
        self._idle |= self.flow_count == 0

    cdef bint take(self, Flow flow, const warp_report *report) except -1:
        """Add a flow's report. True when it closed a bin, so that the orders are new."""
        cdef Timeline timeline = self._timeline
        cdef Totals *totals = &timeline.totals
        cdef double segment_bytes = max(report.segment_bytes, 1)
        cdef double lost_packets = <double>report.lost_packets - report.duplicate_packets
        if self.reorders():
            # An overtaken packet may arrive before it is resent, and then nothing takes it back.
            lost_packets = <double>report.retransmitted_packets - report.duplicate_packets
        self._pass_time(report)
        cdef double now_s = self._reported_s
        timeline.segment_bytes = segment_bytes
        timeline.in_flight_bytes += report.in_flight_bytes - flow.in_flight_bytes
        totals.sent_bytes += report.sent_bytes
        totals.fresh_bytes += max(
            report.sent_bytes - report.retransmitted_packets * segment_bytes, 0
        )
        totals.delivered_bytes += report.delivered_bytes
        totals.lost_bytes += lost_packets * segment_bytes
        totals.duplicate_bytes += report.duplicate_packets * segment_bytes
        totals.marked_bytes += report.marked_packets * segment_bytes
        self._retransmitted_packets += report.retransmitted_packets
        self._flags |= report.flags
        self._set_flags(flow, report.flags)
        self._idle = not self._hungry_now and timeline.in_flight_bytes <= 0

        flow.in_flight_bytes = report.in_flight_bytes
        flow.reported_at_s = now_s
        flow.delivered_packets += report.delivered_bytes / segment_bytes
        flow.lost_packets += lost_packets
        if report.flags & WARP_HUNGRY:
            flow.hungry_at_s = now_s
        elif now_s - flow.hungry_at_s > self.classifier.mean_rtt_s:
            self._light_bytes += report.sent_bytes
        if not flow.active:
            flow.active = True
            self.active_flows.append(flow)
        if report.flags & WARP_REORDERED:
            self._reordered_s = now_s
        if not report.rtt_samples:
            # Repairs cannot be timed, and while nothing else is sent the orders must not freeze.
            if self._samples or not timeline.count or not report.delivered_bytes or (
                now_s - self._bin_start_s < max(self.classifier.mean_rtt_s, self._bin_s())
            ):
                return False
            self._samples, self._acked_at_sum_s = 1, now_s - self._bin_start_s
            self._rtt_sum_s = self._rtt_max_s = timeline.back(0).rtt_s
            if self.reorders():
                self._rtt_sum_s = self._rtt_max_s = self.classifier.base_s
            self._close_bin(now_s)
            return True

        cdef double rtt_s = max(report.rtt_mean_us, 1) * 1e-6, offset_s
        if timeline.depth and report.flags & WARP_HUNGRY:
            offset_s = rtt_s - self._sampled_rtt_s
            flow.offsets += 1
            flow.offset_sum_s += offset_s
            flow.offset_square_sum_s2 += offset_s * offset_s
        # The last sample came just now, and the others evenly before it unless ACKs had paused.
        cdef double spread_s = min(report.span_us * 1e-6, self._bin_s())
        spread_s *= 1 - 1.0 / report.rtt_samples
        self._samples += report.rtt_samples
        self._rtt_sum_s += report.rtt_samples * rtt_s
        self._acked_at_sum_s += report.rtt_samples * (now_s - self._bin_start_s - spread_s / 2)
        self._rtt_max_s = max(self._rtt_max_s, report.rtt_max_us * 1e-6)
        self._rtt_min_s = min(self._rtt_min_s, report.rtt_min_us * 1e-6)
        if timeline.count and not self._idle and now_s - self._bin_start_s < 0.8 * self._bin_s():
            return False
        self._close_bin(now_s)
        return True

    cdef double _bin_s(self) noexcept:
        cdef Classifier classifier = self.classifier
        cdef double rtt_s = classifier.base_s + classifier.jitter_s / 2
        return clamp(rtt_s / BINS_PER_RTT, SHORTEST_BIN_S, LONGEST_BIN_S)

    cdef void _set_flags(self, Flow flow, unsigned flags) noexcept:
        self._hungry_now += (flags & BACKLOGGED != 0) - (flow.flags & BACKLOGGED != 0)
        flow.flags = flags
        if not self._hungry_now:
            self.meter.limit = SENDER
        elif flags & WARP_RECEIVER_LIMITED:
            self.meter.limit = RECEIVER
        elif flags & WARP_HUNGRY:
            self.meter.limit = (
                OPERATOR if self._steers and self.controller.rate >= 0.98 * self.controller.max_rate
                else CONGESTION
            )

    cdef void _pass_time(self, const warp_report *report) noexcept:
        """Reports from different processors can be a little out of order."""
        cdef double now_s = max(report.time_us * 1e-6, self._reported_s)
        cdef double start_s = min(now_s - report.span_us * 1e-6, now_s - 1e-6)
        cdef Timeline timeline = self._timeline
        self.meter.charge(now_s)
        if now_s - self._reported_s > OUTAGE_S + 4 * self.classifier.mean_rtt_s and (
            report.flags & WARP_TIMED_OUT and self.controller.state != RIDE
        ):
            # What comes out of an outage says nothing of the path on either side of it.
            self._resume(now_s)
        elif not timeline.count and not self._samples or (
            not self._hungry_now and start_s - self._reported_s > self.classifier.base_s / 2
            and (self._idle or start_s - self._reported_s > 4 * self.classifier.mean_rtt_s)
        ):
            self._resume(start_s)
        elif not self._hungry_now:
            timeline.totals.starved_s += now_s - self._reported_s
        self._reported_s = now_s

    cdef void _resume(self, double now_s) noexcept:
        self._timeline.resume(now_s)
        self.controller.resume(now_s)
        self._bin_start_s = now_s
        self._samples = self._rtt_sum_s = self._acked_at_sum_s = 0

    cdef int _close_bin(self, double now_s) except -1:
        cdef Timeline timeline = self._timeline
        cdef Controller controller = self.controller
        cdef double span_s = max(now_s - self._bin_start_s, 1e-6)
        cdef double rtt_s = self._rtt_sum_s / self._samples
        cdef double spread_s = self._rtt_max_s - rtt_s, longest_s
        cdef double acked_at_s = self._bin_start_s + self._acked_at_sum_s / self._samples
        self._sampled_rtt_s = rtt_s
        if timeline.count:
            self._count_slack(span_s)
        # Where packets overtake, only the fastest are timed. What is in flight counts them all.
        if self.reorders():
            self._flags |= WARP_REORDERED
        if self._flags & WARP_REORDERED and self.is_steered():
            # While old losses are repaired, the flight looks far older than any packet is.
            longest_s = max(self._rtt_max_s, 2 * rtt_s, self.classifier.base_s)
            rtt_s, acked_at_s = clamp(self._mean_delay_s(now_s), rtt_s, longest_s), now_s
        timeline.flags, timeline.backlogged = self._flags, self._hungry_now > 0
        timeline.add(now_s, acked_at_s, rtt_s, rtt_s + spread_s)
        self.classifier.update(
            timeline.segment_bytes / controller.capacity if timeline.count > 1 else 0
        )
        if timeline.count == 1:
            self._local = self._flags & WARP_NEAR != 0
            controller.begin(now_s, self._inherited_rate / 2)
        if self._steers and self._flags & WARP_NEAR or self._local:
            self._judge_locality(now_s)
        if self._steers and not self._local:
            controller.step()
        else:
            controller.observe()
        self._share_out(now_s, span_s)
        self.meter.update()
        self._bin_start_s = now_s
        self._samples = self._rtt_sum_s = self._acked_at_sum_s = self._rtt_max_s = 0
        self._rtt_min_s = INFINITY
        self._flags = 0
        return 0

    cdef double _mean_delay_s(self, double now_s) noexcept:
        cdef Timeline timeline = self._timeline
        cdef Classifier classifier = self.classifier
        if not timeline.count:
            return 0
        # At either end of a burst the flight holds only the fastest packets, or the slowest.
        if not self._hungry_now or not timeline.depth:
            return classifier.base_s
        cdef Totals *earlier = &timeline.back(
            timeline.age_at(now_s - classifier.base_s - classifier.jitter_s)
        ).totals
        cdef double lost_bytes = max(
            timeline.totals.lost_bytes - earlier.lost_bytes
            - self._loss.doubt_packets() * timeline.segment_bytes / 2,
            0,
        )
        cdef double flight_s = timeline.flight_time_s(now_s, timeline.in_flight_bytes)
        timeline.unreceived_s += (flight_s - timeline.unreceived_s) / 3
        if lost_bytes and flight_s > classifier.base_s:
            # They may yet turn up, so they can explain a queue away but never lower the base.
            flight_s = max(
                timeline.flight_time_s(now_s, timeline.in_flight_bytes - lost_bytes),
                classifier.base_s,
            )
        if timeline.busy_s() < classifier.base_s + classifier.jitter_peak_s or (
            not self._flags & WARP_HUNGRY
        ):
            return max(flight_s, classifier.base_s)
        return flight_s

    cdef void _count_slack(self, double span_s) noexcept:
        """Packets leave in bursts, and a gap that the last burst paid for is no slack."""
        cdef Timeline timeline = self._timeline
        cdef double capacity = self.controller.capacity
        cdef double sent_bytes = timeline.totals.sent_bytes - timeline.back(0).totals.sent_bytes
        cdef double burst_s = max(2 * timeline.segment_bytes / capacity, 0.001)
        if self._flags & WARP_NEAR:
            burst_s += LARGEST_BURST_BYTES / capacity
        cdef double ahead_s = sent_bytes / capacity - span_s
        timeline.totals.built_s = max(timeline.totals.built_s + ahead_s, -burst_s)
        self._lead_s += ahead_s
        timeline.totals.slack_s += max(-self._lead_s, 0)
        self._lead_s = clamp(self._lead_s, 0, burst_s)

    cdef void _share_out(self, double now_s, double span_s):
        """Flows with little to send take what they need, and the others share the rest evenly."""
        cdef double rtt_s = self.classifier.mean_rtt_s + self.classifier.jitter_peak_s
        cdef Flow flow
        cdef int kept = 0
        self._claimants = 0
        for flow in self.active_flows:
            flow.active = now_s - flow.reported_at_s < 2 * max(rtt_s, span_s) or (
                flow.flags & WARP_HUNGRY and now_s - flow.reported_at_s < 1
            )
            if flow.active:
                self.active_flows[kept] = flow
                kept += 1
                self._claimants += (
                    flow.flags & WARP_HUNGRY != 0 or now_s - flow.hungry_at_s <= rtt_s / 2
                )
        del self.active_flows[kept:]
        self._light_rate += (self._light_bytes / span_s - self._light_rate) * (
            1 - exp(-span_s / max(rtt_s, 0.02))
        )
        self._light_bytes = 0
        cdef double left = 1 - self._light_rate / max(self.controller.rate, 1)
        self._share = max(left / max(self._claimants, 1), 1.0 / max(kept, 1))

    cdef void _judge_locality(self, double now_s):
        """A near path runs unpaced for as long as it is fast, or else neither loses nor queues."""
        cdef Timeline timeline = self._timeline
        cdef Bin *newest = timeline.back(0)
        cdef Bin *previous = timeline.back(min(1, timeline.depth - 1))
        cdef double rate = timeline.delivery_rate(timeline.age_at(now_s - 0.02))
        cdef bint lossy = (
            newest.totals.lost_bytes != previous.totals.lost_bytes
            or newest.totals.marked_bytes != previous.totals.marked_bytes
        )
        cdef bint delayed = self._rtt_min_s * 1e6 > WARP_NEAR_RTT_US and self._flags & WARP_HUNGRY
        cdef bint limited = self.controller.max_rate < INFINITY
        if rate > FAST_RATE:
            self._fast_s = now_s
        # One late bin is a busy processor.
        self._delayed_bins = self._delayed_bins + 1 if delayed else 0
        if lossy or self._delayed_bins > 1:
            self._troubled_s = now_s
        if not self._steers:
            return
        if not self._local:
            self._local = not limited and now_s - self._troubled_s > CALM_S and (
                rate > FAST_RATE or self.controller.state == STARTUP
            )
        elif limited or (lossy or self._delayed_bins > 1) and timeline.depth > 1 and (
            now_s - self._fast_s > 0.2 and not self.address.is_loopback
        ):
            self._local = False
            self.controller.begin(now_s, min(rate, self.controller.max_rate) / 2)

    cdef void write(self, warp_directive *directive, double least_interval_s) noexcept:
        cdef Controller controller = self.controller
        cdef double interval_s = LOCAL_REPORT_EVERY_S if self._local else self._bin_s()
        cdef bint ready = self._timeline.count > 0
        memcpy(directive.peer, <const char *>self.peer, sizeof(directive.peer))
        directive.path_id = self.id
        directive.report_every_us = <uint32_t>(max(interval_s, least_interval_s) * 1e6)
        directive.is_limited = controller.max_rate < INFINITY
        directive.share = <uint32_t>max(self._share * WARP_WHOLE_SHARE, 1)
        directive.hungry_flows = 0 if self._idle else self._claimants
        directive.rate = <uint64_t>min(controller.rate, controller.max_rate) if ready else 0
        directive.pulse_rate = <uint64_t>controller.pulse_rate
        directive.pulse_until_us = <uint64_t>(max(controller.pulse_until_s, 0) * 1e6)
        directive.window_bytes = <uint32_t>min(controller.window_bytes, 2e9)
        directive.mode = WARP_DIRECTED if ready else WARP_UNDIRECTED
        if self._local:
            directive.mode = WARP_UNDIRECTED if directive.is_limited else WARP_LOCAL

    cdef double idle_s(self, double now_s) noexcept:
        """A flow that waits on a closed window gets no ACKs, and is not idle for that."""
        return 0 if self._hungry_now else max(now_s - self._reported_s, 0)

    cdef object status(self, double now_s):
        """None until an RTT has been measured."""
        cdef Classifier classifier = self.classifier
        cdef Controller controller = self.controller
        if not self._timeline.count:
            return None
        state = "local" if self._local else STATE_NAMES[<int>controller.state]
        cdef double rate = (
            controller.pulse_rate if now_s < controller.pulse_until_s else controller.rate
        )
        return PathStatus(
            id=self.id,
            peer=str(self.address),
            flows=self.flow_count,
            verdict=self.meter.verdict(),
            confidence=classifier.confidence,
            state=state,
            limited_by=self.meter.limiter(now_s),
            rtt_us=classifier.mean_rtt_s * 1e6,
            base_rtt_us=classifier.empty_s * 1e6,
            queue_us=classifier.lasting_queue_s * 1e6,
            jitter_us=classifier.jitter_s * 1e6,
            delivery_rate_bps=self.meter.delivery_rate(now_s) * 8,
            capacity_bps=controller.capacity * 8,
            pacing_rate_bps=0 if self._local else rate * 8,
            window_bytes=0 if self._local else <long long>controller.window_bytes,
            loss_ratio=self.meter.loss_ratio(),
            delivered_bytes=<long long>self._timeline.totals.delivered_bytes,
            retransmitted_packets=self._retransmitted_packets,
            idle_s=self.idle_s(now_s),
        )
