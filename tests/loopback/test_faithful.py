"""What the two ends see. Every test also runs on a direct connection, which sets the standard."""

import errno
import random
import select
import socket
import statistics
import time

import pytest

from support import wait_until
from support.wires import (
    PUMPS,
    TIMEOUT_S,
    captured_wire,
    direct_wire,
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

BULK = payload(24 << 20)
WIRES = {
    "direct": direct_wire,
    "splice": forward_wire,
    "copy": lambda: forward_wire(env=PUMPS["copy"]),
    "name": lambda: forward_wire(target_host="localhost"),
    "gateway": lambda: captured_wire("gateway"),
    "sidecar copy": lambda: captured_wire("outbound", PUMPS["copy"]),
    "inbound sidecar": lambda: captured_wire("inbound"),
}


@pytest.fixture(scope="module", params=WIRES)
def shared_wire(request, own_namespace):
    with WIRES[request.param]() as wire:
        yield wire


@pytest.fixture
def wire(shared_wire):
    yield shared_wire
    shared_wire.reset_all()
    if shared_wire.proxy:
        wait_until(lambda: shared_wire.flow_count() == 0, what="the proxy to let its flows go")


@pytest.fixture(params=["client first", "server first"])
def ends(request, wire):
    pair = wire.connect()
    return pair if request.param == "client first" else pair[::-1]


def wait_for(sock, event):
    poller = select.poll()
    poller.register(sock, event)
    wait_until(lambda: any(seen & event for _, seen in poller.poll(20)), TIMEOUT_S)


@pytest.mark.parametrize("reply_bytes", [0, 1, 5_000_001])
def test_half_close_gets_a_late_reply_of_any_size(ends, reply_bytes):
    asker, answerer = ends
    send_and_end(asker, b"question")
    assert read_to_end(answerer) == (b"question", "end")
    time.sleep(0.03)
    in_background(lambda: (answerer.sendall(BULK[:reply_bytes]), answerer.close()))
    assert read_to_end(asker) == (BULK[:reply_bytes], "end")


def test_both_directions_at_once(wire):
    client, server = wire.connect()
    up, down = BULK[:6_000_000], BULK[-7_000_000:]
    in_background(send_and_end, client, up)
    in_background(send_and_end, server, down)
    at_server = in_background(read_to_end, server)
    assert read_to_end(client) == (down, "end")
    assert at_server.result(TIMEOUT_S) == (up, "end")


def test_a_reset_stays_a_reset(ends):
    reset(ends[0])
    assert read_to_end(ends[1]) == (b"", "reset")


def test_a_reset_reaches_an_end_that_has_half_closed(ends):
    ends[1].shutdown(socket.SHUT_WR)
    assert read_to_end(ends[0]) == (b"", "end")
    reset(ends[0])
    assert read_to_end(ends[1]) == (b"", "reset")


def test_a_write_after_the_peer_has_closed_fails(ends):
    ends[0].close()
    assert read_to_end(ends[1]) == (b"", "end")
    ends[1].sendall(b"anyone?")
    wait_for(ends[1], select.POLLERR)
    with pytest.raises(BrokenPipeError):
        ends[1].sendall(b"hello?")


def test_acknowledged_bytes_come_before_the_reset(ends):
    """The reader is away, so every buffer on the way is full when the sender resets."""
    sender, reader = ends
    acknowledged = fill(sender, BULK, 0.1) - unacknowledged_bytes(sender)
    reset(sender)
    time.sleep(0.05)
    data, ending = read_to_end(reader)
    assert ending == "reset"
    assert len(data) >= acknowledged > 0
    assert BULK.startswith(data)


def test_a_last_message_and_an_immediate_reset(wire):
    """What Gloo does. The reset may come before the proxy has seen its dial succeed."""
    for turn in range(30):
        client = wire.dial()
        if turn % 2:
            sender, reader = wire.accept(), client
        else:
            sender, reader = client, None
        sender.sendall(b"last words")
        reset(sender)
        assert read_to_end(reader or wire.accept()) == (b"last words", "reset")


def test_a_complete_stream_stays_complete_when_a_reset_follows(ends):
    sender, reader = ends
    send_and_end(sender, BULK[:40_000])
    wait_until(lambda: unacknowledged_bytes(sender) == 0)
    reset(sender)
    wait_for(reader, select.POLLERR)
    assert read_to_end(reader) == (BULK[:40_000], "end")


def test_a_cut_transfer_never_looks_complete(wire):
    """The relay meets the reset in a write, which uses up the error that a read would get."""
    for _ in range(10):
        client, server = wire.connect()
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        flood = in_background(send_for_ever, client)
        read_exactly(server, 1 << 20)
        server.sendall(b"cut short")
        reset(server)
        assert isinstance(flood.exception(TIMEOUT_S), ConnectionResetError)
        assert not has_received_fin(client, len(b"cut short"))


def send_for_ever(sock):
    while True:
        sock.sendall(BULK)


def has_received_fin(sock, data_bytes):
    bytes_received = int.from_bytes(
        sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)[128:], "little"
    )
    return bytes_received > data_bytes


def test_a_stalled_reader_stops_its_sender_and_no_other_flow(wire):
    sender, reader = wire.connect()
    sent = fill(sender, BULK)
    assert sent < len(BULK)
    assert sent - unacknowledged_bytes(sender) - unread_bytes(reader) < 1_500_000

    client, server = wire.connect()
    in_background(send_and_end, client, BULK[:3_000_000])
    assert read_to_end(server) == (BULK[:3_000_000], "end")
    sender.shutdown(socket.SHUT_WR)
    assert read_to_end(reader) == (BULK[:sent], "end")


@pytest.mark.parametrize("before_bytes", [0, 3, 16384, 700_000])
def test_urgent_data_inline_neither_stalls_nor_truncates(wire, before_bytes):
    sender, reader = wire.connect()
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)
    part = BULK[:before_bytes]

    def send():
        for _ in range(4):
            sender.sendall(part)
            sender.send(b"!", socket.MSG_OOB)
        send_and_end(sender, BULK[:300_000])

    in_background(send)
    assert read_to_end(reader) == ((part + b"!") * 4 + BULK[:300_000], "end")


@pytest.mark.parametrize("before_bytes", [0, 3, 30_000])
def test_urgent_data_stays_urgent(ends, before_bytes):
    sender, reader = ends
    sender.sendall(BULK[:before_bytes])
    sender.send(b"!", socket.MSG_OOB)
    send_and_end(sender, b"after")
    wait_for(reader, select.POLLPRI)
    reader.settimeout(None)
    assert reader.recv(1, socket.MSG_OOB) == b"!"
    reader.settimeout(TIMEOUT_S)
    assert read_to_end(reader) == (BULK[:before_bytes] + b"after", "end")


def test_urgent_data_that_races_a_flows_first_read(own_namespace):
    """Two threads hear of the first bytes, and the second must not trust what it heard."""
    chance = random.Random(1)
    with captured_wire("gateway") as wire:
        for _ in range(1500):
            sender, reader = wire.connect()
            before = BULK[: chance.choice([3, 14_480, 30_000])]
            sender.sendall(before)
            until_s = time.perf_counter() + chance.uniform(0, 100e-6)
            while time.perf_counter() < until_s:
                pass
            sender.send(b"!", socket.MSG_OOB)
            send_and_end(sender, b"after")
            assert read_to_end(reader) == (before + b"after", "end")
            wire.reset_all()


def test_no_nagle_delay(ends):
    """Write, write, read: with Nagle on the way, the second write waits 40 ms for an ACK."""
    asker, answerer = ends
    for sock in ends:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    waits_s = []
    for _ in range(21):
        asker.sendall(b"a")
        read_exactly(answerer, 1)
        start_s = time.monotonic()
        asker.sendall(b"b")
        read_exactly(answerer, 1)
        waits_s.append(time.monotonic() - start_s)
        answerer.sendall(b"c")
        read_exactly(asker, 1)
    assert statistics.median(waits_s) < 0.025


def attempt(action):
    try:
        return action()
    except OSError as error:
        return errno.errorcode[error.errno]


def visible_state(sock):
    """What an application can see without changing it."""
    if sock.fileno() < 0:
        return "closed"
    poller = select.poll()
    poller.register(sock, select.POLLIN | select.POLLRDHUP)
    return sum(events for _, events in poller.poll(0)), unread_bytes(sock)


@pytest.mark.parametrize("seed", range(4))
def test_random_sequences_look_as_they_do_directly(wire, seed):
    """Both connections take each step. Then the ends must come to show the same."""
    chance = random.Random(seed)
    with direct_wire() as reference:
        for _ in range(10):
            pairs = [reference.connect(), wire.connect()]
            for sock in (*pairs[0], *pairs[1]):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setblocking(False)
            steps = []
            while len(steps) < 14 and (alive := [n for n in (0, 1) if pairs[0][n].fileno() >= 0]):
                side = chance.choice(alive)
                name, action = random_step(chance, pairs[0][1 - side])
                steps.append((side, name))
                direct, proxied = (attempt(lambda: action(pair[side])) for pair in pairs)  # noqa: B023
                assert proxied == direct, steps
                wait_until_alike(pairs, steps)


def random_step(chance, peer):
    # Writes must fit the peer's window, or how much is taken would depend on timing.
    room = 50_000 - (unread_bytes(peer) if peer.fileno() >= 0 else 0)
    size = chance.choice([1, 100, 20_000, 45_000])
    data = chance.randbytes(min(size, room))
    return chance.choices(
        [
            (f"write {len(data)}", lambda sock: sock.send(data)),
            (f"read {size}", lambda sock: sock.recv(size)),
            ("shutdown", lambda sock: sock.shutdown(socket.SHUT_WR)),
            ("close", socket.socket.close),
            ("reset", reset),
        ],
        weights=[6, 7, 2, 1, 1],
    )[0]


def wait_until_alike(pairs, steps):
    deadline_s = time.monotonic() + TIMEOUT_S
    while True:
        direct, proxied = ([visible_state(sock) for sock in pair] for pair in pairs)
        if proxied == direct or time.monotonic() > deadline_s:
            break
        time.sleep(0.0005)
    assert proxied == direct, steps


@pytest.mark.parametrize("seed", range(2))
def test_racing_streams_end_as_their_senders_ended_them(wire, seed):
    """No waiting between steps, and many flows at once."""

    def send(sock, chance):
        sent = 0
        for _ in range(chance.randrange(8)):
            size = chance.choice([1, 4095, 16384, 70_000, 400_000])
            sock.sendall(BULK[sent : sent + size])
            sent += size
        if chance.random() < 0.5:
            sock.close()
            return sent, sent, "end"
        acknowledged = sent - unacknowledged_bytes(sock)
        reset(sock)
        return acknowledged, sent, "reset"

    transfers = []
    for number in range(16):
        sender, reader = wire.connect()[:: 1 if number % 2 else -1]
        sending = in_background(send, sender, random.Random(f"{seed} {number}"))
        transfers.append((sending, in_background(read_to_end, reader)))
    for sending, reading in transfers:
        least, most, ending = sending.result(TIMEOUT_S)
        data, seen_ending = reading.result(TIMEOUT_S)
        assert seen_ending == ending
        assert least <= len(data) <= most
        assert BULK.startswith(data)
