"""The sockets of the transparent modes, which use addresses that are not this host's."""

import contextlib
import errno
import random
import select
import socket

from warpproxy.capture.injector import LOOPBACK, TRANSPARENT, set_mark
from warpproxy.capture.packet_log import Event, Logged
from warpproxy.capture.segments import FAMILIES, Ends, Segment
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
_HOP_LIMIT = {
    4: (socket.IPPROTO_IP, socket.IP_TTL),
    6: (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS),
}
_IP_BIND_ADDRESS_NO_PORT = 24
_MSS_LIMITS = range(88, 32768)
_STAND_IN_TRIES = 8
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


def clamp_mss(sock: socket.socket, syn: Segment, greeting: Segment | None = None) -> None:
    """To what the ends announce, which shows any clamp on the way, the firewall's included."""
    mss = max(min(syn.mss, (greeting or syn).mss), _MSS_LIMITS.start)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, mss if mss in _MSS_LIMITS else 0)


def stand_in_for_client(sock: socket.socket, syn: Segment) -> None:
    """So that its SYN is like the client's."""
    clamp_mss(sock, syn)
    if syn.traffic_class:
        set_traffic_class(sock, syn.ends.version, syn.traffic_class)
    sock.setsockopt(*_HOP_LIMIT[syn.ends.version], max(syn.hop_limit, 1))


def stand_in_for_server(sock: socket.socket, held: Logged, greeting: Segment | None) -> None:
    """So that its packets are like the server's SYN-ACK. A client may check the hop limit."""
    version, hops = held.segment.ends.version, int(held.event is Event.ROUTED)
    set_traffic_class(sock, version, greeting.traffic_class if greeting else 0)
    sock.setsockopt(*_HOP_LIMIT[version], max(greeting.hop_limit - hops, 1) if greeting else -1)


def insist_on_algorithm(sock: socket.socket, name: bytes) -> None:
    """A route's `congctl` replaces it during the handshake. If that is locked, it stays."""
    if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0") != name:
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name)


def has_waiting(listener: socket.socket) -> bool:
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    return bool(poller.poll(0))


def was_established(sock: socket.socket) -> bool:
    """Also if it has been reset since. SO_ERROR would use that up, and the relay must see it."""
    # tcpi_bytes_acked counts the SYN.
    return any(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)[120:128])


def ports_beside(ephemeral: range) -> range | None:
    """Those that no application's connect() would take, if there are enough."""
    below = range(STAND_IN_PORTS.start, ephemeral.start)
    spare = max(below, range(ephemeral.stop, 1 << 16), key=len)
    return spare if len(spare) >= _FEWEST_SPARE_PORTS else None


def bind_ephemeral(sock: socket.socket, client: Ends) -> None:
    sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
    sock.bind((client.source_address[0], 0))


def bind_stand_in(sock: socket.socket, client: Ends, among: range) -> None:
    host, taken_port = client.source_address
    # Without SO_REUSEADDR bind() finds a port that none of this client's other flows has. With it
    # afterwards, the application may still listen on that number.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    ports = [port for port in random.sample(among, _STAND_IN_TRIES) if port != taken_port]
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
