"""The division of rate among groups, hosts and flows: known answers, and seeded random trees."""

import random
from collections import defaultdict
from math import inf

import pytest

from warpproxy.congestion.sharing.maxmin import LEFT_BY_GUARANTEES, Claim, Terms, allocate

SLACK = 1 + 1e-6


def totals(claims, key):
    sums = defaultdict(float)
    for claim in claims:
        sums[key(claim)] += claim.rate
    return sums


def random_site(seed, most_bottlenecks):
    draw = random.Random(seed)
    groups = []
    for _ in range(draw.randint(1, 5)):
        cap = draw.choice([inf, draw.uniform(1, 80)])
        guarantee = draw.choice([0, min(cap, draw.uniform(1, 40))])
        groups.append(Terms(cap, guarantee, draw.choice([0.01, 1, 1, 3, 100])))
    rates = {key: draw.uniform(1, 100) for key in range(draw.randint(1, most_bottlenecks))}
    claims = [
        Claim(
            draw.choice(groups),
            draw.randrange(3),
            draw.randrange(len(rates)),
            draw.randint(1, 8),
            draw.choice([inf, inf, draw.uniform(0.1, 20)]),
        )
        for _ in range(draw.randint(1, 16))
    ]
    uplink_rate = draw.choice([inf, draw.uniform(1, 150)])
    allocate(claims, rates, uplink_rate)
    return claims, rates, uplink_rate


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([Terms(weight=3), Terms()], [75, 25]),
        ([Terms(cap=10), Terms(), Terms(weight=2)], [10, 30, 60]),
        ([Terms(guarantee=70), Terms(), Terms(weight=2)], [70, 10, 20]),
        ([Terms(guarantee=20), Terms()], [50, 50]),
        ([Terms(guarantee=150), Terms(guarantee=50), Terms()], [73.5, 24.5, 2]),
        ([Terms(cap=10), Terms(cap=20)], [10, 20]),
    ],
)
def test_known_answers(groups, expected):
    claims = [Claim(terms, 0, 0) for terms in groups]
    allocate(claims, {0: 100}, inf)
    assert [claim.rate for claim in claims] == pytest.approx(expected)


def test_a_guarantee_is_given_once_and_not_at_each_bottleneck():
    assured, rest = Terms(guarantee=160), Terms()
    claims = [Claim(terms, 0, key) for terms in (assured, rest) for key in (0, 1)]
    allocate(claims, {0: 100, 1: 100}, inf)
    assert [claim.rate for claim in claims] == pytest.approx([80, 80, 20, 20])


def test_no_limit_is_passed_nobody_starves_and_no_rate_is_left_that_someone_could_use():
    for seed in range(1500):
        claims, rates, uplink_rate = random_site(seed, 4)
        of_group = totals(claims, lambda claim: claim.terms)
        at_bottleneck = totals(claims, lambda claim: claim.bottleneck_id)
        for claim in claims:
            uses = (
                claim.rate / claim.demand,
                of_group[claim.terms] / claim.terms.cap,
                at_bottleneck[claim.bottleneck_id] / rates[claim.bottleneck_id],
                sum(of_group.values()) / uplink_rate,
            )
            assert claim.rate > 0, seed
            assert 0.98 < max(uses) < SLACK, seed


def test_at_one_bottleneck_nobody_gets_more_than_one_who_wants_more_without_a_guarantee():
    for seed in range(1500):
        claims, rates, uplink_rate = random_site(seed, 1)
        of_group = totals(claims, lambda claim: claim.terms)
        of_host = totals(claims, lambda claim: (claim.terms, claim.host))
        guaranteed = sum(terms.guarantee for terms in of_group)
        guarantees_fit = guaranteed < min(rates[0], uplink_rate) * (1 - LEFT_BY_GUARANTEES)
        for poor in (claim for claim in claims if claim.rate * SLACK < claim.demand):
            terms = poor.terms
            assert not guarantees_fit or of_group[terms] * SLACK > terms.guarantee, seed
            for rich in claims:
                if rich.terms is not terms:
                    due = of_group[terms] / terms.weight * rich.terms.weight
                    is_capped = of_group[terms] * SLACK > terms.cap
                    most = inf if is_capped else max(due, rich.terms.guarantee)
                    assert of_group[rich.terms] < most * SLACK, seed
                elif rich.host != poor.host:
                    assert of_host[terms, rich.host] < of_host[terms, poor.host] * SLACK, seed
                else:
                    assert rich.rate / rich.flows < poor.rate / poor.flows * SLACK, seed
