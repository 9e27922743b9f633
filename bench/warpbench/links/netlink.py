"""Kernel statistics that are sampled too often to start `ss` or `tc` for each sample."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from warpbench.namespaces import Namespace

_HEADER = struct.Struct("IHHII")
_REQUEST_DUMP = 0x301
_ERROR, _DONE = 2, 3
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_INET_DIAG_INFO, _INET_DIAG_CONG = 2, 4
_INET_DIAG_MSG_BYTES = 72
_SENDING = 1 << 1 | 1 << 4  # ESTABLISHED, and FIN_WAIT1: a short transfer is all written at once
_RTM_GETQDISC = 38
_TCMSG = struct.Struct("B3xiIII")
_TCA_STATS = 3


class TcpSocket(NamedTuple):
    peer_port: int
    algorithm: str
    rtt_us: int
    window_packets: int
    pacing_bytes_per_s: int
    acked_bytes: int
    retransmitted_packets: int
    local_port: int


class Qdisc(NamedTuple):
    sent_bytes: int
    sent_packets: int
    dropped_packets: int
    backlog_bytes: int


def tcp_sockets(namespace: Namespace) -> list[TcpSocket]:
    """Every IPv4 connection that may be sending, whichever process owns it."""
    wanted = 1 << (_INET_DIAG_INFO - 1) | 1 << (_INET_DIAG_CONG - 1)
    request = struct.pack("BBBxI48x", socket.AF_INET, socket.IPPROTO_TCP, wanted, _SENDING)
    sockets = []
    for message in _dump(namespace, _NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, request):
        attributes = _attributes(message[_INET_DIAG_MSG_BYTES:])
        if _INET_DIAG_INFO not in attributes:
            continue
        rtt_us, window, retransmitted, pacing, acked = struct.unpack_from(
            "=68xI8xI16xIQ8xQ", attributes[_INET_DIAG_INFO]
        )
        local_port, port = struct.unpack_from("!HH", message, 4)
        algorithm = attributes.get(_INET_DIAG_CONG, b"").rstrip(b"\0").decode()
        sockets.append(
            TcpSocket(port, algorithm, rtt_us, window, pacing, acked, retransmitted, local_port)
        )
    return sockets


def qdiscs(namespace: Namespace) -> dict[int, Qdisc]:
    """By the major number of their handles."""
    found = {}
    for message in _dump(namespace, socket.NETLINK_ROUTE, _RTM_GETQDISC, bytes(_TCMSG.size)):
        if statistics := _attributes(message[_TCMSG.size :]).get(_TCA_STATS):
            handle = _TCMSG.unpack_from(message)[2]
            found[handle >> 16] = Qdisc(*struct.unpack_from("=QII16xI", statistics))
    return found


def _dump(namespace: Namespace, protocol: int, kind: int, request: bytes) -> Iterator[bytes]:
    with namespace.entered():
        kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    with kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), kind, _REQUEST_DUMP, 1, 0) + request)
        while True:
            reply = kernel.recv(65536)
            while reply:
                length, kind, *_ = _HEADER.unpack_from(reply)
                if kind in (_DONE, _ERROR):
                    return
                yield reply[_HEADER.size : length]
                reply = reply[_aligned(length) :]


def _attributes(data: bytes) -> dict[int, bytes]:
    attributes = {}
    while len(data) >= 4:
        length, kind = struct.unpack_from("HH", data)
        attributes[kind] = data[4:length]
        data = data[_aligned(max(length, 4)) :]
    return attributes


def _aligned(length: int) -> int:
    return (length + 3) & ~3
