"""The sockets of the transparent modes, which use addresses that are not this host's."""

import socket

from warpproxy.capture.injector import LOOPBACK, TRANSPARENT, set_mark
from warpproxy.capture.segments import FAMILIES
from warpproxy.sockets import BACKLOG

#: A client's SYN-ACK is resent this many times, and its half-open socket lasts 15 s.
SYN_ACK_RETRIES = 3
#: Where a sidecar's application sees its clients' ports. The client's own port is taken by our
#: leg toward it, and no common system picks its ports from here.
STAND_IN_PORTS = range(16384, 32768)

_TRAFFIC_CLASS = {
    4: (socket.IPPROTO_IP, socket.IP_TOS),
    6: (socket.IPPROTO_IPV6, socket.IPV6_TCLASS),
}
_FEWEST_SPARE_PORTS = 1024


def new_socket(version: int, mark: int) -> socket.socket:
    sock = socket.socket(FAMILIES[version], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        set_mark(sock, mark)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(*TRANSPARENT[version], 1)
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


def ports_beside(ephemeral: range) -> range | None:
    """Those that no application's connect() would take, if there are enough."""
    below = range(STAND_IN_PORTS.start, ephemeral.start)
    spare = max(below, range(ephemeral.stop, 1 << 16), key=len)
    return spare if len(spare) >= _FEWEST_SPARE_PORTS else None
