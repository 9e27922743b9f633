"""A live upgrade from the first release, whose program RELEASED names: `make test-upgrade`."""

import os
import time

import pytest

from support import require, require_programs, wait_until
from support.capture import (
    SERVER,
    captured,
    converse,
    everywhere,
    kernel_state,
    run_in,
)
from warpbench import proxy_process


def start_released(network, place):
    require(os.environ.get("RELEASED"), "needs RELEASED, the released warpproxy program")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(proxy_process, "installed_script", lambda _: os.environ["RELEASED"])
        return network.start(place)


@everywhere
def test_flows_go_on_and_new_ones_are_captured(network, place):
    require_programs("nft", "conntrack")
    host = network.host_of(place)
    before = kernel_state(host)
    old = start_released(network, place)
    listeners = [network.listen(address) for address in SERVER.values()]
    idle, busy = ([network.connect(listener) for listener in listeners] for _ in range(2))
    wait_until(lambda: captured(old) == 4)
    new = network.start(place, "--take-over", old.process.pid, wait=False)
    while old.process.poll() is None:
        for pair in (*busy, network.connect(listeners[0])):
            converse(*pair)
        time.sleep(0.05)
    assert old.process.returncode == 0
    # Nothing of the old process is needed any more.
    host.run("conntrack -F")
    for pair in idle + busy:
        converse(*pair)
    assert len(new.get_json("/api/v1/flows")["flows"]) >= 4
    assert all(network.is_captured(new, listener) for listener in listeners)
    assert new.stop() == 0
    assert kernel_state(host) == before


def test_a_drain_carries_over_and_cleanup_knows_the_old_rules(network):
    before = kernel_state(network.site)
    old = start_released(network, "gateway")
    assert run_in(network.site, "drain").returncode == 0
    new = network.start("gateway", "--take-over", old.process.pid, wait=False)
    assert old.process.wait(60) == 0
    assert not network.is_captured(new, network.listen())
    killed = start_released(network, "gateway")
    killed.process.kill()
    killed.process.wait()
    assert new.stop() == 0
    run_in(network.site, "cleanup")
    assert kernel_state(network.site) == before
