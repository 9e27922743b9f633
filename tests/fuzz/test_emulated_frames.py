"""The bench's link emulator reads the headers of any frame, and carries it unchanged."""

import socket
import threading
import time
from contextlib import ExitStack

from support import packets
from support.packets import ENDS, MS
from warpbench._emulator import Emulator
from warpbench._link import Direction
from warpbench.linkspec import LinkSpec

LEAST_FRAME_BYTES = 20


def test_spoilt_frames_cross_unchanged(rng, rounds):
    spec = LinkSpec(rate_mbps=1000, rtt_ms=0.1)
    link = [Direction(spec, 1, carries_data=way, warmup_ms=0) for way in (True, False)]
    with ExitStack() as stack:
        pairs = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in link]
        ends, devices = ([stack.enter_context(pair[side]) for pair in pairs] for side in (0, 1))
        for end, device in pairs:
            end.settimeout(10)
            device.setblocking(False)
        descriptors = [device.fileno() for device in devices]
        emulator = Emulator(descriptors, [link], {}, header_bytes=0, tick_ns=0, tolerance_ns=MS)
        thread = threading.Thread(target=emulator.run, args=[time.monotonic_ns()], daemon=True)
        thread.start()
        stack.callback(thread.join, 10)
        stack.callback(emulator.stop)
        for _ in range(rounds):
            source, sink = rng.sample(ends, 2)
            frame = packets.spoil(packets.segment(1, 30, ends=ENDS[rng.choice((4, 6))]), rng)
            source.send(frame)
            if len(frame) >= LEAST_FRAME_BYTES:
                assert sink.recv(1 << 16) == frame
