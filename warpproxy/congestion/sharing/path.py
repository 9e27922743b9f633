"""The flows to one peer. They share a base RTT and jitter, and a place behind a bottleneck."""

from dataclasses import dataclass, field
from math import exp, inf
from typing import Self

import cython

from warpproxy.congestion.meter import Meter
from warpproxy.congestion.model.jitter import JitterModel
from warpproxy.congestion.model.sampler import DUE_OF_INTERVAL, Sample
from warpproxy.congestion.params import (
    INITIAL_PACKETS,
    LEAST_RTT_S,
    ROOM_JITTERS,
    ROOM_OF_BASE,
    STARTUP_GAIN,
)
from warpproxy.congestion.report import Report, ReportFlag
from warpproxy.congestion.sharing.bottleneck import Bottleneck
from warpproxy.congestion.sharing.divergence import Divergence

#: A path counts as one that reorders for this long after it did.
REORDERING_MEMORY_S = 4
#: Fewer packets in flight than this are a trickle.
TRICKLE_PACKETS = 2
#: A cushion is for the link's fades, and excuses no more than this of a queue of the path's own.
MOST_EXCUSED_TARGET_S = 0.01

_REORDERED = int(ReportFlag.REORDERED)


@cython.cclass
@dataclass(eq=False)
class Path:
    id: int
    peer: int
    bottleneck: Bottleneck
    jitter: JitterModel
    divergence: Divergence
    meter: Meter
    flows: int = 0
    hungry_flows: int = 0
    max_rate: float = inf
    max_loss: float = 0
    sample: Sample = field(default_factory=Sample)
    #: The sample's offset: how much longer the route is than the bottleneck's delays say, and how
    #: long a queue the ACKs meet on the way back.
    route_s: float = 0
    return_s: float = 0
    #: Delivery in the last round, and the most that the path has been seen to carry.
    rate: float = 0
    proven_rate: float = 0
    times_split: int = 0
    is_apart: bool = False
    _counted_hungry: int = 0
    _counted_claimants: int = 0
    _delay_s: float = inf
    _lowest_s: float = inf
    _highest_s: float = 0
    _last_s: float = 0
    _was_hungry: bool = False
    _error_s: float = 0
    _delivered_bytes: float = 0
    _lost_packets: float = 0
    _reordered_at_s: float = -inf

    def take(
        self, report: Report, now_s: float, delay_s: float, lost_packets: float, is_claimant: bool
    ) -> bool:
        """Pass a report on to the bottleneck. True if it closed a sample of the path's."""
        bottleneck, sample = self.bottleneck, self.sample
        segment_bytes: float = max(report.segment_bytes, 1)
        bottleneck.sampler.count(
            now_s,
            report.delivered_bytes,
            lost_packets * segment_bytes,
            report.duplicate_packets * segment_bytes,
            report.marked_packets * segment_bytes,
        )
        if not (is_claimant and self._counted_claimants):
            bottleneck.allocator.count_other(report.sent_bytes)
        self._delivered_bytes += report.delivered_bytes
        self._lost_packets += lost_packets
        if report.flags & _REORDERED:
            self._reordered_at_s = now_s
        delay = bottleneck.model.delay
        span_s: float = now_s - sample.now_s
        if report.rtt_samples:
            self._last_s = (report.rtt_last_us or report.rtt_mean_us) * 1e-6
            self._lowest_s = min(self._lowest_s, report.rtt_min_us * 1e-6)
            self._delay_s = min(self._delay_s, delay_s)
            self._highest_s = max(self._highest_s, report.rtt_max_us * 1e-6)
        elif not (self._last_s and self._delivered_bytes):
            return False
        if span_s < DUE_OF_INTERVAL * delay.interval_s:
            return False
        sample.segment_bytes = segment_bytes
        self._close(now_s, span_s)
        return True

    def _close(self, now_s: float, span_s: float) -> None:
        bottleneck, sample, jitter = self.bottleneck, self.sample, self.jitter
        model = bottleneck.model
        is_shared: bool = len(bottleneck.path_ids) > 1
        # A lone packet's ACK may have been delayed, and the other paths have better samples.
        is_lone: bool = is_shared and self._delivered_bytes <= sample.segment_bytes
        is_timed: bool = self._highest_s > 0
        if is_timed:
            self._measure_jitter(now_s, span_s)
        else:
            # Only repairs came back, so the last delay stands.
            self._delay_s = sample.delay_s + self.route_s
            self._lowest_s = self._delay_s + self.return_s
        round_s: float = max(self._lowest_s, model.delay.round_s, LEAST_RTT_S)
        sample.hungry_flows = self.hungry_flows
        kept: float = exp(-2 * span_s / round_s)
        self.rate = self.rate * kept + self._delivered_bytes / span_s * (1 - kept)
        self.proven_rate = max(self.proven_rate, self.rate)
        # Only a wait that lasts is a queue. The window has other room for jitter.
        rise_s: float = self._lowest_s - self._delay_s - self.return_s
        self.return_s += min(rise_s, rise_s * min(span_s / round_s, 1))
        weight: float = self._delivered_bytes * (is_timed and not is_lone) + 1
        if is_shared and model.delay.lag_s and is_timed:
            weight *= self._compare(0 if is_lone else span_s)
        sample.now_s, sample.sent_at_s = now_s, now_s - self._last_s
        sample.delay_s, sample.offset_s = self._delay_s - self.route_s, self.route_s + self.return_s
        sample.jitter_s, sample.peak_jitter_s = jitter.usual_s, jitter.peak_s
        sample.reordering = now_s - self._reordered_at_s < REORDERING_MEMORY_S
        sample.max_loss, sample.is_timed = self.max_loss, is_timed
        bottleneck.sampler.time(sample, weight)
        self._delay_s, self._lowest_s, self._highest_s = inf, inf, 0
        self._delivered_bytes = self._lost_packets = 0

    def _measure_jitter(self, now_s: float, span_s: float) -> None:
        sample = self.sample
        rate: float = max(self.rate, self.bottleneck.allocator.flow_rate * self.hungry_flows, 1)
        slack_s: float = now_s - self._last_s - sample.sent_at_s - self._delivered_bytes / rate
        # A pause drains only a queue that our own traffic has built, and a trickle builds none.
        is_trickle: bool = self.rate * self._last_s < TRICKLE_PACKETS * sample.segment_bytes
        if is_trickle and self.bottleneck.sampler.hungry_at_s < sample.sent_at_s:
            slack_s = 0
        self.jitter.update(span_s, max(slack_s, 0), self._lowest_s, self._highest_s, self._last_s)

    def _compare(self, span_s: float) -> float:
        """Set the path beside the others, and give its say in the common delay."""
        sample, model = self.sample, self.bottleneck.model
        delay, target_s = model.delay, model.verdict.target_queue_s
        if not sample.now_s:
            self.route_s = self._delay_s - delay.base.level_s
        # No delay lies below the lowest, so each drain corrects a path that came during a queue.
        self.route_s = min(self.route_s, self._delay_s - delay.base.lowest_s)
        if not self.bottleneck.is_settled():
            return 1
        excess_s: float = self._delay_s - self.route_s - model.sample.delay_s
        # A path that had nothing to send has no queue of its own, so a little is our error.
        is_slight: bool = abs(excess_s) < delay.base_rtt_s
        if is_slight and not (sample.hungry_flows and self._was_hungry):
            self.divergence, self._error_s = Divergence(), excess_s
        self._was_hungry = self.hungry_flows > 0
        excess_s -= self._error_s
        # Its own queue is left out, or a deep one would take seconds to count.
        round_s: float = delay.round_s + max(self.route_s - model.sample.offset_s, 0)
        allowed_s: float = (
            2 * min(target_s, MOST_EXCUSED_TARGET_S)
            + self.jitter.usual_s
            + max(delay.queue_s, 0) / 2
        )
        packets: float = self._delivered_bytes / sample.segment_bytes
        self.is_apart = self.divergence.has_own_queue(excess_s, span_s, allowed_s, round_s) or (
            not sample.reordering
            and self.divergence.has_own_loss(
                min(self._lost_packets, packets), model.loss.ratio * packets
            )
        )
        # A path with a queue of its own must not hold the others back. It grows until it shows.
        return 1 / (1 + (max(self.divergence.excess_s, 0) * 2 / target_s) ** 2)

    def inherit(self, parent: Self) -> None:
        """Begin with one of the parent's flows, at the rate that it had there."""
        self.rate = parent.rate / parent.hungry_flows
        self.sample.now_s, self.sample.offset_s = parent.sample.now_s, parent.sample.offset_s
        self.sample.segment_bytes = parent.sample.segment_bytes
        self.route_s, self.return_s = parent.route_s, parent.return_s

    def move_to(self, bottleneck: Bottleneck) -> None:
        self._claim(0, 0)
        self.bottleneck.path_ids.discard(self.id)
        self.bottleneck = bottleneck
        bottleneck.path_ids.add(self.id)
        self.divergence, self.is_apart = Divergence(), False
        self.proven_rate = self.rate
        self.flow_cap()

    def flow_cap(self) -> float:
        """What each flow may send at most, and so whether they count as claimants.

        A path that is new to a shared bottleneck may have a narrower one of its own. So it grows
        into its share, as fast as startup would.
        """
        bottleneck = self.bottleneck
        flows: float = max(self.hungry_flows, 1)
        cap: float = self.max_rate / flows
        share: float = bottleneck.allocator.flow_rate
        hungry_flows = self.hungry_flows if cap >= share else 0
        if len(bottleneck.path_ids) > 1 and bottleneck.reason.mode != "startup":
            rtt_s: float = max(self.sample.delay_s + self.sample.offset_s, LEAST_RTT_S)
            initial_rate: float = INITIAL_PACKETS * self.sample.segment_bytes / rtt_s
            cap = min(cap, STARTUP_GAIN * max(self.proven_rate / flows, initial_rate))
        self._claim(hungry_flows, self.hungry_flows if cap >= share else 0)
        return cap

    def extra_flight_s(self) -> float:
        """What its window must cover beyond the bottleneck's."""
        common = self.bottleneck.model.sample
        extra_s: float = self.sample.offset_s
        extra_s += ROOM_OF_BASE * (self.sample.offset_s - common.offset_s)
        return extra_s + ROOM_JITTERS * (self.jitter.peak_s - common.peak_jitter_s)

    def _claim(self, hungry_flows: int, claimants: int) -> None:
        allocator = self.bottleneck.allocator
        allocator.hungry_flows += hungry_flows - self._counted_hungry
        allocator.claimants += claimants - self._counted_claimants
        self._counted_hungry, self._counted_claimants = hungry_flows, claimants
