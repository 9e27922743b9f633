"""The life cycle of watching. Nothing of it outlives the process, or is handed over."""

import asyncio
import itertools
import logging
import threading
import time
from dataclasses import asdict
from typing import Any

from warpproxy.capture import links
from warpproxy.config import Config
from warpproxy.diagnosis.lan import client_test
from warpproxy.errors import WarpproxyError
from warpproxy.packets.service import Report
from warpproxy.runtime import Component, Runtime
from warpproxy.watch import advice
from warpproxy.watch.counts import Peers
from warpproxy.watch.metrics import WatchCollector
from warpproxy.watch.tap import Tap

log = logging.getLogger(__name__)

_MOST_REPORTS = 100
_DEVICES_EVERY_S = 5


class Watch(Component):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._lans = runtime.config.capture.gateway
        self._tap: Tap | None = None
        self._problem: str | None = None
        self._interfaces: list[str] = []
        self._peers = Peers()
        #: For `_peers` and `_reports`, which the admin thread reads.
        self._lock = threading.Lock()
        self._reports: list[Report] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_counting, name="watch", daemon=True)

    async def start(self) -> None:
        runtime = self.runtime
        links.require_lans(self._lans)
        runtime.admin_views["packets"] = self._view
        runtime.control_requests["bystander"] = lambda: {
            "problem": self._problem,
            "watched": len({report.peer for report in self._current()}),
        }
        runtime.collectors.append(WatchCollector(lambda: self._current()[:_MOST_REPORTS]))
        try:
            self._tap = Tap()
        except WarpproxyError as error:
            self._problem = str(error)
            log.error("nothing is watched: %s", error)
            return
        await self.reload(runtime.config)
        self._interfaces = self._tap.find_devices(self._lans)
        self._thread.start()
        names = ", ".join(self._interfaces[:12]) or "no interface yet"
        log.info("watching TCP at %s, and touching no packet", names)

    async def reload(self, config: Config) -> None:
        if self._tap:
            self._tap.set_policy(config, self.runtime.own_ports(config))

    async def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join)
        if self._tap:
            self._tap.close()

    def _keep_counting(self) -> None:
        # A gateway with one interface, or with two LANs, sees its own clients as far ends too.
        is_client = client_test(self._lans)
        for turn in itertools.count(1):
            if self._stopping.wait(1) or not self._tap:
                return
            second = {peer: each for peer, each in self._tap.take().items() if not is_client(peer)}
            with self._lock:
                self._peers.add(second, time.monotonic())
                self._reports = None
            if turn % _DEVICES_EVERY_S == 0:
                try:
                    self._interfaces = self._tap.find_devices(self._lans)
                except OSError as error:
                    log.debug("cannot list the interfaces: %s", error)

    def _current(self) -> list[Report]:
        with self._lock:
            if self._reports is None:
                self._reports = advice.reports(self._peers.figures())
            return self._reports

    async def _view(self) -> dict[str, Any]:
        reports, problem = self._current(), self._problem
        return {
            "state": "unavailable" if problem else "observing",
            "problem": problem,
            "problems": {},
            "services": {},
            "interfaces": self._interfaces,
            "summary": f"Nothing is watched: {problem}." if problem else advice.summary(reports),
            "reports": [asdict(report) for report in reports[:_MOST_REPORTS]],
        }
