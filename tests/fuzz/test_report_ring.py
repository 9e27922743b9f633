"""The reader of the eBPF ring takes any content, at any position, and skips what is discarded."""

import struct

from warpproxy.congestion import Report
from warpproxy.congestion.kernel._board import RingReader

PAGE_BYTES = RING_BYTES = 4096
BEING_WRITTEN, DISCARDED = 1 << 31, 1 << 30
REPORT = struct.Struct(f"@Q16s{len(Report._fields) - 2}I0Q")
INTRODUCTION_BYTES = 56


def reader_of(records, start):
    content = b"".join(struct.pack("=I4x", len(body) | flags) + body for flags, body in records)
    turned = content.ljust(RING_BYTES, b"\xff")
    ring = turned[-start % RING_BYTES :] + turned[: -start % RING_BYTES]
    consumer = bytearray(struct.pack("=Q", start).ljust(PAGE_BYTES))
    producer = struct.pack("=Q", start + len(content)).ljust(PAGE_BYTES)
    return RingReader(consumer, producer + 2 * ring)


def test_records_are_read_once_and_in_order_up_to_one_that_is_being_written(rng, rounds):
    for _ in range(rounds):
        sizes = rng.choices([REPORT.size, INTRODUCTION_BYTES], k=rng.randrange(20))
        records = [(rng.choice([0, 0, DISCARDED]), rng.randbytes(size)) for size in sizes]
        unfinished = [(BEING_WRITTEN, bytes(REPORT.size)), (0, bytes(REPORT.size))]
        reader = reader_of(records + unfinished * rng.randrange(2), 8 * rng.getrandbits(40))
        reads = [reader.read(rng.randint(1, 5)) for _ in range(len(records) + 1)]
        kept = [body for flags, body in records if not flags]
        fields = (REPORT.unpack(body) for body in kept if len(body) == REPORT.size)
        assert [report for _, reports in reads for report in reports] == [
            (time_us, int.from_bytes(peer), *counts) for time_us, peer, *counts in fields
        ]
        assert [each.peer for introductions, _ in reads for each in introductions] == [
            int.from_bytes(body[8:24]) for body in kept if len(body) == INTRODUCTION_BYTES
        ]
