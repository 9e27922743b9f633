"""Runs the compiled loop, and tells whether it can be trusted with more packets."""

import os
import threading
import time

from warpproxy.packets._kernel import KernelOutput
from warpproxy.packets._loop import Loop
from warpproxy.packets._stage import Stage

_STALL_S = 0.5
_BUSY_SHARE = 0.9
_BUSY_WINDOW_S = 1
#: For how long packets go by after the loop could not keep up.
REST_S = 10


class PacketThread:
    def __init__(self, output: KernelOutput, stages: dict[int, Stage]) -> None:
        self._stop_event = os.eventfd(0)
        self._loop = Loop(output, stages, self._stop_event)
        self._window_start_s, self._cpu_s = time.monotonic(), 0.0
        self._rest_until_s = 0.0
        self._thread = threading.Thread(target=self._loop.run, name="warp-packets", daemon=True)
        self._thread.start()
        self._cpu_clock = time.pthread_getcpuclockid(self._thread.ident or 0)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._loop.heartbeat_ns / 1e9 > _STALL_S

    @property
    def is_overloaded(self) -> bool:
        return time.monotonic() < self._rest_until_s

    def measure_load(self) -> None:
        now_s, cpu_s = time.monotonic(), time.clock_gettime(self._cpu_clock)
        elapsed_s = now_s - self._window_start_s
        if elapsed_s < _BUSY_WINDOW_S:
            return
        if cpu_s - self._cpu_s > _BUSY_SHARE * elapsed_s:
            self._rest_until_s = now_s + REST_S
        self._window_start_s, self._cpu_s = now_s, cpu_s

    def close(self) -> None:
        """Every held packet goes on."""
        os.eventfd_write(self._stop_event, 1)
        self._thread.join()
        os.close(self._stop_event)
