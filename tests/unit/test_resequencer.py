import os
import random

import pytest

from support import packets
from support.packets import ENDS, MS
from warpproxy.capture.timestamps import TICK_MS
from warpproxy.packets import _resequencer
from warpproxy.packets._resequencer import Protocol, Resequencer
from warpproxy.packets._stage import Output, Source
from warpproxy.packets.downloads import explain
from warpproxy.packets.ordering import PeerOrder
from warpproxy.packets.receivers import Reception
from warpproxy.packets.service import Duty

FUZZ_PACKETS = int(os.environ.get("FUZZ_PACKETS", "10000"))


def tcp(number, ends=ENDS[4]):
    return packets.segment(100 * number, timestamp=number % 2**32, ends=ends)


KINDS = [
    (Protocol.TCP, tcp),
    (Protocol.ESP, packets.esp),
    (Protocol.ESP, packets.esp_in_udp),
    (Protocol.WIREGUARD, packets.wireguard),
]


class Rig:
    def __init__(self, protocol, max_hold_ms=60):
        self.output = Output()
        self.stage = Resequencer(self.output, protocol, max_hold_ms)
        self.now_ns = 1000 * MS

    def feed(self, packet, ticket=0, after_ms=0.0, source=Source.QUEUE):
        self.wait(after_ms)
        self.stage.feed(self.now_ns, packet, ticket, source)
        return self.passed()

    def wait(self, ms):
        self.now_ns += round(ms * MS)
        self.stage.advance(self.now_ns)

    def passed(self):
        tickets = [ticket for _, ticket in self.output.events]
        self.output.events.clear()
        return tickets

    def teach(self, make, source=Source.QUEUE):
        """Packets 900 to 1199, every other one 10 ms late."""
        for number in range(900, 1200, 2):
            self.feed(make(number + 1), source=source)
            self.feed(make(number), after_ms=10, source=source)

    @property
    def hold_ms(self):
        return max(hold_ns for *_, hold_ns, _ in self.stage.peers(self.now_ns)) / MS


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize(("protocol", "make"), KINDS)
def test_a_shuffled_stream_leaves_in_order_even_as_its_counter_wraps(protocol, make, version):
    rng, rig = random.Random(version), Rig(protocol)
    first = 2**32 - 2000
    arrivals = sorted((0.2 * n + rng.uniform(0, 20), n) for n in range(3000))
    order, last_ms = [], 0
    for time_ms, n in arrivals:
        order += rig.feed(make(first + n, ends=ENDS[version]), n, time_ms - last_ms)
        last_ms = time_ms
    assert sorted(order) == list(range(3000))
    assert order[500:] == list(range(500, 3000))


@pytest.mark.parametrize(("protocol", "make"), KINDS)
def test_a_gap_is_waited_on_for_the_measured_lateness_and_a_margin(protocol, make):
    rig = Rig(protocol)
    rig.teach(make)
    assert rig.hold_ms == 15
    assert rig.feed(make(1201), 1) == rig.feed(make(1202), 2, after_ms=14.5) == []
    rig.wait(0.5)
    assert rig.passed() == [1, 2]
    assert rig.feed(make(1200), 3) == [3]
    rig.wait(60_000)
    assert rig.hold_ms == 22.5
    for number in range(1203, 1803):
        rig.feed(make(number), after_ms=20)
    assert rig.hold_ms == 0


def test_a_new_tunnel_is_on_probation_and_a_new_tcp_peer_is_not():
    rig, other = Rig(Protocol.ESP), Rig(Protocol.TCP)
    other.feed(tcp(1))
    rig.feed(packets.esp(1))
    assert (rig.hold_ms, other.hold_ms) == (30, 0)
    assert all(rig.feed(packets.esp(number), 1) == [1] for number in range(2, 257))
    assert rig.hold_ms == 0


@pytest.mark.parametrize("timestamps", [True, False])
def test_loss_and_retransmission_are_not_reordering(timestamps):
    rig, sent = Rig(Protocol.TCP), 0
    for base in range(0, 400, 4):
        for number in (base, base + 2, base + 3, base + 1):
            sent += 1
            segment = packets.segment(
                100 * number, timestamp=sent if timestamps else None, identification=sent
            )
            assert rig.feed(segment, sent, after_ms=5) == [sent]
    assert rig.hold_ms == 0
    assert rig.stage.totals()["resent"] == 100


def rig_with_a_gap_given_up():
    """Segment 1200 is lost, and 1201 and 1202 have gone on."""
    rig = Rig(Protocol.TCP)
    rig.teach(tcp)
    rig.feed(tcp(1201))
    assert rig.feed(tcp(1202), 1, after_ms=15) == [0, 1]
    return rig, packets.segment(100 * 1200, timestamp=1204)


def test_a_repair_waits_for_the_data_that_it_has_overtaken():
    rig, repair = rig_with_a_gap_given_up()
    assert rig.feed(repair, 9) == []
    assert rig.feed(tcp(1204), 4, after_ms=1) == []
    assert rig.feed(tcp(1203), 3, after_ms=1) == [3, 4, 9]


@pytest.mark.parametrize("silence_ms", [5, 15])
def test_a_repair_waits_only_until_new_data_has_stopped_for_a_hold(silence_ms):
    rig, repair = rig_with_a_gap_given_up()
    assert rig.feed(repair, 9, silence_ms) == ([9] if silence_ms == 15 else [])
    rig.wait(15 - silence_ms)
    assert rig.stage.totals()["held_bytes"] == 0


def test_another_proxy_is_not_kept_waiting_and_is_soon_left_to_the_kernel():
    rig = Rig(Protocol.TCP)
    rig.teach(tcp)

    def coarse(number):
        return packets.segment(100 * number, timestamp=2 * number | TICK_MS - 1)

    for number in range(1200, 1240):
        rig.feed(coarse(number), after_ms=2)
    assert rig.hold_ms
    for number in range(1240, 7000, 2):
        assert rig.feed(coarse(number + 1), 1, after_ms=2) == [1]
        assert rig.feed(coarse(number), 2, after_ms=2) == [2]
    assert not rig.hold_ms


def test_a_fine_clock_that_looks_coarse_for_one_tick_is_still_put_in_order():
    rig = Rig(Protocol.TCP)
    rig.teach(tcp)
    for tick in (3, 4):
        first = 1200 + 10 * (tick - 3)
        for offset in range(9, -1, -1):
            segment = packets.segment(100 * (first + offset), timestamp=tick * TICK_MS - 1)
            assert rig.feed(segment, offset, after_ms=1) == ([] if offset else list(range(10)))
        rig.feed(packets.segment(100 * first, timestamp=tick * TICK_MS), after_ms=TICK_MS - 10)


def test_nothing_with_an_older_timestamp_follows_a_repair():
    rng, rig = random.Random(1), Rig(Protocol.TCP)
    rig.teach(tcp)
    # The timestamp is the time of sending, in steps of 0.2 ms. A loss is repaired 80 ms later.
    sent = [(n + 400 * (n % 700 == 0), n) for n in range(1200, 6000)]
    order, last_ms = [], 0.2 * 1200
    for time_ms, index in sorted((0.2 * t + rng.uniform(0, 8), i) for i, (t, _) in enumerate(sent)):
        stamp, number = sent[index]
        order += rig.feed(packets.segment(100 * number, timestamp=stamp), index, time_ms - last_ms)
        last_ms = time_ms
    rig.wait(60)
    passed = [sent[index] for index in order + rig.passed()]
    assert sorted(passed) == sorted(sent)
    repaired = 0
    for stamp, number in passed:
        assert stamp >= repaired
        if stamp != number:
            repaired = stamp


def test_samples_teach_the_lateness_and_get_no_verdict():
    rig = Rig(Protocol.ESP)
    rig.teach(packets.esp, Source.SAMPLE)
    assert rig.hold_ms == 15
    assert rig.feed(packets.esp(1300), source=Source.SAMPLE) == []
    # Those in between have gone on unseen.
    assert rig.feed(packets.esp(1400), 1) == [1]


@pytest.mark.parametrize(
    ("protocol", "make", "first"),
    [(Protocol.ESP, packets.esp, 1), (Protocol.WIREGUARD, packets.wireguard, 0)],
)
def test_a_new_key_is_in_order_from_its_first_packet(protocol, make, first):
    rig = Rig(protocol)
    rig.teach(make)
    assert rig.feed(make(first + 1, 0x2000), 2) == []
    assert rig.feed(make(1200), 9) == [9]
    assert rig.feed(make(first, 0x2000), 1) == [1, 2]


def test_one_wild_counter_does_not_end_the_ordering():
    rig = Rig(Protocol.ESP)
    rig.teach(packets.esp)
    rig.feed(packets.esp(10**9))
    for number in range(1200, 1400):
        rig.feed(packets.esp(number), after_ms=1)
    assert rig.feed(packets.esp(1401), 2) == []
    assert rig.feed(packets.esp(1400), 1) == [1, 2]


def test_past_its_bounds_packets_pass():
    rig = Rig(Protocol.ESP)
    rig.teach(packets.esp)
    most = _resequencer.MAX_HELD_PACKETS
    assert not any(rig.feed(packets.esp(1201 + n), n) for n in range(most))
    assert rig.feed(packets.esp(1201 + most), most) == list(range(most + 1))
    for association in range(0x2000, 0x2000 + 2 * _resequencer.MAX_STREAMS):
        assert rig.feed(packets.esp(1, association), 1) == [1]
    assert rig.stage.totals()["over_limit"] > _resequencer.MAX_STREAMS


@pytest.mark.parametrize(("protocol", "make"), KINDS)
def test_whatever_arrives_is_passed_exactly_once_and_in_time(protocol, make):
    rng, rig = random.Random(int(protocol)), Rig(protocol, max_hold_ms=20)
    waiting = {}
    for ticket in range(FUZZ_PACKETS):
        packet = make(ticket + rng.randrange(40), ends=ENDS[rng.choice((4, 6))])
        if protocol == Protocol.TCP and rng.random() < 0.1:
            packet = packets.segment(100 * max(ticket - 90, 0), timestamp=ticket + 40)
        packet = packets.spoil(packet, rng) if rng.random() < 0.3 else packet
        waiting[ticket] = rig.now_ns
        for passed in rig.feed(packet, ticket, rng.random()):
            assert rig.now_ns - waiting.pop(passed) < 23 * MS
    rig.wait(21)
    assert sorted(rig.passed()) == sorted(waiting)
    totals = rig.stage.totals()
    assert totals["held_bytes"] == 0 < min(totals["held"], totals["not_understood"])


@pytest.mark.parametrize(
    ("reception", "order", "diagnosis", "suggests_far_proxy"),
    [
        (Reception(5e6, 40_000, 41_000, 0), PeerOrder(), "healthy", False),
        (Reception(5e6, 40_000, 41_000, 0), PeerOrder(resent_ratio=0.005), "loss", True),
        (Reception(5e6, 40_000, 90_000, 0), PeerOrder(), "congestion", True),
        (Reception(5e6, 40_000, 70_000, 0), PeerOrder(2e4, 3e4, 0.9), "reordering", False),
        (Reception(5e6, 40_000, 70_000, 0), PeerOrder(2e4, 3e4, 0.9, 0.01), "reordering", True),
        (Reception(5e6, 40_000, 90_000, 1 << 20), PeerOrder(), "slow-receiver", False),
    ],
)
def test_a_download_is_explained(reception, order, diagnosis, suggests_far_proxy):
    open_downlink = {"capped_peers": [], "state": "open"}
    report = explain("192.0.2.1", reception, order, Duty.ACTIVE, open_downlink)
    assert report.diagnosis == diagnosis
    assert ("proxy at" in report.action) == suggests_far_proxy
