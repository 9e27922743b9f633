"""Keeps segments small on loopback.

A receive buffer must hold a few segments, and loopback's are 64 KB each: seconds of a slow link.
Small ones cost little there, since the kernel passes them in bundles of the same size.
"""

import ipaddress
import socket

SEGMENT_BYTES = 1460


def segment_limit_bytes(host: str) -> int:
    """For TCP_MAXSEG on a socket that listens on this IP address, or dials it. 0 is no limit."""
    return SEGMENT_BYTES if ipaddress.ip_address(host).is_loopback else 0


def limit_segments(sock: socket.socket, host: str) -> None:
    if limit_bytes := segment_limit_bytes(host):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, limit_bytes)
