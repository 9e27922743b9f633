"""--gateway and --sidecar: their life cycle, and whether they take new connections now."""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections.abc import Collection
from typing import Any

from warpproxy import control_socket
from warpproxy.capture import coverage, links, loopback, policy
from warpproxy.capture._tables import LEASE_S
from warpproxy.capture.attachments import TAKEN, Attachments
from warpproxy.capture.coverage import Outcome
from warpproxy.capture.netlink import NETLINK_ROUTE, Netlink
from warpproxy.capture.nftables import NftablesError
from warpproxy.capture.splice import Splice
from warpproxy.config import Config
from warpproxy.errors import WarpproxyError, explaining
from warpproxy.proxy.capture_metrics import CaptureCollector
from warpproxy.relay import Mode
from warpproxy.runtime import Component, Runtime

log = logging.getLogger(__name__)

_RENEWAL_INTERVAL_S = 0.2
_CHECK_INTERVAL_S = 1
#: For one change that the kernel tells of in several messages.
_SETTLING_S = 0.05
#: RTMGRP_LINK and RTMGRP_TC.
_LINKS_AND_FILTERS = 0x1 | 0x8


class Capture(Component):
    """What a gateway or a sidecar answers, also where it cannot capture."""

    is_drained = False

    async def start(self) -> None:
        runtime = self.runtime
        links.require_lans(runtime.config.capture.gateway)
        runtime.collectors.append(CaptureCollector(self.status, self.coverage))
        runtime.admin_views["coverage"] = self._view_coverage
        runtime.readiness_checks.append(self._why_not_ready)
        runtime.admin_actions.update(
            drain=functools.partial(self._set_drained, True),
            resume=functools.partial(self._set_drained, False),
        )
        await self._begin()

    async def _begin(self) -> None:
        log.error("all connections go direct: %s", self._hindrance)
        self.runtime.control_requests["bystander"] = lambda: {"problem": self._hindrance}

    @property
    def _hindrance(self) -> str | None:
        """Why no connection can be captured, or even counted."""
        return self.runtime.splice_problem

    def status(self) -> dict[str, Any]:
        """Safe from any thread, as is `coverage`."""
        return {
            "pid": os.getpid(),
            "gateway": list(self.runtime.config.capture.gateway),
            "state": "drained" if self.is_drained else "unsupported",
            "flows": self.runtime.relay.flow_count,
        }

    def coverage(self) -> coverage.Coverage:
        return coverage.add_up(b"")

    async def _view_coverage(self) -> dict[str, object]:
        found = self.coverage()
        return {"problem": self._hindrance} | {
            unit: {"carried": counts.pop(Outcome.CARRIED), "direct": counts}
            for unit, counts in (("connections", found["connections"]), ("bytes", found["bytes"]))
        }

    def _why_not_ready(self) -> str | None:
        return "drained: `warpproxy drain --resume` undoes it" if self.is_drained else None

    async def _set_drained(self, is_drained: bool) -> dict[str, object]:
        if is_drained != self.is_drained:
            self.is_drained = is_drained
            log.info("drained: connections go on directly" if is_drained else "capturing again")
        return self.status()


class SplicedCapture(Capture):
    """In a handover both processes share the splice, and the one that stays keeps it."""

    _attachments: Attachments

    def __init__(self, runtime: Runtime, splice: Splice) -> None:
        super().__init__(runtime)
        self._splice, self._tables = splice, splice.tables
        self._config = runtime.config
        self._mode = Mode.SIDECAR if runtime.config.capture.sidecar else Mode.GATEWAY
        self._resources = contextlib.AsyncExitStack()
        self._attaching = asyncio.Lock()
        self._has_changed = asyncio.Event()
        self._slow: Collection[policy.Network] = ()
        self._turn_percent: float | None = None
        self._renewed_at_s = time.monotonic()
        self._is_blocked = False
        self._is_leaving = False
        self.is_drained = self._tables.is_drained

    async def _begin(self) -> None:
        runtime, splice, resources = self.runtime, self._splice, self._resources
        self._attachments = Attachments(splice, runtime.config)
        resources.push_async_callback(self._detach)
        resources.callback((await control_socket.serve(splice.control, self._respond)).close)
        try:
            runtime.table.define(loopback.untracking_chains())
        except NftablesError as error:
            log.info("each flow takes two more entries in conntrack, if that is on: %s", error)
        self._watch_links()
        await self._attach()
        for name, problem in self._attachments.problems.items():
            if self._mode is Mode.GATEWAY or problem == TAKEN:
                raise WarpproxyError(f"cannot capture at {name}, for {problem}")
        await self._check_loopback()
        runtime.bypass_slow, runtime.take_turn = self._bypass_slow, self._take_turn
        runtime.relay.use_splice(
            splice.flow_memory,
            splice.settings_memory,
            splice.maps["slots"].fd,
            splice.held_packets.fileno(),
        )
        await self.reload(runtime.config)
        runtime.relay.start_joining(self._mode)
        self._renew()
        for work in (self._keep_renewing, self._keep_attached, self._keep_checking):
            resources.callback(asyncio.create_task(work()).cancel)
        log.info(
            "%s %s at %s",
            "drained, as the old process was: not capturing" if self.is_drained else "capturing",
            "this network namespace's TCP" if self._mode is Mode.SIDECAR else "TCP in transit",
            ", ".join(self._attachments.active[:12]) or "no interface yet",
        )

    async def reload(self, config: Config) -> None:
        """Also called when a handover has failed, after which nothing shared is sure to be ours."""
        self._config = config
        self._configure()
        self._write_rules()
        if self.runtime.shared_with_peer:
            self._attachments.forget()
            self._has_changed.set()

    async def drain(self) -> None:
        if self.runtime.shared_with_peer:
            await asyncio.to_thread(self.runtime.relay.stop_joining)
        else:
            self._is_leaving = True
            self._renew()

    async def resume(self) -> None:
        self.runtime.relay.start_joining(self._mode)

    async def stop(self) -> None:
        await self._resources.aclose()

    def status(self) -> dict[str, Any]:
        return super().status() | {
            "state": self._state,
            "interfaces": self._attachments.active,
            "problems": self._attachments.problems
            | ({"lo": loopback.BLOCKED} if self._is_blocked else {}),
        }

    def coverage(self) -> coverage.Coverage:
        return self._splice.coverage()

    @property
    def _hindrance(self) -> str | None:
        if self._is_blocked:
            return loopback.BLOCKED
        return None if self._attachments.active else "no interface is captured at: run `doctor`"

    @property
    def _state(self) -> str:
        if self.is_drained or self._is_leaving:
            return "drained"
        if self._hindrance:
            return "hindered"
        return "full" if self._tables.flow_count >= self._tables.most_flows else "capturing"

    def _why_not_ready(self) -> str | None:
        if time.monotonic() - self._renewed_at_s > LEASE_S:
            return "the capture lease has lapsed"
        return super()._why_not_ready()

    async def _set_drained(self, is_drained: bool) -> dict[str, object]:
        self._tables.is_drained = is_drained
        await super()._set_drained(is_drained)
        self._renew()
        return self.status()

    async def _respond(self, word: str) -> dict[str, object] | None:
        if word == "status":
            matched = policy.matched_entries(self._config, self._tables.matched_rules())
            return self.status() | self.coverage() | {"matched": matched} | self._lists()
        if word in self.runtime.control_requests:
            return self.runtime.control_requests[word]()
        action = self.runtime.admin_actions.get(word)
        return await action() if action else None

    def _lists(self) -> dict[str, object]:
        capture = self._config.capture
        return {
            "accelerate": [*map(str, capture.accelerate)],
            "bypass": [*map(str, capture.bypass)],
        }

    def _bypass_slow(self, networks: Collection[policy.Network]) -> None:
        if networks != self._slow:
            self._slow = networks
            self._write_rules()

    def _take_turn(self, holdout_percent: float | None) -> None:
        if holdout_percent != self._turn_percent:
            self._turn_percent = holdout_percent
            self._configure()

    def _configure(self) -> None:
        config = self._config
        self._tables.configure(
            is_sidecar=config.capture.sidecar,
            unwraps_gtp="gtp" in config.packets.transit,
            own_mark=self.runtime.dial_mark,
            holdout_ratio=(self._turn_percent or config.gain.holdout) / 100,
            most_flows=self.runtime.relay.max_flows,
            most_delay_ms=config.capture.max_delay_ms,
        )

    def _write_rules(self) -> None:
        """The kernel lets go of a flow that they no longer take, at its next packet."""
        own_ports = self.runtime.own_ports(self._config)
        self._tables.set_rules(policy.rules(self._config, own_ports, self._slow))

    def _renew(self) -> None:
        # The other process of a handover may have been asked to drain.
        self.is_drained = self._tables.is_drained
        is_open = not (self._is_leaving or self._is_blocked)
        self._tables.renew(is_open=is_open)
        self._renewed_at_s = time.monotonic()
        if self._tables.flow_count and (self.is_drained or not is_open):
            self.runtime.relay.let_go()

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(_RENEWAL_INTERVAL_S)
            self._renew()

    def _watch_links(self) -> None:
        changes = self._resources.enter_context(Netlink(NETLINK_ROUTE).socket)
        changes.bind((0, _LINKS_AND_FILTERS))

        def on_change() -> None:
            with contextlib.suppress(OSError):
                while changes.recv(1):
                    pass
            self._has_changed.set()

        loop = asyncio.get_running_loop()
        loop.add_reader(changes, on_change)
        self._resources.callback(loop.remove_reader, changes)

    async def _attach(self) -> None:
        attachments = self._attachments
        async with self._attaching:
            before = attachments.problems
            # While two processes share the flows, neither knows of them all.
            may_detach = not self.runtime.shared_with_peer and not any(
                [self.runtime.relay.let_go(ifindex) for ifindex in attachments.retired]  # noqa: C419
            )
            with explaining("attach to the interfaces", "see `tc qdisc show`"):
                await asyncio.to_thread(attachments.update, may_detach=may_detach)
        for name, problem in attachments.problems.items() - before.items():
            log.warning("connections at %s go direct, for %s", name, problem)

    async def _keep_attached(self) -> None:
        while True:
            await self._has_changed.wait()
            await asyncio.sleep(_SETTLING_S)
            # Our successor may want other interfaces, and until it has taken over, so may we.
            if not self.runtime.shared_with_peer:
                self._has_changed.clear()
                try:
                    await self._attach()
                except WarpproxyError as error:
                    log.warning("%s", error)
                    await asyncio.sleep(10 * _CHECK_INTERVAL_S)
                    self._has_changed.set()

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            await self._check_loopback()
            if self._attachments.retired:
                self._has_changed.set()

    async def _check_loopback(self) -> None:
        with contextlib.suppress(OSError):  # No descriptor is to spare.
            is_blocked = not await asyncio.to_thread(loopback.carries_legs)
            if is_blocked and not self._is_blocked:
                log.error("all connections go direct, for %s", loopback.BLOCKED)
            elif self._is_blocked and not is_blocked:
                log.info("lo carries TCP again")
            self._is_blocked = is_blocked

    async def _detach(self) -> None:
        if not self.runtime.shared_with_peer:
            self._tables.renew(is_open=False)
            async with self._attaching:
                with explaining("remove our tc filters", "run `warpproxy cleanup`"):
                    self._attachments.detach()
