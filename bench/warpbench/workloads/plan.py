"""Who sends to whom, over which lane and when. The kernel and the simulator play one plan."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from warpbench.linkspec import LinkSpec
from warpbench.scenario import Scenario

# Each flow has a port of its own, which tells the link its lane and the receiver whose it is.
# A proxy listens on the port that it forwards to.
SIDE_PORT, RIVAL_PORT, AGAINST_PORT, FIRST_PORT = 5101, 5102, 5103, 5201
DIRECT_PORTS = f":{RIVAL_PORT}-{AGAINST_PORT}"
#: Where the server has a proxy too, it listens this far above each flow's port.
BEHIND_PROXY = 10_000
REQUEST_BYTES = 100
REQUEST_PAUSE_S = 0.01
TRANSFER_PAUSE_S = 0.5
LIGHT_BURST_BYTES = 25_000
LIGHT_PERIOD_S = 1.0
_SHORTEST_VISIT_S = 0.3
# The sizes of a site's uploads are log-normal.
_MEDIAN_UPLOAD_BYTES = 60_000
_UPLOAD_SIGMA = 1.6
_LARGEST_UPLOAD_BYTES = 8_000_000


class Visit(NamedTuple):
    """One connection, which is cut off at `end_s`."""

    start_s: float = 0
    end_s: float = math.inf


@dataclass(frozen=True)
class Flow:
    """Senders, peers, links and lanes count from 0."""

    sender: int = 0
    peer: int = 0
    link: int = 0
    lane: int = 0
    visits: tuple[Visit, ...] = (Visit(),)

    @property
    def stays(self) -> bool:
        return self.visits == (Visit(),)


class Upload(NamedTuple):
    """One message on a new connection, which takes the route of the plan's `flow`."""

    start_s: float
    flow: int
    size_bytes: int


@dataclass
class Plan:
    """`other_lanes` and `far_links` belong to the first link, and the former start at lane 1."""

    links: list[LinkSpec]
    other_lanes: list[LinkSpec] = field(default_factory=list)
    far_links: dict[int, LinkSpec] = field(default_factory=dict)
    flows: list[Flow] = field(default_factory=list)
    light_flows: list[Flow] = field(default_factory=list)
    uploads: list[Upload] = field(default_factory=list)

    @property
    def by_port(self) -> dict[int, Flow]:
        flows = enumerate([*self.flows, *self.light_flows], FIRST_PORT)
        return {**dict(flows), SIDE_PORT: self.flows[0]}

    @property
    def peers(self) -> int:
        return 1 + max(flow.peer for flow in (*self.flows, *self.light_flows))


def plan_of(scenario: Scenario, seed: int) -> Plan:
    """Every contender with one seed meets the same plan."""
    plan = Plan([link for link in (scenario.link, scenario.second_link) if link])
    if scenario.second_delay_line:
        plan.other_lanes.append(scenario.second_delay_line)
    plan.other_lanes += [
        scenario.link.model_copy(update={"rtt_ms": rtt_ms}) for rtt_ms in scenario.peer_rtts
    ]
    rtts = len(scenario.peer_rtts)
    lanes = [1 + peer % rtts if rtts else 0 for peer in range(scenario.peers)]
    if scenario.far_link:
        plan.other_lanes.append([scenario.link, *plan.other_lanes][lanes[-1]])
        lanes[-1] = len(plan.other_lanes)
        plan.far_links[lanes[-1]] = scenario.far_link

    generator = random.Random(f"visits {seed}")
    for link in range(len(plan.links)):
        # With one peer, both links lead to the same address.
        first_peer = link * scenario.peers if scenario.peers > 1 else 0
        for pair in range(scenario.pairs):
            sender, peer = pair % scenario.senders, pair % scenario.peers
            lane = sender if scenario.second_delay_line else lanes[peer]
            for _ in range(scenario.flows):
                visits: tuple[Visit, ...] = (Visit(),)
                if plan.flows and generator.random() < scenario.churn:
                    visits = tuple(_visits(generator, scenario))
                plan.flows.append(Flow(sender, first_peer + peer, link, lane, visits))
    if scenario.separate:
        plan.links = [_shifted(scenario.link, n / scenario.peers) for n in range(scenario.peers)]
        plan.flows = [replace(flow, link=flow.peer) for flow in plan.flows]
    plan.light_flows = [Flow(peer=plan.peers + number) for number in range(scenario.light_peers)]
    if scenario.offered:
        plan.uploads = list(_uploads(random.Random(f"uploads {seed}"), scenario))
    return plan


def _shifted(link: LinkSpec, phase: float) -> LinkSpec:
    is_recorded = link.trace or link.delays
    return link.model_copy(update={"trace_phase": phase}) if is_recorded else link


def _uploads(generator: random.Random, scenario: Scenario) -> Iterator[Upload]:
    mean_bytes = _MEDIAN_UPLOAD_BYTES * math.exp(_UPLOAD_SIGMA**2 / 2)
    per_s = scenario.offered * 1e6 / 8 / mean_bytes
    start_s = generator.expovariate(per_s)
    while start_s < scenario.duration_s:
        size_bytes = math.ceil(_MEDIAN_UPLOAD_BYTES * generator.lognormvariate(0, _UPLOAD_SIGMA))
        flow = generator.randrange(scenario.flow_count)
        yield Upload(start_s, flow, min(size_bytes, _LARGEST_UPLOAD_BYTES))
        start_s += generator.expovariate(per_s)


def _visits(generator: random.Random, scenario: Scenario) -> Iterator[Visit]:
    def spell_s() -> float:
        return max(generator.expovariate(1 / scenario.churn_s), _SHORTEST_VISIT_S)

    start_s = generator.choice([0, spell_s()])
    while start_s < scenario.duration_s:
        end_s = start_s + spell_s()
        yield Visit(start_s, end_s)
        start_s = end_s + spell_s()


def light_starts_s(plan: Plan) -> list[float]:
    """When each light flow first sends: evenly over the period."""
    count = len(plan.light_flows)
    return [LIGHT_PERIOD_S * (number + 0.5) / count for number in range(count)]
