"""Running out of things, dead peers and timers."""

import os
import resource
import select
import socket
import time

import pytest

from support import free_port, wait_until
from support.wires import (
    PUMPS,
    TIMEOUT_S,
    Wire,
    fill,
    forward_wire,
    in_background,
    payload,
    read_exactly,
    read_to_end,
    reset,
    send_and_end,
    unacknowledged_bytes,
    unread_bytes,
)
from warpbench.namespaces import connect

BULK = payload(24 << 20)
BOTH_DIALLERS = pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])


def descriptors(wire):
    return len(os.listdir(f"/proc/{wire.proxy.process.pid}/fd"))


def assert_carries_bulk(client, server):
    in_background(client.sendall, BULK[:500_000])
    assert read_exactly(server, 500_000) == BULK[:500_000]


def assert_refused(wire):
    with pytest.raises(ConnectionResetError):
        wire.dial().recv(1)


def assert_not_spinning(proxy):
    before_s = proxy.cpu_s()
    time.sleep(0.4)
    assert proxy.cpu_s() - before_s < 0.1


@BOTH_DIALLERS
def test_past_the_flow_limit(host):
    with forward_wire(env={"WARPPROXY_RELAY_MAX_FLOWS": "3"}, target_host=host) as wire:
        pairs = []
        for count in (1, 2, 3):
            pairs.append(wire.connect())
            wait_until(lambda count=count: wire.flow_count() == count)
        assert_refused(wire)
        assert_carries_bulk(*pairs[0])
        assert wire.metric('warpproxy_flows_refused_total{limit="flows"}') == 1
        wait_until(lambda: "turned away 1 connection: the flow limit" in wire.proxy.log)
        reset(pairs[0][0])
        wait_until(lambda: wire.flow_count() == 2)
        assert_carries_bulk(*wire.connect())


@BOTH_DIALLERS
def test_out_of_descriptors(host):
    with forward_wire(target_host=host) as wire:
        pair = wire.connect()
        wait_until(lambda: wire.flow_count() == 1)
        pid = wire.proxy.process.pid
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        taken = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
        lowest_free = min(set(range(len(taken) + 1)) - taken)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
        for _ in range(3):
            assert_refused(wire)
        assert_carries_bulk(*pair)

        # Now not even the spare descriptor can be had again.
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        waiting = wire.dial()
        assert_not_spinning(wire.proxy)
        assert_carries_bulk(*pair)
        wait_until(lambda: "out of descriptors" in wire.proxy.log)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        # The limit may have been lifted just as the spare descriptor was being tried.
        if select.select([waiting, wire.listener], [], [], TIMEOUT_S)[0] != [waiting]:
            assert_carries_bulk(waiting, wire.accept())
        assert_carries_bulk(*wire.connect())
        assert wire.metric('warpproxy_flows_refused_total{limit="descriptors"}') >= 3
        assert wire.metric("warpproxy_pipe_shortages_total") > 0


@pytest.mark.slow
def test_stalled_flows_need_no_pipe_and_idle_pipes_are_closed():
    with forward_wire("--workers", 1, env={"WARPPROXY_RELAY_MAX_PIPES": "1"}) as wire:
        stalled = [wire.connect() for _ in range(3)]
        sent = [fill(sender, BULK, 0.1) for sender, _ in stalled]
        assert wire.metric("warpproxy_pipe_shortages_total") == 0
        for (_, reader), size in zip(stalled, sent, strict=True):
            assert read_exactly(reader, size) == BULK[:size]
        assert wire.metric('warpproxy_relayed_bytes_total{direction="to_server"}') == sum(sent)
        assert 0 < wire.metric("warpproxy_spliced_bytes_total") < sum(sent)
        wait_until(lambda: wire.metric("warpproxy_pipes") == 0)


@pytest.fixture
def far_wire(own_namespace, new_namespace, start_proxy):
    """A proxy in a namespace of its own, with the server across a veth."""
    near, far = new_namespace(), new_namespace()
    connect(near, "10.7.0.1/24", far, "10.7.0.2/24")
    with far.entered():
        listener = socket.create_server(("10.7.0.2", 80))
    wire = Wire(listener, ("127.0.0.1", 8000), near)

    def start(**settings):
        env = {f"WARPPROXY_RELAY_{key.upper()}": str(value) for key, value in settings.items()}
        wire.proxy = start_proxy("--forward", "127.0.0.1:8000=10.7.0.2:80", namespace=near, env=env)
        return wire, near, far

    yield start
    wire.reset_all()
    listener.close()


def test_out_of_ports(far_wire):
    wire, near, _ = far_wire()
    near.sysctl({"net.ipv4.ip_local_port_range": "40000 40001"})

    def dial_from(port):
        client = near.socket()
        client.bind(("127.0.0.1", port))
        client.settimeout(TIMEOUT_S)
        client.connect(wire.address)
        return client

    with dial_from(5001) as first, wire.accept() as server, dial_from(5002), wire.accept():
        with pytest.raises(ConnectionResetError), dial_from(5003) as third:
            third.recv(1)
        assert_carries_bulk(first, server)
    near.sysctl({"net.ipv4.ip_local_port_range": "40000 50000"})
    assert wire.metric('warpproxy_flows_refused_total{limit="ports"}') == 1
    wait_until(lambda: "out of local ports" in wire.proxy.log)


@pytest.mark.slow
def test_keepalives_find_a_dead_peer_and_a_dial_times_out(far_wire):
    wire, _, far = far_wire(
        keepalive_idle_s=1, keepalive_interval_s=1, keepalive_probes=1, connect_timeout_s=0.5
    )
    client, server = wire.connect()
    assert_carries_bulk(client, server)
    wait_until(lambda: wire.flows()[0]["idle_s"] > 0.3)
    far.ip("address flush dev eth0")
    late = wire.dial()
    assert read_to_end(late) == (b"", "reset")
    assert read_to_end(client) == (b"", "reset")
    assert wire.metric('warpproxy_flows_ended_total{outcome="timeout"}') == 1
    assert wire.metric('warpproxy_flows_ended_total{outcome="dial_failed"}') == 1


@BOTH_DIALLERS
def test_a_refused_dial_resets_the_client(start_proxy, host):
    port, closed_port = free_port(), free_port()
    proxy = start_proxy("--forward", f"127.0.0.1:{port}={host}:{closed_port}")
    with pytest.raises(ConnectionResetError), socket.create_connection(("127.0.0.1", port)) as sock:
        sock.recv(1)
    wait_until(lambda: f"last to {host}:{closed_port}: Connection refused" in proxy.log)


def test_the_connect_timeout_ends_with_the_dial_and_idling_is_free():
    with forward_wire(env={"WARPPROXY_RELAY_CONNECT_TIMEOUT_S": "0.1"}) as wire:
        sender, reader = wire.connect()
        sent = fill(sender, BULK)
        before = descriptors(wire)
        for _ in range(200):
            client, server = wire.connect()
            client.sendall(b"x")
            read_exactly(server, 1)
        assert abs(descriptors(wire) - before - 400) <= 4
        assert_not_spinning(wire.proxy)
        time.sleep(0.5)
        assert read_exactly(reader, sent) == BULK[:sent]


@pytest.mark.slow
def test_an_idle_timeout_resets_only_idle_flows():
    with forward_wire(env={"WARPPROXY_RELAY_IDLE_TIMEOUT_S": "1"}) as wire:
        idle, busy = wire.connect(), wire.connect()
        ending = in_background(read_to_end, idle[0])
        wait_until(lambda: assert_carries_bulk(*busy) or ending.done())
        assert ending.result() == (b"", "reset")
        assert_carries_bulk(*busy)


@pytest.mark.parametrize("pump", PUMPS)
@pytest.mark.slow
def test_a_peer_that_has_not_read_when_the_other_resets(pump):
    with forward_wire(env={**PUMPS[pump], "WARPPROXY_RELAY_RESET_TIMEOUT_S": "1"}) as wire:
        survivors = []
        for _ in range(3):
            sender, survivor = wire.connect()
            survivors.append((survivor, fill(sender, BULK, 0.1) - unacknowledged_bytes(sender)))
            reset(sender)
        (silent, silent_bytes), (deaf, _), (polite, polite_bytes) = survivors

        polite.sendall(BULK[:8_000_000])
        data, ending = read_to_end(polite)
        assert (data[:polite_bytes], ending) == (BULK[:polite_bytes], "reset")
        with pytest.raises(ConnectionResetError):
            deaf.sendall(BULK * 3)
        data, ending = read_to_end(silent)
        assert (data[:silent_bytes], ending) == (BULK[:silent_bytes], "reset")


@pytest.mark.parametrize("pump", PUMPS)
@pytest.mark.slow
def test_the_backlog_behind_a_slow_reader_is_a_fraction_of_a_second(pump):
    with forward_wire(env=PUMPS[pump]) as wire:
        sender, reader = wire.connect()
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        sent = received = 0
        backlogs = []
        while received < 4_000_000:
            sent += fill(sender, memoryview(BULK)[sent:], 0.02)
            received += len(read_exactly(reader, 80_000))
            backlogs.append(sent - unacknowledged_bytes(sender) - unread_bytes(reader) - received)
        assert 0 < sorted(backlogs[-15:])[7] < 600_000
        in_background(send_and_end, sender, BULK[sent:])
        assert read_to_end(reader) == (BULK[received:], "end")
