"""Groups in the simulator. Its peers are 10.0.0.N, and its LAN hosts 192.168.0.N."""

from ipaddress import ip_network
from statistics import fmean, median

import pytest

from support.simulator import REORDER, start
from warpbench.linkspec import LinkSpec
from warpbench.sim.simulation import Simulation
from warpproxy.congestion import Group, PathLimit, Policy
from warpproxy.congestion.limits import Limits
from warpproxy.congestion.sharing import divider

#: What a link of 50 Mbit/s carries of payload, less the controller's drains.
FULL_MBPS = 44


def group(host, cap=None, guarantee=0, weight=1):
    lan = (ip_network(f"192.168.0.{host}/32"),)
    return Group(str(host), lan, (), (), cap and cap * 1e6, guarantee * 1e6, weight)


def divide(proxy, *groups, **options):
    proxy.engine.set_policy(Policy([*groups, Group("other")], **options))


def connect(simulation, proxy, host, count, peers=1):
    return [simulation.connect(proxy, host=host, peer=2 + index % peers) for index in range(count)]


def totals_mbps(simulation, *parties, after_s=3, for_s=4):
    simulation.advance(after_s)
    rates = iter(simulation.goodputs_mbps([flow for each in parties for flow in each], for_s))
    return [sum(next(rates) for _ in flows) for flows in parties]


@pytest.mark.parametrize("link", [{}, {"loss": 1}, {"rtt": 150}], ids=str)
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_cap_is_a_total_and_the_rest_goes_to_the_others(link, has_rival):
    simulation, proxy = start({"rate": 50, **link})
    divide(proxy, group(1, cap=8))
    capped, free = connect(simulation, proxy, 1, 4, 4), connect(simulation, proxy, 2, has_rival)
    capped_mbps, free_mbps = totals_mbps(simulation, capped, free, after_s=5)
    assert capped_mbps == pytest.approx(8, rel=0.05)
    assert not has_rival or free_mbps > 0.9 * FULL_MBPS - 8


@pytest.mark.parametrize("link", [REORDER, {"jitter": 25}, {"rtt": 0.2}], ids=str)
def test_a_cap_is_reached_on_a_rough_or_a_near_link(link):
    simulation, proxy = start({"rate": 50, **link})
    divide(proxy, group(1, cap=20))
    flows = connect(simulation, proxy, 1, 2, 2)
    assert totals_mbps(simulation, flows)[0] == pytest.approx(20, rel=0.05)


def test_a_cap_is_a_total_across_bottlenecks_and_a_narrow_one_leaves_its_part_to_the_rest():
    simulation = Simulation(*(LinkSpec.parse({"rate": rate}) for rate in (3, 50, 50)))
    proxy = simulation.add_proxy()
    divide(proxy, group(1, cap=24))
    flows = [[simulation.connect(proxy, host=1, link=link, peer=2 + link)] for link in range(3)]
    narrow_mbps, *wide_mbps = totals_mbps(simulation, *flows, after_s=8)
    assert narrow_mbps + sum(wide_mbps) == pytest.approx(24, rel=0.05)
    assert narrow_mbps > 2
    assert wide_mbps[0] == pytest.approx(wide_mbps[1], rel=0.1)


@pytest.mark.parametrize("packets", [30, 150])
def test_a_cap_holds_for_short_connections(packets):
    simulation, proxy = start({"rate": 50})
    divide(proxy, group(1, cap=4))
    flows, live = [], []
    for _ in range(1000):
        live = [flow for flow in live if flow.received < packets]
        if len(live) < 3:
            live.append(simulation.connect(proxy, host=1, packets=packets, closes_when_done=True))
            flows.append(live[-1])
        simulation.advance(0.01)
    mbps = sum(flow.received for flow in flows) * simulation.segment_bytes * 8 / 10e6
    assert mbps == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("link", [{}, REORDER], ids=str)
@pytest.mark.parametrize("peers", [1, 4])
def test_weights_hold_whatever_the_number_of_flows(link, peers):
    def shares_mbps(seed):
        simulation, proxy = start({"rate": 50, **link}, seed)
        divide(proxy, group(1, weight=3))
        heavy, light = connect(simulation, proxy, 1, 1), connect(simulation, proxy, 2, 8, peers)
        return totals_mbps(simulation, heavy, light, after_s=7)

    # Where packets overtake, a fast new connection spends part of its share on needless repairs.
    # In one run of six that lasts beyond these seconds.
    runs = [shares_mbps(seed) for seed in range(1, 6 if link else 2)]
    assert median(heavy / light for heavy, light in runs) == pytest.approx(3, rel=0.1)
    assert median(map(sum, runs)) > 0.9 * FULL_MBPS


def test_a_guarantee_holds_and_is_lent_while_unused():
    simulation, proxy = start({"rate": 50})
    divide(proxy, group(1, guarantee=35), group(2, weight=10))
    crowd = connect(simulation, proxy, 2, 8)
    assert totals_mbps(simulation, crowd)[0] > FULL_MBPS
    assured_mbps, crowd_mbps = totals_mbps(simulation, connect(simulation, proxy, 1, 1), crowd)
    assert assured_mbps == pytest.approx(35, rel=0.03)
    assert crowd_mbps > FULL_MBPS - 35


@pytest.mark.parametrize(("every_s", "packets"), [(0.02, 9), (0.013, 6), (0.1, 45), (0.02, 36)])
def test_what_a_sender_of_bursts_leaves_goes_to_the_others(every_s, packets):
    simulation, proxy = start({"rate": 50})
    divide(proxy, group(1, guarantee=35))
    bursty, bulk = simulation.connect(proxy, host=1, packets=0), connect(simulation, proxy, 2, 4)
    both_mbps = []
    for _ in range(round(7 / every_s)):
        bursty.offer(packets)
        both_mbps.append(sum(simulation.goodputs_mbps([bursty, *bulk], every_s)))
    assert bursty.received > 0.97 * bursty.offered
    assert fmean(both_mbps[len(both_mbps) // 2 :]) > FULL_MBPS


def test_guarantees_that_the_link_cannot_hold_shrink_alike_and_starve_nobody():
    simulation, proxy = start({"rate": 20})
    divide(proxy, group(1, guarantee=40), group(2, guarantee=20))
    parties = [connect(simulation, proxy, host, 1) for host in (1, 2, 3)]
    first_mbps, second_mbps, rest_mbps = totals_mbps(simulation, *parties)
    assert first_mbps / second_mbps == pytest.approx(2, rel=0.1)
    assert 0.1 < rest_mbps < 0.5


@pytest.mark.parametrize(("is_fair_by_host", "ratio"), [(True, 1), (False, 8)])
def test_fairness_by_host_or_by_flow(is_fair_by_host, ratio):
    simulation, proxy = start({"rate": 20})
    divide(proxy, is_fair_by_host=is_fair_by_host)
    one, eight = connect(simulation, proxy, 1, 1), connect(simulation, proxy, 2, 8)
    one_mbps, eight_mbps = totals_mbps(simulation, one, eight)
    assert eight_mbps / one_mbps == pytest.approx(ratio, rel=0.1)


def test_a_known_uplink_is_divided_and_no_queue_forms():
    simulation, proxy = start({"rate": 50})
    divide(proxy, group(1, weight=2), uplink_bps=30e6)
    parties = connect(simulation, proxy, 1, 1), connect(simulation, proxy, 2, 4, 4)
    assert totals_mbps(simulation, *parties) == pytest.approx([20, 10], rel=0.05)
    assert all(path.queue_us < 2000 for path in simulation.paths(proxy))
    assert {path.limited_by for path in simulation.paths(proxy)} == {"operator"}


@pytest.mark.parametrize("uplink_mbps", [22, 30, 100])
def test_an_uplink_rate_that_is_too_high_does_not_flood_the_link(uplink_mbps):
    simulation, proxy = start({"rate": 20})
    divide(proxy, group(1, weight=2), uplink_bps=uplink_mbps * 1e6)
    parties = connect(simulation, proxy, 1, 1), connect(simulation, proxy, 2, 4)
    assert totals_mbps(simulation, *parties) == pytest.approx([12.4, 6.2], rel=0.1)
    assert simulation.paths(proxy)[0].rtt_us < 60_000


def test_max_rate_still_binds_and_the_others_get_what_it_leaves():
    simulation, proxy = start({"rate": 50})
    proxy.engine.set_limits(Limits([PathLimit(ip_network("10.0.0.9/32"), 5e6)]))
    divide(proxy, group(1, weight=10))
    limited = [simulation.connect(proxy, host=1, peer=9) for _ in range(2)]
    limited_mbps, free_mbps = totals_mbps(simulation, limited, connect(simulation, proxy, 2, 1))
    assert limited_mbps == pytest.approx(5, rel=0.1)
    assert free_mbps > FULL_MBPS - 5


def test_groups_come_change_and_go_under_live_flows():
    simulation, proxy = start({"rate": 50})
    parties = connect(simulation, proxy, 1, 1), connect(simulation, proxy, 2, 1)
    simulation.advance(3)
    for _ in range(2):
        divide(proxy, group(1, cap=5))
        assert totals_mbps(simulation, *parties, after_s=1)[0] == pytest.approx(5, rel=0.05)
        divide(proxy, group(2, cap=10))
        assert totals_mbps(simulation, *parties, after_s=1)[1] == pytest.approx(10, rel=0.05)
        capped, rest = proxy.engine.groups(simulation.clock_us)
        assert (capped.name, capped.flows, rest.flows) == ("2", 1, 1)
        assert capped.delivery_rate_bps == pytest.approx(10e6, rel=0.1)
        proxy.engine.set_policy(None)
        assert min(totals_mbps(simulation, *parties, after_s=1)) > 0.45 * FULL_MBPS


def test_a_cap_holds_while_the_control_thread_is_frozen():
    simulation, proxy = start({})
    divide(proxy, group(1, cap=10))
    flows = connect(simulation, proxy, 1, 2)
    simulation.advance(2)
    proxy.frozen = True
    assert 5 < totals_mbps(simulation, flows, after_s=1)[0] < 10.5


def test_a_flow_that_was_forgotten_finds_its_group_again():
    simulation, proxy = start({})
    divide(proxy, group(1, cap=10))
    flows = connect(simulation, proxy, 1, 1) + connect(simulation, proxy, 1, 1)
    simulation.advance(2)
    proxy.engine.expire(simulation.clock_us + 100_000_000)
    assert proxy.engine.groups(simulation.clock_us)[0].flows == 0
    assert totals_mbps(simulation, flows)[0] == pytest.approx(10, rel=0.05)


def test_caps_hold_when_the_portions_run_out(monkeypatch):
    monkeypatch.setattr(divider, "MOST_PORTIONS", 2)
    simulation, proxy = start({})
    proxy.engine.set_policy(Policy([Group("all", cap_bps=10e6)], is_fair_by_host=True))
    flows = [simulation.connect(proxy, host=host) for host in range(6)]
    assert totals_mbps(simulation, flows)[0] == pytest.approx(10, rel=0.05)
