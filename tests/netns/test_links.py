"""Real packets through the bench's links."""

import socket
import statistics
import struct
import threading
import time
from contextlib import suppress

import pytest

from support import wait_until
from warpbench.contenders import CONTENDERS
from warpbench.links import devices
from warpbench.linkspec import LinkSpec
from warpbench.runner import run_trial
from warpbench.scenario import Scenario
from warpbench.testbed import SERVER_ADDRESS, SERVER_ADDRESS_V6, Testbed
from warpbench.trial import Trial
from warpbench.workloads.plan import plan_of
from warpbench.workloads.traffic import Pattern, Route, Traffic

SO_TIMESTAMPNS = 35


@pytest.fixture(params=["tun", "veth"])
def kind(request, monkeypatch):
    if request.param == "veth":
        monkeypatch.setattr(devices, "_TUN", "/nonexistent")
    return "emulator"


def probe(testbed, count, gap_s):
    """The (number, one-way delay in ms) of each datagram that arrives, in that order."""
    arrived = []
    with (
        testbed.client.socket(kind=socket.SOCK_DGRAM) as sender,
        testbed.server.socket(kind=socket.SOCK_DGRAM) as receiver,
    ):
        receiver.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        receiver.settimeout(0.5)
        receiver.bind(("", 9))

        def receive():
            with suppress(TimeoutError):
                while True:
                    data, [(_, _, stamp)], _, _ = receiver.recvmsg(2000, 100)
                    number, sent_ns = struct.unpack("qq", data)
                    seconds, nanoseconds = struct.unpack("qq", stamp)
                    arrived.append((number, (seconds * 10**9 + nanoseconds - sent_ns) / 1e6))

        thread = threading.Thread(target=receive)
        thread.start()
        for number in range(count):
            sender.sendto(struct.pack("qq", number, time.time_ns()), (SERVER_ADDRESS, 9))
            time.sleep(gap_s)
        thread.join()
    return arrived


@pytest.mark.parametrize("reorder", [False, True])
@pytest.mark.slow
def test_delay_jitter_and_loss(kind, reorder):
    spec = LinkSpec(rtt_ms=100, jitter_ms=10, reorder=reorder, loss_pct=10)
    with Testbed(spec, kind=kind) as testbed:
        testbed.link.start()
        numbers, delays_ms = zip(*probe(testbed, 500, 0.001), strict=True)
    assert len(numbers) == pytest.approx(450, abs=30)
    assert (list(numbers) != sorted(numbers)) == reorder
    if reorder:
        first, median, third = statistics.quantiles(delays_ms)
        assert median == pytest.approx(50, abs=4)
        assert third - first == pytest.approx(13.5, abs=4)


# The proxy's socket is next to the link, where TCP small queues could hold the buffer empty.
@pytest.mark.parametrize("contender", ["cubic", "proxy-cubic"])
@pytest.mark.slow
def test_tcp_fills_the_rate_and_the_buffer(kind, contender):
    scenario = Scenario(link=LinkSpec(rate_mbps=5, rtt_ms=10, buffer_ms=100), duration_s=2)
    run = run_trial(Trial("", scenario, CONTENDERS[contender], 1, kind))
    assert (run.problems, run.algorithms) == ([], ["cubic"])
    assert 3.8 < run.figures.goodput_mbps < 4.85
    assert 25 < run.figures.queue_p95_ms <= 101
    assert 25 < max(sample.rtt_ms for sample in run.sender) < 200


@pytest.mark.parametrize(
    ("family", "address", "option"),
    [
        (socket.AF_INET, SERVER_ADDRESS, (socket.IPPROTO_IP, socket.IP_TOS, socket.IP_RECVTOS)),
        (
            socket.AF_INET6,
            SERVER_ADDRESS_V6,
            (socket.IPPROTO_IPV6, socket.IPV6_TCLASS, socket.IPV6_RECVTCLASS),
        ),
    ],
)
def test_only_ecn_capable_packets_are_marked_and_they_stay_valid(family, address, option):
    level, send_class, receive_class = option
    classes = [0xB8, 0xB8, 0xBA, 0xB9]
    with (
        Testbed(LinkSpec(rate_mbps=1, buffer_ms=500, ecn_ms=1)) as testbed,
        testbed.site.socket(family, socket.SOCK_DGRAM) as sender,
        testbed.server.socket(family, socket.SOCK_DGRAM) as receiver,
    ):
        receiver.setsockopt(level, receive_class, 1)
        receiver.settimeout(5)
        receiver.bind(("", 9))
        for traffic_class in classes:
            sender.setsockopt(level, send_class, traffic_class)
            sender.sendto(bytes(1400), (address, 9))
        testbed.link.start()
        assert [receiver.recvmsg(2000, 100)[1][0][2][0] for _ in classes] == [184, 184, 187, 187]


@pytest.mark.slow
def test_ports_choose_the_bottleneck():
    scenario = Scenario(
        link=LinkSpec(rate_mbps=10, rtt_ms=10), second_link=LinkSpec(rate_mbps=2), duration_s=2
    )
    run = run_trial(Trial("", scenario, CONTENDERS["proxy-cubic"], 1))
    rates = [statistics.mean(series) for series in run.goodput_mbps.values()]
    assert rates == pytest.approx([9, 1.7], rel=0.2)
    assert run.figures.fill == pytest.approx(0.88, abs=0.12)


@pytest.mark.slow
def test_flows_come_and_go_as_planned():
    scenario = Scenario(
        link=LinkSpec(rate_mbps=10, rtt_ms=10), senders=2, churn=1, churn_s=0.5, duration_s=2.5
    )
    run = run_trial(Trial("", scenario, CONTENDERS["cubic"], 1))
    visits = plan_of(scenario, 1).flows[1].visits
    moved = [index / 10 for index, mbps in enumerate(run.goodput_mbps["2"]) if mbps]
    assert run.problems == []
    assert len(visits) > 1
    assert all(any(start - 0.1 < at < end + 0.1 for start, end in visits) for at in moved)
    assert all(any(start - 0.1 < at < end for at in moved) for start, end in visits[:2])


def test_an_emulator_that_falls_behind_says_so():
    with Testbed(LinkSpec()) as testbed, testbed.site.socket(kind=socket.SOCK_DGRAM) as sender:
        for _ in range(devices._QUEUE_PACKETS + 10):
            sender.sendto(b"", (SERVER_ADDRESS, 9))
        testbed.link.start()
        report = testbed.link.stop()
    assert report.fell_behind
    assert report.lag.lost_packets >= 10


@pytest.mark.parametrize("skipped_bytes", [0, 4096])
def test_the_receiver_notices_missing_bytes(skipped_bytes):
    pattern = Pattern(1)
    with Testbed(LinkSpec(rtt_ms=1)) as testbed, Traffic(testbed.link, 1) as traffic:
        testbed.link.start()
        connections = traffic.receive(testbed.server, 9)
        traffic.upload(Route(testbed.client, SERVER_ADDRESS, 9, "cubic"), 1_200_000)
        wait_until(lambda: connections and connections[0].total_bytes == 1_200_000)
        with testbed.client.socket() as sender:
            sender.connect((SERVER_ADDRESS, 9))
            sender.sendall(bytes(pattern.chunk(0, 8192)) + pattern.chunk(8192 + skipped_bytes, 8))
            wait_until(lambda: traffic.problems or connections[-1].total_bytes == 8200)
        assert ["wrong bytes" in text for text in traffic.problems] == [True] * bool(skipped_bytes)
