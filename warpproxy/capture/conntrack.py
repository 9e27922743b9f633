"""Removes the conntrack entry of a handshake, and puts back that of a leg."""

import contextlib
import socket
import struct

from warpproxy.capture.netlink import CREATE, NESTED, NETLINK_NETFILTER, Netlink, attribute
from warpproxy.capture.segments import FAMILIES, Ends

_NEW, _DELETE = 1 << 8, 1 << 8 | 2
_EXCLUSIVE = 0x200
_TUPLE_ORIGINAL, _TUPLE_REPLY, _STATUS, _PROTOCOL_INFO, _TIMEOUT, _ZONE = 1, 2, 3, 4, 7, 18
_SEEN_REPLY, _ASSURED, _CONFIRMED = 2, 4, 8
_TCP_INFO, _TCP_STATE, _TCP_FLAGS_ORIGINAL, _TCP_FLAGS_REPLY = 1, 1, 4, 5
_ESTABLISHED, _BE_LIBERAL = 3, 8
#: Until its next packet, which gives it the host's own timeout.
_RESTORED_S = 300
_TUPLE_IP, _TUPLE_PROTOCOL = 1, 2
_SOURCE = {4: 1, 6: 3}
_DESTINATION = {4: 2, 6: 4}
_NUMBER, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3


class Conntrack:
    def __init__(self) -> None:
        self._netlink = Netlink(NETLINK_NETFILTER)

    def forget(self, ends: Ends, zone: int = 0) -> None:
        """Else the client's own SYN would join that entry, with its NAT and sequence numbers."""
        # A reset has often removed it already.
        with contextlib.suppress(OSError):
            self._netlink.request(_DELETE, _naming(ends, zone))

    def restore(self, ends: Ends, zone: int) -> None:
        """As established, with any sequence numbers. Leaves an entry that is there alone."""
        tcp = attribute(_TCP_STATE, bytes([_ESTABLISHED]))
        for flags in (_TCP_FLAGS_ORIGINAL, _TCP_FLAGS_REPLY):
            tcp += attribute(flags, bytes([_BE_LIBERAL, _BE_LIBERAL]))
        body = _naming(ends, zone) + attribute(_TUPLE_REPLY | NESTED, _tuple(ends.reversed()))
        body += attribute(_STATUS, (_SEEN_REPLY | _ASSURED | _CONFIRMED).to_bytes(4))
        body += attribute(_TIMEOUT, _RESTORED_S.to_bytes(4))
        body += attribute(_PROTOCOL_INFO | NESTED, attribute(_TCP_INFO | NESTED, tcp))
        with contextlib.suppress(OSError):
            self._netlink.request(_NEW, body, CREATE | _EXCLUSIVE)

    def close(self) -> None:
        self._netlink.close()


def _naming(ends: Ends, zone: int) -> bytes:
    header = struct.pack("B3x", FAMILIES[ends.version])
    original = attribute(_TUPLE_ORIGINAL | NESTED, _tuple(ends))
    return header + original + attribute(_ZONE, zone.to_bytes(2))


def _tuple(ends: Ends) -> bytes:
    addresses = attribute(_SOURCE[ends.version], ends.source)
    addresses += attribute(_DESTINATION[ends.version], ends.destination)
    protocol = attribute(_NUMBER, bytes([socket.IPPROTO_TCP]))
    protocol += attribute(_SOURCE_PORT, ends.source_port.to_bytes(2))
    protocol += attribute(_DESTINATION_PORT, ends.destination_port.to_bytes(2))
    return attribute(_TUPLE_IP | NESTED, addresses) + attribute(_TUPLE_PROTOCOL | NESTED, protocol)
