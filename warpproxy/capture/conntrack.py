"""Removes the conntrack entry of a handshake that the proxy has given up."""

import contextlib
import socket
import struct

from warpproxy.capture.netlink import NESTED, NETLINK_NETFILTER, Netlink, attribute
from warpproxy.capture.segments import FAMILIES, Ends

_DELETE = 1 << 8 | 2
_TUPLE_ORIGINAL, _ZONE = 1, 18
_TUPLE_IP, _TUPLE_PROTOCOL = 1, 2
_SOURCE = {4: 1, 6: 3}
_DESTINATION = {4: 2, 6: 4}
_NUMBER, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3


class Conntrack:
    def __init__(self) -> None:
        self._netlink = Netlink(NETLINK_NETFILTER)

    def forget(self, ends: Ends, zone: int = 0) -> None:
        """Else the client's own SYN would join that entry, with its NAT and sequence numbers."""
        addresses = attribute(_SOURCE[ends.version], ends.source)
        addresses += attribute(_DESTINATION[ends.version], ends.destination)
        protocol = attribute(_NUMBER, bytes([socket.IPPROTO_TCP]))
        protocol += attribute(_SOURCE_PORT, ends.source_port.to_bytes(2))
        protocol += attribute(_DESTINATION_PORT, ends.destination_port.to_bytes(2))
        original = attribute(_TUPLE_IP | NESTED, addresses)
        original += attribute(_TUPLE_PROTOCOL | NESTED, protocol)
        body = struct.pack("B3x", FAMILIES[ends.version])
        body += attribute(_TUPLE_ORIGINAL | NESTED, original) + attribute(_ZONE, zone.to_bytes(2))
        # A reset has often removed it already.
        with contextlib.suppress(OSError):
            self._netlink.request(_DELETE, body)

    def close(self) -> None:
        self._netlink.close()
