"""From what a run recorded to its figures. Nothing here does I/O."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from warpbench.links.link import INTERVAL_S
from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.results import SenderSample
from warpbench.traffic import Received

_PAYLOAD_PART = (MTU_BYTES - 52) / MTU_BYTES  # IPv4, TCP and its timestamps
_RECOVERED_PART = 0.8
_RECOVERY_WINDOW = round(0.5 / INTERVAL_S)
_BEFORE_OUTAGE = round(3 / INTERVAL_S)
_COUNTERS = (
    "TcpOutSegs",
    "TcpRetransSegs",
    "TcpExtTCPOrigDataSent",
    "TcpExtTCPFastRetrans",
    "TcpExtTCPLostRetransmit",
    "TcpExtTCPTimeouts",
    "TcpExtTCPSpuriousRTOs",
    "TcpExtTCPLossProbes",
    "TcpExtTCPSackRecovery",
    "TcpExtTCPSACKReorder",
    "TcpExtTCPDSACKRecv",
    "TcpExtTCPDSACKRecvSegs",
    "TcpExtTCPDSACKUndo",
    "TcpExtTCPDeliveredCE",
    "TcpExtPAWSEstab",
    "TcpExtPAWSOldAck",
    "TcpExtTCPRcvQDrop",
    "TcpExtTCPOFODrop",
    "TcpExtOfoPruned",
    "TcpExtTCPToZeroWindowAdv",
)


def goodput_series_mbps(connections: Iterable[Received], duration_s: float) -> list[float]:
    series = [0.0] * math.floor(duration_s / INTERVAL_S + 1e-9)
    for connection in connections:
        for index in range(len(series)):
            series[index] += connection.interval_bytes[index] * 8 / INTERVAL_S / 1e6
    return [round(mbps, 3) for mbps in series]


def fill(goodput_mbps: float, link: LinkSpec) -> float:
    """Goodput as a part of the most that the link's rate allows."""
    return goodput_mbps / (link.rate_mbps * _PAYLOAD_PART)


def recovery_s(
    link: LinkSpec, goodput_mbps: Sequence[float], sender: Sequence[SenderSample]
) -> float | None:
    """From the first new ACK after the outage until 80% of the earlier rate is back, if ever.

    The rate must hold over two half-second windows, since a filled hole is delivered in a burst.
    """
    first_dark = int(link.outage_from_ms / 1000 / INTERVAL_S)
    before = goodput_mbps[max(first_dark - _BEFORE_OUTAGE, 0) : first_dark]
    end_s = (link.outage_from_ms + link.outage_ms) / 1000
    stuck = [sample for sample in sender if sample.time_s <= end_s]
    if not before or not stuck:
        return None
    # The last sample without the ACK: the error of sampling counts against the sender.
    ack_s = max(sample.time_s for sample in sender if sample.acked_bytes == stuck[-1].acked_bytes)
    for start in range(int(ack_s / INTERVAL_S), len(goodput_mbps) - 2 * _RECOVERY_WINDOW + 1):
        middle, end = start + _RECOVERY_WINDOW, start + 2 * _RECOVERY_WINDOW
        held_mbps = min(fmean(goodput_mbps[start:middle]), fmean(goodput_mbps[middle:end]))
        if held_mbps >= _RECOVERED_PART * fmean(before):
            return middle * INTERVAL_S - ack_s
    return None


def notable_counters(sender: Mapping[str, int], server: Mapping[str, int]) -> dict[str, int]:
    return {
        f"{host}.{name}": counters[name]
        for host, counters in (("sender", sender), ("server", server))
        for name in _COUNTERS
        if counters.get(name)
    }


def retransmit_pct(sender: Mapping[str, int]) -> float:
    retransmitted = sender["TcpRetransSegs"]
    return 100 * retransmitted / max(retransmitted + sender["TcpExtTCPOrigDataSent"], 1)
