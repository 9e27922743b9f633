"""A flow's report, as Python sees it. ext/bpf/protocol.h is the kernel's side."""

from enum import IntFlag
from typing import NamedTuple


class ReportFlag(IntFlag):
    HUNGRY = 1
    RECEIVER_LIMITED = 2
    WINDOW_LIMITED = 4
    TIMED_OUT = 8
    REORDERED = 16
    NEAR = 32
    CLOSED = 64


class Report(NamedTuple):
    """One flow's ACKs over the `span_us` before `time_us`. Counts are for that span alone.

    `peer` is an IPv6 address as an integer, with IPv4 mapped into it. `time_us` has 64 bits and
    the other fields 32.
    """

    time_us: int
    peer: int = 0
    flow_id: int = 1
    span_us: int = 0
    flags: int = 0
    sent_bytes: int = 0
    delivered_bytes: int = 0
    lost_packets: int = 0
    duplicate_packets: int = 0
    marked_packets: int = 0
    retransmitted_packets: int = 0
    rtt_samples: int = 0
    rtt_min_us: int = 0
    rtt_mean_us: int = 0
    rtt_max_us: int = 0
    in_flight_bytes: int = 0
    segment_bytes: int = 1448
