"""Three gateways behind `warpproxy ecmp` and deploy/ecmp. `make test-fleet` runs this."""

import signal
from pathlib import Path

import pytest

from support import require, require_programs, wait_until
from support.capture import converse, receive, run_in
from support.fleet import BYPASSED_PORT, DEPLOY, WITHHELD, WiredSite, assert_reset, settle
from warpbench.topologies.ecmp import Routers, captured_flows
from warpbench.topologies.fleet import VERSIONS

SEED = "net.ipv4.fib_multipath_hash_seed"
HAS_SEED = Path("/proc/sys", *SEED.split(".")).exists()
#: For each IP version. The chance that one of three gateways gets under a tenth is about 1e-5.
FLOWS = 60


class Fleet(WiredSite):
    """The routers' seeds differ, as they do before Linux 6.11, so only pins keep flows whole."""

    def __init__(self):
        super().__init__(3)
        self.proxies = [self.start_proxy(index) for index in range(3)]
        self.routers = Routers(self)
        self.callback(lambda: print(self.routers.log))
        self.apply_sysctls()
        if HAS_SEED:
            self.outer.sysctl({SEED: 1})
        for proxy in self.proxies:
            proxy.wait_ready()

    def apply_sysctls(self):
        for router in (self.inner, self.outer):
            router.run(["sysctl", f"--load={DEPLOY / 'ecmp' / '90-warpproxy-router.conf'}"])

    def spread_over(self, *gateways):
        self.routers.start(gateways)
        self.routers.wait_for(gateways)

    def counts(self):
        return [captured_flows(proxy) for proxy in self.proxies]

    def connect_all(self, port=0):
        flows = [self.connect(version, port) for version in VERSIONS for _ in range(FLOWS)]
        for ends in flows:
            settle(ends)
        return flows

    def open_flows(self):
        """Returns them, and how many each gateway captured."""
        before = self.counts()
        flows = self.connect_all()
        return flows, [now - then for now, then in zip(self.counts(), before, strict=True)]


def check(flows):
    for ends in flows:
        converse(*ends)


@pytest.fixture
def fleet(own_namespace):
    require_programs("sysctl")
    with Fleet() as made:
        yield made


def test_load_spreads_and_every_flow_is_captured(fleet):
    fleet.spread_over(0, 1, 2)
    flows, counts = fleet.open_flows()
    print(f"{len(flows)} flows went {counts}")
    assert sum(counts) == len(flows)
    assert min(counts) > len(flows) / 10


def test_a_drain_breaks_no_flow(fleet):
    fleet.spread_over(0, 1, 2)
    earlier, _ = fleet.open_flows()
    assert run_in(fleet.gateways[1], "drain").returncode == 0
    fleet.routers.wait_for([0, 2])
    wait_until(lambda: fleet.counts()[1] == 0)
    later, counts = fleet.open_flows()
    assert (counts[1], sum(counts)) == (0, len(later))
    check(earlier)

    assert run_in(fleet.gateways[1], "drain", "--resume").returncode == 0
    fleet.routers.wait_for([0, 1, 2])
    check(earlier + later)
    assert min(fleet.open_flows()[1]) > 0


def test_adding_a_gateway_moves_no_flow(fleet):
    fleet.spread_over(1, 2)
    earlier, _ = fleet.open_flows()
    fleet.routers.stop()
    check(earlier)
    fleet.spread_over(0, 1, 2)
    check(earlier)
    later, counts = fleet.open_flows()
    assert sum(counts) == len(later)
    assert min(counts) > len(later) / 10


def test_a_lost_gateway_resets_only_the_flows_whose_bytes_it_held(fleet):
    fleet.spread_over(0, 1, 2)
    quiet, quiet_counts = fleet.open_flows()
    busy, counts = fleet.open_flows()
    direct = fleet.connect_all(BYPASSED_PORT)
    assert min(quiet_counts[1], counts[1]) > 0
    with fleet.withholding(uploads=busy):
        fleet.set_plugged(1, False)
    outage_s = sum(fleet.seconds_until_connected() for _ in range(FLOWS))
    fleet.routers.wait_for([0, 2])
    print(f"{FLOWS} connections in a row took {outage_s:.2f} s")
    assert outage_s < 5
    for client, _ in busy:
        client.send(b"y")
    lost = 0
    for client, server in busy:
        try:
            assert receive(server, len(WITHHELD) + 1) == WITHHELD + b"y"
        except ConnectionResetError:
            assert_reset(client)
            lost += 1
    assert lost == counts[1]
    check(quiet + direct)


def test_a_hung_proxy_keeps_its_flows(fleet):
    fleet.spread_over(0, 1, 2)
    flows, _ = fleet.open_flows()
    fleet.proxies[1].process.send_signal(signal.SIGSTOP)
    fleet.routers.wait_for([0, 2])
    fleet.proxies[1].process.send_signal(signal.SIGCONT)
    check(flows)


def test_with_every_proxy_dead_the_gateways_still_route(fleet):
    fleet.spread_over(0, 1, 2)
    earlier, _ = fleet.open_flows()
    for proxy in fleet.proxies:
        proxy.process.kill()
    wait_until(lambda: fleet.routers.log.count("is unready") == 6)
    fleet.routers.wait_for([0, 1, 2])
    check(earlier + fleet.connect_all())


def test_with_one_seed_the_hash_alone_keeps_both_directions_together(fleet):
    require(HAS_SEED, "needs Linux 6.11")
    fleet.apply_sysctls()
    fleet.spread_over(0, 1, 2)
    fleet.routers.stop()
    for router in (fleet.inner, fleet.outer):
        router.run("nft delete table inet warpproxy_ecmp")
    flows, counts = fleet.open_flows()
    assert sum(counts) == len(flows)
