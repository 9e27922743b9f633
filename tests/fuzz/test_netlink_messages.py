"""The packet thread reads NFQUEUE's and NFLOG's messages as a plain reader does, however spoilt.

Its buffers are one block, in which a sanitizer sees no overrun. A wrong verdict shows one.
"""

import errno
import os
import socket
import struct
import threading
from contextlib import ExitStack

import pytest

from support import packets
from warpproxy.capture import netlink
from warpproxy.packets._kernel import KernelOutput
from warpproxy.packets._loop import MAX_STAGES, Loop
from warpproxy.packets._stage import Stage

ERROR, QUEUED, VERDICT, LOGGED = 2, 0x300, 0x301, 0x400
PACKET_HEADER, VERDICT_HEADER, PAYLOAD = 1, 2, 10
LAST_ID = 0xFFFF_FFFE


def message(kind, body):
    return struct.pack("=IHH8x", 16 + len(body), kind, 0) + body


def queued(queue, ticket, *attributes, kind=QUEUED):
    header = netlink.attribute(PACKET_HEADER, ticket.to_bytes(4) + bytes(3))
    return message(kind, queue.to_bytes(4) + b"".join([header, *attributes]))


def random_message(rng):
    queue, ticket = rng.randrange(1 << 16), rng.randrange(1 << 31)
    if rng.random() < 0.2:
        refused = message(VERDICT, queue.to_bytes(4))[: rng.choice([20, 20, 16, 4])]
        return message(ERROR, struct.pack("=i", -errno.ENOENT) + refused)
    attributes = [
        netlink.attribute(rng.randrange(1, 12), rng.randbytes(rng.randrange(9)))
        for _ in range(rng.randrange(4))
    ]
    attributes += [netlink.attribute(PAYLOAD, packets.segment(1))] * rng.randrange(2)
    return queued(queue, ticket, *attributes, kind=rng.choice([QUEUED, QUEUED, LOGGED]))


def random_datagram(rng):
    whole = b"".join(random_message(rng) for _ in range(rng.randint(1, 3)))
    return packets.spoil(whole, rng)


def records(data, header, least_bytes):
    """The kind and the body of each, up to the first that is not whole."""
    while len(data) >= least_bytes:
        size, kind = header.unpack_from(data)
        if not least_bytes <= size <= len(data):
            return
        yield kind, data[header.size : size]
        data = data[(size + 3) // 4 * 4 :]


def read_plainly(datagram):
    """The queue and the id of each packet that needs a verdict, and the number of refusals."""
    tickets, refusals = [], 0
    for kind, body in records(datagram, struct.Struct("=IH10x"), 20):
        if kind == QUEUED:
            attributes = records(body[4:], struct.Struct("=HH"), 4)
            ids = [value[:4] for name, value in attributes if name == PACKET_HEADER and value[3:]]
            tickets.append((body[2:4], ids[-1] if ids else bytes(4)))
        elif kind == ERROR and len(body) >= 24:
            refusals += body[:4] == struct.pack("=i", -errno.ENOENT)
    return tickets, refusals


def read_verdicts(kernel):
    """Up to that for LAST_ID."""
    tickets = []
    while not tickets or tickets[-1][1] != LAST_ID.to_bytes(4):
        for kind, body in netlink.messages(kernel.recv(1 << 16)):
            assert kind == VERDICT
            tickets.append((body[2:4], netlink.attributes(body[4:])[VERDICT_HEADER][4:]))
    return tickets[:-1]


@pytest.fixture
def kernel_and_stage():
    with ExitStack() as stack:
        kernel, ours = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
        kernel.settimeout(10)
        stop = os.eventfd(0)
        stack.callback(os.close, stop)
        output = KernelOutput(ours.fileno(), -1)
        stage = Stage(output)
        loop = Loop(output, dict.fromkeys(range(MAX_STAGES), stage), stop)
        thread = threading.Thread(target=loop.run, daemon=True)
        thread.start()
        stack.callback(thread.join, 10)
        stack.callback(os.eventfd_write, stop, 1)
        yield kernel, stage


def test_the_packet_thread_answers_exactly_the_whole_messages(kernel_and_stage, rng, rounds):
    kernel, stage = kernel_and_stage
    answered = refused = 0
    for _ in range(rounds):
        datagrams = [random_datagram(rng) for _ in range(8)]
        for datagram in (*datagrams, queued(0, LAST_ID)):
            kernel.send(datagram)
        tickets, refusals = zip(*map(read_plainly, datagrams), strict=True)
        expected = [ticket for each in tickets for ticket in each]
        assert read_verdicts(kernel) == expected, [each.hex() for each in datagrams]
        answered, refused = answered + len(expected), refused + sum(refusals)
        assert stage.flushed_packets == refused
    assert min(answered, 10 * refused) > rounds


def test_the_python_reader_ends_and_invents_nothing(rng, rounds):
    for _ in range(8 * rounds):
        datagram = random_datagram(rng)
        for _, body in netlink.messages(datagram):
            assert body in datagram
            assert all(value in body for value in netlink.attributes(body[4:]).values())
