"""A diagnosis in words: what is wrong, on what evidence, and what the proxy does about it."""

from dataclasses import dataclass
from typing import assert_never

from warpproxy.congestion import BottleneckStatus, Limiter, PathStatus
from warpproxy.diagnosis.paths import NOTABLE_LOSS_RATIO, Diagnosis
from warpproxy.diagnosis.units import duration, percent, rate


@dataclass(frozen=True, slots=True)
class Sender:
    """The algorithm that sends on the proxy's sockets."""

    algorithm: str
    observe_only: bool = False


def finding(path: PathStatus, diagnosis: Diagnosis) -> str:
    base, queue = duration(path.base_rtt_us), duration(path.queue_us)
    jitter, delivery = duration(path.jitter_us), rate(path.delivery_rate_bps)
    loss = f", with {percent(path.loss_ratio)} loss" if _is_lossy(path) else ""
    confidence = f"(confidence {path.confidence:.0%})"
    match diagnosis:
        case Diagnosis.IDLE:
            return (
                f"Idle: nothing was sent for {duration(path.idle_s * 1e6)}; "
                f"the last verdict was {path.verdict}, on a base RTT of {base}."
            )
        case Diagnosis.HEALTHY:
            return f"Healthy: the RTT stays near its base of {base}, and no data waits to be sent."
        case Diagnosis.FULL:
            return f"Full but healthy: it carries {delivery} with the RTT near its base of {base}."
        case Diagnosis.CAPPED:
            return f"Capped: a configured limit holds it at {delivery}, not the network."
        case Diagnosis.LOSS:
            return (
                f"Loss without a queue: {percent(path.loss_ratio)} of packets are lost "
                f"while the RTT stays near its base of {base}."
            )
        case Diagnosis.JITTER:
            return (
                f"Jitter, not congestion: the RTT varies by {jitter} while its floor stays "
                f"near the base of {base}{loss} {confidence}."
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
                f"not the network (queue {queue}, jitter {jitter})."
            )
        case _:
            assert_never(diagnosis)


def action(
    path: PathStatus,
    diagnosis: Diagnosis,
    sender: Sender,
    bottleneck: BottleneckStatus | None = None,
) -> str:
    match diagnosis:
        case Diagnosis.IDLE | Diagnosis.HEALTHY:
            return "There is nothing to do."
        case Diagnosis.CAPPED:
            return "warpproxy keeps to the limit; raise it to go faster."
        case Diagnosis.SLOW_RECEIVER:
            return "warpproxy cannot speed this up: check the peer's application and its buffers."
    # The pacing rate swings with every probe and drain, around this.
    pace = f"about {rate(path.capacity_bps)}"
    if bottleneck and len(bottleneck.path_ids) > 1:
        sharers = f"the {len(bottleneck.path_ids)} paths behind bottleneck {bottleneck.id}"
        pace = f"about {rate(bottleneck.capacity_bps)} for {sharers}"
    if sender.observe_only:
        return f"warpproxy only observes while {sender.algorithm} sends; it would pace at {pace}."
    if sender.algorithm != "warp":
        return f"The kernel's {sender.algorithm} sets the rate and does not act on this verdict."
    if diagnosis is Diagnosis.FULL:
        return f"warpproxy paces at {pace} and probes for more."
    if diagnosis in (Diagnosis.CONGESTION, Diagnosis.BOTH):
        if bottleneck and bottleneck.has_rivals:
            return f"The queue is other traffic's, so warpproxy competes for a fair share: {pace}."
        return f"warpproxy backs off to drain the queue, and paces at {pace}."
    holding = f"warpproxy holds its window and paces at {pace}"
    if path.limited_by is Limiter.SENDER:
        return f"{holding}, which is more than the application sends."
    return f"{holding}."


def _is_lossy(path: PathStatus) -> bool:
    return path.loss_ratio >= NOTABLE_LOSS_RATIO
