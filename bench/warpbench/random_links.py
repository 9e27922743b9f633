"""Links that nobody tuned for: 2 to 500 Mbit/s and 1 to 600 ms, with random impairments."""

import math
import random

from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.scenario import Scenario

_LEAST_BUFFER_PACKETS = 8


def random_link(name: str) -> LinkSpec:
    """The same name always gives the same link."""
    generator = random.Random(name)

    def draw(least: float, most: float) -> float:
        """Log-uniform, to three digits, so that a link can be typed in again."""
        return float(f"{math.exp(generator.uniform(math.log(least), math.log(most))):.3g}")

    rate_mbps, rtt_ms = draw(2, 500), draw(1, 600)
    least_buffer_ms = round(_LEAST_BUFFER_PACKETS * MTU_BYTES / (rate_mbps * 125), 2)
    options: dict[str, float] = {
        "rate": rate_mbps,
        "rtt": rtt_ms,
        "buf": max(draw(rtt_ms / 4, rtt_ms * 4), least_buffer_ms),
    }
    match generator.choice(["steady", "reorder", "in-order", "wander", "stalls"]):
        case "reorder":
            options |= {"jitter": draw(rtt_ms / 50, rtt_ms / 4), "reorder": 1}
        case "in-order":
            options |= {"jitter": draw(rtt_ms / 50, rtt_ms / 4)}
        case "wander":
            options |= {"jitter": draw(rtt_ms / 10, rtt_ms * 0.75), "hold": draw(10, 100)}
        case "stalls":
            stall_ms = draw(5, 60)
            options |= {"stall": stall_ms, "every": draw(3 * stall_ms, 20 * stall_ms)}
    if generator.random() < 0.5:
        options["loss"] = draw(0.01, 2)
    return LinkSpec.parse(options)


def random_scenarios(count: int, seed: int = 1) -> dict[str, Scenario]:
    """Each must reach 0.9 of the better baseline. A smaller count gives the first of a larger."""
    names = (f"random-{seed}-{number}" for number in range(1, count + 1))
    return {name: Scenario(link=random_link(name), of_bbr=0.9, of_cubic=0.9) for name in names}
