"""Carries a change of DSCP from one leg of a flow to the other, as SSH makes after it connects."""

import contextlib
import socket

from warpproxy.capture.segments import FAMILIES, Ends, Segment
from warpproxy.proxy.transparent.sockets import set_traffic_class


class DscpFollower:
    """Knows the relay's descriptors only by number, and so checks one before it uses it.

    Nothing tells it when a flow ends. An entry goes when its number comes up again, which bounds
    them by the descriptors.
    """

    def __init__(self) -> None:
        #: By the ends of an arriving packet: the socket that sends its bytes on, and that one's.
        self._onward: dict[Ends, tuple[int, Ends]] = {}
        self._arriving: dict[int, Ends] = {}

    def link(self, arriving: Ends, onward: socket.socket, onward_ends: Ends) -> None:
        descriptor = onward.fileno()
        earlier = self._arriving.get(descriptor)
        if earlier and self._onward.get(earlier, (None,))[0] == descriptor:
            del self._onward[earlier]
        self._arriving[descriptor] = arriving
        self._onward[arriving] = (descriptor, onward_ends)

    def follow(self, segment: Segment) -> None:
        if segment.ends not in self._onward:
            return
        descriptor, ends = self._onward[segment.ends]
        with contextlib.suppress(OSError):
            # Not a dup(), which would keep the socket in the relay's epoll set after its close.
            sock = socket.socket(fileno=descriptor)
            try:
                is_alike = sock.family == FAMILIES[ends.version]
                if is_alike and Ends.between(sock.getsockname(), sock.getpeername()) == ends:
                    set_traffic_class(sock, ends.version, segment.traffic_class)
            finally:
                sock.detach()
