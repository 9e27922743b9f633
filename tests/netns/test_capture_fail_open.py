"""Whatever happens to the proxy, the network goes on."""

import errno
import os
import signal
import time

import pytest

from support import wait_until
from support.capture import (
    SERVER,
    VERSIONS,
    captured,
    converse,
    everywhere,
    join,
    kernel_state,
    outcomes,
    receive,
    run_in,
    without_capabilities,
)
from warpproxy.capture import control
from warpproxy.doctor import running


@everywhere
def test_after_sigstop_and_sigkill(network, place):
    host = network.host_of(place)
    before = kernel_state(host)
    proxy = network.start(place)
    listeners = [network.listen(SERVER[version]) for version in VERSIONS]
    flows = [network.connect(listener) for listener in listeners]
    wait_until(lambda: captured(proxy) == 2)

    proxy.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, proxy.process.pid, os.WSTOPPED)  # Its threads run on for a moment.
    started_s = time.monotonic()
    direct = [network.connect(listener) for listener in listeners]
    assert time.monotonic() - started_s < 3
    proxy.process.send_signal(signal.SIGCONT)
    wait_until(lambda: proxy.get("/readyz")[0] == 200)
    assert captured(proxy) == 2, "a SYN that waited must not be dialled for"
    for pair in direct + flows:
        converse(*pair)
    assert network.is_captured(proxy, listeners[0])

    proxy.process.kill()
    started_s = time.monotonic()
    proxy.process.wait()
    for listener in listeners:
        converse(*network.connect(listener))
    assert time.monotonic() - started_s < 3
    for sock in (sock for pair in flows for sock in pair):
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    for pair in direct:
        converse(*pair)
    assert host.run("nft list ruleset") == ""
    assert "removed the IPv6 routing rules" in run_in(host, "cleanup").stdout
    assert kernel_state(host) == before


@everywhere
def test_a_stop_leaves_nothing_and_older_transfers_never_notice(network, place):
    host = network.host_of(place)
    listener = network.listen()
    client, server = network.connect(listener)
    before = kernel_state(host)
    message = os.urandom(30_000)
    client.sendall(message)
    proxy = network.start(place)
    client.sendall(message)
    assert network.is_captured(proxy, listener)
    assert proxy.stop() == 0
    client.sendall(message)
    client.close()
    assert receive(server, 100_000) == 3 * message
    assert kernel_state(host) == before


@pytest.mark.parametrize("place", ["gateway", "outbound", "inbound"])
def test_flows_live_through_a_handover(network, place):
    host = network.host_of(place)
    before = kernel_state(host)
    old = network.start(place)
    flows = [network.connect(network.listen(address)) for address in SERVER.values()]
    wait_until(lambda: captured(old) == 2)
    new = network.start(place, "--take-over", old.process.pid)
    assert old.process.wait(20) == 0
    for pair in flows:
        converse(*pair)
    assert len(new.get_json("/api/v1/flows")["flows"]) == 2
    assert network.is_captured(new, network.listen())
    assert new.stop() == 0
    assert kernel_state(host) == before


def test_a_restart_replaces_leftovers_and_cleanup_spares_it(network):
    killed = network.start("gateway")
    rules = network.site.run("ip rule")
    killed.process.kill()
    killed.process.wait()
    proxy = network.start("gateway")
    network.site.run("nft add table inet warpproxy_7")
    assert "warpproxy_7" in run_in(network.site, "cleanup").stdout
    assert network.site.run("ip rule") == rules
    assert network.is_captured(proxy, network.listen())


def test_drain_lets_flows_finish(network):
    proxy = network.start("gateway")
    listener = network.listen()
    flow = network.connect(listener)
    waited = run_in(network.site, "drain", "--wait", "0")
    assert (waited.returncode, "flows are left" in waited.stderr) == (1, True)
    assert proxy.get("/readyz")[0] == 503
    assert not network.is_captured(proxy, listener)
    converse(*flow)
    for sock in flow:
        sock.close()
    assert "flows left: 0" in run_in(network.site, "drain", "--wait", "10").stdout
    assert run_in(network.site, "drain", "--resume").returncode == 0
    assert proxy.get("/readyz")[0] == 200
    assert network.is_captured(proxy, listener)
    assert "no --gateway or --sidecar" in run_in(network.client, "drain").stderr


def test_a_destination_that_replies_around_us_is_bypassed(network):
    back = ({4: "10.3.0.1", 6: "fd00:3::1"}, {4: "10.3.0.2", 6: "fd00:3::2"})
    join(network.client, back[0], network.server, back[1], ("back0", "back0"))
    network.server.ip("route add 10.1.0.0/24 via 10.3.0.1", "route add fd00:1::/64 via fd00:3::1")
    network.client.sysctl({f"net.ipv4.conf.{name}.rp_filter": 0 for name in ("all", "back0")})
    network.server.sysctl({f"net.ipv4.conf.{name}.rp_filter": 0 for name in ("all", "eth0")})
    proxy = network.start("gateway")
    for address in [*SERVER.values()] * 2:
        converse(*network.connect(network.listen(address)))
    assert outcomes(proxy) == {"asymmetric": 2}
    assert f"bypassing {SERVER[4]}" in proxy.log
    report = run_in(network.site, "doctor").stdout
    assert SERVER[4] in report
    assert SERVER[6] in report


def test_held_syns_are_bounded(network):
    limits = {
        "WARPPROXY_CAPTURE_MAX_HELD_SYNS": "8",
        "WARPPROXY_CAPTURE_HANDSHAKE_TIMEOUT_S": "2.5",
    }
    proxy = network.start("gateway", env=limits)
    deaf = "table inet deaf { chain in { type filter hook input priority 0; tcp dport 9 drop; }; }"
    network.server.run("nft -f -", stdin=deaf)
    for _ in range(40):
        client = network.socket(network.client, SERVER[4])
        client.setblocking(False)
        assert client.connect_ex((SERVER[4], 9)) == errno.EINPROGRESS
    wait_until(lambda: "warpproxy_capture_active 0" in proxy.get("/metrics")[1])
    assert "warpproxy_capture_held_syns 8" in proxy.get("/metrics")[1]
    listener = network.listen()
    assert not network.is_captured(proxy, listener)
    wait_until(lambda: "warpproxy_capture_active 1" in proxy.get("/metrics")[1])
    assert network.is_captured(proxy, listener)


def test_a_proxy_that_falls_behind_sheds_connections_until_it_has_caught_up(network):
    proxy = network.start("gateway", env={"WARPPROXY_CAPTURE_MAX_DELAY_MS": "1"})
    listener = network.listen()
    listener.listen(1024)
    clients = [network.socket(network.client, SERVER[4]) for _ in range(300)]
    assert network.is_captured(proxy, listener)
    proxy.process.send_signal(signal.SIGSTOP)
    for client in clients:
        client.setblocking(False)
        client.connect_ex(listener.getsockname())
    proxy.process.send_signal(signal.SIGCONT)
    accepted = [network.enter_context(listener.accept()[0]) for _ in clients]
    assert {sock.getpeername() for sock in accepted} == {sock.getsockname() for sock in clients}
    assert "capture.max_delay_ms" in proxy.log
    assert outcomes(proxy)["no_room"] > 0
    wait_until(lambda: network.is_captured(proxy, listener))


def test_connections_past_the_limits_go_direct(network):
    limits = {"WARPPROXY_CAPTURE_MAX_SYNS_PER_S": "3", "WARPPROXY_RELAY_MAX_FLOWS": "2"}
    proxy = network.start("gateway", env=limits)
    listener = network.listen()
    for _ in range(20):
        converse(*network.connect(listener))
    ended = outcomes(proxy)
    assert ended["captured"] == 2
    assert 0 < ended["no_room"] < 18


def test_routing_rules_that_are_removed_or_overtaken_come_back(network):
    proxy = network.start("gateway")
    listener = network.listen()
    flow = network.connect(listener)
    changes = ("del pref 101", "add pref 50 lookup main", "add lookup main suppress_prefixlength 0")
    for change in changes:
        network.site.ip(f"route replace default via {SERVER[4]}", f"rule {change}")
        converse(*flow)
        assert network.is_captured(proxy, listener)
    assert proxy.log.count("put back") == 3


@pytest.mark.parametrize(
    ("arguments", "dropped", "cause"),
    [
        ("--gateway lan9", None, "lan9 is no LAN interface; this host has: "),
        ("--sidecar", "net_admin", "CAP_NET_ADMIN"),
        ("--gateway lan0", "net_raw", "CAP_NET_RAW"),
    ],
)
def test_a_failed_start_says_why_and_leaves_nothing(network, arguments, dropped, cause):
    before = kernel_state(network.site)
    prefix = without_capabilities(dropped) if dropped else ()
    done = run_in(network.site, "run", *arguments.split(), before=prefix)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert kernel_state(network.site) == before


def test_an_upgrade_keeps_a_drain_and_what_the_policy_has_matched(network):
    policy = ("--accelerate", SERVER[4], "--accelerate", "192.0.2.0/24")
    old = network.start("gateway", *policy)
    assert network.is_captured(old, network.listen())
    assert ask(network.site, "drain")["state"] == "drained"
    new = network.start("gateway", *policy, "--take-over", old.process.pid, wait=False)
    assert old.process.wait(60) == 0
    assert not network.is_captured(new, network.listen())
    status = ask(network.site, "resume")
    assert running.state(status).status == "ok"
    assert status["matched_before"] == [f"accelerate {SERVER[4]}/32"]


def test_a_kernel_without_a_feature_is_named_and_the_proxy_runs_on(network, tmp_path):
    """The library is made to refuse what such a kernel would."""
    (tmp_path / "sitecustomize.py").write_text(
        "from warpproxy.capture.nftables import Nftables\n"
        "run = Nftables.run\n"
        "Nftables.run = lambda self, text: run(self, text.replace('socket mark', 'no such'))\n"
    )
    proxy = network.start("outbound", env={"PYTHONPATH": str(tmp_path)})
    assert "the kernel lacks NFT_SOCKET:" in proxy.log
    assert not network.is_captured(proxy, network.listen())
    assert "warpproxy_capture_active 0" in proxy.get("/metrics")[1]
    assert proxy.stop() == 0


def ask(host, word):
    with host.entered():
        (slot,) = control.listening_slots()
        return control.ask(slot, word)
