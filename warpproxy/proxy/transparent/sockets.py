"""The sockets of the transparent modes, which use addresses that are not this host's."""

import errno
import random
import socket

from warpproxy.capture.injector import LOOPBACK
from warpproxy.capture.packet_log import Event
from warpproxy.capture.segments import FAMILIES, Segment
from warpproxy.sockets import BACKLOG

#: A client's SYN-ACK is resent this many times, and its half-open socket lasts 15 s.
SYN_ACK_RETRIES = 3
#: Where a sidecar's application sees its clients' ports. The client's own port is taken by our
#: leg toward it, and no common system picks its ports from here.
STAND_IN_PORTS = range(16384, 32768)

_TRANSPARENT = {4: (socket.IPPROTO_IP, socket.IP_TRANSPARENT), 6: (socket.IPPROTO_IPV6, 75)}
_TRAFFIC_CLASS = {
    4: (socket.IPPROTO_IP, socket.IP_TOS),
    6: (socket.IPPROTO_IPV6, socket.IPV6_TCLASS),
}
_HOP_LIMIT = {
    4: (socket.IPPROTO_IP, socket.IP_TTL),
    6: (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS),
}
_IP_BIND_ADDRESS_NO_PORT = 24
_MSS_LIMITS = range(536, 32768)
_STAND_IN_TRIES = 8


def new_socket(version: int, mark: int) -> socket.socket:
    sock = socket.socket(FAMILIES[version], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(*_TRANSPARENT[version], 1)
    except OSError:
        sock.close()
        raise
    return sock


def listen(sock: socket.socket, version: int) -> int:
    """Returns the port. Only the rules need it."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, SYN_ACK_RETRIES)
    sock.bind((LOOPBACK[version], 0))
    sock.listen(BACKLOG)
    return int(sock.getsockname()[1])


def set_traffic_class(sock: socket.socket, version: int, traffic_class: int) -> None:
    sock.setsockopt(*_TRAFFIC_CLASS[version], traffic_class)


def clamp_mss(sock: socket.socket, syn: Segment) -> None:
    """To the SYN's, which shows any clamp that it has met on its way, the firewall's included."""
    mss = max(syn.mss, _MSS_LIMITS.start)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, mss if mss in _MSS_LIMITS else 0)


def stand_in_for_client(sock: socket.socket, syn: Segment, direction: Event) -> None:
    """So that its SYN is as like the client's as the direction allows."""
    ends = syn.ends
    clamp_mss(sock, syn)
    if syn.traffic_class:
        set_traffic_class(sock, ends.version, syn.traffic_class)
    sock.setsockopt(*_HOP_LIMIT[ends.version], max(syn.hop_limit, 1))
    host = ends.source_address[0]
    if direction is Event.ROUTED:
        sock.bind(ends.source_address)
    elif direction is Event.OUTBOUND:
        sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
        sock.bind((host, 0))
    else:
        _bind_stand_in(sock, host, ends.source_port)


def was_established(sock: socket.socket) -> bool:
    """Also if it has been reset since. SO_ERROR would use that up, and the relay must see it."""
    # tcpi_bytes_acked counts the SYN.
    return any(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)[120:128])


def _bind_stand_in(sock: socket.socket, host: str, taken_port: int) -> None:
    # Without SO_REUSEADDR bind() finds a port that none of this client's other flows has. With it
    # afterwards, the application may still listen on that number.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    ports = [port for port in random.sample(STAND_IN_PORTS, _STAND_IN_TRIES) if port != taken_port]
    for port in ports:
        if port == ports[-1]:
            # Those in TIME_WAIT will do. If this one is live after all, connect() says so.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.bind((host, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port == ports[-1]:
                raise
        else:
            break
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
