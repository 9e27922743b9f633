"""From a peer's figures to words: what the link does, and whether one box or two would help."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from enum import StrEnum

from warpproxy.diagnosis.paths import NOTABLE_LOSS_RATIO
from warpproxy.diagnosis.units import duration, percent, rate
from warpproxy.packets.service import Report
from warpproxy.watch.counts import LEAST_EVENTS, Direction, Figures

#: It takes this many segments to call a link healthy, and a tenth of them to find a fault.
_LEAST_SEGMENTS = 500
_LEAST_QUEUE_US, _QUEUE_OF_BASE = 5000, 0.25
_SPREADS_OF_JITTER = 3


class State(StrEnum):
    LOSS = "loss"
    REORDERING = "reordering"
    BOTH = "loss and reordering"
    CONGESTION = "congestion"
    HEALTHY = "healthy"
    UNKNOWN = "unknown"


_FAULTS = (State.LOSS, State.REORDERING, State.BOTH)
_ONE_BOX = "One box, here, would help: it keeps sending through"
_IN_ORDER = "One box, here, would put the packets back in order."
_SECOND_BOX = "needs a second box, at the sender."
_ACTIONS = {
    (Direction.UPLOAD, State.LOSS): f"{_ONE_BOX} loss.",
    (Direction.UPLOAD, State.REORDERING): f"{_ONE_BOX} reordering.",
    (Direction.UPLOAD, State.BOTH): f"{_ONE_BOX} loss and reordering.",
    (Direction.DOWNLOAD, State.LOSS): f"A box here cannot help: loss on a download {_SECOND_BOX}",
    (Direction.DOWNLOAD, State.REORDERING): _IN_ORDER,
    (Direction.DOWNLOAD, State.BOTH): f"{_IN_ORDER} The loss {_SECOND_BOX}",
}
_NO_GAIN = {
    State.CONGESTION: "The link is full, so no box would make this faster. One may cut its queue.",
    State.HEALTHY: "There is nothing for a box to mend.",
    State.UNKNOWN: "There is not enough traffic to tell.",
}


def state_of(figures: Figures) -> State:
    if figures.segments < _LEAST_SEGMENTS / 10:
        return State.UNKNOWN
    if _has_queue(figures):
        return State.CONGESTION
    if figures.is_reordered:
        return State.BOTH if _is_lossy(figures) else State.REORDERING
    if _is_lossy(figures):
        return State.CONGESTION if _overflows(figures) else State.LOSS
    return State.HEALTHY if figures.segments >= _LEAST_SEGMENTS else State.UNKNOWN


def _overflows(figures: Figures) -> bool:
    """Whether a full queue explains the loss. One overshoot does not, on a link that also loses."""
    if figures.overflow_share <= 0.5:
        return False
    base_rtt_us, rtt_us = figures.base_rtt_us or 0, figures.rtt_us or 0
    is_often_queued = rtt_us - base_rtt_us > _notable_queue_us(base_rtt_us)
    return is_often_queued or not _is_lossy(figures, 1 - figures.overflow_share)


def _is_lossy(figures: Figures, share: float = 1) -> bool:
    return (
        share * figures.losses >= LEAST_EVENTS and share * figures.loss_ratio >= NOTABLE_LOSS_RATIO
    )


def _notable_queue_us(base_rtt_us: float) -> float:
    return max(_LEAST_QUEUE_US, _QUEUE_OF_BASE * base_rtt_us)


def _has_queue(figures: Figures) -> bool:
    if not (figures.queue_us and figures.base_rtt_us and figures.rtt_us):
        return False
    # Jitter alone also lifts a second's lowest RTT over the lowest of all, by a few spreads.
    spread_us = figures.rtt_us - figures.base_rtt_us - figures.queue_us
    spread_us *= _SPREADS_OF_JITTER if figures.is_reordered else 1
    return figures.queue_us > max(_notable_queue_us(figures.base_rtt_us), spread_us)


def _finding(figures: Figures, state: State) -> str:
    if state is State.UNKNOWN:
        return f"{figures.segments} segment{'s were' if figures.segments != 1 else ' was'} seen."
    overflow = " as a queue overflows" * (
        state is State.CONGESTION and figures.overflow_share > 0.5
    )
    delay = "The queue could not be timed."
    if figures.queue_us is not None and figures.rtt_us:
        queue = f"a standing queue of {duration(figures.queue_us)}"
        if not _has_queue(figures):
            queue = "no queue beyond the jitter" if figures.is_reordered else "no standing queue"
        delay = f"A round trip takes {duration(figures.rtt_us)}, with {queue}."
    return (
        f"At {rate(figures.rate_bps)}, {percent(figures.loss_ratio)} of packets are lost{overflow} "
        f"and {percent(figures.reordered_ratio)} are overtaken. {delay}"
    )


def reports(rows: Iterable[tuple[str, Direction, Figures]]) -> list[Report]:
    """Those that a box would help come first, and among them the busiest."""
    judged = [(peer, direction, each, state_of(each)) for peer, direction, each in rows]
    judged.sort(key=lambda row: (row[3] not in _FAULTS, row[3] is State.UNKNOWN, -row[2].bytes))
    return [
        Report(
            kind=direction,
            peer=peer,
            diagnosis=state,
            finding=_finding(figures, state),
            action=_ACTIONS.get((direction, state)) or _NO_GAIN[state],
            figures={name: value for name, value in asdict(figures).items() if value is not None},
        )
        for peer, direction, figures, state in judged
    ]


def summary(found: Sequence[Report]) -> str:
    if not found:
        return "No TCP data has been seen. Check the routes, --accelerate and --bypass."
    return " ".join(_sentences(found))


def _sentences(found: Sequence[Report]) -> Iterator[str]:
    def peers(direction: Direction, *states: State) -> set[str]:
        return {each.peer for each in found if each.kind == direction and each.diagnosis in states}

    seen = len({each.peer for each in found})
    judged = len({each.peer for each in found if each.diagnosis != State.UNKNOWN})
    yield f"Peers seen: {seen}, of which {judged} had enough traffic to tell."
    one_box = peers(Direction.UPLOAD, *_FAULTS)
    one_box |= peers(Direction.DOWNLOAD, State.REORDERING, State.BOTH)
    two_boxes = peers(Direction.DOWNLOAD, State.LOSS, State.BOTH)
    if one_box:
        yield f"One box, here, would help with {len(one_box)}."
    if two_boxes:
        yield f"Downloads from {len(two_boxes)} need a second box, at the sender."
    if judged and not (one_box or two_boxes):
        yield "No box would make those faster."
