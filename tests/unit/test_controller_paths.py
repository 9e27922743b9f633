"""Flows that share a path, and paths that share a link, in the simulator."""

from statistics import median

import pytest

from support.simulator import MEGABYTE, REORDER, play, queue_ms, start, transfer_s
from warpbench.linkspec import LinkSpec
from warpbench.sim.simulation import Simulation

SEEDS = (1, 2, 3)


def warmed(link, seed=1):
    """A path that has carried a bulk flow, and has just become idle."""
    simulation, proxy = start(link, seed)
    flow = simulation.connect(proxy, packets=60 * MEGABYTE)
    transfer_s(simulation, flow)
    simulation.advance(0.5)
    return simulation, proxy, flow


def cold_transfer_s(link):
    simulation, proxy = start(link)
    return transfer_s(simulation, simulation.connect(proxy, packets=MEGABYTE))


def test_a_new_flow_starts_warm():
    simulation, proxy, _ = warmed({"rtt": 100})
    warm_s = transfer_s(simulation, simulation.connect(proxy, packets=MEGABYTE))
    assert warm_s < 0.7 * cold_transfer_s({"rtt": 100})


def test_another_peer_starts_cold():
    simulation, proxy, _ = warmed({"rtt": 100})
    other_s = transfer_s(simulation, simulation.connect(proxy, packets=MEGABYTE, peer=3))
    assert other_s == pytest.approx(cold_transfer_s({"rtt": 100}), rel=0.2)


def test_an_idle_flow_resumes_at_its_old_rate():
    simulation, _, flow = warmed({"rtt": 100})
    simulation.advance(20)
    flow.offer(MEGABYTE)
    assert transfer_s(simulation, flow) < 0.5 * cold_transfer_s({"rtt": 100})


@pytest.mark.parametrize("link", [{}, REORDER], ids=str)
def test_a_flow_with_little_to_send_teaches_nothing_about_capacity(link):
    simulation, proxy, flow = warmed(link)
    [before] = simulation.paths(proxy)
    for _ in range(500):
        flow.offer(5)
        simulation.advance(0.02)
    [after] = simulation.paths(proxy)
    assert 0.7 < after.capacity_bps / before.capacity_bps < 1.2
    assert after.limited_by == "sender"


@pytest.mark.parametrize("link", [{}, REORDER], ids=str)
def test_sixteen_flows_are_one_path(link):
    simulation, proxy = start(link)
    flows = [simulation.connect(proxy, after_s=number / 100) for number in range(16)]
    simulation.advance(5)
    goodputs_mbps = simulation.goodputs_mbps(flows, 7)
    assert [path.flows for path in simulation.paths(proxy)] == [16]
    assert sum(goodputs_mbps) > 75
    assert min(goodputs_mbps) > max(goodputs_mbps) / 2
    assert simulation.queue_log().drop_pct < 2


def test_two_bottlenecks_behind_one_address_get_a_model_each():
    simulation = Simulation(LinkSpec(), LinkSpec.parse({"rate": 30}))
    proxy = simulation.add_proxy()
    flows = [simulation.connect(proxy, link=link) for link in (0, 1)]
    simulation.advance(8)
    fast_mbps, slow_mbps = simulation.goodputs_mbps(flows, 4)
    assert [path.flows for path in simulation.paths(proxy) if path.flows] == [1, 1]
    assert fast_mbps > 80
    assert slow_mbps > 24


def test_four_proxies_share_fairly():
    assert median(play({}, seed=s, senders=4, duration_s=20).figures.jain for s in SEEDS) > 0.8


def test_a_proxy_that_meets_jitter_is_not_starved_by_one_that_does_not():
    options = {"senders": 2, "second_delay_line": LinkSpec.parse(REORDER), "duration_s": 20}
    assert 0.2 < median(play({}, seed=seed, **options).figures.share for seed in SEEDS) < 0.8


@pytest.mark.parametrize("rival", ["cubic", "bbr"])
def test_it_neither_starves_a_rival_nor_is_starved(rival):
    shares = [play({}, seed=seed, rival=rival, duration_s=20).figures.share for seed in SEEDS]
    assert 0.25 < median(shares) < 0.75


@pytest.mark.parametrize("buffer_ms", [100, 200])
def test_competing_ends_when_the_rival_leaves(buffer_ms):
    simulation, proxy = start({"buf": buffer_ms})
    flow, rival = simulation.connect(proxy), simulation.connect("cubic")
    simulation.advance(15)
    assert queue_ms(simulation.queue_log().series(), 10, 15) > 15
    rival.stop()
    simulation.advance(12)
    assert simulation.goodputs_mbps([flow], 3)[0] > 85
    assert simulation.paths(proxy)[0].state != "compete"
    assert queue_ms(simulation.queue_log().series(), 27, 30) < 10
