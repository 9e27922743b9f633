"""A relay takes over a flow in any state that the handover's format can hold, or refuses it."""

import socket
from contextlib import ExitStack, closing

import pytest

from support import wait_until
from support.capture import converse, reset
from warpproxy.config.relay import RelayConfig
from warpproxy.relay import Mode, Relay
from warpproxy.relay.saved import SavedFlow


def random_state(rng):
    def flag():
        return rng.random() < 0.2

    def count(bits=48):
        return rng.choice([0, 1, rng.getrandbits(16), rng.getrandbits(bits)])

    def leg():
        held, passed_bytes = rng.randbytes(count(18)), count()
        return {
            "stream": rng.randrange(4),
            "broken": flag(),
            "error": rng.randrange(134) * flag(),
            "bytes_read": passed_bytes + len(held),
            "bytes_passed": passed_bytes,
            "unsent_limit_bytes": count(31),
            "window": rng.randrange(3),
            "defers_fin": flag(),
            "held": held,
            "held_is_urgent": flag(),
        }

    counts = {name: count() for name in ("age_us", "idle_us", "discarded_bytes")}
    return {"connecting": flag(), "slot": None, "legs": [leg(), leg()], **counts}


def connections(stack):
    """The two ends, and the two legs."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = [socket.create_connection(listener.getsockname(), 10) for _ in range(2)]
        for end in ends:
            stack.callback(reset, end)
        return ends, [listener.accept()[0] for _ in ends]


def test_a_flow_in_any_state_ends_with_its_sockets_and_harms_no_other(rng, rounds):
    with closing(Relay(RelayConfig(workers=1), b"cubic")) as relay, ExitStack() as lasting:
        bystander, legs = connections(lasting)
        for sock in (*bystander, *legs):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        relay.adopt(*legs, Mode.FORWARD)
        for _ in range(rounds // 4):
            with ExitStack() as stack:
                ends, legs = connections(stack)
                for end in ends:
                    end.sendall(rng.randbytes(rng.randrange(2000)))
                relay.restore(SavedFlow(*legs, Mode.FORWARD, random_state(rng)))
                converse(*bystander)
        wait_until(lambda: relay.flow_count == 1)


@pytest.mark.parametrize(
    "change", [{"slot": 0}, {"slot": -1}, {"legs": []}, {"age_us": "1"}, {"discarded_bytes": 2**64}]
)
def test_a_state_outside_the_format_is_refused(change, rng):
    with closing(Relay(RelayConfig(workers=1), b"cubic")) as relay, ExitStack() as stack:
        flow = SavedFlow(*connections(stack)[1], Mode.FORWARD, random_state(rng) | change)
        with pytest.raises((ValueError, IndexError, TypeError, OverflowError)):
            relay.restore(flow)
        assert relay.flow_count == 0
