"""Carries the kernel's counts of each busy download to the law, and its windows back."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from math import inf
from typing import Any

from warpproxy.capture.splice import Splice
from warpproxy.config import Config
from warpproxy.config.groups import REST, GroupFinder
from warpproxy.congestion.sharing.maxmin import Terms
from warpproxy.downlink.download import Download
from warpproxy.downlink.law import Downlink
from warpproxy.proxy.download_metrics import DownloadCollector
from warpproxy.runtime import Component, Runtime

log = logging.getLogger(__name__)

MOST_DOWNLOADS = 1024
#: A nearer sender is inside the site.
_LEAST_RTT_US = 1000
_IDLE_S = 2
#: Well within the lease of the windows, and soon enough for a new download.
_LONGEST_SLEEP_S = 0.1
#: With many downloads the rounds get longer, so as to take no more of a core than this.
_MOST_EFFORT = 0.05
_REST_AFTER_FAULT_S = 10
_WRAP = 1 << 32


@dataclass(eq=False)
class _Followed:
    download: Download
    near: IPv4Address | IPv6Address
    far: IPv4Address | IPv6Address
    ports: tuple[int, int]
    arrived_bytes: int
    round_trips: int
    pauses: int
    busy_at_s: float
    group: str = REST


class DownloadControl(Component):
    """It runs on the event loop. If that stalls, the lease lapses and the windows open."""

    def __init__(self, runtime: Runtime, splice: Splice) -> None:
        super().__init__(runtime)
        self._tables = splice.tables
        self._law = Downlink(time.monotonic())
        self._followed: dict[int, _Followed] = {}
        self._group_bytes: Counter[str] = Counter()
        self._over_limit = 0
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        runtime = self.runtime
        await self.reload(runtime.config)
        runtime.collectors.append(DownloadCollector(self.status))
        runtime.admin_views["downlink"] = self._view
        runtime.control_requests["downlink"] = self.status
        self._task = asyncio.create_task(self._keep_steering())

    async def reload(self, config: Config) -> None:
        self._finder = await asyncio.to_thread(GroupFinder, config.group)
        self._is_on = config.downlink.control
        self._terms = {REST: Terms()} | {
            group.name: Terms((group.download_cap or inf) / 8, weight=group.download_weight or 1)
            for group in config.group
            if group.has_download_terms
        }
        self._group_bytes = Counter({name: self._group_bytes[name] for name in self._terms})
        for each in self._followed.values():
            self._assign_group(each)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def status(self) -> dict[str, Any]:
        """Safe from any thread."""
        law = self._law
        return {
            "state": "off" if not self._is_on else "holding" if law.is_holding else "open",
            "downloads": len(self._followed),
            "rate_bps": 8 * law.seen.rate,
            "queue_us": round(max(law.seen.queue_s, 0) * 1e6),
            "target_us": round(law.target.allowed_s * 1e6),
            "is_raised": law.is_holding and law.target.allowed_s > 2 * law.target.least_s,
            "over_limit": self._over_limit,
            "group_bytes": dict(self._group_bytes),
            "capped_peers": sorted(
                {str(each.far) for each in [*self._followed.values()] if each.download.is_capped}
            ),
        }

    async def _view(self) -> dict[str, Any]:
        return self.status()

    async def _keep_steering(self) -> None:
        rested_at_s = 0.0
        while True:
            due_s = max(self._law.due_s, rested_at_s) if self._followed else inf
            await asyncio.sleep(min(due_s - time.monotonic(), _LONGEST_SLEEP_S))
            now_s, cpu_s = time.monotonic(), time.thread_time()
            # In a handover, neither process knows whether the other one steers.
            if not self._is_on or self.runtime.shared_with_peer:
                self._forget_all(now_s)
                continue
            self._tables.renew_windows()
            # The loop's timers count whole milliseconds, and may be early by one.
            if self._followed and now_s < due_s - 0.001:
                continue
            try:
                self._steer(now_s)
            except Exception:
                log.exception("downloads are left to their senders for %d s", _REST_AFTER_FAULT_S)
                self._forget_all(now_s)
                await asyncio.sleep(_REST_AFTER_FAULT_S)
            rested_at_s = now_s + (time.thread_time() - cpu_s) / _MOST_EFFORT

    def _forget_all(self, now_s: float) -> None:
        self._followed, self._law = {}, Downlink(now_s)

    def _steer(self, now_s: float) -> None:
        for key, each in list(self._followed.items()):
            self._read(now_s, key, each)
        self._law.steer(now_s, [each.download for each in self._followed.values()])
        for key, each in self._followed.items():
            self._tables.set_window(key, each.download.window_bytes)
        for key in self._tables.announced_downloads() - self._followed.keys():
            self._follow(now_s, key)

    def _read(self, now_s: float, key: int, each: _Followed) -> None:
        counts = self._tables.download_counts(key)
        if counts is None or now_s - each.busy_at_s > _IDLE_S:
            self._tables.set_window(key, each.download.resting_bytes)
            del self._followed[key]
            return
        arrived_bytes, round_trips, pauses, rtt_us = counts
        new_bytes = (arrived_bytes - each.arrived_bytes) % _WRAP
        rtt_s = rtt_us / 1e6 if round_trips != each.round_trips else None
        each.download.observe(now_s, new_bytes, rtt_s, has_paused=pauses != each.pauses)
        each.arrived_bytes, each.round_trips, each.pauses = arrived_bytes, round_trips, pauses
        self._group_bytes[each.group] += new_bytes
        if new_bytes >= each.download.segment_bytes / 2:
            each.busy_at_s = now_s

    def _follow(self, now_s: float, key: int) -> None:
        ends, counts = self._tables.download_ends(key), self._tables.download_counts(key)
        if ends is None or counts is None:
            return
        near, far, ports, handshake_us, segment_bytes = ends
        if handshake_us < _LEAST_RTT_US:
            return
        if len(self._followed) >= MOST_DOWNLOADS:
            self._tables.set_window(key, 0)
            self._over_limit += 1
            return
        base_rtt_s = self._law.base_rtt_s(handshake_us / 1e6)
        download = Download(self._terms[REST], hash(near), segment_bytes, base_rtt_s)
        each = _Followed(download, _address(near), _address(far), ports, *counts[:3], now_s)
        self._assign_group(each)
        self._followed[key] = each

    def _assign_group(self, each: _Followed) -> None:
        """Groups without terms for downloads count as one."""
        name = self._finder.find(each.near, each.far, each.ports)
        each.group = name if name in self._terms else REST
        each.download.terms = self._terms[each.group]


def _address(packed: bytes) -> IPv4Address | IPv6Address:
    address = IPv6Address(packed)
    return address.ipv4_mapped or address
