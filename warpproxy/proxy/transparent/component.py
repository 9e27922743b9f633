"""--gateway and --sidecar: their life cycle, and whether they take new connections now."""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from warpproxy.capture import control, features, sockets
from warpproxy.capture.host_facts import sysctl
from warpproxy.capture.inspector import Inspector
from warpproxy.capture.lease import RENEWAL_INTERVAL_S
from warpproxy.capture.marks import Kind
from warpproxy.capture.nftables import NftablesError
from warpproxy.capture.policy import Policy, matched_entries
from warpproxy.capture.session import Session, explaining, usable_versions
from warpproxy.config import Config
from warpproxy.errors import WarpproxyError
from warpproxy.proxy.transparent._history import LONGEST_DIAL_S
from warpproxy.proxy.transparent.handshakes import Handshakes
from warpproxy.proxy.transparent.metrics import CaptureCollector
from warpproxy.proxy.transparent.outcomes import Outcome
from warpproxy.proxy.transparent.survey import Survey
from warpproxy.runtime import Component, Runtime

log = logging.getLogger(__name__)

_BROKEN_PAUSE_S = 10
_SURVEY_INTERVAL_S = 1


class Transparent(Component):
    """Shares nothing with another process: in a handover each has its own table and routes."""

    _session: Session
    _handshakes: Handshakes

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._config = runtime.config.capture
        self._own_ports: set[int] = set()
        self._survey = Survey()
        self._listener_room = self._survey.facts.listener_room
        self._changing_policy = asyncio.Lock()
        #: What the kernel lacks, if that keeps the proxy from capturing at all.
        self._missing: list[str] = []
        self._is_successor = runtime.shared_with_peer
        self._resources = contextlib.ExitStack()
        self._listeners: dict[int, socket.socket] = {}
        self._renewal: asyncio.TimerHandle | None = None
        #: By `warpproxy drain`, and by the process's own way out.
        self._is_drained = False
        self._is_leaving = False

    async def start(self) -> None:
        runtime, resources = self.runtime, self._resources
        versions = _check_host(self._config.gateway)
        self._own_ports = self._ports_of(runtime.config)
        predecessors = await asyncio.to_thread(_other_proxies) if self._is_successor else {}
        self._is_drained = any(each["state"] == "drained" for each in predecessors.values())
        try:
            await self._open_session(versions)
        except NftablesError:
            # Where the old process captures, it must keep its flows.
            is_captured = any(each["state"] != "unsupported" for each in predecessors.values())
            self._missing = [] if is_captured else features.missing()
            if not self._missing:
                raise
            resources.close()
            lacking = ", ".join(self._missing)
            log.error("all connections go direct, for the kernel lacks %s: enable it", lacking)
            await self._offer_controls()
            return
        inspector = await self._load_inspector()
        self._handshakes = Handshakes(
            runtime, self._session, self._listeners, inspector, self._renew
        )
        resources.callback(self._handshakes.stop)
        if self._is_successor:
            # Else `doctor` would doubt the policy after an upgrade.
            for slot, status in predecessors.items():
                matched = matched_entries(slot, Policy(self._config))
                self._session.matched_before |= {*matched, *status.get("matched_before", ())}
            self._handshakes.flows.prepare_to_inherit()
            runtime.inherit_captured = self._handshakes.flows.inherit
        await self._offer_controls()
        resources.callback(asyncio.create_task(self._keep_surveying()).cancel)
        self._renew()
        lan = self._config.gateway
        log.info(
            "%s %s over %s",
            "drained, as the old process was: not capturing" if self._is_drained else "capturing",
            f"TCP routed to and from {lan}" if lan else "this network namespace's TCP",
            " and ".join(f"IPv{version}" for version in versions),
        )

    async def _open_session(self, versions: list[int]) -> None:
        runtime, resources = self.runtime, self._resources
        mark = runtime.table.mark(Kind.CLIENT_LEG)
        ports = {}
        resources.callback(self._listeners.clear)
        with explaining("open a transparent socket", "run as root, or grant CAP_NET_ADMIN"):
            for version in versions:
                listener = resources.enter_context(sockets.new_socket(version, mark))
                runtime.relay.prepare(listener)
                ports[version] = sockets.listen(listener, version)
                self._listeners[version] = listener
        with explaining("read the host's rules and settings", "run as root"):
            await self._survey.refresh(self._config)
        # A listener keeps the backlog that it was given.
        self._listener_room = self._survey.facts.listener_room
        policy = Policy(self._config, self._own_ports, self._survey.facts)
        self._session = Session(runtime.table, policy, ports)
        resources.callback(self._session.close)

    async def _load_inspector(self) -> Inspector | None:
        try:
            inspector = await asyncio.to_thread(Inspector)
        except OSError as error:
            unseen = (
                "applications' own timeouts and bound ports go unseen"
                if self._config.sidecar
                else "an input chain that drops clients' packets goes unseen"
            )
            log.warning("without eBPF (%s), %s", error.strerror or error, unseen)
            return None
        self._resources.callback(inspector.close)
        return inspector

    async def reload(self, config: Config) -> None:
        if self._missing:
            return
        async with self._changing_policy:
            own_ports = self._ports_of(config)
            with contextlib.suppress(OSError):
                await self._survey.refresh(config.capture)
            policy = Policy(config.capture, own_ports, self._survey.facts)
            await asyncio.to_thread(self._session.set_policy, policy)
            self._config, self._own_ports = config.capture, own_ports
        for listener in self._listeners.values():
            self.runtime.relay.prepare(listener)

    async def _keep_surveying(self) -> None:
        applied = self._survey.facts
        while True:
            await asyncio.sleep(_SURVEY_INTERVAL_S)
            try:
                await self._handshakes.flows.find_black_holes()
                async with self._changing_policy:
                    await self._survey.refresh(self._config)
                    if (facts := self._survey.facts) != applied:
                        policy = Policy(self._config, self._own_ports, facts)
                        await asyncio.to_thread(self._session.set_policy, policy)
                        applied = facts
            except (OSError, NftablesError) as error:
                log.debug("the survey of this host failed, and will be repeated: %s", error)
            except Exception:
                log.exception("the survey of this host failed")
                await asyncio.sleep(_BROKEN_PAUSE_S)

    async def drain(self) -> None:
        self._is_leaving = True
        if self._missing:
            return
        self._renew()
        deadline_s = time.monotonic() + LONGEST_DIAL_S
        while self._handshakes and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._handshakes.end_all()

    async def resume(self) -> None:
        self._is_leaving = False
        self._renew()

    async def stop(self) -> None:
        if self._renewal:
            self._renewal.cancel()
        self._resources.close()

    def status(self) -> dict[str, Any]:
        """Safe from any thread."""
        outcomes = dict.fromkeys(Outcome, 0) if self._missing else self._handshakes.outcomes
        return {
            "pid": os.getpid(),
            "gateway": self._config.gateway,
            "state": self._state,
            "is_successor": self._is_successor,
            "mark_mask": self._config.mark_mask,
            "ignore_forward_rules": self._config.ignore_forward_rules,
            "matched_before": [] if self._missing else sorted(self._session.matched_before),
            "held_syns": 0 if self._missing else len(self._handshakes),
            "max_held_syns": self._most_held,
            "handshakes": {str(name): n for name, n in outcomes.items()},
        }

    @property
    def _most_held(self) -> int:
        return min(self._config.max_held_syns, self._listener_room)

    @property
    def _state(self) -> str:
        if self._is_drained or self._is_leaving:
            return "drained"
        if self._missing:
            return "unsupported"
        if self._handshakes.is_broken:
            return "failing"
        if self._session.lease.unrouted:
            return "unrouted"
        if any(each.network is None for each in self._survey.facts.hindrances):
            return "hindered"
        return "full" if self._handshakes.is_full else "capturing"

    def _why_not_ready(self) -> str | None:
        if not self._missing and self._session.lease.has_lapsed:
            return "the capture lease has lapsed"
        return {
            "drained": "drained: `warpproxy drain --resume` undoes it",
            "failing": "capture fails: see the log",
            "unrouted": "the capture's routing rules do not work",
        }.get(self._state)

    async def _set_drained(self, is_drained: bool | None) -> dict[str, object]:
        if is_drained is not None and is_drained != self._is_drained:
            self._is_drained = is_drained
            self._renew()
            log.info("drained: new connections go direct" if is_drained else "capturing again")
        return self.status() | {"flows": self.runtime.relay.stats().flows}

    async def _offer_controls(self) -> None:
        runtime = self.runtime
        runtime.readiness_checks.append(self._why_not_ready)
        runtime.collectors.append(CaptureCollector(self.status))
        runtime.admin_actions.update(
            drain=functools.partial(self._set_drained, True),
            resume=functools.partial(self._set_drained, False),
        )
        actions = runtime.admin_actions | {"status": functools.partial(self._set_drained, None)}
        actions |= {word: _awaitable(ask) for word, ask in runtime.control_requests.items()}
        try:
            server = await control.serve(runtime.table.slot, actions)
        except OSError as error:
            log.warning("`warpproxy drain` will not reach this proxy: %s", error.strerror)
        else:
            self._resources.callback(server.close)

    def _ports_of(self, config: Config) -> set[int]:
        own_ports = {forward.listen.port for forward in config.forward}
        for name, sock in self.runtime.sockets.in_use.items():
            if name.startswith("admin "):
                own_ports.add(sock.getsockname()[1])
        return own_ports

    def _renew(self) -> None:
        if self._missing:
            return
        if self._renewal:
            self._renewal.cancel()
        self._renewal = asyncio.get_running_loop().call_later(RENEWAL_INTERVAL_S, self._renew)
        is_open = not (self._is_drained or self._is_leaving)
        self._handshakes.renew(self._config, self._survey.facts, self._most_held, is_open=is_open)
        self._handshakes.flows.follow_timeouts()


def _awaitable(ask: Callable[[], dict[str, object]]) -> Callable[[], Awaitable[dict[str, object]]]:
    async def answer() -> dict[str, object]:
        return ask()

    return answer


def _other_proxies() -> dict[int, dict[str, Any]]:
    """The status of each that answers, by its slot."""
    found = {}
    for slot in control.listening_slots():
        with contextlib.suppress(WarpproxyError):
            if status := control.ask(slot, "status"):
                found[slot] = status
    return found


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
        if {value for name in switches for value in sysctl(f"net/{name}")} == {0}:
            log.warning("this host routes nothing: run `sysctl -w net.ipv4.ip_forward=1`")
    return versions
