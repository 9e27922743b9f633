"""A diagnosis in words: what is wrong, on what evidence, and what the proxy does about it."""

from dataclasses import dataclass
from typing import assert_never

from warpproxy.diagnosis.paths import NOTABLE_LOSS_RATIO, QUEUED, Diagnosis
from warpproxy.diagnosis.ranking import RankedPath
from warpproxy.diagnosis.units import duration, percent, rate

_SILENT_ON_OVERFLOW = (Diagnosis.HEALTHY, Diagnosis.FULL, Diagnosis.JITTER, Diagnosis.LOSS)
_NOTABLE_OVERFLOW_RATIO = 0.01


@dataclass(frozen=True, slots=True)
class Sender:
    """The algorithm that sends on the proxy's sockets."""

    algorithm: str
    observe_only: bool = False


def finding(entry: RankedPath) -> str:
    words, overflow_ratio = _cause(entry), entry.recent.overflow_ratio
    if entry.diagnosis in _SILENT_ON_OVERFLOW and overflow_ratio >= _NOTABLE_OVERFLOW_RATIO:
        return f"{words} A full buffer drops {percent(overflow_ratio)} of the packets."
    return words


def _cause(entry: RankedPath) -> str:
    recent = entry.recent
    base, queue = duration(recent.base_rtt_us), duration(recent.queue_us)
    jitter, delivery = duration(recent.jitter_us), rate(recent.delivery_rate_bps)
    # Where no queue stands, what overflows is our own burst, and not the link's loss.
    loss_ratio = recent.loss_ratio if entry.diagnosis in QUEUED else recent.link_loss_ratio
    loss = f", with {percent(loss_ratio)} loss" if loss_ratio >= NOTABLE_LOSS_RATIO else ""
    confidence = f"(confidence {entry.confidence:.0%})"
    match entry.diagnosis:
        case Diagnosis.IDLE:
            return (
                f"Idle: nothing was sent for {duration(entry.status.idle_s * 1e6)}. "
                f"Its base RTT was {base}."
            )
        case Diagnosis.UNKNOWN if entry.is_in_doubt:
            return (
                f"Not clear yet: it carries {delivery} and loses {percent(recent.loss_ratio)}, "
                "which may be the link's own loss, or the overflow of a short buffer."
            )
        case Diagnosis.UNKNOWN:
            return f"Not enough traffic to tell: it carries {delivery}, on a base RTT of {base}."
        case Diagnosis.UNREACHABLE:
            return "Unreachable: data waits, and nothing comes back from the peer."
        case Diagnosis.HEALTHY:
            return f"Healthy: it carries {delivery} on a base RTT of {base}, and shows no fault."
        case Diagnosis.FULL:
            return f"Full but healthy: it carries {delivery} with the RTT near its base of {base}."
        case Diagnosis.CAPPED:
            return f"Capped: a configured limit holds it at {delivery}, not the network."
        case Diagnosis.LOSS:
            return (
                f"Loss without a queue: {percent(recent.link_loss_ratio)} of packets are lost "
                f"while the RTT stays near its base of {base}."
            )
        case Diagnosis.JITTER:
            how = "packets overtake each other, and " if recent.reordered_share > 0.2 else ""
            return (
                f"Jitter, not congestion: {how}the RTT varies by {jitter} above a floor of "
                f"{duration(recent.base_rtt_us + recent.queue_us)}{loss} {confidence}."
            )
        case Diagnosis.CONGESTION:
            return (
                f"Congestion: a queue of {queue} has lifted the RTT's floor above its base "
                f"of {base}{loss} {confidence}."
            )
        case Diagnosis.BOTH:
            return (
                f"Congestion and jitter: a queue of {queue} has lifted the RTT's floor above its "
                f"base of {base}, and the RTT varies by {jitter} on top{loss} {confidence}."
            )
        case Diagnosis.SLOW_RECEIVER:
            return (
                f"Slow receiver: the peer's receive window holds the rate at {delivery}, "
                "not the network."
            )
        case _:
            assert_never(entry.diagnosis)


def action(entry: RankedPath, sender: Sender) -> str:
    diagnosis, recent = entry.diagnosis, entry.recent
    match diagnosis:
        case Diagnosis.IDLE | Diagnosis.HEALTHY:
            return "There is nothing to do."
        case Diagnosis.UNKNOWN:
            return "Ask again once it has sent more."
        case Diagnosis.UNREACHABLE:
            return "warpproxy keeps the data and tries again: check the link and the peer."
        case Diagnosis.CAPPED:
            return "warpproxy keeps to the limit; raise it to go faster."
        case Diagnosis.SLOW_RECEIVER:
            return "warpproxy cannot speed this up: check the peer's application and its buffers."
    if sender.observe_only:
        words = f"warpproxy only observes while {sender.algorithm} sends"
        is_measured = recent.backlogged_share > 0.5
        pace = f"; it would pace at about {rate(entry.status.capacity_bps)}" if is_measured else ""
        return f"{words}{pace}."
    if sender.algorithm != "warp":
        return f"The kernel's {sender.algorithm} sets the rate and does not act on this verdict."
    # What a light sender could have had is not known.
    if recent.backlogged_share < 0.5:
        return "The application sets the rate."
    if diagnosis is Diagnosis.FULL:
        return "warpproxy keeps the link full with a short queue."
    if diagnosis not in QUEUED:
        return f"warpproxy rides it out, and delivers {rate(recent.delivery_rate_bps)}."
    if recent.rivals_share > 0.3:
        share = rate(recent.delivery_rate_bps)
        return f"The queue is other traffic's, so warpproxy competes for a fair share: {share}."
    return "warpproxy backs off to drain the queue."
