"""A flow's report. The build derives the kernel's struct and flags from this file."""

from enum import IntFlag
from typing import NamedTuple


class ReportFlag(IntFlag):
    #: It has data that only our rate or window holds back.
    HUNGRY = 1
    #: It has data that the peer's window holds back.
    RECEIVER_LIMITED = 2
    WINDOW_LIMITED = 4
    TIMED_OUT = 8
    #: Many of this span's packets overtook each other.
    REORDERED = 16
    #: Its shortest round trip is under a millisecond.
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
    #: Duplicates too: they crossed the bottleneck.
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
    rtt_last_us: int = 0
    #: Those that are taken for lost at this moment, and have not been resent yet.
    unrepaired_packets: int = 0
    #: The path that the kernel has the flow on, and the interface that its ACKs come in by.
    path_id: int = 0
    interface: int = 0
    #: Only in recordings: the wall clock's lead, and the number of the Reason that this led to.
    wall_offset_us: int = 0
    decision: int = 0
    #: The portion of the uplink that the kernel has the flow in, while there are groups.
    portion_id: int = 0
    #: The least of the peer's timestamp less our time of sending. It wraps, and 0 is none.
    forward_min_us: int = 0


class Introduction(NamedTuple):
    """A flow's two ends, which it tells only while there are groups. Addresses are as `peer`."""

    time_us: int
    flow_id: int
    peer: int
    local: int
    peer_port: int = 0
    local_port: int = 0
    is_near: bool = False
