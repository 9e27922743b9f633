"""Who gets what part of a bottleneck, and who is not behind it, against known inputs."""

import random
from ipaddress import IPv6Address, ip_network
from math import inf

import pytest

from warpproxy.congestion import PathLimit
from warpproxy.congestion.limits import Limits
from warpproxy.congestion.sharing.allocator import Allocator
from warpproxy.congestion.sharing.divergence import Divergence

SPAN_S = 0.01
ROUND_S = 0.04


def flow_rate(rate, claimants, other_rate):
    allocator = Allocator(hungry_flows=claimants, claimants=claimants)
    for _ in range(100):
        allocator.count_other(other_rate * SPAN_S)
        allocator.update(SPAN_S, ROUND_S)
    allocator.divide(rate)
    return allocator.flow_rate


@pytest.mark.parametrize(
    ("claimants", "other_rate", "each"), [(1, 0, 1000), (8, 0, 125), (4, 200, 200), (0, 200, 1000)]
)
def test_claimants_share_evenly_what_the_others_leave(claimants, other_rate, each):
    assert flow_rate(1000, claimants, other_rate) == pytest.approx(each)


def test_light_flows_that_crowd_the_link_do_not_starve_a_claimant():
    assert 10 < flow_rate(1000, 4, other_rate=5000) < 250


def is_queue_apart(excesses_s):
    divergence = Divergence()
    return any(divergence.has_own_queue(each, SPAN_S, 0.005, ROUND_S) for each in excesses_s)


def test_a_queue_is_a_members_own_only_if_it_is_large_and_lasts():
    assert is_queue_apart([0.03] * 100)
    assert not is_queue_apart([0.004] * 100)
    assert not is_queue_apart(([0.03] * 4 + [0] * 4) * 20)


@pytest.mark.parametrize(
    ("own", "common", "is_apart"), [(0.02, 0.02, False), (0.2, 0.01, True), (0, 0.05, True)]
)
def test_losses_are_a_members_own_only_beyond_chance(own, common, is_apart):
    draw, divergence = random.Random(1), Divergence()
    losses = (sum(draw.random() < own for _ in range(20)) for _ in range(2000))
    assert any(divergence.has_own_loss(lost, 20 * common) for lost in losses) == is_apart


LIMITS = Limits(
    [
        PathLimit(ip_network("10.0.0.0/8"), 80e6, 0.01),
        PathLimit(ip_network("10.1.0.0/16"), 8e6),
        PathLimit(ip_network("10.1.2.3/32"), max_loss_ratio=0),
        PathLimit(ip_network("2001:db8::/32"), 800e6),
        PathLimit(ip_network("::/0"), max_loss_ratio=0.05),
    ]
)


@pytest.mark.parametrize(
    ("peer", "bytes_per_s", "loss"),
    [
        ("::ffff:10.2.0.1", 10e6, 0.01),
        ("::ffff:10.1.255.255", 1e6, 0.01),
        ("::ffff:10.1.2.3", 1e6, 0),
        ("::ffff:11.0.0.0", inf, 0.1),
        ("2001:db8::1", 100e6, 0.05),
        ("::10.1.2.3", inf, 0.05),
    ],
)
def test_the_longest_prefix_of_the_peers_family_that_sets_a_limit_applies(peer, bytes_per_s, loss):
    number = int(IPv6Address(peer))
    assert (LIMITS.max_rate(number), LIMITS.max_loss(number, 0.1)) == (bytes_per_s, loss)


def test_a_peer_that_is_not_known_yet_gets_the_lowest_rate():
    assert (LIMITS.lowest_rate, Limits().lowest_rate) == (1e6, inf)
