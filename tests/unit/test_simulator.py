"""The simulator's TCP and workloads, with the stock algorithms, against what can be worked out."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpbench.links.random_links import random_crowds, random_link
from warpbench.linkspec import LinkSpec
from warpbench.scenario import Scenario
from warpbench.sim.simulation import Simulation
from warpbench.sim.trial import simulate
from warpbench.workloads.plan import plan_of


def scenario(link=None, **keys):
    return Scenario(link=LinkSpec.parse(link or {}), **keys)


def figures(link=None, algorithm="cubic", **keys):
    return simulate(scenario(link, **keys), algorithm).figures


def test_a_short_transfer_takes_its_handshake_and_slow_start():
    fast = {"rate": 1000}
    one_window = figures(fast, workload="transfers", transfer_kb=10, duration_s=2)
    three_windows = figures(fast, workload="transfers", transfer_kb=100, duration_s=2)
    assert (one_window.transfer_ms, three_windows.transfer_ms) == pytest.approx((60, 140), abs=2)


def test_a_lost_syn_is_sent_again_after_a_second():
    simulation = Simulation(LinkSpec(outage_ms=500))
    flow = simulation.connect("cubic")
    simulation.advance(2)
    assert simulation.no_progress_s(flow) == pytest.approx(1.06, abs=0.001)


def test_a_lost_tail_is_probed_and_needs_no_timeout():
    # The last of ten packets finds the queue full.
    simulation = Simulation(LinkSpec(rate_mbps=12, buffer_ms=8))
    flow = simulation.connect("cubic", packets=10)
    simulation.advance(1)
    assert (flow.received, flow.retransmitted, flow.timeouts) == (10, 1, 0)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.sampled_from(["cubic", "bbr"]))
def test_every_transfer_ends_on_a_random_link(number, algorithm):
    simulation = Simulation(random_link(f"ends-{number}"), seed=number)
    flow = simulation.connect(algorithm, packets=2000, closes_when_done=True)
    simulation.advance(600)
    assert (flow.closed, flow.received, flow.sent - flow.retransmitted) == (True, 2000, 2000)


def test_a_proxy_hears_that_a_flow_has_closed_and_tells_peers_apart():
    simulation = Simulation(LinkSpec())
    proxy = simulation.add_proxy()
    simulation.connect(proxy, peer=2, until_s=1)
    simulation.connect(proxy, peer=258)
    simulation.advance(1.2)
    flows = {path.peer: path.flows for path in simulation.paths(proxy)}
    assert flows == {"10.0.0.2": 0, "10.0.1.2": 1}


def test_crowded_cubic_drops_what_the_kernels_does():
    """Linux drops 1.4% here."""
    crowd = figures(peers=64, duration_s=10)
    assert crowd.drop_pct == pytest.approx(1.4, abs=0.4)
    assert crowd.jain > 0.9


def test_a_peer_with_a_longer_rtt_gets_less():
    near_mbps, far_mbps = simulate(scenario(peers=2, peer_rtts=(10, 200)), "cubic").flows_mbps
    assert near_mbps > 2 * far_mbps > 0


def test_fill_leaves_out_the_slow_peer():
    outcome = simulate(scenario(peers=2, far_link=LinkSpec(rate_mbps=20), duration_s=8), "cubic")
    near_mbps, far_mbps = outcome.flows_mbps
    assert far_mbps < 19.4
    assert outcome.figures.fill == pytest.approx(near_mbps / 96.53, rel=0.001)


def test_rivals_count_in_the_goodput_and_a_flow_the_other_way_does_not():
    beside = figures({"rate": 20}, rival="cubic", rivals=3)
    assert (beside.goodput_mbps, beside.share) == pytest.approx((19.1, 0.25), abs=0.2)
    assert 5 < figures({"rate": 20}, against="cubic").goodput_mbps < 19.3


def test_a_larger_mtu_carries_more_and_stock_buffers_less():
    assert 97 < figures({"rtt": 10}, mtu=9000, duration_s=8).goodput_mbps < 99.5
    assert figures({"rate": 300, "rtt": 200}, "bbr", stock_buffers=True).goodput_mbps < 126


def test_requests_wait_in_the_queue_of_an_upload():
    bloated = figures({"rate": 10, "rtt": 20, "buf": 200}, workload="requests")
    assert bloated.request_p99_ms == pytest.approx(220, abs=12)


def test_senders_and_peers_take_turns_and_each_link_has_its_own_peers():
    def pairs(**keys):
        return [(flow.sender, flow.peer, flow.link) for flow in plan_of(scenario(**keys), 1).flows]

    assert pairs(senders=2, peers=3) == [(0, 0, 0), (1, 1, 0), (0, 2, 0)]
    assert pairs(senders=3) == [(0, 0, 0), (1, 0, 0), (2, 0, 0)]
    assert pairs(second_link=LinkSpec()) == [(0, 0, 0), (0, 0, 1)]
    assert pairs(second_link=LinkSpec(), peers=2) == [(0, 0, 0), (0, 1, 0), (0, 2, 1), (0, 3, 1)]


def test_flows_that_come_and_go_are_there_half_the_time():
    first, *others = plan_of(scenario(peers=100, churn=1, duration_s=100), 1).flows
    present_s = [sum(min(end, 100) - start for start, end in flow.visits) for flow in others]
    assert first.stays
    assert sum(present_s) / len(others) == pytest.approx(50, abs=3)


def test_crowds_cover_their_ranges_and_repeat():
    crowds = list(random_crowds(300).values())
    assert list(random_crowds(5).values()) == crowds[:5]
    assert {crowd.senders for crowd in crowds} == set(range(1, 9))
    assert min(crowd.peers for crowd in crowds) == 2
    assert 180 < max(crowd.peers for crowd in crowds) <= 200
    kinds = {
        (bool(c.link.police_kb), bool(c.link.jitter_ms), bool(c.link.loss_pct), bool(c.churn))
        for c in crowds
    }
    assert len(kinds) == 16
