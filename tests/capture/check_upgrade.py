"""The way up from 0.2.0, whose built checkout RELEASED names: `make test-upgrade`."""

import os
from pathlib import Path

import pytest

from support import require
from support.capture import SERVER, converse, everywhere
from support.fleet import WiredSite, assert_reset, settle
from warpbench import proxy_process
from warpbench.topologies.ecmp import captured_flows
from warpbench.topologies.fleet import VERSIONS


@pytest.fixture
def released():
    require(os.environ.get("RELEASED"), "needs RELEASED, a built checkout of 0.2.0")
    return Path(os.environ["RELEASED"])


def start_released(released, start):
    program = str(released / ".venv/bin/warpproxy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(proxy_process, "installed_script", lambda _: program)
        return start()


@everywhere
def test_a_take_over_is_refused_and_a_restart_works(network, place, released):
    old = start_released(released, lambda: network.start(place))
    listeners = [network.listen(address) for address in SERVER.values()]
    flows = [network.connect(listener) for listener in listeners]

    refused = network.start(place, "--take-over", old.process.pid, wait=False)
    assert refused.process.wait(60) == 1
    assert "drain it, and start without --take-over" in refused.log
    assert "Traceback" not in refused.log
    for ends in flows:
        converse(*ends)
    assert all(network.is_captured(old, listener) for listener in listeners)

    assert old.stop() == 0
    new = network.start(place)
    assert all(network.is_captured(new, listener) for listener in listeners)
    assert new.stop() == 0


def test_its_orphan_rules_leave_this_versions_connections_alone(released, own_namespace):
    with WiredSite(2, released / "deploy/nftables/orphans.nft") as site:
        site.route_through(0)
        proxy = site.start_proxy(0)
        proxy.wait_ready()
        flows = [site.connect(version) for version in VERSIONS for _ in range(2)]
        for ends in flows:
            settle(ends)
        assert captured_flows(proxy) == len(flows)
        site.lose(0, successor=1)
        for number, ends in enumerate(flows):
            converse(*(ends if number % 2 else reversed(ends)))


def test_its_flows_are_reset_when_they_move_to_an_upgraded_gateway(released, own_namespace):
    with WiredSite(2) as site:
        site.route_through(0)
        start_released(released, lambda: site.start_proxy(0)).wait_ready()
        site.start_proxy(1).wait_ready()
        ends = site.connect()
        settle(ends)
        site.lose(0, successor=1)
        ends[0].send(b"x")
        assert_reset(*ends)
