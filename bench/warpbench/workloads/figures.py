"""From what a run recorded to its figures. Nothing here does I/O."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, median

from warpbench.links.link import INTERVAL_S, Bottleneck
from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.results import Figures, SenderSample
from warpbench.scenario import Scenario
from warpbench.stats import jain_index, message_figures, quantile
from warpbench.workloads.plan import Plan, Visit
from warpbench.workloads.traffic import Received

_HEADER_BYTES = 52  # IPv4, TCP and its timestamps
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


@dataclass(frozen=True)
class Seen:
    """What a run gave, in the kernel or in the simulator."""

    flows_mbps: Sequence[float]  # for each of the plan's flows
    others_mbps: float  # of rivals, or of a flow that warms the path
    no_progress_s: float
    bottlenecks: list[Bottleneck]  # the links', and then the far link's
    retransmit_pct: float
    transfers_s: Sequence[float]
    requests: Sequence[tuple[float, float]]  # start and duration in seconds
    verdicts: Sequence[tuple[float, str, str]]  # time, peer and verdict
    messages: Sequence[tuple[float, float]] = ()  # as `requests`


def summarise(scenario: Scenario, plan: Plan, seen: Seen) -> Figures:
    uplinks, far = seen.bottlenecks[: len(plan.links)], seen.bottlenecks[len(plan.links) :]
    flows = list(zip(plan.flows, seen.flows_mbps, strict=True))
    result = Figures(
        goodput_mbps=sum(seen.flows_mbps) + seen.others_mbps,
        queue_p50_ms=max(uplink.queue_p50_ms for uplink in uplinks),
        queue_p95_ms=max(uplink.queue_p95_ms for uplink in uplinks),
        drop_pct=max(uplink.drop_pct for uplink in uplinks),
        far_drop_pct=far[0].drop_pct if far else None,
        retransmit_pct=seen.retransmit_pct,
    )
    if result.goodput_mbps:
        offered_mbps = sum(map(_offered_bytes, uplinks)) * 8 / scenario.duration_s / 1e6
        result.overhead_pct = 100 * (offered_mbps / result.goodput_mbps - 1)
    if (scenario.rival or scenario.senders > 1) and result.goodput_mbps:
        result.share = sum(mbps for flow, mbps in flows if not flow.sender) / result.goodput_mbps
    if len(flows) > 1 and not (scenario.churn or scenario.offered):
        result.jain = jain_index(seen.flows_mbps)
    if (len(flows) > 1 or scenario.no_progress_s) and not scenario.sends_messages:
        result.no_progress_s = seen.no_progress_s
    if scenario.second_link or far:
        near = [(flow, mbps) for flow, mbps in flows if flow.lane not in plan.far_links]
        result.fill = min(
            fill(sum(mbps for flow, mbps in near if flow.link == index), link, scenario.mtu)
            for index, link in enumerate(plan.links)
        )
    if seen.transfers_s:
        result.transfer_ms = 1000 * median(seen.transfers_s)
        result.transfer_p95_ms = 1000 * quantile(seen.transfers_s, 0.95)
    # A request that began in the warm-up counts if it ended later, however long it took.
    steady_ms = [
        1000 * min(took, scenario.duration_s - start)
        for start, took in seen.requests
        if start + took >= scenario.warmup_s and start < scenario.duration_s
    ]
    if steady_ms:
        result.request_p50_ms = quantile(steady_ms, 0.5)
        result.request_p95_ms = quantile(steady_ms, 0.95)
        result.request_p99_ms = quantile(steady_ms, 0.99)
    if times_ms := _message_times_ms(scenario, seen.messages):
        result = result.model_copy(update=message_figures(times_ms))
    if scenario.light_peers and seen.verdicts:
        result.reads_jitter = _reads_jitter(seen.verdicts, plan.peers, scenario.warmup_s)
    return result


def _message_times_ms(scenario: Scenario, messages: Iterable[tuple[float, float]]) -> list[float]:
    """Lasting connections leave out the first tenth of the run.

    A message that the end cut off counts with its wait so far, once that is above the median.
    """
    from_s, end_s = scenario.duration_s / 10 * bool(scenario.up), scenario.duration_s
    done_s = [took for start, took in messages if from_s <= start + took <= end_s]
    usual_s = median(done_s or [0])
    waits_s = [end_s - start for start, took in messages if start + usual_s < end_s < start + took]
    return [1000 * took for took in done_s + waits_s]


def _offered_bytes(bottleneck: Bottleneck) -> float:
    """Dropped packets count at the mean size of those that passed."""
    arrived = sum(interval.arrived for interval in bottleneck.series)
    passed = arrived - sum(interval.dropped for interval in bottleneck.series)
    return sum(interval.passed_bytes for interval in bottleneck.series) * arrived / max(passed, 1)


def _reads_jitter(verdicts: Iterable[tuple[float, str, str]], peers: int, from_s: float) -> float:
    """The part of the looks in which every peer was listed, and with the verdict jitter."""
    looks: dict[float, list[tuple[str, str]]] = {}
    for time_s, peer, verdict in verdicts:
        if time_s >= from_s:
            looks.setdefault(time_s, []).append((peer, verdict))
    right = sum(
        len(dict(look)) == peers and {verdict for _, verdict in look} == {"jitter"}
        for look in looks.values()
    )
    return right / max(len(looks), 1)


def goodput_series_mbps(connections: Iterable[Received], duration_s: float) -> list[float]:
    series = [0.0] * math.floor(duration_s / INTERVAL_S + 1e-9)
    for connection in connections:
        for index in range(len(series)):
            series[index] += connection.interval_bytes[index] * 8 / INTERVAL_S / 1e6
    return series


def no_progress_s(series_mbps: Sequence[float], visits: Iterable[Visit]) -> float:
    """The longest time in which a connected flow delivered nothing, to within an interval."""
    longest = 0
    for start_s, end_s in visits:
        end = math.ceil(min(end_s / INTERVAL_S, len(series_mbps)))
        for moved, run in groupby(series_mbps[int(start_s / INTERVAL_S) : end], bool):
            longest = longest if moved else max(longest, len(list(run)))
    return round((longest + 1) * INTERVAL_S, 3)


def fill(goodput_mbps: float, link: LinkSpec, mtu_bytes: int = MTU_BYTES) -> float:
    """Goodput as a part of the most that the link's rate allows."""
    return goodput_mbps / (link.rate_mbps * (1 - _HEADER_BYTES / mtu_bytes))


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
