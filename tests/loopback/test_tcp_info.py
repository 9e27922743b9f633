"""Reports made from TCP_INFO, which is all there is where eBPF is not allowed."""

import os
import socket
from ipaddress import IPv6Address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import wait_until
from support.wires import direct_wire, fill, payload
from warpproxy.congestion import Report
from warpproxy.congestion.engine import Engine
from warpproxy.congestion.kernel.tcp_info import Sampler, difference, parse
from warpproxy.congestion.report import ReportFlag

raw_infos = st.binary(max_size=40) | st.binary(min_size=232, max_size=300)


def read(sock):
    return parse(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 512))


def deliver(client, server, size_bytes):
    client.sendall(payload(size_bytes))
    while size_bytes:
        size_bytes -= len(server.recv(size_bytes))
    wait_until(lambda: not read(client).unacked_packets)


def test_the_fields_are_the_kernels():
    with direct_wire() as wire:
        client, server = wire.connect()
        deliver(client, server, 5000)
        info = read(client)
        assert (info.sent_bytes, info.acked_bytes) == (5000, 5001)  # the SYN counts
        assert info.segment_bytes == client.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        assert 0 < info.min_rtt_us <= info.rtt_us < 1_000_000
        assert info.peer_window_bytes > 5000
        assert (info.ca_state, info.unsent_bytes, info.marked_packets) == (0, 0, 0)


def test_a_socket_is_followed_until_it_goes():
    sampler = Sampler()
    with direct_wire() as wire:
        client, server = wire.connect()
        assert not list(sampler.sample([client.fileno()], 1000))
        deliver(client, server, 5000)
        [report] = sampler.sample([client.fileno()], 3000)
        assert IPv6Address(report.peer) == IPv6Address("::ffff:127.0.0.1")
        assert (report.span_us, report.sent_bytes, report.delivered_bytes) == (2000, 5000, 5000)

        fill(client, payload(32 << 20))
        wait_until(lambda: not read(client).peer_window_bytes)
        [blocked] = sampler.sample([client.fileno()], 4000)
        assert blocked.flags & ReportFlag.RECEIVER_LIMITED

        [last] = sampler.sample([], 5000)
        assert (last.flow_id, last.flags) == (report.flow_id, ReportFlag.CLOSED)


def test_a_reused_descriptor_is_another_flow():
    sampler = Sampler()
    with direct_wire() as wire:
        (first, _), (second, _) = wire.connect(), wire.connect()
        list(sampler.sample([first.fileno()], 1000))
        os.dup2(second.fileno(), first.fileno())
        assert [r.flags for r in sampler.sample([first.fileno()], 2000)] == [ReportFlag.CLOSED]


def test_other_descriptors_are_passed_over_and_left_open():
    with open(os.devnull) as file, socket.socket(socket.AF_UNIX) as unix, socket.socket() as idle:
        descriptors = [file.fileno(), unix.fileno(), idle.fileno()]
        sampler = Sampler()
        for now_us in (1000, 2000):
            assert not list(sampler.sample([*descriptors, -1, 19_999], now_us))
        assert all(map(os.fstat, descriptors))


@settings(deadline=None, derandomize=True)
@given(raw_infos, raw_infos)
def test_any_two_readings_make_a_report_that_the_engine_takes(before, after):
    report = difference(parse(before), parse(after), Report(10**9, span_us=1000))
    assert all(0 <= count < 2**32 for count in report[2:])
    Engine(steers=False).take(report)


@pytest.mark.parametrize(("overtaken", "is_flagged"), [(0, False), (2, False), (10, True)])
def test_reordering_is_judged_by_the_span_alone(overtaken, is_flagged):
    """Of 100 packets, after a terabyte."""
    before = parse(b"")._replace(segment_bytes=1448, acked_bytes=10**12, reordered_packets=500)
    after = before._replace(acked_bytes=10**12 + 144_800, reordered_packets=500 + overtaken)
    assert bool(difference(before, after, Report(0)).flags & ReportFlag.REORDERED) == is_flagged
