"""A partner that has the key, and so gets past the seal, may send any body in any message."""

from collections import Counter

import pytest

from support import packets
from support.packets import ENDS
from support.pair import PORT, Gateway, World, ends_of, is_message, payload_of, resealed

MESSAGE_KINDS = 4
#: Where the encrypted part's body starts, after the time of sending.
BODY_AT = 4


def random_body(body, rng):
    match rng.randrange(4):
        case 0:
            return rng.randbytes(rng.choice([rng.randrange(24), rng.randrange(800)]))
        case 1:
            return body + rng.choice([body, rng.randbytes(rng.randrange(800))])
    return packets.spoil(body, rng)


@pytest.mark.parametrize("version", [4, 6])
def test_no_message_delivers_what_was_not_sent_or_keeps_a_packet(version, rng, rounds):
    world, ends = World(), ENDS[version]
    near, far = Gateway(world, *ends), Gateway(world, ends[1])
    world.run(1500)
    (keys,) = near.session_keys
    session_id, spoilt = keys.session_id.to_bytes(4), Counter()

    def spoil(packet):
        message = payload_of(packet)
        if not is_message(packet) or message[4:8] != session_id or rng.random() < 0.7:
            return packet
        spoilt[message[0]] += 1
        key = keys.sealing if ends_of(packet) == ends else keys.opening
        sealed = resealed(
            message, key, lambda text: text[:BODY_AT] + random_body(text[BODY_AT:], rng)
        )
        return packets.udp(sealed, ends_of(packet), (PORT, PORT))

    sent = set()
    for gateway in (near, far):
        gateway.rewrite = spoil
        gateway.fate = lambda _: None if rng.random() < 0.05 else rng.uniform(18, 22)
    for number in range(3 * rounds):
        if number % 200 == 0:
            # A status may end the session, and only this one's keys are known.
            for gateway in (near, far):
                gateway.rewrite = lambda packet: packet
            world.run(2000)
            keys = near.session_keys[-1]
            session_id, near.rewrite, far.rewrite = keys.session_id.to_bytes(4), spoil, spoil
        sent.add(payload := number.to_bytes(4) + rng.randbytes(rng.randrange(1400)))
        near.send(packets.udp(payload, ends, (5000, 5001)))
        world.run(rng.uniform(0, 4))
    near.is_alive = False
    world.run(2000)
    assert len(spoilt) >= MESSAGE_KINDS
    assert sent >= set(map(payload_of, far.delivered))
    assert len(far.delivered) > 0.9 * len(sent)
    assert (far.stage.totals()["held_bytes"], far.queued) == (0, {})
