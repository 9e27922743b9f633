"""What a path's counts show over its last ten seconds, or longer where they are few."""

from array import array
from collections import deque
from dataclasses import dataclass, replace
from math import inf
from operator import sub

from warpproxy.congestion import BottleneckStatus, Counts, PathStatus

WINDOW_S = 10.0
LEAST_SPAN_S = 2.0
_LEAST_SLICES = 4
#: Loss is judged on this many packets that met no queue, if they were sent in the longest window.
_LOSS_PACKETS = 2000
_LONGEST_WINDOW_S = 60.0
#: Jitter lifts the mean RTT. A late ACK now and then makes large falls, and does not.
_MOST_JITTER_OF_EXCESS = 3
#: A floor that stays within this part of its lift is still.
_STILL_PART = 0.05
_MARK_EVERY_S = 0.9
_ALL_PART = 0.999
_WINDOW_QUEUE_US, _WINDOW_QUEUE_PART, _ALWAYS_BLOCKED_SHARE = 3000.0, 0.1, 0.92


@dataclass(frozen=True, slots=True)
class Evidence:
    span_s: float = 0
    #: Quarter seconds in which an RTT was measured.
    slices: float = 0
    delivery_rate_bps: float = 0
    rtt_us: float = 0
    lowest_rtt_us: float = 0
    base_rtt_us: float = 0
    #: How far the RTT's floor is above its base, and how far the RTT falls back at a time.
    queue_us: float = 0
    jitter_us: float = 0
    #: How far the delay varies from one ACK to the next. A queue's swings are too slow to count.
    scatter_us: float = 0
    #: The lift of the floor in the second when that was lowest.
    standing_queue_us: float = 0
    loss_ratio: float = 0
    #: Of the packets that met no full buffer: how many, how often they met loss, and the ratio.
    calm_packets: float = 0
    calm_losses: float = 0
    link_loss_ratio: float = 0
    #: The loss that remained when the controller last sent less.
    background_loss_ratio: float = 0
    #: Of the slices: those whose ACKs the peer cannot have delayed, and those reordered.
    prompt_share: float = 1
    reordered_share: float = 0
    #: Of the time: data waited for the network, for the peer's window, for an operator's limit.
    backlogged_share: float = 0
    blocked_share: float = 0
    capped_share: float = 0
    #: Of the time: the controller found the bottleneck full, and found rivals in its queue.
    full_share: float = 0
    rivals_share: float = 0

    @property
    def is_enough(self) -> bool:
        return self.span_s >= LEAST_SPAN_S and self.slices >= _LEAST_SLICES

    @property
    def excess_rtt_us(self) -> float:
        return self.rtt_us - self.lowest_rtt_us

    @property
    def lift_us(self) -> float:
        """How far the floor is above the lowest RTT, by a queue or by jitter."""
        return self.base_rtt_us + self.queue_us - self.lowest_rtt_us

    @property
    def overflow_ratio(self) -> float:
        return self.loss_ratio - self.link_loss_ratio

    @property
    def loss_event_ratio(self) -> float:
        """A link loses one packet here and one there. An overflow loses many, and counts once."""
        return self.calm_losses / max(self.calm_packets, 1)

    def without_delay(self) -> "Evidence":
        return replace(self, queue_us=0, jitter_us=0, scatter_us=0, reordered_share=0)

    def with_queue_before_window(self) -> "Evidence":
        """A window that leaves a queue has room for all that the link can carry.

        A receiver may narrow it to keep that queue short, as another warpproxy does.
        """
        has_queue = self.excess_rtt_us > _WINDOW_QUEUE_US + _WINDOW_QUEUE_PART * self.base_rtt_us
        if not has_queue or self.blocked_share > _ALWAYS_BLOCKED_SHARE:
            return self
        waiting_share = self.backlogged_share + self.blocked_share
        return replace(self, backlogged_share=waiting_share, blocked_share=0)

    def with_base_at_floor(self) -> "Evidence":
        """Jitter gives a few RTTs far under the usual floor, and what lies between is no queue."""
        spread_us = min(self.queue_us, self.jitter_us)
        return replace(
            self, base_rtt_us=self.base_rtt_us + spread_us, queue_us=self.queue_us - spread_us
        )


class Window:
    """One path's totals at earlier looks. The controller's views are summed over time."""

    def __init__(self, now_s: float) -> None:
        self._looked_s = now_s
        self._full_s = self._rivals_s = self._scatter_sum = 0.0
        self._floors_us: deque[float] = deque(maxlen=round(WINDOW_S))
        self._rerouted_us = 0.0
        #: Each is the time, those three sums, and the counts.
        self._marks: deque[array[float]] = deque()

    def _base_us(self, path: PathStatus, *, is_contested: bool) -> float:
        """A longer route lifts the floor as a queue does. But a queue never stands still."""
        floors_us = self._floors_us
        if floors_us:
            self._rerouted_us = min(self._rerouted_us, floors_us[-1])
        base_us = max(path.lowest_rtt_us, self._rerouted_us)
        if len(floors_us) == floors_us.maxlen and not is_contested:
            lift_us = min(floors_us) - base_us
            is_still = max(floors_us) - min(floors_us) < _STILL_PART * lift_us
            if is_still and path.base_rtt_us > base_us + lift_us / 2:
                base_us = self._rerouted_us = min(floors_us)
        return base_us

    def restart(self) -> None:
        self._marks.clear()

    def look(self, path: PathStatus, bottleneck: BottleneckStatus | None, now_s: float) -> Evidence:
        step_s, self._looked_s = now_s - self._looked_s, now_s
        if bottleneck:
            self._full_s += step_s * bottleneck.is_full
            self._rivals_s += step_s * bottleneck.has_rivals
        else:
            self._full_s += step_s
        self._scatter_sum += step_s * path.jitter_us
        totals = array("d", (now_s, self._full_s, self._rivals_s, self._scatter_sum, *path.counts))
        marks = self._marks
        if not marks or now_s - marks[-1][0] >= _MARK_EVERY_S:
            if marks and (step := _counts_between(marks[-1], totals)).slices:
                self._floors_us.append(1e6 * step.floor_sum_s / step.slices)
            marks.append(totals)
        while len(marks) > 1 and self._is_enough(marks[1], totals):
            marks.popleft()
        start = next((mark for mark in reversed(marks) if now_s - mark[0] >= WINDOW_S), marks[0])
        span_s, full_s, rivals_s, scatter_sum, *increases = map(sub, totals, start)
        recent, longer = Counts(*increases), _counts_between(marks[0], totals)
        seconds, slices = span_s or inf, recent.slices or inf
        base_us = self._base_us(path, is_contested=rivals_s > 0 or recent.lost_packets > 0)
        lost = max(longer.lost_packets, 0)
        loss_ratio = lost / max(longer.packets, lost, 1)
        # Only so many of the suspects turn out to be lost.
        calm_lost = longer.calm_suspected_packets * min(lost / max(longer.suspected_packets, 1), 1)
        rtt_us = 1e6 * recent.rtt_sum_s / slices or path.rtt_us
        calm_losses = min(longer.calm_losses, calm_lost)
        # A lone packet is often repaired by a probe, and is no suspect. With no queue, all count.
        if longer.calm_packets >= _ALL_PART * longer.packets:
            calm_lost = calm_losses = lost
        fall_us = 1e6 * (recent.fall_root_sum / (recent.prompt_slices or inf)) ** 2
        evidence = Evidence(
            span_s=span_s,
            slices=recent.slices,
            delivery_rate_bps=8 * recent.delivered_bytes / seconds,
            rtt_us=rtt_us,
            lowest_rtt_us=base_us,
            base_rtt_us=base_us,
            queue_us=max(1e6 * recent.floor_sum_s / slices - base_us, 0),
            jitter_us=min(fall_us, _MOST_JITTER_OF_EXCESS * max(rtt_us - base_us, 0)),
            scatter_us=scatter_sum / seconds,
            standing_queue_us=max(min(self._floors_us, default=0) - base_us, 0),
            loss_ratio=loss_ratio,
            calm_packets=longer.calm_packets,
            calm_losses=calm_losses,
            link_loss_ratio=min(calm_lost / max(longer.calm_packets, 1), loss_ratio),
            background_loss_ratio=bottleneck.background_loss_ratio if bottleneck else loss_ratio,
            prompt_share=recent.prompt_slices / slices,
            reordered_share=recent.reordered_slices / slices,
            backlogged_share=recent.backlogged_s / seconds,
            blocked_share=recent.blocked_s / seconds,
            capped_share=recent.capped_s / seconds,
            full_share=full_s / seconds,
            rivals_share=rivals_s / seconds,
        )
        return evidence.with_queue_before_window()

    @staticmethod
    def _is_enough(start: "array[float]", totals: "array[float]") -> bool:
        span_s = totals[0] - start[0]
        return span_s >= _LONGEST_WINDOW_S or (
            span_s >= WINDOW_S and _counts_between(start, totals).calm_packets >= _LOSS_PACKETS
        )


def _counts_between(start: "array[float]", end: "array[float]") -> Counts:
    return Counts(*map(sub, end[4:], start[4:]))
