import json
import signal
import socket
import time

from support import require_programs, wait_until
from support.capture import (
    CLIENT,
    SERVER,
    SITE_WAN,
    family_of,
    join,
    make_router,
    route_by_default,
    run_in,
)
from warpbench.packets.sites import events

FAR_LAN = {4: "10.3.0.1", 6: "fd00:3::1"}
FAR_HOST = {4: "10.3.0.2", 6: "fd00:3::2"}
#: Loses one in 25 of all that crosses, and forwards only what comes in by the link to port 7000.
LOSSY_AND_STRICT = """table inet far {
    chain link { type filter hook prerouting priority -500;
        iifname eth0 meta l4proto 17 meta length > 700 numgen inc mod 25 == 24 drop; }
    chain firewall { type filter hook forward priority 0; policy drop;
        iifname eth0 udp dport 7000 accept; }
}"""


class Flow:
    def __init__(self, network, far_host, version, port=7000):
        self._target = FAR_HOST[version], port
        family = family_of(self._target[0])
        self._sender = network.enter_context(network.client.socket(family, socket.SOCK_DGRAM))
        self._receiver = network.enter_context(far_host.socket(family, socket.SOCK_DGRAM))
        self._receiver.bind(self._target)
        self._receiver.settimeout(0.25)
        self._source = CLIENT[version]

    def arrivals(self, count=30):
        for _ in range(count):
            self._sender.sendto(bytes(1400), self._target)
            time.sleep(0.002)
        for arrived in range(count):
            try:
                data, source = self._receiver.recvfrom(2000)
            except TimeoutError:
                return arrived
            assert (data, source[0]) == (bytes(1400), self._source)
        return count


def test_a_pair_repairs_both_ip_versions_behind_the_firewall_and_fails_open(
    network, new_namespace, start_proxy, tmp_path
):
    require_programs("nft")
    far, far_host = network.server, new_namespace()
    make_router(far)
    join(far_host, FAR_HOST, far, FAR_LAN, ("eth0", "lan0"))
    route_by_default(far_host, FAR_LAN)
    route_by_default(network.site, SERVER)
    far.run("nft -f -", stdin=LOSSY_AND_STRICT)
    key = tmp_path / "key"
    assert run_in(far, "keygen", key).returncode == 0
    assert key.stat().st_mode & 0o777 == 0o600
    (wrong_key := tmp_path / "wrong").write_text("0" * 64)

    def start_far(key_file):
        flags = "--gateway", "lan0", "--pair", SITE_WAN[4], "--pair-key-file", key_file
        return start_proxy(*flags, "--drain-timeout", 0, namespace=far, wait=False)

    stranger = start_far(wrong_key)
    near = network.start("gateway", "--pair", SERVER[4], "--pair-key-file", key)
    wait_until(lambda: "fail authentication" in near.log, 60)
    flows = [Flow(network, far_host, version) for version in (4, 6)]
    assert 20 < flows[0].arrivals() < 30
    findings = json.loads(run_in(network.site, "doctor", "--json").stdout)["findings"]
    assert any(row["check"] == "pair" and "same key" in row["fix"] for row in findings)
    assert near.log.count("fail authentication") == 1
    stranger.stop()

    partner = start_far(key)
    for flow in flows:
        wait_until(lambda f=flow: f.arrivals() == 30, 60, "repair")
    assert events(partner, "pair")["repaired"] >= 2
    carried = events(near, "pair")["carried"]
    assert Flow(network, far_host, 4, port=7001).arrivals() == 0
    assert events(near, "pair")["carried"] > carried
    reports = near.get_json("/api/v1/packets")["reports"]
    assert {row["peer"] for row in reports} == {SERVER[4], FAR_LAN[6]}

    partner.process.send_signal(signal.SIGSTOP)
    time.sleep(1.7)
    assert 20 < flows[0].arrivals() < 30
