"""The law of downloads on seeded random links, in the fluid model."""

import random
from dataclasses import replace

import pytest

from support.downlink import Link, Sender, play
from warpproxy.congestion.sharing.maxmin import Terms
from warpproxy.downlink.download import Download
from warpproxy.downlink.law import Downlink

seeds = pytest.mark.parametrize("seed", range(4))


def draw(seed, count):
    """The seeds take turns at the kinds of sender."""
    numbers = random.Random(seed)
    link = Link(mbps=numbers.uniform(15, 200), buffer_s=numbers.uniform(0.15, 0.5))
    rtt_s = numbers.uniform(0.015, 0.04)
    return link, [
        Sender(rtt_s * numbers.uniform(1, 1.5), is_paced=seed % 2, has_stamps=seed % 4 < 2)
        for _ in range(count)
    ]


def total_mbps(senders):
    return sum(each.mbps for each in senders)


@seeds
def test_a_full_link_keeps_a_short_queue_also_after_its_rate_falls(seed):
    link, senders = draw(seed, 3)
    link.step = 3, 0.4
    assert play(link, senders, 9, from_s=5) < 0.04
    assert total_mbps(senders) > 0.96 * 0.4 * link.mbps


@seeds
def test_jitter_is_not_taken_for_a_queue(seed):
    link, senders = draw(seed, 1)
    link.jitter_s = senders[0].rtt_s / 4
    direct = [replace(each) for each in senders]
    play(link, direct, 8, from_s=0, is_steered=False)
    play(link, senders, 8, from_s=0)
    assert total_mbps(senders) > 0.95 * total_mbps(direct)


@pytest.mark.parametrize(("pauses", "is_holding"), [((True, True), False), ((True, False), True)])
def test_the_windows_open_when_all_senders_pause(pauses, is_holding):
    law, downloads = Downlink(0), [Download(Terms(), host, 1448, 0.03) for host in (0, 1)]
    for paused in [(False, False)] * 8 + [pauses]:
        was_holding, now_s = law.is_holding, law.due_s
        for each, has_paused in zip(downloads, paused, strict=True):
            each.observe(now_s, round(1e6 * law.round_s), 0.3, has_paused=has_paused)
        law.steer(now_s, downloads)
    assert (was_holding, law.is_holding) == (True, is_holding)


@seeds
def test_a_rival_leaves_us_a_third_unless_it_would_not_directly(seed):
    link, [ours] = draw(seed, 1)
    direct = replace(ours)
    for sender in (ours, direct):
        rival = replace(sender, is_carried=False, start_s=2, mbps=0)
        play(link, [sender, rival], 15, is_steered=sender is ours)
    assert ours.mbps > min(link.mbps / 3, 0.9 * direct.mbps)


def test_the_queue_is_short_again_after_a_rival():
    link, ours = Link(buffer_s=0.15), Sender()
    assert play(link, [ours, replace(ours, is_carried=False, stop_s=5)], 20, from_s=16) < 0.03


@seeds
def test_hosts_share_evenly_and_what_one_leaves_goes_to_the_others(seed):
    link, senders = draw(seed, 5)
    senders[0].host, senders[1].host, senders[1].most_mbps = 1, 2, link.mbps / 10
    play(link, senders, 9, from_s=6)
    shares = [total_mbps(own) / link.mbps for own in (senders[:1], senders[1:2], senders[2:])]
    assert shares == pytest.approx([0.45, 0.1, 0.45], rel=0.1)


@seeds
def test_groups_are_capped_and_weighed(seed):
    link, (capped, heavy, light) = draw(seed, 3)
    capped.terms, heavy.terms = Terms(cap=link.mbps * 125e3 / 10), Terms(weight=2)
    play(link, [capped, heavy, light], 9, from_s=6)
    shares = [each.mbps / link.mbps for each in (capped, heavy, light)]
    assert shares == pytest.approx([0.1, 0.6, 0.3], rel=0.1)
