"""Addresses as the native side holds them."""

import socket
import struct

from warpproxy.config import Address


def pack(address: Address) -> bytes:
    """Raises OSError if the host is not an address, or names an unknown interface."""
    family, _, _, _, found = socket.getaddrinfo(
        address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
    )[0]
    start = struct.pack("=H", family) + struct.pack("!H", address.port)
    host = socket.inet_pton(family, address.host.partition("%")[0])
    if len(found) == 4:
        return start + bytes(4) + host + struct.pack("=I", found[3])
    return start + host


def unpack(packed: bytes) -> Address:
    (family,), (port,) = struct.unpack_from("=H", packed), struct.unpack_from("!H", packed, 2)
    if family == socket.AF_INET6:
        return Address(socket.inet_ntop(socket.AF_INET6, packed[8:24]), port)
    return Address(socket.inet_ntop(socket.AF_INET, packed[4:8]), port)
