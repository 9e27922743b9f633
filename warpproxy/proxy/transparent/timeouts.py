"""Gives a sidecar's outer leg the user timeout and the keepalive that the application has set.

The application's own timers never fire, for the inner leg answers at once.
"""

import heapq
import socket

from warpproxy.capture.host_facts import sysctl
from warpproxy.capture.inspector import Inspector, SocketOptions
from warpproxy.capture.segments import Ends
from warpproxy.proxy.transparent.legs import Legs

#: Options are mostly set just after connecting, so the time between looks doubles up to the last.
FIRST_LOOK_S = 0.2
SLOWEST_LOOK_S = 10

_LOOKS_PER_TURN = 256
_MOST_WATCHED = 1 << 16
_UNSET = SocketOptions(0, False, 0, 0, 0, False)


class TimeoutFollower:
    def __init__(self, inspector: Inspector, legs: Legs) -> None:
        self._inspector = inspector
        self._legs = legs
        #: When to look, after how long, the application's ends, and what it had set last time.
        self._due: list[tuple[float, float, Ends, SocketOptions]] = []
        self._defaults = [
            (sysctl(f"net/ipv4/tcp_keepalive_{name}") or [usual])[0]
            for name, usual in (("time", 7200), ("intvl", 75), ("probes", 9))
        ]

    def watch(self, application: Ends, now_s: float) -> None:
        if len(self._due) < _MOST_WATCHED:
            heapq.heappush(self._due, (now_s + FIRST_LOOK_S, FIRST_LOOK_S, application, _UNSET))

    def look(self, now_s: float) -> None:
        for _ in range(_LOOKS_PER_TURN):
            if not self._due or self._due[0][0] > now_s:
                return
            _, wait_s, application, before = heapq.heappop(self._due)
            if application in self._legs and (options := self._inspector.options(application)):
                if options != before:
                    with self._legs.borrow(application) as outer:
                        if outer:
                            self._apply(outer, options)
                wait_s = min(2 * wait_s, SLOWEST_LOOK_S)
                heapq.heappush(self._due, (now_s + wait_s, wait_s, application, options))

    def _apply(self, outer: socket.socket, options: SocketOptions) -> None:
        outer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, options.user_timeout_ms)
        own = (options.keepalive_idle_s, options.keepalive_interval_s, options.keepalive_probes)
        values = [value or default for value, default in zip(own, self._defaults, strict=True)]
        names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
        # The relay's own keepalive stays where it is the quicker.
        if options.has_keepalive and values[0] <= outer.getsockopt(socket.IPPROTO_TCP, names[0]):
            for name, value in zip(names, values, strict=True):
                outer.setsockopt(socket.IPPROTO_TCP, name, value)
