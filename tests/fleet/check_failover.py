"""Two gateways under deploy/keepalived/keepalived.conf. `make test-fleet` runs this."""

import signal
import subprocess
import time

import pytest

from support import require_programs, require_root, wait_until
from support.capture import converse, receive, run_in
from support.fleet import BYPASSED_PORT, DEPLOY, WITHHELD, WiredSite, assert_reset, settle
from warpbench.topologies.ecmp import captured_flows
from warpbench.topologies.fleet import CLIENTS, LAN, SERVERS, VERSIONS, WAN, route

OUTAGE_LIMIT_S = 5
#: Longer than keepalived takes to believe a check, and then to move the addresses.
SETTLE_S = 7
ADDRESSES = [subnet.cidr(1, version) for subnet in (LAN, WAN) for version in VERSIONS]


class Pair(WiredSite):
    def __init__(self, directory):
        super().__init__(2)
        route(self.inner, SERVERS, LAN, 1)
        route(self.outer, CLIENTS, WAN, 1)
        self.proxies = [self.start_proxy(index) for index in range(2)]
        for proxy in self.proxies:
            proxy.wait_ready()
        config = directory / "keepalived.conf"
        shipped = (DEPLOY / "keepalived" / "keepalived.conf").read_text()
        config.write_text(shipped.replace("=eth1", "=lan0").replace("=eth0", "=wan0"))
        for gateway in self.gateways:
            start = f"mount -t tmpfs tmpfs /run && exec keepalived -nlP -G -f {config}"
            isolated = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", start]
            process = gateway.spawn(isolated, stdin=subprocess.DEVNULL)
            self.callback(process.kill)
        wait_until(lambda: len(self.holders()) == 1, 30, "an election")
        time.sleep(2)
        (self.active,) = self.holders()
        self.standby = 1 - self.active

    def holders(self):
        """The gateways that hold all four addresses."""
        held = (gateway.run("ip -brief address").split() for gateway in self.gateways)
        return [index for index, words in enumerate(held) if set(ADDRESSES) <= set(words)]

    def wait_for_move(self):
        wait_until(lambda: self.standby in self.holders(), 30, "the addresses to move")

    def open_flows(self, port=0):
        flows = [self.connect(version, port) for version in VERSIONS]
        for ends in flows:
            settle(ends)
        return flows

    def assert_connects_in_time(self, event):
        outage_s = sum(self.seconds_until_connected(version=version) for version in VERSIONS)
        print(f"after {event}, both IP versions connected in {outage_s:.2f} s")
        assert outage_s < OUTAGE_LIMIT_S

    def assert_standby_captures(self):
        before = captured_flows(self.proxies[self.standby])
        self.open_flows()
        assert captured_flows(self.proxies[self.standby]) == before + len(VERSIONS)


@pytest.fixture
def pair(own_namespace, tmp_path):
    require_root()
    require_programs("keepalived", "curl")
    with Pair(tmp_path) as made:
        yield made


def test_a_drain_breaks_no_connection(pair):
    quiet, busy = pair.open_flows(), pair.open_flows()
    with pair.withholding(uploads=busy):
        assert run_in(pair.gateways[pair.active], "drain").returncode == 0
        pair.assert_connects_in_time("a drain")
        direct = pair.open_flows()
        time.sleep(SETTLE_S)
        assert pair.holders() == [pair.active]
    for _, server in busy:
        assert receive(server, len(WITHHELD)) == WITHHELD
    pair.wait_for_move()
    pair.assert_connects_in_time("the move")
    for ends in quiet + busy + direct:
        converse(*ends)
    pair.assert_standby_captures()


def test_after_a_kill_the_standby_takes_over_for_good(pair):
    quiet, busy, direct = pair.open_flows(), pair.open_flows(), pair.open_flows(BYPASSED_PORT)
    with pair.withholding(uploads=busy):
        pair.proxies[pair.active].process.kill()
        pair.proxies[pair.active].process.wait()
    pair.assert_connects_in_time("a kill")
    for ends in busy:
        assert_reset(*ends)
    pair.wait_for_move()
    pair.assert_standby_captures()

    later = pair.open_flows()
    pair.start_proxy(pair.active).wait_ready()
    time.sleep(SETTLE_S)
    assert pair.holders() == [pair.standby]
    for ends in quiet + direct + later:
        converse(*ends)


@pytest.mark.parametrize("event", ["the loss of the gateway", "a hang"])
def test_only_connections_that_have_lost_bytes_are_reset(pair, event):
    uploads, downloads, quiet = pair.open_flows(), pair.open_flows(), pair.open_flows()
    direct = pair.open_flows(BYPASSED_PORT)
    if event == "a hang":
        pair.proxies[pair.active].process.send_signal(signal.SIGSTOP)
    with pair.withholding(uploads, downloads):
        if event != "a hang":
            pair.set_plugged(pair.active, False)
    pair.assert_connects_in_time(event)
    pair.wait_for_move()
    pair.assert_standby_captures()
    began_s = time.monotonic()
    for sender, flows in enumerate((uploads, downloads)):
        for ends in flows:
            ends[sender].send(b"y")
    for ends in uploads + downloads:
        assert_reset(*ends)
    print(f"both ends were reset {time.monotonic() - began_s:.2f} s after a write")
    for ends in quiet + direct:
        converse(*ends)


def test_with_both_proxies_dead_one_gateway_still_routes(pair):
    flows = pair.open_flows() + pair.open_flows(BYPASSED_PORT)
    for proxy in pair.proxies:
        proxy.process.kill()
    time.sleep(SETTLE_S)
    assert len(pair.holders()) == 1
    pair.assert_connects_in_time("the death of both proxies")
    for ends in flows:
        converse(*ends)
