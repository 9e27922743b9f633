"""What a pair repairs, and what it leaves alone."""

import itertools
import os
import random

import pytest

from support import packets
from support.packets import ENDS, MS
from support.pair import PORT, Gateway, World, ends_of, is_message, payload_of, ports_of, resealed
from warpproxy.packets._pair import Inlet
from warpproxy.packets._stage import Source

FUZZ_PACKETS = int(os.environ.get("FUZZ_PACKETS", "3000"))
PUBLIC = "203.0.113.9"


def lossy(ratio, jitter_ms=0, seed=1):
    rng = random.Random(seed)
    return lambda _: None if rng.random() < ratio else 20 + rng.uniform(-jitter_ms, jitter_ms)


def translate(packet, source=None, destination=None, ports=lambda ports: ports):
    ends = ends_of(packet)
    ends = source or ends[0], destination or ends[1]
    return packets.udp(payload_of(packet), ends, ports(ports_of(packet)))


class Link(World):
    """`near` dials `far`, and sends to it."""

    def __init__(self, fate=lambda _: 20, version=4):
        super().__init__()
        self.ends, self._numbers = ENDS[version], itertools.count()
        self.near, self.far = Gateway(self, *self.ends), Gateway(self, self.ends[1])
        self.near.fate, self.sent_ns = fate, {}
        self.run(1500)

    def datagram(self, size=200, port=5001):
        payload = next(self._numbers).to_bytes(4).ljust(size, b"x")
        return packets.udp(payload, self.ends, (5000, port))

    def stream(self, count, interval_ms=1.0, make=None, **options):
        sent = []
        for _ in range(count):
            sent.append(packet := (make or self.datagram)(**options))
            self.sent_ns[packet] = self.now_ns
            self.near.send(packet)
            self.run(interval_ms)
        return sent

    def warm_up(self, interval_ms=1.0, **options):
        """A flow's first packets pass before it is recognised."""
        self.stream(50, interval_ms, **options)

    def payloads_since(self, sent):
        self.run(400)
        wanted = set(map(payload_of, sent))
        return [each for each in map(payload_of, self.far.delivered) if each in wanted]

    def added_ms_by_arrival(self, port=5001):
        arrivals = ((at, each) for at, each in self.far.arrivals if ports_of(each)[1] == port)
        sent_ns = {payload_of(each): at for each, at in self.sent_ns.items()}
        return [(at - sent_ns[payload_of(each)]) / MS - 20 for at, each in arrivals]

    def added_ms(self, port=5001):
        return sorted(self.added_ms_by_arrival(port))

    @property
    def totals(self):
        return self.far.stage.totals()


def dropping(condition, otherwise=lambda _: 20):
    return lambda packet: (
        None if not is_message(packet) and condition(packet) else otherwise(packet)
    )


@pytest.mark.parametrize(("version", "size"), [(4, 1472), (6, 1451), (4, 100)])
def test_random_loss_and_reordering_are_repaired(version, size):
    link = Link(lossy(0.005, 5, size), version)
    link.warm_up(size=size)
    sent = link.stream(1500, size=size)
    assert link.payloads_since(sent) == list(map(payload_of, sent))
    assert link.totals["repaired"] > 0
    assert max(map(len, link.near.messages)) <= max(size, 576)


@pytest.mark.parametrize("version", [4, 6])
def test_a_repair_has_the_headers_that_its_flow_arrives_with(version):
    link = Link(version=version)
    inside = {4: "10.0.0.7", 6: "fd00::7"}[version]

    def forward(packet):
        return translate(packet, destination=inside, ports=lambda ports: (61000, 443))

    link.route(link.ends[1], link.far, forward, port=5001)
    link.warm_up(size=201)
    lost = link.datagram(201)
    link.near.fate = dropping(lost.__eq__)
    link.near.send(lost)
    link.stream(100, size=201)
    (repair,) = (each for each in link.far.delivered if payload_of(each) == payload_of(lost))
    identification = int.from_bytes(repair[4:6])
    udp = forward(lost)[-209:]
    assert repair == packets.ip(17, udp, (link.ends[0], inside), identification)


@pytest.mark.parametrize("message_ms", [5, 20, 30], ids=["before", "with", "after"])
def test_a_first_flight_is_put_in_order_whenever_the_digests_come(message_ms):
    link, rng = Link(lossy(0, 5)), random.Random(1)
    link.near.fate = lambda packet: message_ms if is_message(packet) else rng.uniform(15, 25)
    link.run(3000)
    sent = link.stream(4, 45) + link.stream(12, 0.01, size=1200)
    assert link.payloads_since(sent) == list(map(payload_of, sent))


def test_esp_is_repaired():
    link, counters = Link(lossy(0.03)), itertools.count()
    link.warm_up(make=lambda: packets.esp(next(counters)))
    sent = link.stream(500, make=lambda: packets.esp(next(counters)))
    link.run(400)
    assert [each[12:] for each in link.far.delivered[-500:]] == [each[12:] for each in sent]
    assert link.totals["repaired"] > 5


@pytest.mark.parametrize("interval_ms", [0.5, 3, 20])
def test_packets_that_are_all_alike_are_repaired_and_never_doubled(interval_ms):
    link = Link(lossy(0.03))
    same = link.datagram()
    link.stream(1500, interval_ms, make=lambda: same)
    link.run(400)
    assert 1500 * 0.995 <= len(link.far.delivered) <= 1500


@pytest.mark.parametrize(("interval_ms", "extra_bytes"), [(10, 52), (20, 66), (60, 80)])
def test_a_call_is_repaired_in_order_and_waits_only_for_a_repair(interval_ms, extra_bytes):
    link = Link(lossy(0.02))
    link.warm_up(interval_ms)
    link.far.arrivals.clear()
    before = len(link.near.messages)
    sent = link.stream(3000, interval_ms, size=172)
    delivered = link.payloads_since(sent)
    assert len(set(delivered)) == len(delivered) >= 0.999 * len(sent)
    # If both a packet and the next digest are lost, the loss is seen too late.
    overtaken = sum(one > other for one, other in itertools.pairwise(delivered))
    assert overtaken <= 0.1 * link.totals["repaired"]
    added_ms = link.added_ms()
    repair_ms = max(interval_ms, 20) + 41
    assert sum(map(bool, added_ms)) <= link.totals["repaired"] * (1 + repair_ms / interval_ms)
    assert added_ms[int(0.99 * len(added_ms))] <= repair_ms
    assert sum(map(len, link.near.messages[before:])) / len(sent) < extra_bytes


@pytest.mark.parametrize("late_ms", [55, 400, 1500])
@pytest.mark.parametrize(("interval_ms", "size"), [(1, 1200), (20, 172)], ids=["bulk", "call"])
def test_a_packet_that_comes_after_its_repair_is_not_delivered_again(late_ms, interval_ms, size):
    link = Link(lossy(0.02))
    link.warm_up(interval_ms, size=size)
    late = link.datagram(size)
    link.near.fate = lambda packet: 40 + interval_ms + late_ms if packet == late else 20
    sent = link.stream(1, interval_ms, lambda: late) + link.stream(100, interval_ms, size=size)
    link.run(late_ms + 200)
    assert link.payloads_since(sent) == list(map(payload_of, sent))
    assert late not in link.far.delivered, "the repair has another identification"
    assert (link.totals["held_bytes"], link.far.queued) == (0, {})


def test_the_first_repair_on_a_clean_link_waits_until_its_original_could_be_stopped():
    link = Link()
    link.far.queues_from_ns = float("inf")
    link.warm_up()
    late = link.datagram()
    link.near.fate = lambda packet: 90 if packet == late else 20
    link.far.queues_from_ns = link.now_ns + 100 * MS
    sent = link.stream(1, make=lambda: late) + link.stream(300)
    assert sorted(link.payloads_since(sent)) == list(map(payload_of, sent))
    assert link.near.stage.totals()["resent"] == 1


@pytest.mark.parametrize("is_partner_alive", [True, False])
def test_a_payload_that_is_sent_again_after_its_repair_is_delivered_again(is_partner_alive):
    link = Link(lossy(0.02))
    link.warm_up()
    again = link.datagram()
    link.near.fate = dropping(again.__eq__)
    link.near.send(again)
    link.stream(100)
    link.near.fate, link.near.is_alive = lambda _: 20, is_partner_alive
    link.run(30)
    link.near.send(again)
    link.run(200)
    assert len(link.payloads_since([again])) == 2


@pytest.mark.parametrize("lost_count", [1, 2, 5])
@pytest.mark.parametrize("interval_ms", [0.01, 3])
def test_the_lost_tail_of_a_burst_is_repaired(lost_count, interval_ms):
    link = Link(lossy(0.02))
    link.warm_up(size=1200)
    link.run(100)
    burst = [link.datagram(1200) for _ in range(10)]
    link.near.fate = dropping(burst[-lost_count:].__contains__)
    link.stream(10, interval_ms, iter(burst).__next__)
    assert link.payloads_since(burst) == list(map(payload_of, burst))


def test_one_flows_repair_does_not_delay_another():
    link, rng = Link(lossy(0.03)), random.Random(2)
    link.near.fate = dropping(lambda packet: ports_of(packet)[1] == 5001 and rng.random() < 0.03)
    ports = itertools.cycle([5001, 5002])
    link.stream(2000, 0.5, make=lambda: link.datagram(1200, next(ports)))
    assert link.added_ms(5001)[-1] > 40
    assert link.added_ms(5002)[-1] < 4


def test_the_backlog_of_a_repair_drains_on_a_host_that_wakes_late():
    link, turn_ns = Link(), 4 * MS

    def until_turn_ms(_):
        return 20 + -link.now_ns % turn_ns / MS

    def act_in_turns(act=link.far.act):
        act()
        link.far.due_ns += -link.far.due_ns % turn_ns

    link.far.act = act_in_turns
    link.near.fate = dropping(
        lambda packet: int.from_bytes(payload_of(packet)[:4]) in (100, 2000), until_turn_ms
    )
    sent = link.stream(5000, 0.5)[1900:]
    assert link.payloads_since(sent) == list(map(payload_of, sent))
    added_ms = link.added_ms_by_arrival()[-len(sent) :][101:]
    assert 40 < max(added_ms) < 70
    assert max(added_ms[-500:]) < 15


def test_a_clean_link_is_not_held_until_a_packet_is_lost():
    link = Link()
    link.stream(500, size=1400)
    assert link.added_ms()[-1] == 0
    assert link.near.stage.totals()["channel_bytes"] < 0.02 * 500 * 1400
    for is_first in (True, False):
        lost = link.datagram(1400)
        link.near.fate = dropping(lost.__eq__)
        sent = link.stream(1, make=lambda lost=lost: lost) + link.stream(300, size=1400)
        delivered = link.payloads_since(sent)
        assert sorted(delivered) == list(map(payload_of, sent))
        assert (delivered[0] == payload_of(lost)) != is_first
        link.warm_up(size=1400)


@pytest.mark.parametrize(
    ("queue_ms", "loss_ratio", "spares_messages"),
    [(30, 0.01, False), (30, 0.01, True), (0, 0.3, False)],
    ids=["one queue", "a queue for each flow", "a policer"],
)
def test_congestion_reaches_the_endpoints(queue_ms, loss_ratio, spares_messages):
    link, rng = Link(), random.Random(1)
    link.stream(300)
    start_ns = link.now_ns

    def fate(packet):
        if spares_messages and is_message(packet):
            return 20
        waited_ms = min((link.now_ns - start_ns) / MS / 10, queue_ms)
        return None if waited_ms == queue_ms and rng.random() < loss_ratio else 20 + waited_ms

    link.near.fate = fate
    link.stream(1300)
    link.run(300)
    totals = link.totals
    assert 1600 - len(link.far.delivered) >= totals["congestion_losses"] > 5
    assert totals["repaired"] <= (0 if queue_ms else totals["congestion_losses"] / 4)


@pytest.mark.parametrize(("loss_ratio", "most_leaked"), [(0, 0), (0.03, 1)])
@pytest.mark.parametrize("interval_ms", [1, 50])
def test_a_flow_that_a_firewall_stops_stays_stopped(loss_ratio, most_leaked, interval_ms):
    link = Link(lossy(loss_ratio))
    link.stream(100, interval_ms)
    link.run(100)
    link.near.fate = dropping(lambda _: True)
    assert len(link.payloads_since(link.stream(100, interval_ms))) <= most_leaked
    assert link.payloads_since(link.stream(100, interval_ms, port=5002)) == []


def test_a_stopped_flow_does_not_borrow_the_headers_of_one_with_the_same_payloads():
    link = Link(lossy(0.03))
    link.near.fate = dropping(lambda packet: ports_of(packet)[1] == 5002)
    for number in range(200):
        for port in (5002, 5001):
            payload = b"secret" if (port, number) == (5002, 150) else bytes(100)
            link.near.send(packets.udp(payload, link.ends, (5000, port)))
        link.run(3)
    link.run(400)
    assert list(map(payload_of, link.far.delivered)) == [bytes(100)] * 200


def test_no_packet_is_repaired_that_is_larger_than_the_path_takes():
    link = Link(lossy(0.03))
    link.near.fate = lambda packet: 20 if len(packet) <= 1000 else None
    sizes = itertools.cycle([972] * 30 + [973])
    link.stream(620, make=lambda: link.datagram(next(sizes)))
    link.run(400)
    assert list(map(len, link.far.delivered)) == [1000] * 600
    assert link.added_ms()[-1] < 40


def test_a_payload_that_the_path_alters_is_not_doubled():
    link, turns = Link(lossy(0.03)), itertools.count()
    link.near.fate = lambda _: 20

    def alter(packet):
        payload = payload_of(packet)
        return packets.udp(payload[:-1] + b"!", link.ends, (5000, 5001))

    link.route(link.ends[1], link.far, lambda p: alter(p) if next(turns) % 40 == 39 else p, 5001)
    link.stream(400, 3)
    link.run(400)
    assert sorted(payload_of(each)[:4] for each in link.far.delivered) == [
        number.to_bytes(4) for number in range(400)
    ]


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_sip_is_repaired_until_the_path_is_seen_to_rewrite_it(is_rewritten):
    link, turns = Link(lossy(0.03)), itertools.count()

    def helper(packet):
        if is_rewritten and next(turns) == 20:
            return packets.udp(payload_of(packet)[:-1] + b"!", link.ends, (5000, 5060))
        return packet

    link.route(link.ends[1], link.far, helper, 5060)
    link.warm_up(10, port=5060)
    sent = link.stream(300, 10, port=5060)
    assert (len(link.payloads_since(sent)) < len(sent)) == is_rewritten


def test_a_partner_that_dies_loses_no_packet_and_delays_none_for_long():
    link = Link(lossy(0.03))
    link.warm_up()
    link.near.fate, link.near.is_alive = lambda _: 20, False
    link.run(100)
    link.far.arrivals.clear()
    sent = link.stream(300)
    assert link.payloads_since(sent) == list(map(payload_of, sent))
    assert link.added_ms()[-1] <= 60
    assert link.added_ms()[200] == 0


@pytest.mark.parametrize("is_alike", [False, True])
def test_sites_behind_one_address_are_told_apart_both_ways(is_alike):
    world, hub_address, inside = World(), ENDS[4][1], "192.168.1.2"
    hub, sites = Gateway(world, hub_address), []
    hub.fate = lossy(0.03, seed=9)
    for index in range(3):
        sites.append(site := Gateway(world, inside, hub_address))
        site.fate, offset = lossy(0.03, seed=index), 10000 * (index + 1)
        site.rewrite = lambda p, n=offset: translate(p, PUBLIC, None, lambda x: (x[0] + n, x[1]))
        for port in (PORT, 5000):

            def back(packet, port=port):
                return translate(packet, None, inside, lambda ports: (ports[0], port))

            world.route(PUBLIC, site, back, port + offset)
    world.run(3000)
    assert hub.partners.count == 3
    for number in range(600):
        for index, site in enumerate(sites):
            text = bytes(100) if is_alike else b"%d %5d" % (index, number)
            site.send(packets.udp(text, (inside, hub_address), (5000, 5001)))
            hub.send(packets.udp(text, (hub_address, PUBLIC), (5001, 15000 + 10000 * index)))
            world.run(1.5)
    world.run(400)
    for index, site in enumerate(sites):
        at_hub = [each for each in hub.delivered if ports_of(each)[0] == 15000 + 10000 * index]
        for arrived in (at_hub, site.delivered):
            assert 595 <= len(arrived) <= 600
            assert is_alike or {payload_of(each)[:1] for each in arrived} == {b"%d" % index}


def test_a_new_public_address_is_followed():
    link = Link(lossy(0.03))
    link.stream(100, 3)
    link.near.rewrite = lambda packet: translate(packet, PUBLIC, None, lambda x: (x[0] + 1, x[1]))
    link.route(
        PUBLIC, link.near, lambda p: translate(p, None, link.ends[0], lambda _: (PORT, PORT))
    )
    link.stream(200, 3)
    sent = link.stream(500, 3)
    assert len(link.payloads_since(sent)) == 500
    assert {ends_of(each)[0] for each in link.far.delivered[-500:]} == {PUBLIC}


def test_a_repair_that_comes_by_another_interface_than_its_flow_is_not_delivered():
    link = Link(lossy(0.03))
    link.far.receive = lambda packet: link.far.feed(
        packet, *((Inlet.CHANNEL, Source.QUEUE, 2) if is_message(packet) else (Inlet.INBOUND,))
    )
    link.stream(500)
    assert link.totals["repaired"] == 0 < len(link.far.delivered)


def test_spoilt_packets_and_messages_deliver_nothing_that_was_not_sent():
    link, rng, sent = Link(), random.Random(1), set()

    def fate(packet):
        if is_message(packet):
            spoilt = packets.spoil(payload_of(packet), rng)
            link.far.feed(packets.udp(spoilt, link.ends, (PORT, PORT)), Inlet.CHANNEL)
        return None if rng.random() < 0.05 else rng.uniform(20, 80)

    link.near.fate = fate
    for _ in range(FUZZ_PACKETS):
        packet = link.datagram(rng.randrange(4, 1600), rng.choice([5001, 5002]))
        sent.add(payload_of(packet))
        link.near.send(packet)
        for gateway, inlet in itertools.product(link.gateways, Inlet):
            if rng.random() < 0.01:
                gateway.feed(spoilt := packets.spoil(packet, rng), inlet, Source.SAMPLE)
                sent.add(spoilt[28:])
        link.run(rng.random())
    link.near.fate = lambda _: None
    link.run(600)
    assert sent >= set(map(payload_of, link.far.delivered))
    assert len(link.far.delivered) > 0.9 * FUZZ_PACKETS
    assert link.totals["forged"] > 0
    assert (link.totals["held_bytes"], link.far.queued) == (0, {})


def test_a_partner_with_the_key_cannot_break_us_with_nonsense():
    link, rng = Link(lossy(0.03)), random.Random(1)
    (keys,) = link.near.session_keys

    def spoil(packet):
        if not is_message(packet) or payload_of(packet)[0] not in range(0x22, 0x25):
            return packet
        if rng.random() < 0.8:
            return packet
        sealed = resealed(payload_of(packet), key_of[ends_of(packet)[0]], spoil_body)
        return packets.udp(sealed, ends_of(packet), (PORT, PORT))

    def spoil_body(text):
        return text[:4] + packets.spoil(text[4:], rng)

    key_of = dict(zip(link.ends, (keys.sealing, keys.opening), strict=True))
    link.near.rewrite = link.far.rewrite = spoil
    sent = link.stream(FUZZ_PACKETS, make=lambda: link.datagram(rng.randrange(4, 1400)))
    link.run(600)
    assert set(map(payload_of, sent)) >= set(map(payload_of, link.far.delivered))
    assert len(set(link.far.delivered)) > 0.95 * FUZZ_PACKETS
    assert (link.totals["forged"], link.totals["held_bytes"], link.far.queued) == (0, 0, {})


def test_past_its_bounds_packets_pass_untouched():
    link = Link(lossy(0.03))
    link.warm_up()
    link.near.fate = lambda _: 20
    for port in range(10_000, 19_000):
        link.near.feed(link.datagram(4, port), Inlet.OUTBOUND, Source.SAMPLE)
    assert link.near.stage.totals()["over_limit"] >= 9000 - 8192
    link.far.arrivals.clear()
    for _ in range(9000):
        link.far.receive(link.datagram(4))
    assert len(link.far.queued) <= 8192
    link.run(400)
    assert len(link.far.delivered) >= 9000
    assert link.totals["over_limit"] > 0 == link.totals["held_bytes"]


def test_a_hub_repairs_the_calls_of_fifty_sites():
    world, hub_address = World(), ENDS[4][1]
    hub = Gateway(world, hub_address)
    sites = [Gateway(world, f"203.0.113.{index + 1}", hub_address) for index in range(50)]
    for index, site in enumerate(sites):
        site.fate = lossy(0.03, seed=index)
    world.run(2000)
    for number in range(100):
        for site in sites:
            site.send(packets.udp(number.to_bytes(172), (site.address, hub_address), (5000, 5001)))
        world.run(20)
    world.run(400)
    assert len(hub.delivered) == len({each[12:] for each in hub.delivered}) >= 0.995 * 5000
