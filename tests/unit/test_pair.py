"""Two sides of a pair, joined by a scripted link."""

import heapq
import itertools
import os
import random
from ipaddress import ip_address, ip_network

import pytest

from support import packets
from support.packets import ENDS, MS
from warpproxy.config.packets import PacketsConfig
from warpproxy.packets._pair import Pair
from warpproxy.packets._stage import Output, Source
from warpproxy.packets.site import Site
from warpproxy.packets.sodium import new_session

FUZZ_PACKETS = int(os.environ.get("FUZZ_PACKETS", "3000"))
KEY, PORT = bytes(range(32)), 9471


def datagram(number, size=200, version=4):
    return packets.udp(number.to_bytes(4).ljust(size, b"x"), ENDS[version], (5000, 5001))


class Side:
    def __init__(self, key=KEY, version=4):
        self.output, self.delivered, self.plain = Output(), [], 0
        self.stage = Pair(self.output, new_session(key), version, -1, PORT, 60, 200)
        self.stage.turn_on(bytes(16), b"10.1.0.0/24")
        self.due_ns = 0


class Link:
    """`fate` gives a frame from the near side its delay in ms, or None. The way back takes 20."""

    def __init__(self, far_key=KEY, version=4):
        self.near, self.far, self.version = Side(KEY, version), Side(far_key, version), version
        self.now_ns, self.frames, self.fate = 1000 * MS, [], lambda frame: 20
        self._flying, self._order, self.open_tickets = [], itertools.count(1), set()
        self.run(500)

    def feed(self, side, packet, source=Source.QUEUE):
        ticket = next(self._order)
        if source is Source.QUEUE:
            self.open_tickets.add(ticket)
        side.stage.feed(self.now_ns, packet, ticket, source)
        self._collect(side)

    def framed(self, frame):
        return packets.udp(frame, ENDS[self.version], (PORT, PORT))

    def stream(self, count, interval_ms=1.0, size=200):
        sent = [datagram(next(self._order), size, self.version) for _ in range(count)]
        for packet in sent:
            self.feed(self.near, packet)
            self.run(interval_ms)
        return sent

    def run(self, ms):
        end_ns = self.now_ns + round(ms * MS)
        while True:
            arrival_ns = self._flying[0][0] if self._flying else end_ns
            self.now_ns = max(
                self.now_ns, min(arrival_ns, self.near.due_ns, self.far.due_ns, end_ns)
            )
            while self._flying and self._flying[0][0] <= self.now_ns:
                _, _, name, frame = heapq.heappop(self._flying)
                self.feed(getattr(self, name), self.framed(frame))
            self._collect(self.near)
            self._collect(self.far)
            if self.now_ns == end_ns:
                return

    def _collect(self, side):
        side.due_ns = side.stage.advance(self.now_ns)
        for kind, ticket, *data in side.output.events:
            if kind != "send":
                self.open_tickets.remove(ticket)
                side.plain += kind == "accept"
                side.delivered += [(self.now_ns, packet) for packet in data]
                continue
            delay_ms, name = (self.fate(*data), "far") if side is self.near else (20, "near")
            self.frames += data if side is self.near else []
            if delay_ms is not None:
                due_ns = self.now_ns + round(delay_ms * MS)
                heapq.heappush(self._flying, (due_ns, next(self._order), name, *data))
        side.output.events.clear()

    @property
    def delivered(self):
        return [packet for _, packet in self.far.delivered]


@pytest.mark.parametrize(("version", "size"), [(4, 1452), (6, 1452), (4, 100)])
def test_random_loss_and_reordering_are_repaired(version, size):
    link, rng = Link(version=version), random.Random(size)
    link.fate = lambda _: None if rng.random() < 0.005 else 20 + rng.uniform(-5, 5)
    sent = link.stream(1500, size=size)
    link.run(300)
    assert link.delivered == sent
    assert link.far.stage.totals()["repaired"] > 0
    assert max(map(len, link.frames)) + 48 <= 1280


def test_a_voice_packet_waits_no_longer_than_the_bound():
    link, rng = Link(), random.Random(1)
    link.fate = lambda _: None if rng.random() < 0.02 else 20
    start_ns, sent = link.now_ns, link.stream(3000, 20)
    link.run(300)
    assert len(link.delivered) >= 0.999 * len(sent)
    sent_ns = {packet: start_ns + 20 * MS * index for index, packet in enumerate(sent)}
    added_ms = sorted((at - sent_ns[packet]) / MS - 20 for at, packet in link.far.delivered)
    assert added_ms[len(added_ms) // 2] == 0
    assert added_ms[-1] <= 200 + 20


@pytest.mark.parametrize(("queue_ms", "loss_ratio"), [(30, 0.01), (0, 0.3)])
def test_congestion_reaches_the_endpoints(queue_ms, loss_ratio):
    link, rng = Link(), random.Random(1)
    link.stream(300)
    start_ns = link.now_ns

    def fate(_):
        waited_ms = min((link.now_ns - start_ns) / MS / 10, queue_ms)
        return None if waited_ms == queue_ms and rng.random() < loss_ratio else 20 + waited_ms

    link.fate = fate
    link.stream(1300)
    link.run(300)
    totals = link.far.stage.totals()
    assert totals["congestion_losses"] == 1600 - len(link.delivered) - totals["gaps_given_up"] > 5
    assert totals["repaired"] <= (0 if queue_ms else totals["congestion_losses"] / 4)


def test_a_clean_link_is_left_alone_until_a_probe_is_lost():
    link = Link()
    link.stream(2200)
    assert link.near.plain > 100
    link.fate = lambda _: None
    link.feed(link.near, b"", Source.SAMPLE)
    link.fate, plain = lambda _: 20, link.near.plain
    link.run(500)
    sent = link.stream(10)
    link.run(100)
    assert (link.near.plain, link.delivered[-10:]) == (plain, sent)


def test_a_wrong_key_or_a_silent_partner_means_plain_forwarding():
    strangers = Link(far_key=bytes(32))
    strangers.stream(5)
    assert strangers.near.stage.totals()["carried"] == 0 < strangers.far.stage.totals()["forged"]

    link = Link()
    link.fate = lambda _: None
    link.run(1200)
    link.stream(5)
    assert link.near.plain == 5


def test_no_frame_is_taken_twice_or_by_a_later_process():
    link = Link()
    sent = link.stream(50)
    link.run(100)
    recorded = list(link.frames)
    for restarted in ("", "near", "far"):
        if restarted:
            setattr(link, restarted, Side())
            link.run(1200)
        before = link.delivered
        for frame in recorded:
            link.feed(link.far, link.framed(frame))
            link.feed(link.near, link.framed(frame))
        link.run(300)
        assert link.delivered == before
        assert link.near.delivered == []
        sent = link.stream(5)
        link.run(100)
        assert link.delivered == before + sent


def test_a_congestion_mark_on_a_frame_reaches_its_packet():
    link = Link()
    link.fate = lambda _: None
    packet = bytearray(datagram(1))
    packet[1] = 2
    link.feed(link.near, bytes(packet))
    marked = bytearray(link.framed(link.frames[-1]))
    marked[1] = 3
    link.feed(link.far, bytes(marked))
    (delivered,) = link.delivered
    assert (delivered[1], packets.checksum(delivered[:20])) == (3, bytes(2))


def test_spoilt_frames_deliver_nothing_that_was_not_sent():
    link, rng, sent = Link(), random.Random(1), set()

    def fate(frame):
        link.feed(link.far, link.framed(packets.spoil(frame, rng)))
        return None if rng.random() < 0.05 else rng.uniform(0, 80)

    link.fate = fate
    for number in range(FUZZ_PACKETS):
        packet = datagram(number, rng.randrange(4, 1600))
        sent.add(packet := packets.spoil(packet, rng) if rng.random() < 0.2 else packet)
        link.feed(link.near, packet)
        link.run(rng.random())
    link.fate = lambda _: None
    link.run(400)
    assert len(set(link.delivered)) == len(link.delivered) > FUZZ_PACKETS / 2
    assert all(any(s.startswith(d) for s in sent) for d in set(link.delivered) - sent)
    assert link.far.stage.totals()["held_bytes"] == 0
    assert link.open_tickets == set()


def test_a_site_is_read_back_and_nonsense_is_left_out():
    site = Site((ip_address("fd00::1"),), (ip_network("10.0.0.0/8"), ip_network("fd00::/64")))
    assert Site.parse(bytes(site)) == site
    nonsense = b" 0.0.0.0/0 224.0.0.0/4 fd00::%x}/64 10.0.0.1/8 }; \xff 127.0.0.1"
    assert Site.parse(bytes(site) + nonsense) == site


@pytest.mark.parametrize(
    ("text", "is_good"),
    [(f"\ufeff{KEY.hex().upper()}\r\n", True), (KEY.hex()[1:], False), ("z" * 64, False)],
)
def test_key_files(tmp_path, text, is_good):
    (path := tmp_path / "key").write_text(text)
    settings = {"pair": "192.0.2.1", "pair_key_file": path}
    if is_good:
        assert PacketsConfig(**settings).read_pair_key() == KEY
    else:
        with pytest.raises(ValueError, match="64 hex digits"):
            PacketsConfig(**settings)
