"""The thread that takes held SYNs to the relay, as the event loop sees it.

ext/warpproxy/proxy/transparent/_machine.pyx has the states of a handshake.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping

from warpproxy.capture import sockets
from warpproxy.capture.host_facts import HostFacts
from warpproxy.capture.injector import Injector, signature
from warpproxy.capture.inspector import Inspector
from warpproxy.capture.marks import Kind
from warpproxy.capture.netlink import NETLINK_NETFILTER, Netlink
from warpproxy.capture.packet_log import Event, Logged
from warpproxy.capture.rules.gateway import CLIENT_ZONE
from warpproxy.capture.rules.handshake import LEASE_S
from warpproxy.capture.segments import FAMILIES, Ends, Segment
from warpproxy.capture.session import Session, explaining
from warpproxy.config.capture import CaptureConfig
from warpproxy.proxy.transparent._loop import Loop
from warpproxy.proxy.transparent._machine import Machine
from warpproxy.proxy.transparent.bypass import Bypass, Fault
from warpproxy.proxy.transparent.flows import INNER_KEEPALIVE_S, Flows
from warpproxy.proxy.transparent.outcomes import Outcome
from warpproxy.runtime import Runtime

log = logging.getLogger(__name__)

#: Our dials to one service take at most one in so many of the ephemeral ports in a minute.
_PORT_SHARE = 16
_FULL_LOG_INTERVAL_S = 60
_BROKEN_PAUSE_S = 10
# Both in the order of the native side's numbers.
_EVENTS = tuple(Event)
_FAULTS = tuple(Fault)


class Handshakes:
    """Takes nothing until the first `renew`. It calls `on_room` when it wants one early."""

    def __init__(
        self,
        runtime: Runtime,
        session: Session,
        listeners: Mapping[int, socket.socket],
        inspector: Inspector | None,
        on_room: Callable[[], None],
    ) -> None:
        self._relay = runtime.relay
        self._session = session
        self._on_room = on_room
        self._event_loop = asyncio.get_running_loop()
        self._bypass = Bypass(session.injectors)
        self._broken_until_s = 0.0
        self._full_logged_at_s = -float("inf")
        self._is_stopped = False
        marks, lan = runtime.table.marks, runtime.config.capture.gateway
        with contextlib.ExitStack() as stack, explaining("start capturing", "free some memory"):
            # The thread has its own, since a raw socket carries a mark from one call to the next.
            raws = {
                v: stack.enter_context(contextlib.closing(Injector(marks, v))) for v in listeners
            }
            conntrack = stack.enter_context(contextlib.closing(Netlink(NETLINK_NETFILTER)))
            wiring = {
                "marks": {kind.name.lower(): marks.of(kind) for kind in Kind},
                "mark_mask": marks.mask,
                "signature": signature(marks.slot),
                "client_zone": CLIENT_ZONE,
                "inner_keepalive_s": INNER_KEEPALIVE_S,
                "stand_in_ports": _ports(sockets.STAND_IN_PORTS),
                "listener_fds": [listeners[v].fileno() if v in listeners else -1 for v in FAMILIES],
                "raw_fds": [raws[v].fileno() if v in raws else -1 for v in FAMILIES],
                "log_fd": session.packet_log.fileno(),
                "conntrack_fd": conntrack.socket.fileno(),
                "read_options_fd": inspector.read_options_fd if inspector else -1,
                "receive_frame_fd": inspector.receive_frame_fd if inspector else -1,
            }
            machine = Machine(
                self._relay.engine, self, wiring, os.fsencode(lan or ""), secrets.randbits(64)
            )
            self._loop = Loop(machine, [event.encode() for event in _EVENTS])
            stack.callback(self._loop.release)
            self.flows = Flows(runtime, session, None if lan else inspector, self._loop)
            thread = threading.Thread(target=self._loop.run, name="warp-connect", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.stop)
            self._resources = stack.pop_all()

    def __len__(self) -> int:
        return self._loop.held_count

    @property
    def outcomes(self) -> dict[Outcome, int]:
        return dict(zip(Outcome, self._loop.outcomes, strict=True))

    @property
    def is_full(self) -> bool:
        return self._loop.is_full

    @property
    def is_broken(self) -> bool:
        return time.monotonic() < self._broken_until_s

    def renew(
        self, config: CaptureConfig, host: HostFacts, most_held: int, *, is_open: bool
    ) -> None:
        """Waits for the thread's turn to end, so that the lease covers both it and the caller."""
        is_open = is_open and not self.is_broken
        terms = {
            "lease_until_s": time.monotonic() + LEASE_S,
            "is_open": is_open,
            "most_held": most_held,
            "most_delay_s": config.max_delay_ms / 1000,
            "dial_timeout_s": config.handshake_timeout_s,
            "ephemeral_dials": len(host.ephemeral_ports) // _PORT_SHARE,
            "spare_ports": _ports(sockets.ports_beside(host.ephemeral_ports) or range(0)),
        }
        if self._loop.renew(terms):
            log.warning("the proxy stalled for longer than its lease: connections went direct")
        self._session.lease.renew(is_open=is_open and not self.is_full)
        self._collect()

    def end_all(self) -> None:
        self._loop.end_all()

    def stop(self) -> None:
        self._is_stopped = True
        self._resources.close()

    def _collect(self) -> None:
        for direction, client_fd, ends, server_fd, server_ends, at_s in self._loop.take_captures():
            client, server = (client_fd, Ends(*ends)), (server_fd, Ends(*server_ends))
            self.flows.follow(_EVENTS[direction], client, server, at_s)

    def _observe(self, logged: Logged) -> None:
        if not self._is_stopped:
            self._collect()
            self.flows.observe(logged)

    def _ask_for_renewal(self) -> None:
        if not self._is_stopped:
            self._on_room()

    # The thread calls the rest, while it holds its lock.

    def failed(self, syn: bytes, fault: int, is_wide: bool) -> None:
        if segment := Segment.parse(syn):
            self._bypass.add(segment, _FAULTS[fault], whole_source=is_wide)

    def saw_flow(self, event: int, packet: bytes, mark: int, into: int, out_of: int) -> None:
        if segment := Segment.parse(packet):
            logged = Logged(_EVENTS[event], segment, mark, into, out_of)
            self._event_loop.call_soon_threadsafe(self._observe, logged)

    def became_full(self, is_late: bool) -> None:
        self._session.lease.shut()
        if time.monotonic() - self._full_logged_at_s > _FULL_LOG_INTERVAL_S:
            self._full_logged_at_s = time.monotonic()
            cause = (
                "SYNs wait for longer than capture.max_delay_ms"
                if is_late
                else f"{len(self)} SYNs are held (capture.max_held_syns, or net.core.somaxconn)"
            )
            log.warning("%s: new connections go direct for now", cause)

    def has_room_again(self) -> None:
        self._event_loop.call_soon_threadsafe(self._ask_for_renewal)

    def algorithm_refused(self, error: int) -> None:
        """The lease covers a thread that hangs, but not one that fails on every SYN."""
        self._broken_until_s = time.monotonic() + _BROKEN_PAUSE_S
        self._session.lease.shut()
        cause = self._relay.why_unprepared(os.strerror(error))
        log.error("new connections go direct for %d s: %s", _BROKEN_PAUSE_S, cause)


def _ports(ports: range) -> dict[str, int]:
    return {"first": ports.start, "count": len(ports)}
