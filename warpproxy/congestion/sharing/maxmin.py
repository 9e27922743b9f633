"""Hierarchical weighted max-min fairness: among groups, then their hosts, then the hosts' flows.

Each bottleneck is divided that way, and so is the uplink, which lies before them all. What a cap
or the uplink takes from one claim goes back to the others at its bottleneck.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf

import cython

#: Guarantees leave this much to the rest, whose connections would otherwise time out.
LEFT_BY_GUARANTEES = 0.02
#: Each pass hands on what the one before it freed. Any number of them keeps within every limit.
_MOST_PASSES = 6
_ROUNDING = 1e-9


@cython.cclass
@dataclass(eq=False)
class Terms:
    """A group's. Rates are bytes a second."""

    cap: float = inf
    guarantee: float = 0
    weight: float = 1


@cython.cclass
@dataclass(eq=False)
class Claim:
    """Flows of one group and host, at one bottleneck."""

    terms: Terms
    host: int
    bottleneck_id: int
    flows: float = 1
    demand: float = inf
    #: The answer: what they get together, and whether a cap or the uplink is why it is no more.
    rate: float = 0
    is_held: bool = False
    _ceiling: float = inf


def fill(
    rate: float, weights: Sequence[float], floors: Sequence[float], ceilings: Sequence[float]
) -> list[float]:
    """Each gets its weight times one level, but within its floor and ceiling.

    The level is the highest that `rate` allows. The floors must fit into `rate`.
    """
    if sum(ceilings) <= rate:
        return list(ceilings)
    if len(ceilings) == 1:
        return [rate]
    # Between these levels the total rises in a straight line.
    bends = [(floor / weight, weight) for floor, weight in zip(floors, weights, strict=True)]
    bends += [(most / weight, -weight) for most, weight in zip(ceilings, weights, strict=True)]
    bends.sort()
    level: float = 0
    slope: float = 0
    spare: float = rate - sum(floors)
    for bend, change in bends:
        if slope > _ROUNDING and slope * (bend - level) >= spare:
            level += spare / slope
            break
        spare -= slope * (bend - level)
        level, slope = bend, slope + change
    return [
        min(max(weight * level, floor), most)
        for weight, floor, most in zip(weights, floors, ceilings, strict=True)
    ]


def allocate(claims: Sequence[Claim], rates: Mapping[int, float], uplink_rate: float) -> None:
    """Answer the claims. `rates` has each bottleneck's."""
    claim: Claim
    behind: dict[int, list[Claim]] = {}
    for claim in claims:
        claim._ceiling, claim.is_held = claim.demand, False
        behind.setdefault(claim.bottleneck_id, []).append(claim)
    guarantees = _spread_guarantees(behind, rates)
    whole_guarantees = {claim.terms: claim.terms.guarantee for claim in claims}
    for _ in range(_MOST_PASSES):
        for key, there in behind.items():
            for claim in there:
                claim.rate = claim._ceiling
            _cut_down(there, rates[key], guarantees[key], is_capped=False)
        offers = [claim.rate for claim in claims]
        _cut_down(claims, uplink_rate, whole_guarantees, is_capped=True)
        has_freed = False
        for claim, offer in zip(claims, offers, strict=True):
            if claim.rate < offer * (1 - _ROUNDING):
                claim._ceiling, claim.is_held, has_freed = claim.rate, True, True
        if not has_freed:
            return


def _spread_guarantees(
    behind: Mapping[int, Sequence[Claim]], rates: Mapping[int, float]
) -> dict[int, dict[Terms, float]]:
    """A guarantee is a total, which bottlenecks bear by how much the group could send there."""
    reaches: dict[int, dict[Terms, float]] = {key: {} for key in behind}
    totals: dict[Terms, float] = {}
    for key, claims in behind.items():
        reach = reaches[key]
        for claim in claims:
            if claim.terms.guarantee and claim.demand:
                reach[claim.terms] = min(reach.get(claim.terms, 0) + claim.demand, rates[key])
        for terms, rate in reach.items():
            totals[terms] = totals.get(terms, 0) + rate
    return {
        key: {terms: terms.guarantee * rate / totals[terms] for terms, rate in reach.items()}
        for key, reach in reaches.items()
    }


def _cut_down(
    claims: Sequence[Claim], rate: float, guarantees: Mapping[Terms, float], *, is_capped: bool
) -> None:
    """Lower the claims' rates until they fit into `rate`."""
    claim: Claim
    tree: dict[Terms, dict[int, list[Claim]]] = {}
    for claim in claims:
        tree.setdefault(claim.terms, {}).setdefault(claim.host, []).append(claim)
    wants = [
        [sum([claim.rate for claim in own]) for own in hosts.values()] for hosts in tree.values()
    ]
    ceilings = [
        min(sum(of_hosts), terms.cap if is_capped else inf)
        for terms, of_hosts in zip(tree, wants, strict=True)
    ]
    floors = [
        min(guarantees.get(terms, 0), most) for terms, most in zip(tree, ceilings, strict=True)
    ]
    if (excess := sum(floors) / (rate * (1 - LEFT_BY_GUARANTEES))) > 1:
        floors = [floor / excess for floor in floors]
    group_rates = fill(rate, [terms.weight for terms in tree], floors, ceilings)
    for hosts, of_hosts, group_rate in zip(tree.values(), wants, group_rates, strict=True):
        host_rates = fill(group_rate, [1] * len(hosts), [0] * len(hosts), of_hosts)
        for own, wanted, host_rate in zip(hosts.values(), of_hosts, host_rates, strict=True):
            if host_rate < wanted:
                flows, demands = [claim.flows for claim in own], [claim.rate for claim in own]
                own_rates = fill(host_rate, flows, [0] * len(own), demands)
                for claim, own_rate in zip(own, own_rates, strict=True):
                    claim.rate = own_rate
