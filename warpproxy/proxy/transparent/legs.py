"""Reaches the sockets of captured flows after the relay has taken them."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

from warpproxy.capture.segments import FAMILIES, Ends, Segment
from warpproxy.capture.sockets import set_traffic_class

_KEEPALIVE_IDLE = (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)
#: Long enough for the shortest keepalive that the kernel allows, one second.
_PROD_S = 1.5


class Legs:
    """Knows the relay's descriptors only by number, and so checks one before it uses it.

    A leg is named by the ends of the packets whose bytes it sends on. Nothing tells when a flow
    ends. An entry goes when its number comes up again, which bounds them by the descriptors.
    """

    def __init__(self, stillness: contextlib.AbstractContextManager[None]) -> None:
        """Within `stillness`, no number goes to a new leg."""
        self._stillness = stillness
        self._onward: dict[Ends, tuple[int, Ends]] = {}
        self._arriving: dict[int, Ends] = {}
        self._usual_idle_s: dict[Ends, int] = {}

    def link(self, arriving: Ends, descriptor: int, onward_ends: Ends) -> None:
        earlier = self._arriving.get(descriptor)
        if earlier and self._onward.get(earlier, (None,))[0] == descriptor:
            self._onward.pop(earlier, None)
        self._arriving[descriptor] = arriving
        self._onward[arriving] = (descriptor, onward_ends)

    def __contains__(self, arriving: Ends) -> bool:
        return arriving in self._onward

    @contextlib.contextmanager
    def borrow(self, arriving: Ends) -> Iterator[socket.socket | None]:
        """None if the flow has ended. If it ends meanwhile, the OSError is swallowed."""
        descriptor, ends = self._onward.get(arriving, (-1, arriving))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._stillness)
            stack.enter_context(contextlib.suppress(OSError))
            found = None
            with contextlib.suppress(OSError, ValueError):
                # Not a dup(), which would keep the socket in the relay's epoll set after its close.
                sock = socket.socket(fileno=descriptor)
                stack.callback(sock.detach)
                is_alike = sock.family == FAMILIES[ends.version]
                if is_alike and Ends.between(sock.getsockname(), sock.getpeername()) == ends:
                    found = sock
            yield found

    def follow_dscp(self, segment: Segment) -> None:
        """Carry a change from one leg to the other, as SSH makes one after it connects."""
        with self.borrow(segment.ends) as sock:
            if sock:
                set_traffic_class(sock, segment.ends.version, segment.traffic_class)

    def push(self, arriving: Ends) -> None:
        """Have a leg send what the rules had stopped, without waiting for its timer."""
        with self.borrow(arriving) as sock:
            if sock:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def prod(self, arriving: Ends) -> None:
        """Have a leg send something within a second, so that its peer does too."""
        with self.borrow(arriving) as sock:
            if sock and arriving not in self._usual_idle_s:
                self._usual_idle_s[arriving] = sock.getsockopt(*_KEEPALIVE_IDLE)
                asyncio.get_running_loop().call_later(_PROD_S, self._rest, arriving)
                sock.setsockopt(*_KEEPALIVE_IDLE, 1)

    def _rest(self, arriving: Ends) -> None:
        idle_s = self._usual_idle_s.pop(arriving)
        with self.borrow(arriving) as sock:
            if sock:
                sock.setsockopt(*_KEEPALIVE_IDLE, idle_s)
