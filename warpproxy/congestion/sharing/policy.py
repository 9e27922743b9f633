"""The operator's groups, and which of them a flow is in."""

from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from warpproxy.congestion.limits import address_of
from warpproxy.congestion.report import Introduction
from warpproxy.congestion.status import Group

Address = IPv4Address | IPv6Address


class _Networks:
    """For an address, the groups that name a network around it, as one bit each."""

    def __init__(self, of_groups: Sequence[Sequence[IPv4Network | IPv6Network]]) -> None:
        #: The groups that name none, and so take any address.
        self.indifferent = sum(1 << index for index, named in enumerate(of_groups) if not named)
        self._groups: dict[tuple[int, int, int], int] = {}
        for index, networks in enumerate(of_groups):
            for network in networks:
                host_bits = network.max_prefixlen - network.prefixlen
                key = network.version, host_bits, int(network.network_address) >> host_bits
                self._groups[key] = self._groups.get(key, 0) | 1 << index
        self._host_bits = {key[1] for key in self._groups}

    def naming(self, address: Address) -> int:
        groups, version, number = 0, address.version, int(address)
        for host_bits in self._host_bits:
            groups |= self._groups.get((version, host_bits, number >> host_bits), 0)
        return groups


class Policy:
    """A flow is in the first group that it matches. The last group must match every flow."""

    def __init__(
        self,
        groups: Sequence[Group],
        *,
        uplink_bps: float | None = None,
        is_fair_by_host: bool = False,
        is_inside: Callable[[Address], bool] = lambda _: False,
        is_near_inside: bool = False,
    ) -> None:
        """What is sent to a peer that `is_inside` the site does not cross the uplink."""
        self.groups, self.uplink_bps, self.is_fair_by_host = groups, uplink_bps, is_fair_by_host
        self._is_inside, self._is_near_inside = is_inside, is_near_inside
        self._lan = _Networks([group.lan for group in groups])
        self._far = _Networks([group.far for group in groups])

    def group_of(self, flow: Introduction) -> Group | None:
        """None if it stays within the site."""
        peer = address_of(flow.peer)
        by_lan, by_far = self._lan.naming(address_of(flow.local)), self._far.naming(peer)
        # The routes of a gateway with one interface cannot tell a routed LAN from the rest.
        is_to_lan = self._lan.naming(peer) and not by_lan
        is_next_door = self._is_near_inside and flow.is_near and not by_far
        if is_to_lan or is_next_door or self._is_inside(peer):
            return None
        candidates = (by_lan | self._lan.indifferent) & (by_far | self._far.indifferent)
        while True:
            group = self.groups[(candidates & -candidates).bit_length() - 1]
            if not group.ports or any(
                flow.peer_port in ports or flow.local_port in ports for ports in group.ports
            ):
                return group
            candidates &= candidates - 1
