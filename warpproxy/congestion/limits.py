"""The operator's limits, looked up by peer at a cost that does not grow with their number."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address
from math import inf

from warpproxy.congestion.status import PathLimit

_MAPPED_IPV4 = 0xFFFF << 32


def address_of(peer: int) -> IPv4Address | IPv6Address:
    address = IPv6Address(peer)
    return address.ipv4_mapped or address


class Limits:
    """The longest prefix that sets a limit applies."""

    def __init__(self, limits: Iterable[PathLimit] = ()) -> None:
        self._rates: dict[tuple[int, int, int], float] = {}
        self._losses: dict[tuple[int, int, int], float] = {}
        for limit in limits:
            network = limit.network
            host_bits = network.max_prefixlen - network.prefixlen
            key = network.version, host_bits, int(network.network_address) >> host_bits
            if limit.max_rate_bps is not None:
                self._rates.setdefault(key, limit.max_rate_bps / 8)
            if limit.max_loss_ratio is not None:
                self._losses.setdefault(key, limit.max_loss_ratio)
        self._host_bits = sorted({key[1] for key in (*self._rates, *self._losses)})
        #: Bytes a second.
        self.lowest_rate = min(self._rates.values(), default=inf)

    def max_rate(self, peer: int) -> float:
        return self._find(self._rates, peer, inf)

    def max_loss(self, peer: int, default: float) -> float:
        return self._find(self._losses, peer, default)

    def _find(self, table: dict[tuple[int, int, int], float], peer: int, default: float) -> float:
        version, number = (4, peer - _MAPPED_IPV4) if peer >> 32 == 0xFFFF else (6, peer)
        for host_bits in self._host_bits:
            if (found := table.get((version, host_bits, number >> host_bits))) is not None:
                return found
        return default
