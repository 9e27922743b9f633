"""Finds the senders that loss keeps so slow that a hold would only delay their repairs."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address

Address = IPv4Address | IPv6Address

#: So many readings with a loss, within so many packets, keep CUBIC under about 30 a round trip.
#: A fast sender, or one burst of drops, never gets there.
_LOSSES, _PACKETS = 4, 2000
#: Only a hold tells loss from reordering, so it is tried again after this long.
_REST_S = 60


@dataclass
class _Peer:
    counts: Mapping[str, int]
    #: The count of packets at each of the last losses.
    losses: deque[int] = field(default_factory=lambda: deque(maxlen=_LOSSES))
    rests_until_s: float = 0


class LossyPeers:
    def __init__(self) -> None:
        self._peers: dict[Address, _Peer] = {}

    def find(self, now_s: float, counts: Mapping[Address, Mapping[str, int]]) -> set[Address]:
        """Takes the resequencer's counts of each peer, a few times a second."""
        self._peers = {key: self._peers.get(key) or _Peer(own) for key, own in counts.items()}
        for key, peer in self._peers.items():
            before, peer.counts = peer.counts, counts[key]
            if peer.counts["gaps_given_up"] > before["gaps_given_up"] and peer.counts["resent"]:
                peer.losses.append(peer.counts["packets"])
                if len(peer.losses) == _LOSSES and peer.losses[-1] - peer.losses[0] <= _PACKETS:
                    peer.rests_until_s = now_s + _REST_S
                    peer.losses.clear()
        return {key for key, peer in self._peers.items() if now_s < peer.rests_until_s}
