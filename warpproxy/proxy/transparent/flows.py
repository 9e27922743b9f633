"""What a captured flow still needs from this side once the relay has it."""

import contextlib
import socket
import time
from collections import deque

from warpproxy.capture.injector import set_mark
from warpproxy.capture.inspector import Inspector
from warpproxy.capture.marks import Kind
from warpproxy.capture.packet_log import Event, Logged
from warpproxy.capture.routes import Routes
from warpproxy.capture.rules.gateway import CLIENT_ZONE, ways_set
from warpproxy.capture.segments import Ends, Segment
from warpproxy.capture.session import Session
from warpproxy.proxy.transparent.black_holes import BlackHoles
from warpproxy.proxy.transparent.legs import Legs
from warpproxy.proxy.transparent.timeouts import TimeoutFollower
from warpproxy.relay.saved import SavedFlow
from warpproxy.runtime import Runtime

#: Well within the time for which the rules remember a quiet flow.
INNER_KEEPALIVE_S = 60
#: A flow this young may have begun after the old process's ways were copied.
_YOUNG_US = 10_000_000

#: Its descriptor, and the ends of its SYN.
Leg = tuple[int, Ends]


class Flows:
    def __init__(
        self,
        runtime: Runtime,
        session: Session,
        inspector: Inspector | None,
        stillness: contextlib.AbstractContextManager[None],
    ) -> None:
        self._runtime = runtime
        self._session = session
        self._marks = runtime.table.marks
        self._is_gateway = runtime.config.capture.gateway is not None
        self._legs = Legs(stillness)
        self._timeouts = TimeoutFollower(inspector, self._legs) if inspector else None
        self._black_holes = BlackHoles(self._marks, session.injectors, self._legs)
        #: From the handover's thread: applications' ends that are not being watched yet.
        self._inherited: deque[Ends] = deque()
        self._has_old_ways = False

    def follow(self, direction: Event, client: Leg, server: Leg, captured_s: float) -> None:
        self._link(client, server)
        if self._timeouts:
            application = client[1] if direction is Event.OUTBOUND else server[1].reversed()
            self._timeouts.watch(application, captured_s)

    def prepare_to_inherit(self) -> None:
        if self._is_gateway:
            table = self._runtime.table
            found = [table.inherit_set(ways_set(version)) for version in self._session.injectors]
            self._has_old_ways = all(found)

    def inherit(self, flow: SavedFlow) -> None:
        """From the handover's thread. The rules learn of the flow before it gets their marks."""
        with contextlib.suppress(OSError, KeyError):
            ends = Ends.between(flow.client.getpeername(), flow.client.getsockname())
            server_ends = Ends.between(flow.server.getsockname(), flow.server.getpeername())
            self._link((flow.client.fileno(), ends), (flow.server.fileno(), server_ends))
            injector = self._session.injectors[ends.version]
            if self._is_gateway:
                if not self._has_old_ways or flow.state["age_us"] < _YOUNG_US:
                    injector.note(Kind.NOTE_INHERITED, Segment.bare_syn(ends))
            else:
                with contextlib.closing(Routes()) as routes:
                    is_outbound = routes.is_local(ends.source)
                application = ends if is_outbound else server_ends.reversed()
                injector.note(Kind.NOTE_INHERITED, Segment.bare_syn(application))
                _keep_fresh(flow.client if is_outbound else flow.server)
                self._inherited.append(application)
        for sock, kind in ((flow.client, Kind.CLIENT_LEG), (flow.server, Kind.SERVER_LEG)):
            set_mark(sock, self._marks.of(kind) | self._foreign_mark(sock))

    def _foreign_mark(self, sock: socket.socket) -> int:
        """None, if the old process laid its marks out otherwise."""
        old = sock.getsockopt(socket.SOL_SOCKET, socket.SO_MARK) & 0xFFFF_FFFF
        is_alike = old & self._marks.prefix_mask == self._marks.prefix
        return old & ~self._marks.mask if is_alike else 0

    def _link(self, client: Leg, server: Leg) -> None:
        (client_fd, ends), (server_fd, server_ends) = client, server
        self._legs.link(ends, server_fd, server_ends)
        self._legs.link(server_ends.reversed(), client_fd, ends.reversed())

    def observe(self, logged: Logged) -> None:
        event, segment = logged.event, logged.segment
        if event is Event.CLASSED:
            self._legs.follow_dscp(segment)
        elif event is Event.BLOCKED:
            self._session.injectors[segment.ends.version].evict(segment.ends)
        elif event is Event.DOUBTED:
            # The audit needs a packet from the endpoint in whose name this one was sent.
            self._legs.prod(segment.ends.reversed())
        elif event is Event.ALLOWED:
            self._legs.push(segment.ends)
        elif event in (Event.CLIENT_UNTRACKED, Event.SERVER_UNTRACKED):
            self._track_again(segment.ends, is_from_client=event is Event.CLIENT_UNTRACKED)
        elif event is Event.STUCK:
            self._black_holes.sent(logged)
        elif event is Event.HEARD:
            self._black_holes.heard(segment)

    def _track_again(self, arriving: Ends, *, is_from_client: bool) -> None:
        """The other leg's own next packet restores its entry, with the host's NAT."""
        if arriving in self._legs:
            ends = arriving if is_from_client else arriving.reversed()
            self._session.conntrack.restore(ends, CLIENT_ZONE if is_from_client else 0)
            self._legs.prod(arriving)

    def follow_timeouts(self) -> None:
        """To be called a few times a second."""
        while self._inherited:
            application = self._inherited.popleft()
            if self._timeouts:
                self._timeouts.watch(application, time.monotonic())
        if self._timeouts:
            self._timeouts.look(time.monotonic())

    async def find_black_holes(self) -> None:
        """To be called about once a second. A sidecar's legs probe as its application's would."""
        if self._is_gateway:
            await self._black_holes.look()


def _keep_fresh(inner: socket.socket) -> None:
    inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, INNER_KEEPALIVE_S)
