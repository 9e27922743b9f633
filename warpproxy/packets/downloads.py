"""Hides reordering from the senders of the data that the proxy's own sockets receive."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from warpproxy.capture.splice import LEG_NETWORK, Splice
from warpproxy.diagnosis.units import duration, percent, rate
from warpproxy.packets._resequencer import MAX_PEERS, Protocol
from warpproxy.packets._stage import Output
from warpproxy.packets.ordering import Ordering, PeerOrder
from warpproxy.packets.queues import Role
from warpproxy.packets.receivers import Receivers, Reception
from warpproxy.packets.service import Duty, Report
from warpproxy.packets.table import AFTER_FIREWALL, PacketTable, chain, dynamic_set, leased

#: For how long a peer is watched after one of our ACKs has told it of a gap.
_WATCH_S = 5
_IP_HEADER_BYTES = 20
#: Less is no download, and a nearer peer is the client.
_LEAST_RATE_BPS, _LEAST_RTT_US = 100e3, 1000
_NOTABLE_LOSS_RATIO = 0.001
_NOTABLE_QUEUE_US = 10_000
#: The relay buffers by the rate, so at a low one less than this much can wait.
_NOTABLE_UNREAD_BYTES, _NOTABLE_UNREAD_S = 64 << 10, 0.03
_FAR_PROXY = "One box cannot hide a loss from the sender: a proxy at the sender's site would."
_QUEUE_HELD = "warpproxy keeps the queue short, and shares the rate among the downloads."
_TARGET_RAISED = (
    "warpproxy allows that much, since less would slow it: "
    "the link has jitter, or a download that the proxy does not carry."
)


class Downloads(Ordering):
    """It works on lo, where a leg's peer has an IPv4 stand-in."""

    def __init__(
        self,
        table: PacketTable,
        output: Output,
        splice: Splice,
        max_hold_ms: float,
        downlink: Callable[[], Mapping[str, Any]],
    ) -> None:
        super().__init__(table, output, Role.DOWNLOADS, Protocol.TCP, max_hold_ms)
        self._port = splice.tables.leg_port
        self._receivers = Receivers(splice)
        self._downlink = downlink

    def rules(self) -> Iterator[str]:
        yield from self._choosing()
        yield dynamic_set("@watched", 4, _WATCH_S, 4 * MAX_PEERS)
        # A segment has no data if its length is that of its headers.
        sizes = ", ".join(f"{_IP_HEADER_BYTES + 4 * n} . {n << 4:#x}" for n in range(5, 16))
        is_pure_ack = f"tcp flags & (fin | rst) == 0 meta length . @th,96,8 & 0xf0 {{ {sizes} }}"
        # Our own sender times the pure ACKs, so they never wait, not even for their turn.
        yield chain("data", [f"{is_pure_ack} return", "goto order_downloads"])
        arriving = (
            f"ip daddr {LEG_NETWORK} ip saddr {peers} tcp dport {self._port} goto data"
            for peers in ("@watched", leased(Role.DOWNLOADS, 4))
        )
        yield chain("downloads_in", arriving, f"input priority {AFTER_FIREWALL}")
        reporting_a_gap = f"ip saddr {LEG_NETWORK} tcp sport {self._port} tcp option sack exists"
        yield chain(
            "downloads_out",
            [f"{reporting_a_gap} update @watched {{ ip daddr }}"],
            f"output priority {AFTER_FIREWALL}",
        )

    def renew(self, duty: Duty) -> None:
        super().renew(_for_own_flows(duty))

    async def reports(self, duty: Duty) -> list[Report]:
        receptions = await self._receivers.measure()
        orders, downlink, duty = self._peers(), self._downlink(), _for_own_flows(duty)
        return [
            explain(str(peer), reception, orders.get(stand_in, PeerOrder()), duty, downlink)
            for (peer, stand_in), reception in sorted(
                receptions.items(), key=lambda row: -row[1].rate_bps
            )
            if reception.rate_bps >= _LEAST_RATE_BPS
            and max(reception.base_rtt_us, reception.rtt_us // 10) >= _LEAST_RTT_US
        ]


def _for_own_flows(duty: Duty) -> Duty:
    return Duty.ACTIVE if duty is Duty.DRAINED else duty


def explain(
    peer: str, reception: Reception, order: PeerOrder, duty: Duty, downlink: Mapping[str, Any]
) -> Report:
    start = f"Download at {rate(reception.rate_bps)}"
    queue_us = reception.rtt_us - reception.base_rtt_us
    is_lossy = order.resent_ratio >= _NOTABLE_LOSS_RATIO
    loss = f"{percent(order.resent_ratio)} of segments are sent again"
    if reception.unread_bytes > min(
        _NOTABLE_UNREAD_BYTES, _NOTABLE_UNREAD_S * reception.rate_bps / 8
    ):
        diagnosis = "slow-receiver"
        finding = f"{start}: data waits here for the receiver, not for the sender's network."
        action = "The path from here to the receiver sets the rate: see that path's diagnosis."
    elif peer in downlink["capped_peers"]:
        diagnosis = "healthy"
        finding = f"{start}: its group's download_cap holds it back."
        action = "Raise that cap if it should go faster."
    elif order.hold_us:
        diagnosis = "reordering"
        finding = f"{start}: {order.finding()}{f', and {loss}' if is_lossy else ''}."
        action = order.action(duty) + (f" {_FAR_PROXY}" if is_lossy else "")
    elif downlink["state"] == "holding":
        diagnosis = "congestion"
        finding = f"{start}: the downlink is full, with {duration(downlink['queue_us'])} of delay."
        action = _TARGET_RAISED if downlink["is_raised"] else _QUEUE_HELD
    elif queue_us > max(_NOTABLE_QUEUE_US, reception.base_rtt_us / 2):
        diagnosis = "congestion"
        finding = (
            f"{start}: the RTT is {duration(queue_us)} above its base of "
            f"{duration(reception.base_rtt_us)}, so the link is probably full."
        )
        action = "The sender sets the rate. A proxy at its site would keep the queue short."
    elif is_lossy:
        diagnosis = "loss"
        finding = f"{start}: {loss} while the RTT stays near its base."
        action = _FAR_PROXY
    else:
        diagnosis = "healthy"
        finding = f"{start}: in order, with no notable loss or queue."
        action = "The sender sets the rate."
    return Report("download", peer, diagnosis, finding, action, asdict(reception) | asdict(order))
