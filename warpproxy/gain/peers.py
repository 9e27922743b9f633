"""What the proxy has sent to each peer, and over what kind of path."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from warpproxy.congestion import PathStatus, Verdict
from warpproxy.diagnosis.increases import Increases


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
    def __init__(self) -> None:
        self._increases = Increases()

    def look(self, paths: Iterable[PathStatus]) -> dict[str, PeerTotals]:
        """What each peer has got since the last look."""
        peers: dict[str, PeerTotals] = defaultdict(PeerTotals)
        for path, new_bytes, new_packets in self._increases.look(paths):
            if not new_bytes:
                continue
            totals = peers[path.peer]
            totals.bytes += new_bytes
            totals.retransmitted_packets += new_packets
            totals.congested_bytes += new_bytes * (
                path.verdict in (Verdict.CONGESTION, Verdict.BOTH)
            )
            totals.jittery_bytes += new_bytes * (path.verdict in (Verdict.JITTER, Verdict.BOTH))
            totals.weighted_rtt_us += new_bytes * path.rtt_us
            totals.weighted_queue_us += new_bytes * path.queue_us
            totals.weighted_jitter_us += new_bytes * path.jitter_us
            totals.weighted_loss_ratio += new_bytes * path.loss_ratio
        return peers
