"""What the proxy has sent to each peer, and over what kind of path."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from warpproxy.congestion import PathStatus, Verdict


@dataclass(slots=True)
class PeerTotals:
    """Each reading is weighted by the bytes that were delivered since the one before it."""

    bytes: int = 0
    retransmitted_packets: int = 0
    congested_bytes: int = 0
    jittery_bytes: int = 0
    weighted_rtt_us: float = 0
    weighted_queue_us: float = 0
    weighted_jitter_us: float = 0
    weighted_loss_ratio: float = 0

    def summary(self) -> dict[str, float]:
        return {
            "delivered_bytes": self.bytes,
            "retransmitted_packets": self.retransmitted_packets,
            "rtt_us": round(self.weighted_rtt_us / self.bytes),
            "queue_us": round(self.weighted_queue_us / self.bytes),
            "jitter_us": round(self.weighted_jitter_us / self.bytes),
            "loss_ratio": round(self.weighted_loss_ratio / self.bytes, 6),
            "congested_ratio": round(self.congested_bytes / self.bytes, 3),
            "jittery_ratio": round(self.jittery_bytes / self.bytes, 3),
        }


class PeerWatch:
    """Turns the paths' running totals into increases."""

    def __init__(self) -> None:
        self._counted: dict[int, tuple[int, int]] = {}

    def look(self, paths: Iterable[PathStatus]) -> dict[str, PeerTotals]:
        before, self._counted = self._counted, {}
        peers: dict[str, PeerTotals] = defaultdict(PeerTotals)
        for path in paths:
            self._counted[path.id] = path.delivered_bytes, path.retransmitted_packets
            counted_bytes, counted_packets = before.get(path.id, (0, 0))
            new_bytes = path.delivered_bytes - counted_bytes
            if new_bytes <= 0:
                continue
            totals = peers[path.peer]
            totals.bytes += new_bytes
            totals.retransmitted_packets += max(path.retransmitted_packets - counted_packets, 0)
            totals.congested_bytes += new_bytes * (
                path.verdict in (Verdict.CONGESTION, Verdict.BOTH)
            )
            totals.jittery_bytes += new_bytes * (path.verdict in (Verdict.JITTER, Verdict.BOTH))
            totals.weighted_rtt_us += new_bytes * path.rtt_us
            totals.weighted_queue_us += new_bytes * path.queue_us
            totals.weighted_jitter_us += new_bytes * path.jitter_us
            totals.weighted_loss_ratio += new_bytes * path.loss_ratio
        return peers
