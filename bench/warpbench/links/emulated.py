"""A link that runs on a thread of this process, and can do everything a LinkSpec says."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from warpbench._emulator import Emulator
from warpbench.links.devices import open_device
from warpbench.links.directions import data_logs, link_pairs
from warpbench.links.link import INTERVAL_S, Bottleneck, End, Lag, Link, LinkReport
from warpbench.linkspec import LinkSpec
from warpbench.scenario import WARMUP_S

_REALTIME_PRIORITY = 10


@dataclass(frozen=True)
class Branches:
    """More links beside the first, and more lanes behind its bottleneck. Both count from 1.

    `routes` gives a far TCP port its link and lane. All else takes the first of each.
    """

    links: Sequence[LinkSpec] = ()
    lanes: Sequence[LinkSpec] = ()
    far_links: Mapping[int, LinkSpec] = field(default_factory=dict)
    routes: Mapping[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def specs(self) -> list[LinkSpec]:
        return [*self.links, *self.lanes, *self.far_links.values()]


class EmulatedLink(Link):
    """Data flows from `near` to `far`. Nothing passes before start() or after stop()."""

    def __init__(
        self,
        spec: LinkSpec,
        seed: int,
        near: End,
        far: End,
        *,
        branches: Branches | None = None,
        warmup_s: float = WARMUP_S,
    ) -> None:
        super().__init__()
        branches = branches or Branches()
        self._bottlenecks = link_pairs(
            [spec, *branches.links],
            seed,
            other_lanes=branches.lanes,
            far_links=branches.far_links,
            warmup_s=warmup_s,
            interval_s=INTERVAL_S,
        )
        specs = [spec, *branches.specs]
        try:
            self._devices = [open_device(end, self._resources) for end in (near, far)]
        except BaseException:
            self.close()
            raise
        self._emulator = Emulator(
            [device.descriptor for device in self._devices],
            self._bottlenecks,
            branches.routes,
            header_bytes=self._devices[0].header_bytes,
            tick_ns=min(map(_tick_ns, specs)),
            tolerance_ns=min(map(_tolerance_ns, specs)),
        )
        self._thread = threading.Thread(target=self._run, name="emulator", daemon=True)
        self._resources.callback(self._halt)
        self._realtime = False
        self._cpu_pct = 0.0

    def start(self) -> None:
        if self.before:
            self.before.start()
        self.epoch_s = time.monotonic()
        self._thread.start()

    def stop(self) -> LinkReport:
        overflowed = sum(device.overflowed_packets() for device in self._devices)
        self._halt()
        emulator = self._emulator
        delivered = max(emulator.delivered, 1)
        report = LinkReport(
            bottlenecks=[Bottleneck.of(log) for log in data_logs(self._bottlenecks)],
            lag=Lag(
                late_pct=100 * emulator.delivered_late / delivered,
                mean_late_ms=emulator.total_late_ns / delivered / 1e6,
                max_late_ms=emulator.max_late_ns / 1e6,
                lost_packets=emulator.failed + overflowed,
                cpu_pct=self._cpu_pct,
                realtime=self._realtime,
            ),
        )
        if self.before and (theirs := self.before.stop()).fell_behind:
            report.lag = theirs.lag
        return report

    def _run(self) -> None:
        with suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(_REALTIME_PRIORITY))
            self._realtime = True
        self._emulator.run(int(self.epoch_s * 1e9))
        self._cpu_pct = 100 * time.thread_time() / self.elapsed_s()

    def _halt(self) -> None:
        self._emulator.stop()
        if self._thread.is_alive():
            self._thread.join()


def _tick_ns(spec: LinkSpec) -> int:
    """Packets move in batches this far apart: too close for the RTT or the buffer to notice."""
    return int(min(0.1, spec.rtt_ms / 200, spec.buffer_ms / 30) * 1e6)


def _tolerance_ns(spec: LinkSpec) -> int:
    """A packet is late after 1 ms, or sooner on a short link."""
    return int(min(1.0, max(0.1, spec.rtt_ms / 2)) * 1e6)
