"""What the relay holds, read from its own sockets."""

import contextlib
import fcntl
import random
import socket
import struct
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pytest

from support import require_root, wait_until
from support.wires import (
    TIMEOUT_S,
    fill,
    in_background,
    payload,
    read_exactly,
    read_to_end,
    reset,
    send_and_end,
    unacknowledged_bytes,
    unread_bytes,
)
from warpbench.linkspec import LinkSpec
from warpbench.testbed import SERVER_ADDRESS, SITE_ADDRESS, Testbed
from warpproxy.config.relay import RelayConfig
from warpproxy.relay import Mode, Relay, loopback
from warpproxy.relay.budget import cgroup_limit_bytes
from warpproxy.relay.saved import SavedFlow

BULK = payload(16 << 20)
ALLOWANCE_BYTES = 256 << 10
SO_MEMINFO = 55
SIOCOUTQNSD = 0x894B


class Flow(NamedTuple):
    """The two ends, and between them second handles on the relay's legs."""

    client: socket.socket
    client_leg: socket.socket
    server_leg: socket.socket
    server: socket.socket


class Rig:
    def __init__(self, stack, workers=1, **settings):
        self.stack = stack
        self.relay = Relay(RelayConfig(workers=workers, **settings), b"cubic")
        stack.callback(self.relay.close)

    def pair(self, listening_host, address, dialling_host, receive_bytes=None):
        with listening_host.socket() as listener:
            loopback.limit_segments(listener, address)
            if receive_bytes:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
            listener.bind((address, 0))
            listener.listen()
            dialled = dialling_host.socket()
            dialled.settimeout(TIMEOUT_S)
            dialled.connect(listener.getsockname())
            accepted = listener.accept()[0]
        for sock in (accepted, dialled):
            sock.settimeout(TIMEOUT_S)
            self.stack.callback(reset, sock)
        return accepted, dialled

    def flow(self, client_pair, server_pair, state=None):
        flow = Flow(*reversed(client_pair), *reversed(server_pair))
        legs = flow.client_leg.dup(), flow.server_leg.dup()
        for leg in legs:
            self.relay.prepare(leg)
        if state:
            self.relay.restore(SavedFlow(*legs, Mode.FORWARD, state))
        else:
            self.relay.adopt(*legs, Mode.FORWARD)
        return flow

    def local_flow(self, host, state=None):
        return self.flow(*(self.pair(host, "127.0.0.1", host) for _ in range(2)), state)

    def flow_over(self, bed):
        near = self.pair(bed.site, SITE_ADDRESS, bed.client)
        return self.flow(near, self.pair(bed.server, SERVER_ADDRESS, bed.site))

    def testbed(self, **link):
        bed = self.stack.enter_context(Testbed(LinkSpec.parse(link)))
        bed.link.start()
        return bed


@pytest.fixture
def new_rig():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: Rig(stack, **settings)


def unsent_bytes(sock):
    return struct.unpack("i", fcntl.ioctl(sock, SIOCOUTQNSD, bytes(4)))[0]


def queued_bytes(sock):
    """Received and to be sent, with the kernel's overhead."""
    memory = struct.unpack("6I", sock.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, 24))
    return memory[0] + memory[5]


def stream(sender, receiver):
    in_background(sender.sendall, BULK)
    in_background(read_to_end, receiver)


@pytest.mark.parametrize("splice", [True, False])
@pytest.mark.slow
def test_a_slow_link_is_kept_fed_from_a_small_backlog(new_rig, splice):
    rig = new_rig(splice=splice)
    flow = rig.flow_over(rig.testbed(rate=2, rtt=40, buf=40))
    in_background(flow.client.sendall, BULK)
    read_exactly(flow.server, 300_000)
    samples = []
    for _ in range(50):
        read_exactly(flow.server, 3000)
        samples.append((unread_bytes(flow.client_leg), unsent_bytes(flow.server_leg)))
    assert median(map(sum, samples)) < 30_000  # 120 ms
    assert sum(unsent >= 1460 for _, unsent in samples) >= 45


def test_small_messages_stay_whole(new_rig, own_namespace):
    flow = new_rig().local_flow(own_namespace)
    for _ in range(500):
        flow.client.sendall(BULK[:1001])
        assert flow.server.recv(2000) == BULK[:1001]
    segments_out = flow.server_leg.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)[156:]
    assert struct.unpack("I", segments_out)[0] < 510  # tcpi_data_segs_out


@pytest.mark.parametrize("upload", [True, False])
@pytest.mark.slow
def test_a_window_outgrows_the_hosts_limits(new_rig, upload):
    require_root()
    rig = new_rig()
    bed = rig.testbed(rate=50, rtt=100, buf=100)
    bed.site.sysctl({f"net.ipv4.tcp_{kind}mem": "4096 65536 65536" for kind in "rw"})
    flow = rig.flow_over(bed)
    sender = flow.server_leg if upload else flow.server
    stream(*((flow.client, flow.server) if upload else (flow.server, flow.client)))
    wait_until(lambda: unacknowledged_bytes(sender) - unsent_bytes(sender) > 300_000)


@pytest.mark.parametrize("limit_bytes", [2 << 20, 1 << 30])
@pytest.mark.slow
def test_flows_that_stall_at_speed_stay_within_the_limit(new_rig, own_namespace, limit_bytes):
    rig = new_rig(max_buffer_bytes=limit_bytes)
    flows = [rig.local_flow(own_namespace) for _ in range(4)]
    sizes = []
    for flow in flows:
        reading = in_background(read_exactly, flow.server, len(BULK))
        flow.client.sendall(BULK)
        assert reading.result(TIMEOUT_S) == BULK
        sizes.append(fill(flow.client, BULK, 0.05))
    held = sum(queued_bytes(flow.client_leg) + queued_bytes(flow.server_leg) for flow in flows)
    allowances = len(flows) * ALLOWANCE_BYTES
    stats = rig.relay.stats()
    assert held - allowances <= stats.buffer_bytes <= limit_bytes
    # With room to spare, the same flows hold more than the small limit.
    is_small = limit_bytes == 2 << 20
    assert (held <= (2 << 20) + allowances) == (stats.buffer_shortages > 0) == is_small
    for flow, size in zip(flows, sizes, strict=True):
        assert read_exactly(flow.server, size) == BULK[:size]
        reset(flow.client)
    wait_until(lambda: rig.relay.stats().buffer_bytes == 0)


@pytest.mark.slow
def test_idle_flows_give_memory_back_when_it_is_short(new_rig, own_namespace):
    rig = new_rig()
    flow = rig.local_flow(own_namespace)
    for _ in range(2):
        in_background(flow.client.sendall, BULK)
        assert read_exactly(flow.server, len(BULK)) == BULK
        assert rig.relay.stats().buffer_bytes > 1 << 19
        rig.relay.configure(RelayConfig(max_buffer_bytes=1 << 20))
        wait_until(lambda: rig.relay.stats().buffer_bytes == 0)
        rig.relay.configure(RelayConfig())


def test_a_saved_flow_that_holds_a_whole_pipe_goes_on(new_rig, own_namespace):
    def leg(held):
        return {
            "stream": 0,
            "broken": False,
            "error": 0,
            "bytes_read": 5_000_000 + len(held),
            "bytes_passed": 5_000_000,
            "unsent_limit_bytes": 2_000_000,
            "window": 1,
            "defers_fin": False,
            "held": held,
            "held_is_urgent": False,
        }

    held = payload(1 << 20, seed=1)
    state = {"connecting": False, "age_us": 9, "idle_us": 1, "discarded_bytes": 0, "slot": None}
    flow = new_rig().local_flow(own_namespace, {**state, "legs": [leg(held), leg(b"")]})
    in_background(send_and_end, flow.client, BULK)
    assert read_to_end(flow.server) == (held + BULK, "end")


def open_pipes():
    return {int(path.name) for path in Path("/proc/self/fd").iterdir() if path.is_fifo()}


def stall_with_bytes_in_a_pipe(rig, host):
    """The relay reads only what the sink has room for, so the room must vanish behind its back."""
    pairs = [rig.pair(host, "127.0.0.1", host, size) for size in (None, 4096)]
    others = open_pipes()
    flow = rig.flow(*pairs)

    def stalls():
        flow.client.sendall(BULK[:50_000])
        read_exactly(flow.server, 50_000)
        flow.server_leg.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        size = fill(flow.client, BULK[:200_000], 0.05)
        time.sleep(0.05)
        if any(map(unread_bytes, open_pipes() - others)):
            return size
        read_exactly(flow.server, size)
        return None

    return flow, wait_until(stalls)


def test_bytes_in_a_pipe_are_handed_over(new_rig, own_namespace):
    old, new = new_rig(), new_rig()
    flow, size = stall_with_bytes_in_a_pipe(old, own_namespace)
    saved = old.relay.export_flow()
    assert saved.state["legs"][0]["held"]
    new.relay.restore(saved)
    assert read_exactly(flow.server, size) == BULK[:size]


def test_a_pipe_never_carries_one_flows_bytes_to_another(new_rig, own_namespace):
    rig = new_rig(max_pipes=1)
    stalled, _ = stall_with_bytes_in_a_pipe(rig, own_namespace)
    for spliced in (False, True):
        before = rig.relay.stats()
        other = rig.local_flow(own_namespace)
        in_background(other.client.sendall, BULK[::-1])
        assert read_exactly(other.server, len(BULK)) == BULK[::-1]
        after = rig.relay.stats()
        assert (after.bytes_spliced > before.bytes_spliced) == spliced
        assert (after.pipe_shortages == before.pipe_shortages) == spliced
        reset(stalled.server)
        wait_until(lambda: rig.relay.stats().flows_ended["reset"] == 1)


@pytest.mark.parametrize("splice", [True, False])
def test_flows_lose_nothing_as_they_move_between_workers(new_rig, own_namespace, splice):
    rig = new_rig(workers=3, splice=splice)
    flows = [rig.local_flow(own_namespace) for _ in range(7)]
    ids = [flow.id for flow in rig.relay.flows()]
    ends = [end for flow in flows[1:] for end in (flow.client, flow.server)]
    chance = random.Random(1)
    while rig.relay.stats().flows_moved < 50:
        reads = [in_background(read_exactly, end, 1 << 20) for end in ends]
        for end in ends:
            in_background(end.sendall, BULK[: 1 << 20])
        while not all(read.done() for read in reads):
            rig.relay._engine.move_busy_flows(*chance.sample(range(3), 2), chance.choice([1, 2]))
            time.sleep(0.001)
        assert all(read.result() == BULK[: 1 << 20] for read in reads)
    assert [rig.relay.flows(after_id, 1)[0].id for after_id in [0, *ids[:-1]]] == ids
    for flow in flows:
        flow.client.shutdown(socket.SHUT_WR)
        assert read_to_end(flow.server) == (b"", "end")
        flow.server.shutdown(socket.SHUT_WR)
    wait_until(lambda: rig.relay.stats().flows_ended["closed"] == len(flows))
    assert rig.relay.stats().buffer_bytes == rig.relay.flow_count == 0


def test_the_lowest_cgroup_limit_counts(tmp_path):
    (tmp_path / "a/b/c").mkdir(parents=True)
    for group, limit in {"a": "1000", "a/b": "max", "a/b/c": "2000"}.items():
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
    assert cgroup_limit_bytes(tmp_path, "1:cpu:/x\n0::/a/b/c\n") == 1000
    assert cgroup_limit_bytes(tmp_path, "0::/\n") is None
    assert cgroup_limit_bytes(tmp_path / "a/b/c", "0::/\n") == 2000
