"""Whatever happens to the proxy, the network goes on."""

import os
import signal
import socket
import time

import pytest

from support import wait_until
from support.capture import (
    SERVER,
    captured,
    chain,
    converse,
    counted,
    everywhere,
    flow_count,
    join,
    kernel_state,
    outcomes,
    receive,
    run_in,
    send_bulk,
    wait_for_quiet,
    without_capabilities,
)
from support.wires import fill, in_background, payload, read_to_end, unacknowledged_bytes
from warpproxy.capture import control, leftovers

BULK = payload(8 << 20)


def quiet_flows(network):
    flows = [network.flow(network.listen(host)) for host in SERVER.values()]
    for _, server in flows:
        wait_for_quiet(network, server.getsockname()[1])
    return flows


def stalled_flow(network):
    """The proxy holds bytes that it has acknowledged, for a server that does not read."""
    client, server = network.flow(network.listen())
    return client, server, fill(client, BULK)


def freeze(proxy):
    proxy.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, proxy.process.pid, os.WSTOPPED)  # Its threads run on for a moment.


def ask(host, word):
    with host.entered():
        (proxy,) = control.running_proxies()
        return control.ask(proxy, word)


@everywhere
@pytest.mark.slow
def test_after_sigstop_and_sigkill(network, place):
    host = network.host_of(place)
    before = kernel_state(host)
    proxy = network.start(place)
    flows = quiet_flows(network)

    freeze(proxy)
    direct = [network.flow(network.listen(address)) for address in SERVER.values()]
    proxy.process.send_signal(signal.SIGCONT)
    wait_until(lambda: proxy.get("/readyz")[0] == 200)
    for pair in direct + flows:
        converse(*pair)
    wait_until(lambda: network.is_captured(proxy, network.listen()))

    flows += quiet_flows(network)
    client, server, _ = stalled_flow(network)
    proxy.process.kill()
    proxy.process.wait()
    for pair in direct + flows:
        converse(*pair)
    data, ending = read_to_end(server)
    assert (BULK.startswith(data), ending) == (True, "reset")
    assert read_to_end(client) == (b"", "reset")
    network.flow(network.listen())
    assert "removed the tc filters on lo" in run_in(host, "cleanup").stdout
    assert kernel_state(host) == before


@everywhere
def test_a_stop_in_mid_transfer_loses_nothing_and_leaves_nothing(network, place):
    host = network.host_of(place)
    older = network.flow(network.listen())
    before = kernel_state(host)
    proxy = network.start(place, "--drain-timeout", "20")
    flows = quiet_flows(network)
    client, server, sent = stalled_flow(network)
    assert outcomes(proxy) == {"captured": 3}
    proxy.process.terminate()
    wait_until(lambda: flow_count(proxy) == 1)
    in_background(lambda: (client.sendall(BULK[sent:]), client.shutdown(socket.SHUT_WR)))
    assert read_to_end(server) == (BULK, "end")
    assert proxy.process.wait(10) == 0
    for pair in [older, *flows]:
        converse(*pair)
    assert kernel_state(host) == before


def test_a_stop_that_cannot_deliver_in_time_resets_both_ends_and_says_so(network):
    proxy = network.start("gateway")
    flows = quiet_flows(network)
    client, server, _ = stalled_flow(network)
    assert proxy.stop() == 1
    assert "reset 1 connections at both ends" in proxy.log
    assert (read_to_end(client)[1], read_to_end(server)[1]) == ("reset", "reset")
    for pair in flows:
        converse(*pair)


def test_the_ends_timestamps_pass_paws_after_a_coarse_clock(network):
    proxy = network.start("gateway", "--drain-timeout", "10")
    client, server = network.flow(network.listen())
    chain(network.server, "input", "meta length > 500 numgen inc mod 1000 2 drop")
    send_bulk(client, server)
    assert proxy.stop() == 0
    rejected = [host.counters()["TcpExtPAWSEstab"] for host in (network.client, network.server)]
    converse(client, server)
    assert [h.counters()["TcpExtPAWSEstab"] for h in (network.client, network.server)] == rejected


@everywhere
def test_flows_live_through_a_handover(network, place):
    host = network.host_of(place)
    before = kernel_state(host)
    old = network.start(place)
    flows = quiet_flows(network)
    client, server, sent = stalled_flow(network)
    new = network.start(place, "--drain-timeout", "10", "--take-over", old.process.pid)
    assert old.process.wait(20) == 0
    assert receive(server, sent) == BULK[:sent]
    for pair in [*flows, (client, server)]:
        converse(*pair)
    peers = [flow["server"] for flow in new.get_json("/api/v1/flows")["flows"]]
    assert sorted(peer.rpartition(":")[0] for peer in peers) == [*[SERVER[4]] * 2, f"[{SERVER[6]}]"]
    assert network.is_captured(new, network.listen())
    assert new.stop() == 0
    assert kernel_state(host) == before


def test_an_upgrade_keeps_a_drain_and_what_the_policy_has_matched(network):
    policy = ("--accelerate", SERVER[4], "--accelerate", "192.0.2.0/24")
    old = network.start("gateway", *policy)
    assert network.is_captured(old, network.listen())
    assert ask(network.site, "drain")["state"] == "drained"
    new = network.start("gateway", *policy, "--take-over", old.process.pid, wait=False)
    assert old.process.wait(60) == 0
    assert not network.is_captured(new, network.listen())
    assert ask(network.site, "resume")["state"] == "capturing"
    assert ask(network.site, "status")["matched"] == [f"accelerate {SERVER[4]}/32"]


@pytest.mark.slow
def test_an_upgrade_may_move_to_another_interface_but_not_to_another_mode(network):
    old = network.start("gateway")
    flows = quiet_flows(network)
    taking = ("run", "--admin", "127.0.0.1:1", "--take-over", old.process.pid)
    assert "another mode" in run_in(network.site, *taking, "--sidecar").stderr
    wait_until(lambda: "this process goes on" in old.log)
    assert network.is_captured(old, network.listen())
    new = network._start_proxy("--gateway", "wan0", *taking[3:], namespace=network.site)
    assert old.process.wait(20) == 0
    wait_until(lambda: "clsact" not in network.site.run("tc qdisc show dev lan0"))
    for pair in flows:
        converse(*pair)
    assert network.is_captured(new, network.listen())


@pytest.mark.slow
def test_a_restart_replaces_leftovers_and_believes_no_stranger_on_the_control_socket(network):
    site = network.site
    killed = network.start("gateway")
    with site.entered():
        (owner,) = control.running_proxies()
    killed.process.kill()
    killed.process.wait()
    with site.socket(socket.AF_UNIX) as stranger:
        stranger.bind(f"\0warpproxy/capture/{owner.token}")
        os.seteuid(65534)
        try:
            stranger.listen()
        finally:
            os.seteuid(0)
        with site.entered():
            assert control.running_proxies() == []
            assert control.ask(owner, "status") is None
        proxy = network.start("gateway")
    site.run("nft add table inet warpproxy_7")
    assert "warpproxy_7" in run_in(site, "cleanup").stdout
    with site.entered():
        assert leftovers.find() == []
    assert site.run("tc filter show dev lan0 ingress").count("warpproxy:") == 1
    assert network.is_captured(proxy, network.listen())


def test_drain_lets_flows_go_once_their_bytes_are_delivered(network):
    proxy = network.start("gateway")
    listener, flows = network.listen(), quiet_flows(network)
    client, server, sent = stalled_flow(network)
    waited = run_in(network.site, "drain", "--wait", "0")
    assert (waited.returncode, "flows are left after 0 s (1)" in waited.stderr) == (1, True)
    assert proxy.get("/readyz")[0] == 503
    assert not network.is_captured(proxy, listener)
    assert receive(server, sent) == BULK[:sent]
    assert "flows left: 0" in run_in(network.site, "drain", "--wait", "10").stdout
    for pair in [*flows, (client, server)]:
        converse(*pair)
    assert ask(network.site, "resume")["state"] == "capturing"
    assert proxy.get("/readyz")[0] == 200
    assert network.is_captured(proxy, listener)
    assert "no --gateway or --sidecar" in run_in(network.client, "drain").stderr


@pytest.mark.slow
def test_a_route_around_us_lets_a_flow_go_and_keeps_new_ones_direct(network):
    back = ({4: "10.3.0.1", 6: "fd00:3::1"}, {4: "10.3.0.2", 6: "fd00:3::2"})
    join(network.client, back[0], network.server, back[1], ("back0", "back0"))
    proxy = network.start("gateway")
    flows = quiet_flows(network)
    network.server.ip("route add 10.1.0.0/24 via 10.3.0.1", "route add fd00:1::/64 via fd00:3::1")
    for client, server in flows:
        converse(server, client)
        send_bulk(client, server)
    wait_until(lambda: flow_count(proxy) == 0)
    for address in SERVER.values():
        network.flow(network.listen(address))
    assert outcomes(proxy) == {"captured": 2, "asymmetric": 2}
    assert "one direction went around this host" in run_in(network.site, "doctor").stdout


@pytest.mark.slow
def test_a_proxy_that_is_behind_or_full_lets_new_connections_by(network):
    proxy = network.start("gateway", env={"WARPPROXY_RELAY_MAX_FLOWS": "3"})
    listener = network.listen()
    assert network.is_captured(proxy, listener)
    held, late = network.connect(listener), network.connect(listener)
    freeze(proxy)
    held[0].sendall(b"!")
    time.sleep(0.05)
    converse(*late)
    proxy.process.send_signal(signal.SIGCONT)
    assert held[1].recv(1) == b"!"
    assert outcomes(proxy).keys() & {"behind", "not_capturing"}
    wait_until(lambda: network.flow(listener) and "no_room" in outcomes(proxy))
    assert flow_count(proxy) == 3


def test_filters_that_are_removed_come_back_and_others_still_run(network):
    site = network.site
    site.run("tc qdisc add dev lan0 clsact")
    site.run("tc filter add dev lan0 egress pref 7 bpf bytecode '1,6 0 0 0'")
    before = kernel_state(site)
    proxy = network.start("gateway")
    flows = quiet_flows(network)
    site.run("tc qdisc del dev lo clsact")
    site.run("tc filter del dev lan0 ingress")
    for pair in flows:
        converse(*pair)
    wait_until(lambda: network.is_captured(proxy, network.listen()))
    # This one takes every packet, after ours have let it by.
    site.run("tc filter add dev lan0 ingress pref 99 bpf da bytecode '1,6 0 0 2'")
    chain(site, "prerouting", 'iifname lan0 counter comment "passed"')
    client = network.socket(network.client, SERVER[4])
    client.settimeout(0.1)
    assert client.connect_ex((SERVER[4], 1))
    assert counted(site) == {"passed": 0}
    site.run("tc filter del dev lan0 ingress pref 99")
    site.run("nft flush ruleset")
    proxy.stop()
    assert kernel_state(site) == before
    assert "bytecode" in site.run("tc filter show dev lan0 egress")


@pytest.mark.parametrize(
    ("arguments", "dropped", "cause"),
    [
        ("--gateway lan9", None, "lan9 is no LAN interface; this host has: "),
        ("--gateway wan0", None, "it has the qdisc `ingress`"),
        ("--gateway lan0", "net_raw", "CAP_NET_RAW"),
        ("--sidecar --forward 10.1.0.9:1=10.2.0.2:1", None, "cannot listen"),
    ],
)
def test_a_failed_start_says_why_and_leaves_nothing(network, arguments, dropped, cause):
    network.site.run("tc qdisc add dev wan0 ingress")
    before = kernel_state(network.site)
    prefix = without_capabilities(dropped) if dropped else ()
    done = run_in(network.site, "run", *arguments.split(), before=prefix)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert kernel_state(network.site) == before


@pytest.mark.slow
def test_a_second_proxy_is_refused_at_the_same_interface_and_welcome_at_another(network):
    first = network.start("gateway")
    done = run_in(network.site, "run", "--gateway", "lan0")
    assert (done.returncode, "another warpproxy captures there" in done.stderr) == (1, True)
    second = network._start_proxy("--gateway", "wan0", namespace=network.site)
    flow = network.flow(network.listen())
    assert (captured(first), captured(second)) == (1, 1)
    wait_until(lambda: not any(map(unacknowledged_bytes, flow)))
    first.stop()
    converse(*flow)
    assert network.is_captured(second, network.listen())


def test_without_ebpf_it_says_so_and_forwards_on(network, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from warpproxy.bpf.loader import BpfObject\n"
        "def refuse(self): raise OSError(1, 'Operation not permitted')\n"
        "BpfObject.load = refuse\n"
    )
    listener = network.listen()
    forward = f"127.0.0.1:8080={SERVER[4]}:{listener.getsockname()[1]}"
    proxy = network.start("outbound", "--forward", forward, env={"PYTHONPATH": str(tmp_path)})
    assert "all connections go direct: not allowed to load eBPF" in proxy.log
    assert not network.is_captured(proxy, listener)
    assert "clsact" not in network.client.run("tc qdisc show")
    assert "warpproxy_capture_active 0" in proxy.get("/metrics")[1]
    status = run_in(network.client, "status", f"--admin=127.0.0.1:{proxy.admin_port}").stdout
    assert "Yes, but it captures nothing." in status
    assert "all connections go direct: not allowed to load eBPF" in " ".join(status.split())
    doctor = run_in(network.client, "doctor")
    assert (doctor.returncode, "captures nothing: not allowed" in doctor.stdout) == (1, True)
    client = network.socket(network.client, "127.0.0.1")
    client.connect(("127.0.0.1", 8080))
    converse(client, network.enter_context(listener.accept()[0]))
    assert proxy.stop() == 0


def test_a_crash_after_both_fins_resets_the_end_that_lacks_bytes(network):
    proxy = network.start("gateway")
    client, server = network.flow(network.listen())
    client.shutdown(socket.SHUT_WR)
    assert server.recv(1) == b""
    chain(network.client, "prerouting", "meta length > 500 drop")
    server.sendall(bytes(1000))
    server.shutdown(socket.SHUT_WR)
    wait_until(lambda: "closing" in proxy.get("/api/v1/flows")[1])
    proxy.process.kill()
    assert read_to_end(client) == (b"", "reset")
