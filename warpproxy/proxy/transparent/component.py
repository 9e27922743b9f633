"""--gateway and --sidecar: their life cycle, and whether they take new connections now."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from warpproxy.capture import control
from warpproxy.capture.lease import RENEWAL_INTERVAL_S
from warpproxy.capture.marks import Kind
from warpproxy.capture.packet_log import Event
from warpproxy.capture.policy import Policy
from warpproxy.capture.session import Session, explaining, usable_versions
from warpproxy.config import Config
from warpproxy.errors import WarpproxyError
from warpproxy.proxy.transparent import sockets
from warpproxy.proxy.transparent.handshakes import DIAL_TIMEOUT_S, Handshakes, Outcome
from warpproxy.proxy.transparent.metrics import CaptureCollector
from warpproxy.runtime import Component, Runtime

log = logging.getLogger(__name__)

_HELD = (Event.ROUTED, Event.OUTBOUND, Event.INBOUND)
_ACCEPT_PAUSE_S = 0.1
_FULL_LOG_INTERVAL_S = 60
_BROKEN_PAUSE_S = 10
_MAX_LAG_S = 0.5


class Transparent(Component):
    """Shares nothing with another process: in a handover each has its own table and routes."""

    _session: Session
    _handshakes: Handshakes

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._config = runtime.config.capture
        self._resources = contextlib.ExitStack()
        self._listeners: dict[int, socket.socket] = {}
        self._renewal: asyncio.TimerHandle | None = None
        #: By `warpproxy drain`, and by the process's own way out.
        self._is_drained = False
        self._is_leaving = False
        self._is_full = False
        self._broken_until_s = 0.0
        self._full_logged_at_s = -float("inf")

    async def start(self) -> None:
        runtime, resources, loop = self.runtime, self._resources, asyncio.get_running_loop()
        versions = _check_host(self._config.gateway)
        mark = runtime.table.mark(Kind.CLIENT_LEG)
        ports = {}
        with explaining("open a transparent socket", "run as root, or grant CAP_NET_ADMIN"):
            for version in versions:
                listener = resources.enter_context(sockets.new_socket(version, mark))
                runtime.relay.prepare(listener)
                ports[version] = sockets.listen(listener, version)
                self._listeners[version] = listener
        resources.callback(self._listeners.clear)
        self._session = Session(runtime.table, self._policy(runtime.config), ports)
        resources.callback(self._session.close)
        self._handshakes = Handshakes(runtime, self._session, self._listeners)
        resources.callback(self._handshakes.close)
        loop.add_reader(self._session.packet_log.fileno(), self._read_log)
        resources.callback(loop.remove_reader, self._session.packet_log.fileno())
        for version, listener in self._listeners.items():
            self._watch_listener(version)
            resources.callback(loop.remove_reader, listener.fileno())
        await self._offer_controls()
        self._renew()
        lan = self._config.gateway
        log.info(
            "capturing %s over %s",
            f"TCP routed to and from {lan}" if lan else "this network namespace's TCP",
            " and ".join(f"IPv{version}" for version in versions),
        )

    async def reload(self, config: Config) -> None:
        self._session.set_policy(self._policy(config))
        self._config = config.capture
        for listener in self._listeners.values():
            self.runtime.relay.prepare(listener)

    async def drain(self) -> None:
        self._is_leaving = True
        self._renew()
        self._read_log()
        deadline_s = time.monotonic() + DIAL_TIMEOUT_S + 0.5
        while self._handshakes and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._handshakes.close()

    async def resume(self) -> None:
        self._is_leaving = False
        self._renew()

    async def stop(self) -> None:
        if self._renewal:
            self._renewal.cancel()
        self._resources.close()

    def status(self) -> dict[str, Any]:
        """Safe from any thread."""
        return {
            "pid": os.getpid(),
            "gateway": self._config.gateway,
            "state": self._state,
            "held_syns": len(self._handshakes),
            "max_held_syns": self._config.max_held_syns,
            "handshakes": {str(name): n for name, n in self._handshakes.outcomes.items()},
        }

    @property
    def _state(self) -> str:
        if self._is_drained or self._is_leaving:
            return "drained"
        if self._is_broken:
            return "failing"
        if self._session.lease.unrouted:
            return "unrouted"
        return "full" if self._is_full else "capturing"

    def _why_not_ready(self) -> str | None:
        if self._session.lease.has_lapsed:
            return "the capture lease has lapsed"
        return {
            "drained": "drained: `warpproxy drain --resume` undoes it",
            "failing": "capture fails: see the log",
            "unrouted": "the capture's routing rules do not work",
        }.get(self._state)

    async def _offer_controls(self) -> None:
        def report(*, is_drained: bool | None = None) -> dict[str, object]:
            if is_drained is not None and is_drained != self._is_drained:
                self._is_drained = is_drained
                self._renew()
                log.info("drained: new connections go direct" if is_drained else "capturing again")
            return self.status() | {"flows": self.runtime.relay.stats().flows}

        def action(is_drained: bool) -> Callable[[], Awaitable[dict[str, object]]]:
            async def act() -> dict[str, object]:
                return report(is_drained=is_drained)

            return act

        runtime = self.runtime
        runtime.readiness_checks.append(self._why_not_ready)
        runtime.collectors.append(CaptureCollector(self.status))
        runtime.admin_actions.update(drain=action(True), resume=action(False))
        requests: dict[str, Callable[[], dict[str, object]]] = {
            **runtime.control_requests,
            "status": report,
            "drain": lambda: report(is_drained=True),
            "resume": lambda: report(is_drained=False),
        }
        try:
            server = await control.serve(runtime.table.slot, requests)
        except OSError as error:
            log.warning("`warpproxy drain` will not reach this proxy: %s", error.strerror)
        else:
            self._resources.callback(server.close)

    def _policy(self, config: Config) -> Policy:
        own_ports = {forward.listen.port for forward in config.forward}
        for name, sock in self.runtime.sockets.in_use.items():
            if name.startswith("admin "):
                own_ports.add(sock.getsockname()[1])
        return Policy(config.capture, own_ports)

    def _renew(self) -> None:
        if self._renewal:
            self._renewal.cancel()
        self._renewal = asyncio.get_running_loop().call_later(RENEWAL_INTERVAL_S, self._renew)
        if self._session.lease.has_lapsed:
            self._discard_stale()
        if self._session.packet_log.lag_s:
            # A read that stopped just at the end has not found that out.
            asyncio.get_running_loop().call_soon(self._read_log)
        elif len(self._handshakes) <= self._config.max_held_syns // 2:
            self._is_full = False
        self._session.lease.renew(is_open=self._takes_more)

    @property
    def _takes_more(self) -> bool:
        return not (self._is_drained or self._is_leaving or self._is_full or self._is_broken)

    @property
    def _is_broken(self) -> bool:
        return time.monotonic() < self._broken_until_s

    def _discard_stale(self) -> None:
        """Dialling for a client that has since connected directly would reset its connection."""
        log.warning("the proxy stalled for longer than its lease: connections went direct")
        self._handshakes.drop_dials()
        while entries := list(self._session.packet_log.read()):
            for event, segment in entries:
                if event in _HELD:
                    self._handshakes.settle(segment, Outcome.ABANDONED)
                else:
                    self._handshakes.observe(event, segment)

    def _read_log(self) -> None:
        if not self._listeners:
            return  # Stopped since this was scheduled.
        try:
            self._handle_log()
        except Exception as error:
            # The lease covers a loop that hangs, but not one that fails on every SYN.
            self._broken_until_s = time.monotonic() + _BROKEN_PAUSE_S
            self._session.lease.shut()
            is_bug = not isinstance(error, WarpproxyError)
            message = "new connections go direct for %d s: %s"
            log.error(message, _BROKEN_PAUSE_S, error, exc_info=is_bug)

    def _handle_log(self) -> None:
        if self._session.lease.has_lapsed:
            self._renew()
        for event, segment in self._session.packet_log.read():
            if event not in _HELD:
                self._handshakes.observe(event, segment)
            elif self._session.lease.has_lapsed:
                self._handshakes.settle(segment, Outcome.ABANDONED)
            elif self._takes_more:
                self._handshakes.begin(segment, event)
                if len(self._handshakes) >= self._config.max_held_syns:
                    self._become_full(
                        f"{len(self._handshakes)} SYNs are held (capture.max_held_syns)"
                    )
                elif self._session.packet_log.lag_s > _MAX_LAG_S:
                    self._become_full("SYNs come faster than the proxy can answer them")
            else:
                outcome = Outcome.NO_ROOM if self._is_full else Outcome.NOT_CAPTURING
                self._handshakes.let_pass(segment, outcome)

    def _become_full(self, cause: str) -> None:
        self._is_full = True
        self._session.lease.shut()
        if time.monotonic() - self._full_logged_at_s > _FULL_LOG_INTERVAL_S:
            self._full_logged_at_s = time.monotonic()
            log.warning("%s: new connections go direct for now", cause)

    def _watch_listener(self, version: int) -> None:
        if listener := self._listeners.get(version):
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, version)

    def _accept(self, version: int) -> None:
        try:
            self._handshakes.accept(version)
        except OSError as error:
            self.runtime.relay.count_failure(error, "a captured connection")
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._listeners[version].fileno())
            loop.call_later(_ACCEPT_PAUSE_S, self._watch_listener, version)


def _check_host(lan: str | None) -> list[int]:
    """Returns the IP versions to capture."""
    versions = usable_versions()
    if not versions:
        raise WarpproxyError("the loopback interface is down: run `ip link set lo up`")
    if lan is not None:
        interfaces = [name for _, name in socket.if_nameindex() if name != "lo"]
        if lan not in interfaces:
            known = ", ".join(interfaces[:12]) or "none"
            raise WarpproxyError(f"--gateway: {lan} is no LAN interface; this host has: {known}")
        switches = (f"ipv4/conf/{lan}/forwarding", "ipv6/conf/all/forwarding")
        paths = [path for name in switches if (path := Path("/proc/sys/net", name)).exists()]
        if paths and all(path.read_text().strip() == "0" for path in paths):
            log.warning("this host routes nothing: run `sysctl -w net.ipv4.ip_forward=1`")
    return versions
