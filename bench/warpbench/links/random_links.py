"""Links and crowds that nobody tuned for, each drawn from its name."""

import math
import random
import re
from typing import Any

from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.scenario import DEFAULT_CHURN_S, Scenario

_LEAST_BUFFER_PACKETS = 8
_FEATURE_CHANCE = 0.15
_PAUSING_CHANCE = 1 / 3


class _Dice(random.Random):
    def draw(self, least: float, most: float) -> float:
        """Log-uniform, to three digits, so that a link can be typed in again."""
        return float(f"{math.exp(self.uniform(math.log(least), math.log(most))):.3g}")

    def chance(self, part: float) -> bool:
        return self.random() < part


def _least_buffer_ms(rate_mbps: float) -> float:
    return round(_LEAST_BUFFER_PACKETS * MTU_BYTES / (rate_mbps * 125), 2)


def plain_link(name: str) -> LinkSpec:
    """A steady capacity, with at most one kind of jitter and with independent losses."""
    dice = _Dice(name)
    draw = dice.draw
    rate_mbps, rtt_ms = draw(2, 500), draw(1, 600)
    options: dict[str, float] = {
        "rate": rate_mbps,
        "rtt": rtt_ms,
        "buf": max(draw(rtt_ms / 4, rtt_ms * 4), _least_buffer_ms(rate_mbps)),
    }
    match dice.choice(["steady", "reorder", "in-order", "wander", "stalls"]):
        case "reorder":
            options |= {"jitter": draw(rtt_ms / 50, rtt_ms / 4), "reorder": 1}
        case "in-order":
            options |= {"jitter": draw(rtt_ms / 50, rtt_ms / 4)}
        case "wander":
            options |= {"jitter": draw(rtt_ms / 10, rtt_ms * 0.75), "hold": draw(10, 100)}
        case "stalls":
            stall_ms = draw(5, 60)
            options |= {"stall": stall_ms, "every": draw(3 * stall_ms, 20 * stall_ms)}
    if dice.chance(0.5):
        options["loss"] = draw(0.01, 2)
    return LinkSpec.parse(options)


def random_link(name: str) -> LinkSpec:
    """A plain link, and some of what radios, satellites and other traffic add to it."""
    link, dice = plain_link(name), _Dice(f"{name} features")
    draw, rate_mbps = dice.draw, link.rate_mbps
    options = link.options()
    if link.loss_pct and dice.chance(1 / 3):
        options["burst"] = draw(2, 20)
    features = (
        {"tail": draw(link.rtt_ms / 200, link.rtt_ms / 20)},
        {"cross": draw(rate_mbps / 5, rate_mbps * 0.9), "cross_ms": draw(50, 2000)},
        {"handover": draw(3000, 15_000), "gap": draw(10, 150)},
        {"codel": 5},
        {"slot": draw(0.5, 10)},
        {"ack_loss": draw(0.1, 10)},
        {"ack_rate": draw(rate_mbps / 50, rate_mbps / 8)},
        {"walk": draw(0.1, 1), "fade": draw(50, 500), "fade_every": draw(2000, 10_000)},
    )
    for feature in features:
        if dice.chance(_FEATURE_CHANCE):
            options |= feature
    return LinkSpec.parse(options)


def _pauses(name: str, link: LinkSpec, flows: int = 1) -> dict[str, Any]:
    """For some names, the keys of senders that pause. A message is 2 ms to 1 s of their share."""
    dice = _Dice(f"{name} pauses")
    if not dice.chance(_PAUSING_CHANCE):
        return {}
    share_bytes_per_ms = link.rate_mbps * 125 / flows
    return {
        "up": math.ceil(dice.draw(2 * share_bytes_per_ms, 1000 * share_bytes_per_ms)),
        "pause_ms": dice.draw(10, 1000),
    }


def random_scenario(name: str) -> Scenario:
    link = random_link(name)
    return Scenario(
        link=link, of_bbr=0.9, of_cubic=0.9, drop_pct=5, drop_of_bbr=1, **_pauses(name, link)
    )


def random_scenarios(count: int, seed: int = 1) -> dict[str, Scenario]:
    """A smaller count gives the first of a larger."""
    names = (f"random-{seed}-{number}" for number in range(1, count + 1))
    return {name: random_scenario(name) for name in names}


def random_crowd(name: str) -> Scenario:
    """Many peers with different RTTs, and up to eight proxies, on one bottleneck."""
    dice = _Dice(name)
    draw = dice.draw
    rate_mbps, rtt_ms = draw(10, 200), draw(10, 100)
    options: dict[str, float] = {"rate": rate_mbps, "rtt": rtt_ms}
    match dice.choice(["drop-tail", "shallow", "policed"]):
        case "drop-tail":
            options["buf"] = max(draw(rtt_ms / 2, rtt_ms * 4), _least_buffer_ms(rate_mbps))
        case "shallow":
            options["buf"] = max(draw(1, 5), _least_buffer_ms(rate_mbps))
        case "policed":
            options["police"] = draw(30, 500)
    if dice.chance(0.5):
        options |= {"jitter": draw(rtt_ms / 50, rtt_ms / 6), "reorder": dice.choice([0, 1])}
    if dice.chance(0.5):
        options["loss"] = draw(0.01, 2)
    peers, churns = round(draw(2, 200)), dice.chance(0.5)
    link = LinkSpec.parse(options)
    pauses = {} if churns else _pauses(name, link, peers)
    return Scenario(
        link=link,
        peers=peers,
        peer_rtts=tuple(draw(rtt_ms / 3, rtt_ms * 3) for _ in range(peers)),
        senders=int(draw(1, 8.99)),
        churn=draw(0.25, 1) if churns else 0,
        churn_s=draw(1, 8) if churns else DEFAULT_CHURN_S,
        drop_pct=5,
        drop_of_cubic=2,
        no_progress_s=None if pauses else 3,
        of_cubic=0.85,
        **pauses,
    )


def random_crowds(count: int, seed: int = 1) -> dict[str, Scenario]:
    names = (f"crowd-{seed}-{number}" for number in range(1, count + 1))
    return {name: random_crowd(name) for name in names}


def is_drawn(name: str) -> bool:
    """Such a name says nothing of its link."""
    return re.fullmatch(r"(random|crowd)--?\d+-\d+", name) is not None
