"""The packet path's life cycle. In a handover each process has its own table, queues and thread."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

from warpproxy.config import Config
from warpproxy.diagnosis.lan import client_test
from warpproxy.errors import WarpproxyError, explaining
from warpproxy.packets._kernel import KernelOutput
from warpproxy.packets.downloads import Downloads
from warpproxy.packets.metrics import PacketCollector
from warpproxy.packets.pair import Pairing
from warpproxy.packets.queues import Queues
from warpproxy.packets.service import Duty, Report, Service
from warpproxy.packets.table import IP_KEYWORDS, PacketTable, chain
from warpproxy.packets.thread import REST_S, PacketThread
from warpproxy.packets.transit import Transit
from warpproxy.runtime import Component, Runtime

log = logging.getLogger(__name__)

NEEDS_QUEUE = "load the modules nfnetlink_queue and nft_queue"
_RENEWAL_INTERVAL_S = 0.25
#: However often the loop asks for a renewal.
_SHORTEST_INTERVAL_S = 0.02
_MOST_REPORTS = 100
_WARNINGS = {
    Duty.OVERLOADED: f"one core is too few for the packet path: packets go by for {REST_S} s",
    Duty.STALLED: "the packet thread has stalled: packets go by until it runs again",
}


class PacketPath(Component):
    _table: PacketTable
    _thread: PacketThread

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._resources = contextlib.ExitStack()
        self._services: list[Service] = []
        self._duty = Duty.DRAINED
        self._problem: str | None = None
        self._is_leaving = False
        self._is_asked = asyncio.Event()
        self._is_client = client_test(runtime.config.capture.gateway, runtime.splice)

    async def start(self) -> None:
        runtime = self.runtime
        try:
            self._open()
        except WarpproxyError as error:
            self._services = []
            self._resources.close()
            if runtime.config.packets.needs_gateway:
                raise
            self._problem = str(error)
            log.warning("downloads are not put in order: %s", error)
        runtime.collectors.append(PacketCollector(self.status))
        runtime.admin_views["packets"] = self._view
        runtime.control_requests["packets"] = self.status

    def on_ready(self) -> None:
        self._renew()

    async def reload(self, config: Config) -> None:
        if self._services:
            self._table.define(_bypass_chain(config), flushing=["chain bypass"])

    async def drain(self) -> None:
        self._is_leaving = True
        self._renew()

    async def resume(self) -> None:
        self._is_leaving = False
        self._renew()

    async def stop(self) -> None:
        self._resources.close()

    def status(self) -> dict[str, Any]:
        """Safe from any thread."""
        return {
            "state": "unavailable" if self._problem else self._duty,
            "problem": self._problem,
            "problems": {each.name: each.problem() for each in self._services if each.problem()},
            "services": {service.name: service.totals() for service in self._services},
        }

    async def _view(self) -> dict[str, Any]:
        reports: list[Report] = []
        for service in self._services:
            found = await service.reports(self._duty)
            # What a client sends us is no download: it is a path's data, on its way out.
            far = (
                each for each in found if each.kind != "download" or not self._is_client(each.peer)
            )
            reports += islice(far, _MOST_REPORTS)
        return self.status() | {"reports": [asdict(report) for report in reports]}

    def _open(self) -> None:
        resources, loop = self._resources, asyncio.get_running_loop()
        slot = self.runtime.table.slot
        table = self._table = resources.enter_context(contextlib.closing(PacketTable(slot)))
        with explaining("queue packets", NEEDS_QUEUE):
            queues = resources.enter_context(contextlib.closing(Queues(slot)))
            notification = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            resources.callback(os.close, notification)
            output = KernelOutput(queues.fileno(), notification)
            services = self._services = [
                resources.enter_context(contextlib.closing(service))
                for service in self._make_services(output)
            ]
            stages = {role: stage for each in services for role, stage in each.stages.items()}
            for service in services:
                for role in service.stages:
                    queues.bind(role, whole_packets=service.whole_packets)
            table.add_roles(stages)
        numbered = {role.number(slot): stage for role, stage in stages.items()}
        self._thread = resources.enter_context(contextlib.closing(PacketThread(output, numbered)))
        rules = (text for service in services for text in service.rules())
        table.define("\n".join([_bypass_chain(self.runtime.config), *rules]))
        resources.callback(table.stop_queueing)

        def on_notification() -> None:
            os.eventfd_read(notification)
            self._is_asked.set()

        loop.add_reader(notification, on_notification)
        resources.callback(loop.remove_reader, notification)
        resources.callback(asyncio.create_task(self._keep_renewing()).cancel)

    def _make_services(self, output: KernelOutput) -> Iterator[Service]:
        config, lans = self.runtime.config.packets, self.runtime.config.capture.gateway
        if config.downloads and self.runtime.splice:
            downlink = self.runtime.control_requests["downlink"]
            yield Downloads(self._table, output, self.runtime.splice, config.max_hold_ms, downlink)
        # GTP-U is the splice's work.
        for kind in sorted({*config.transit} - {"gtp"}):
            yield Transit(self._table, output, kind, lans, config.max_hold_ms)
        if config.pair:
            yield Pairing(self._table, output, lambda: self.runtime.config.packets, lans)

    async def _keep_renewing(self) -> None:
        while True:
            self._is_asked.clear()
            try:
                self._renew()
            except Exception:
                # The leases lapse meanwhile, which is safe.
                log.exception("packets pass untouched for %d s", REST_S)
                await asyncio.sleep(REST_S)
            await asyncio.sleep(_SHORTEST_INTERVAL_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RENEWAL_INTERVAL_S):
                    await self._is_asked.wait()

    def _renew(self) -> None:
        if not self._services:
            return
        self._thread.measure_load()
        duty = self._current_duty()
        if duty is not self._duty and duty in _WARNINGS:
            log.warning(_WARNINGS[duty])
        self._duty = duty
        for service in self._services:
            service.renew(duty)

    def _current_duty(self) -> Duty:
        runtime = self.runtime
        if self._thread.is_stalled:
            return Duty.STALLED
        if self._thread.is_overloaded:
            return Duty.OVERLOADED
        # In a handover the old process works until it drains, and the new one only after that.
        awaits_turn = runtime.shared_with_peer and self._duty is not Duty.ACTIVE
        if self._is_leaving or awaits_turn or runtime.why_not_ready():
            return Duty.DRAINED
        return Duty.ACTIVE


def _bypass_chain(config: Config) -> str:
    """Ends a base chain for the tunnels that --bypass names. Its ports are TCP's."""
    networks = [s.network for s in config.capture.bypass if s.network and not s.ports]
    return chain(
        "bypass",
        (
            f"{IP_KEYWORDS[network.version]} {end} {network} accept"
            for network in networks
            for end in ("saddr", "daddr")
        ),
    )
