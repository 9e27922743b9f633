"""What is measured of one direction of one connection."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_network

#: The least size of each class of transfers, and its name.
SIZES = {0: "under 100 KB", 10**5: "100 KB to 1 MB", 10**6: "1 to 10 MB", 10**7: "10 MB and more"}
_PREFIX_LENGTHS = {4: 24, 6: 48}


@dataclass(frozen=True, slots=True)
class Sample:
    #: The far end.
    peer: IPv4Address | IPv6Address
    is_proxied: bool
    #: Sent toward the peer.
    is_upload: bool
    bytes: int
    busy_us: int
    transfers: int = 1
    #: The mean round trip to the peer during an upload. 0 if unknown.
    rtt_us: int = 0
    #: From the client's SYN until its ACK. 0 if unknown.
    connect_us: int = 0
    #: It ran beside a transfer of the other group, on a link that may have been full.
    is_contended: bool = False

    @property
    def rate_bps(self) -> float:
        return 8e6 * self.bytes / self.busy_us

    @property
    def size(self) -> int:
        """A key of SIZES."""
        return max(least for least in SIZES if least * self.transfers <= self.bytes)

    @property
    def network(self) -> str:
        return str(ip_network((self.peer, _PREFIX_LENGTHS[self.peer.version]), strict=False))
