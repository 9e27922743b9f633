"""Applications that send in bursts, and data in both directions, in the simulator."""

from statistics import median

import pytest

from support.simulator import MEGABYTE, drop_pct, play, start, transfer_s
from warpbench.linkspec import LinkSpec
from warpbench.sim.simulation import SEGMENT_BYTES, Simulation

SEEDS = (1, 2, 3)


def exchange(link, algorithm, seed, duration_s=12):
    """As in an all-reduce: each side has two chunks under way, and waits for the other's.

    Gives the goodput in Mbit/s, and the percentage dropped after the start.
    """
    simulation = Simulation(LinkSpec.parse(link), seed=seed, loses_both_ways=True)
    flows = [
        simulation.connect(
            simulation.add_proxy() if algorithm == "warp" else algorithm,
            packets=0,
            backwards=backwards,
        )
        for backwards in (False, True)
    ]
    while simulation.now_s < duration_s:
        exchanged = min(flow.received for flow in flows) // MEGABYTE
        for flow in flows:
            chunks = flow.offered // MEGABYTE
            # Every fourth chunk begins a step, which waits for the whole of the last.
            if chunks < exchanged + 2 and (chunks % 4 or exchanged == chunks):
                flow.offer(MEGABYTE)
        simulation.advance(0.002)
    goodput_mbps = flows[0].received * SEGMENT_BYTES * 8 / duration_s / 1e6
    return goodput_mbps, drop_pct(simulation.queue_log().series(), 4, duration_s)


@pytest.mark.parametrize(
    "link",
    [
        {"rtt": 20},
        {"rtt": 100},
        {"rate": 50, "rtt": 30},
        {"jitter": 8},
        {"rtt": 20, "jitter": 5, "reorder": 1, "loss": 0.5},
    ],
    ids=str,
)
def test_an_exchange_neither_collapses_nor_floods(link):
    goodputs_mbps, drops_pct = zip(*(exchange(link, "warp", seed) for seed in SEEDS), strict=True)
    assert min(goodputs_mbps) > max(35, 0.75 * exchange(link, "bbr", 1)[0])
    assert median(drops_pct) < 2


@pytest.mark.parametrize("other", ["cubic", "bbr"])
def test_a_queue_on_the_way_back_does_not_starve_us(other):
    simulation, proxy = start({})
    flow = simulation.connect(proxy)
    simulation.connect(other, backwards=True)
    simulation.advance(5)
    assert simulation.goodputs_mbps([flow], 15)[0] > 70
    assert simulation.queue_log().drop_pct < 2


@pytest.mark.parametrize("seed", range(1, 7))
def test_bursts_shorter_than_a_probe_still_find_the_capacity(seed):
    """Start-up often ends early on this link. 500 KB take 42 ms, the way 10, and a repair 40."""
    simulation, proxy = start({"rtt": 20, "jitter": 5, "reorder": 1, "loss": 0.5}, seed)
    flow, durations_s = simulation.connect(proxy, packets=0), []
    simulation.advance(0.1)
    for _ in range(40):
        flow.offer(MEGABYTE // 2)
        durations_s.append(transfer_s(simulation, flow))
        simulation.advance(0.02)
    assert median(durations_s[20:]) < 0.11


@pytest.mark.parametrize(
    ("link", "pause_ms", "best_ms"),
    [({"rate": 50, "rtt": 20}, 100, 186), ({"rtt": 30, "buf": 8}, 300, 113)],
    ids=str,
)
def test_bursts_go_at_the_links_rate_and_are_no_jitter(link, pause_ms, best_ms):
    """The best is the time that the link takes for a megabyte, and one round trip."""
    for seed in SEEDS:
        run = play(link, seed=seed, up=1_000_000, pause_ms=pause_ms)
        assert run.figures.message_mean_ms < 1.06 * best_ms
        assert run.figures.drop_pct < 1
        assert run.statuses[-1][1].jitter_us < 3000


def test_short_messages_to_many_peers_take_one_round_trip_through_loss():
    link = {"loss": 1, "ack_loss": 1, "jitter": 2}
    assert play(link, peers=8, up=20_000, pause_ms=30).figures.message_p50_ms < 55


def test_a_lone_packet_is_repaired_in_about_two_round_trips():
    link = {"loss": 3, "jitter": 2}
    figures = play(link, peers=4, up=300, pause_ms=30, duration_s=30).figures
    assert 80 < figures.message_p99_ms < 110


def test_an_exchange_within_a_site_loses_no_more_than_reno():
    link = {"rate": 250, "rtt": 0.5, "buf": 10}
    goodput_mbps, dropped_pct = exchange(link, "warp", 1, duration_s=6)
    assert goodput_mbps > 180
    assert dropped_pct < 0.1


def test_bursts_that_pause_in_start_up_are_no_slower_than_bbrs():
    def mean_ms(algorithm, seed):
        link, workload = {"jitter": 4, "loss": 0.1}, {"up": 1_000_000, "pause_ms": 300}
        return play(link, algorithm, seed=seed, duration_s=12, **workload).figures.message_mean_ms

    assert median(mean_ms("warp", seed) / mean_ms("bbr", seed) for seed in SEEDS) < 1.03
