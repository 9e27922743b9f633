"""Resequencing as a service: watch a sample of a peer's packets, and queue them if they reorder."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from warpproxy.diagnosis.units import duration, percent
from warpproxy.packets._resequencer import MAX_PEERS, Protocol, Resequencer
from warpproxy.packets._stage import Output
from warpproxy.packets.lossy_peers import LossyPeers
from warpproxy.packets.queues import Role
from warpproxy.packets.service import Duty, Service
from warpproxy.packets.table import IP_KEYWORDS, PacketTable, chain, dynamic_set, leased

#: The burst shows a connection's first flights whole.
_SAMPLES_PER_PEER = "limit rate 500/second burst 256 packets"
_SAMPLES_IN_ALL = "limit rate 10000/second burst 1024 packets"
_METER_S = 10
_REPORTED_S = 30


@dataclass(frozen=True)
class PeerOrder:
    """Shares are of the packets that the loop has seen from the peer."""

    lateness_us: float = 0
    hold_us: float = 0
    reordered_ratio: float = 0
    resent_ratio: float = 0

    def finding(self) -> str:
        return (
            f"{percent(self.reordered_ratio)} of packets are overtaken on the way, "
            f"by up to {duration(self.lateness_us)}"
        )

    def action(self, duty: Duty) -> str:
        if duty is not Duty.ACTIVE:
            return f"warpproxy leaves their order alone, for its packet path is {duty}."
        hold = duration(self.hold_us)
        return f"warpproxy restores their order, and holds a packet {hold} at most."


class Ordering(Service):
    def __init__(
        self, table: PacketTable, output: Output, role: Role, protocol: Protocol, max_hold_ms: float
    ) -> None:
        self.name = role.name.lower()
        self._table, self._role = table, role
        self._resequencer = Resequencer(output, protocol, max_hold_ms)
        self.stages = {role: self._resequencer}
        self._lossy_peers = LossyPeers() if protocol == Protocol.TCP else None
        self._unheld: set[IPv4Address | IPv6Address] = set()

    def renew(self, duty: Duty) -> None:
        if duty is Duty.ACTIVE:
            rows = self._resequencer.peers(time.monotonic_ns())
            if self._lossy_peers:
                counts = {row[0]: row[-1] for row in rows}
                self._unheld = self._lossy_peers.find(time.monotonic(), counts)
            for address, _, _, hold_ns, _ in rows:
                if hold_ns and address not in self._unheld:
                    self._table.renew(self._role, address)

    def totals(self) -> dict[str, int]:
        return self._resequencer.totals() | {"flushed": self._resequencer.flushed_packets}

    def _peers(self) -> dict[IPv4Address | IPv6Address, PeerOrder]:
        peers = {}
        rows = self._resequencer.peers(time.monotonic_ns())
        for address, silence_ns, lateness_ns, hold_ns, counts in rows:
            if silence_ns > _REPORTED_S * 1e9:
                continue
            packets = max(counts["packets"], 1)
            peers[address] = PeerOrder(
                lateness_ns / 1e3,
                0 if address in self._unheld else hold_ns / 1e3,
                counts["reordered"] / packets,
                counts["resent"] / packets,
            )
        return peers

    def _choosing(self) -> Iterator[str]:
        """The chain `order_NAME`, which queues a packet, samples it or lets it be."""
        name, queueing, metering = self.name, [], []
        for version, ip in IP_KEYWORDS.items():
            meter = f"@metered_{name}{version}"
            yield dynamic_set(meter, version, _METER_S, 4 * MAX_PEERS)
            queueing.append(f"{ip} saddr {leased(self._role, version)} goto queue_{name}")
            metering.append(
                f"update {meter} {{ {ip} saddr {_SAMPLES_PER_PEER} }} goto sample_{name}"
            )
        yield chain(f"sample_{name}", [f"{_SAMPLES_IN_ALL} {self._table.sampling(self._role)}"])
        yield chain(f"order_{name}", [*queueing, *metering])
