"""A link that runs on a thread of this process, and can do everything a LinkSpec says."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from warpbench._emulator import Emulator
from warpbench._link import Direction
from warpbench.links.devices import open_device
from warpbench.links.link import INTERVAL_S, Bottleneck, End, Lag, Link, LinkReport
from warpbench.linkspec import LinkSpec
from warpbench.scenario import WARMUP_S

_REALTIME_PRIORITY = 10


class EmulatedLink(Link):
    """Data flows from `near` to `far`. Nothing passes before start() or after stop().

    TCP to a far port in `delay_lines` shares the bottleneck but has its own delay line and loss.
    TCP to a far port in `other_links` crosses a link of its own.
    """

    def __init__(
        self,
        spec: LinkSpec,
        seed: int,
        near: End,
        far: End,
        *,
        delay_lines: Mapping[int, LinkSpec] | None = None,
        other_links: Mapping[int, LinkSpec] | None = None,
        warmup_s: float = WARMUP_S,
    ) -> None:
        super().__init__()
        delay_lines, other_links = delay_lines or {}, other_links or {}

        def directions(link: LinkSpec, name: str, *lanes: LinkSpec) -> tuple[Direction, Direction]:
            data, acks = (
                Direction(
                    link,
                    name,
                    carries_data=carries_data,
                    other_lanes=lanes,
                    warmup_ms=warmup_s * 1000,
                    interval_ms=INTERVAL_S * 1000,
                )
                for carries_data in (True, False)
            )
            return data, acks

        self._bottlenecks = [directions(spec, str(seed), *delay_lines.values())]
        self._bottlenecks += [directions(link, f"{seed}:{at}") for at, link in other_links.items()]
        routes = {port: (0, lane) for lane, port in enumerate(delay_lines, 1)}
        routes |= {port: (index, 0) for index, port in enumerate(other_links, 1)}
        specs = [spec, *delay_lines.values(), *other_links.values()]
        try:
            self._devices = [open_device(end, self._resources) for end in (near, far)]
        except BaseException:
            self.close()
            raise
        self._emulator = Emulator(
            [device.descriptor for device in self._devices],
            self._bottlenecks,
            routes,
            header_bytes=self._devices[0].header_bytes,
            tick_ns=min(map(_tick_ns, specs)),
            tolerance_ns=min(map(_tolerance_ns, specs)),
        )
        self._thread = threading.Thread(target=self._run, name="emulator", daemon=True)
        self._resources.callback(self._halt)
        self._realtime = False
        self._cpu_pct = 0.0

    def start(self) -> None:
        self.epoch_s = time.monotonic()
        self._thread.start()

    def stop(self) -> LinkReport:
        overflowed = sum(device.overflowed_packets() for device in self._devices)
        self._halt()
        emulator = self._emulator
        delivered = max(emulator.delivered, 1)
        return LinkReport(
            bottlenecks=[Bottleneck.of(data.log) for data, _ in self._bottlenecks],
            lag=Lag(
                late_pct=100 * emulator.delivered_late / delivered,
                mean_late_ms=emulator.total_late_ns / delivered / 1e6,
                max_late_ms=emulator.max_late_ns / 1e6,
                lost_packets=emulator.failed + overflowed,
                cpu_pct=self._cpu_pct,
                realtime=self._realtime,
            ),
        )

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
