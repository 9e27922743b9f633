"""The admin thread's handle on the running proxy."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from warpproxy.admin.guard import Guard
from warpproxy.diagnosis.explanation import Sender
from warpproxy.diagnosis.paths import Ranking, rank
from warpproxy.runtime import Runtime

T = TypeVar("T")

HUNG_AFTER_S = 2.0
HUNG = "the event loop does not answer"
# Ranking is work under the GIL. Reuse keeps it to this share of a core, however many clients ask.
_RANKING_CPU_SHARE = 0.05


@dataclass
class ProxyLink:
    runtime: Runtime
    proxy_loop: asyncio.AbstractEventLoop
    guard: Guard
    started_s: float = field(default_factory=time.monotonic)
    _ranking: Ranking | None = None
    _ranking_expires_s: float = 0.0

    @property
    def sender(self) -> Sender:
        return Sender(self.runtime.congestion.algorithm, self.runtime.config.observe_only)

    def ranking(self) -> Ranking:
        if self._ranking is None or time.monotonic() >= self._ranking_expires_s:
            began_s = time.thread_time()
            congestion = self.runtime.congestion
            self._ranking = rank(congestion.paths(), congestion.history)
            cost_s = time.thread_time() - began_s
            self._ranking_expires_s = time.monotonic() + cost_s / _RANKING_CPU_SHARE
        return self._ranking

    async def on_proxy_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await work()

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self.proxy_loop))

    async def why_not_ready(self) -> str | None:
        """Asked on the proxy's own loop, so that a hung proxy is never called ready."""

        async def ask() -> str | None:
            return self.runtime.why_not_ready()

        try:
            return await asyncio.wait_for(self.on_proxy_loop(ask), HUNG_AFTER_S)
        except TimeoutError:
            return HUNG
