"""Paths and bottlenecks as the operator sees them."""

from collections.abc import Sequence

from warpproxy.congestion.limits import address_of
from warpproxy.congestion.params import DRAIN_EVERY_S
from warpproxy.congestion.sharing.bottleneck import Bottleneck
from warpproxy.congestion.sharing.path import Path
from warpproxy.congestion.status import BottleneckStatus, Limiter, PathStatus


def base_rtt_s(path: Path) -> float:
    model = path.bottleneck.model
    return max(model.delay.base_rtt_s + path.sample.offset_s - model.sample.offset_s, 0)


def idle_s(path: Path, now_s: float) -> float:
    """A flow that waits on a closed window gets no ACKs, and is not idle for that."""
    waits = path.meter.limiter is Limiter.RECEIVER
    return 0 if waits else max(now_s - path.meter.reported_s, 0)


def path_status(path: Path, now_s: float) -> PathStatus | None:
    """None until an RTT has been measured."""
    bottleneck, meter = path.bottleneck, path.meter
    model = bottleneck.model
    if not (bottleneck.rate and path.sample.now_s):
        return None
    share = min(bottleneck.allocator.flow_rate * max(path.hungry_flows, 1), bottleneck.rate)
    pacing_rate = 0 if bottleneck.reason.mode == "local" else min(share, path.max_rate)
    return PathStatus(
        id=path.id,
        peer=str(address_of(path.peer)),
        flows=path.flows,
        verdict=model.verdict.kind(),
        confidence=model.verdict.confidence,
        state=bottleneck.reason.mode,
        limited_by=meter.usual_limiter(now_s),
        rtt_us=meter.rtt_s * 1e6,
        base_rtt_us=base_rtt_s(path) * 1e6,
        queue_us=max(model.verdict.standing_s, 0) * 1e6,
        jitter_us=path.jitter.usual_s * 1e6,
        delivery_rate_bps=meter.delivery_rate(now_s) * 8,
        capacity_bps=model.capacity.rate * share / bottleneck.rate * 8,
        pacing_rate_bps=pacing_rate * 8,
        window_bytes=round(pacing_rate * max(bottleneck.flight_s + path.extra_flight_s(), 0)),
        loss_ratio=meter.loss_ratio(),
        delivered_bytes=round(meter.delivered_bytes),
        retransmitted_packets=round(meter.retransmitted_packets),
        idle_s=idle_s(path, now_s),
        bottleneck_id=bottleneck.id,
        reason=bottleneck.reason.text,
        counts=meter.counter.counts(now_s),
        lowest_rtt_us=min(meter.counter.base_s, meter.rtt_s) * 1e6,
    )


def bottleneck_status(
    bottleneck: Bottleneck, paths: Sequence[Path], now_s: float
) -> BottleneckStatus | None:
    model = bottleneck.model
    if not bottleneck.rate:
        return None
    # A drain empties the queue on purpose, and says nothing of the link.
    recent_s = DRAIN_EVERY_S
    return BottleneckStatus(
        id=bottleneck.id,
        path_ids=tuple(sorted(bottleneck.path_ids)),
        flows=sum(path.flows for path in paths),
        state=bottleneck.reason.mode,
        reason=bottleneck.reason.text,
        verdict=model.verdict.kind(),
        capacity_bps=model.capacity.rate * 8,
        delivery_rate_bps=sum(path.meter.delivery_rate(now_s) for path in paths) * 8,
        queue_us=max(model.verdict.standing_s, 0) * 1e6,
        loss_ratio=model.loss.ratio,
        background_loss_ratio=model.loss.background,
        is_full=now_s - bottleneck.full_at_s < recent_s,
        has_rivals=now_s - bottleneck.competed_at_s < recent_s,
    )
