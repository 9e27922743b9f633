"""Random links and workloads, each with one cause that the diagnosis should state."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.sim._tcp import Connection
from warpbench.sim._warp import Proxy
from warpbench.sim.simulation import Simulation

FAULTS = ("none", "none", "loss", "jitter", "congestion")
WORKLOADS = ("bulk", "crowd", "office", "steps", "bursts", "tokens")
POLL_S = 0.01


@dataclass(frozen=True)
class Case:
    name: str
    link: LinkSpec
    workload: str
    fault: str


def draw_case(name: str) -> Case:
    """A fault is large enough for an operator to want to hear of it."""
    dice = random.Random(name)

    def draw(least: float, most: float) -> float:
        return float(f"{math.exp(dice.uniform(math.log(least), math.log(most))):.3g}")

    fault, rate_mbps, rtt_ms = dice.choice(FAULTS), draw(4, 100), draw(10, 200)
    workload = dice.choice(WORKLOADS)
    least_buffer_ms = 8 * MTU_BYTES / (rate_mbps * 125)
    buffer_ms = max(draw(rtt_ms / 4, rtt_ms * 4), least_buffer_ms)
    options = {"rate": rate_mbps, "rtt": rtt_ms, "buf": buffer_ms}
    if fault == "congestion":
        options["buf"] = max(buffer_ms, rtt_ms, 30)
    elif fault == "loss":
        options["loss"] = draw(0.5, 8)
    elif fault == "jitter":
        jitter_ms = max(draw(rtt_ms / 10, rtt_ms / 4), 3)
        options |= dice.choice(
            [
                {"jitter": jitter_ms, "reorder": 1},
                {"jitter": jitter_ms},
                {"jitter": 2 * jitter_ms, "hold": draw(10, 100)},
                {"stall": 5 * jitter_ms, "every": 5 * jitter_ms * draw(3, 6)},
            ]
        )
    return Case(name, LinkSpec.parse(options), workload, fault)


def play(case: Case, simulation: Simulation, proxy: Proxy) -> Iterator[None]:
    """Starts the traffic, and advances by 10 ms for each item."""
    dice, link = random.Random(case.name), case.link
    packets_per_s = link.rate_mbps * 1e6 / 8 / MTU_BYTES
    # Each sends so many packets at a time, and so often.
    senders: list[tuple[Connection, int, float]] = []

    def add(peer: int, packets: float, period_s: float, payload_bytes: int | None = None) -> None:
        flow = simulation.connect(proxy, packets=1, peer=peer, payload_bytes=payload_bytes)
        senders.append((flow, math.ceil(packets), period_s))

    if case.workload in ("bulk", "office", "crowd"):
        for peer in range(dice.randint(3, 8) if case.workload == "crowd" else 1):
            simulation.connect(proxy, peer=2 + peer)
    if case.workload in ("office", "bursts"):
        for peer in (20, 21, 22):
            add(peer, dice.randint(8, 20), dice.uniform(0.5, 1.5))
    elif case.workload == "steps":
        add(2, packets_per_s * 2 * 0.75, 2)
    elif case.workload == "tokens":
        for _ in range(dice.randint(2, 10)):
            add(2, 1, dice.uniform(0.02, 0.05), payload_bytes=100)
    if case.fault == "congestion":
        for _ in range(dice.randint(2, 6)):
            simulation.connect("cubic", after_s=dice.uniform(1, 4))
    due_s = [dice.uniform(0, period_s) for _, _, period_s in senders]
    upload_due_s = 1.0 if case.workload == "office" else math.inf
    while True:
        for index, (flow, packets, period_s) in enumerate(senders):
            if simulation.now_s >= due_s[index]:
                due_s[index] += period_s
                flow.offer(packets)
        if simulation.now_s >= upload_due_s:
            upload_due_s += dice.uniform(0.5, 3)
            simulation.connect(proxy, packets=dice.randint(20, 200), peer=30, closes_when_done=True)
        simulation.advance(POLL_S)
        yield
