"""Whatever its headers say, a queued packet gets one verdict, and nothing past its end is read."""

import pytest

from support import packets
from support.packets import ENDS, MS
from support.pair import Gateway, World
from warpproxy.packets._pair import Inlet
from warpproxy.packets._resequencer import Protocol, Resequencer
from warpproxy.packets._stage import Output, Source


def random_options(rng):
    """Known kinds, with their true lengths and with false ones."""
    options = b""
    for _ in range(rng.randrange(6)):
        kind, size = rng.choice([(0, 1), (1, 1), (2, 4), (3, 3), (5, 10), (8, 10), (254, 6)])
        told = rng.choice([size, size, 0, 1, size - 1, size + 1, 255])
        options += (bytes([kind, told]) + rng.randbytes(8))[:size]
    return options[: len(options) // 4 * 4][:40]


def random_packet(rng):
    ends, number = ENDS[rng.choice((4, 6))], rng.choice([rng.randrange(64), rng.getrandbits(32)])
    makers = [
        lambda: packets.syn((ends[0], 443), (ends[1], 5000), random_options(rng)),
        lambda: packets.segment(number, rng.randrange(40), rng.choice([None, number]), ends),
        lambda: packets.esp(number, ends=ends),
        lambda: packets.esp_in_udp(number, ends=ends),
        lambda: packets.wireguard(number, ends=ends),
        # A sound IP header before too little of the next.
        lambda: packets.ip(rng.choice([6, 17, 50]), rng.randbytes(rng.randrange(44)), ends),
    ]
    return rng.choice(makers)()


def variants(rng, rounds):
    for _ in range(rounds):
        packet = random_packet(rng)
        yield packet
        yield from (packets.spoil(packet, rng) for _ in range(4))
        if rng.random() < 0.1:
            yield from (packet[:size] for size in range(len(packet)))


def assert_one_verdict_each(stage, output, queues, rng, rounds):
    now_ns, queued = 1000 * MS, []
    for ticket, packet in enumerate(variants(rng, rounds)):
        now_ns += rng.randrange(MS)
        source = Source.QUEUE if rng.random() < 0.8 else Source.SAMPLE
        queued += [ticket] * (source is Source.QUEUE)
        stage.feed(now_ns, packet, ticket, source, rng.choice(queues))
        stage.advance(now_ns)
    stage.advance(now_ns + 1000 * MS)
    assert sorted(output.events) == [("accept", ticket) for ticket in queued]
    assert stage.totals()["held_bytes"] == 0 < stage.totals()["not_understood"]


@pytest.mark.parametrize("protocol", Protocol)
def test_the_resequencer(protocol, rng, rounds):
    output = Output()
    assert_one_verdict_each(Resequencer(output, protocol, 20), output, [0], rng, rounds)


def test_the_pair(rng, rounds):
    gateway = Gateway(World(), ENDS[4][1])
    assert_one_verdict_each(gateway.stage, gateway.output, list(Inlet), rng, rounds)
