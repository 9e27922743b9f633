"""The operator's limits, in the simulator. Its peers are 10.0.0.N."""

from ipaddress import ip_network

import pytest

from support.simulator import REORDER, start
from warpproxy.congestion import PathLimit
from warpproxy.congestion.limits import Limits


def limit(network, mbps=None, loss_pct=None):
    return PathLimit(
        ip_network(network), mbps and mbps * 1e6, None if loss_pct is None else loss_pct / 100
    )


def set_limits(proxy, *limits):
    proxy.engine.set_limits(Limits(limits))
    for path_id in proxy.engine.path_ids():
        proxy.engine.apply_limits(path_id)


def settled_mbps(simulation, flows, after_s=3):
    simulation.advance(after_s)
    return simulation.goodputs_mbps(flows, 3)


@pytest.mark.parametrize(
    ("link", "mbps", "flows"),
    [({}, 20, 1), (REORDER, 20, 4), ({"rtt": 0.2}, 20, 1), ({}, 1, 1), ({}, 5, 16)],
    ids=str,
)
def test_max_rate_holds_for_all_of_a_peers_flows_together(link, mbps, flows):
    simulation, proxy = start(link)
    set_limits(proxy, limit("10.0.0.0/8", mbps))
    goodputs_mbps = settled_mbps(simulation, [simulation.connect(proxy) for _ in range(flows)])
    assert 0.7 * mbps < sum(goodputs_mbps) < 1.1 * mbps


def test_the_longest_prefix_that_sets_a_rate_applies():
    simulation, proxy = start({})
    set_limits(
        proxy,
        limit("10.0.0.0/29", 10),
        limit("10.0.0.2/32", 20),
        limit("10.0.0.3/32", loss_pct=5),
        limit("::/0", 1),
    )
    flows = [simulation.connect(proxy, peer=peer) for peer in (2, 3, 9)]
    own_mbps, inherited_mbps, free_mbps = settled_mbps(simulation, flows)
    assert own_mbps == pytest.approx(20, rel=0.15)
    assert inherited_mbps == pytest.approx(10, rel=0.15)
    assert free_mbps > 40


def test_a_change_of_max_rate_reaches_a_live_flow():
    simulation, proxy = start({})
    flows = [simulation.connect(proxy)]
    assert settled_mbps(simulation, flows)[0] > 80
    set_limits(proxy, limit("10.0.0.0/8", 10))
    assert settled_mbps(simulation, flows, 0.3)[0] == pytest.approx(10, rel=0.1)
    assert simulation.paths(proxy)[0].limited_by == "operator"
    set_limits(proxy)
    assert settled_mbps(simulation, flows)[0] > 80


def test_max_rate_holds_while_the_control_thread_is_frozen():
    simulation, proxy = start({})
    set_limits(proxy, limit("10.0.0.0/8", 10))
    flows = [simulation.connect(proxy)]
    simulation.advance(2)
    proxy.frozen = True
    assert 5 < settled_mbps(simulation, flows, 1)[0] < 11


def test_loss_above_max_loss_is_taken_for_congestion():
    simulation, proxy = start({"loss": 3})
    flows = [simulation.connect(proxy)]
    set_limits(proxy, limit("10.0.0.0/8", loss_pct=0.5), limit("10.0.0.2/32", loss_pct=8))
    [tolerant_mbps] = settled_mbps(simulation, flows, 5)
    set_limits(proxy, limit("10.0.0.0/8", loss_pct=0.5))
    [cautious_mbps] = settled_mbps(simulation, flows, 10)
    assert tolerant_mbps > 70
    assert 0 < cautious_mbps < 0.7 * tolerant_mbps
