"""Looks at the paths twice a second, logs what changes, and keeps the figures by the minute."""

import asyncio
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from warpproxy.admin.interfaces import is_own_address
from warpproxy.config import Config
from warpproxy.congestion import PathStatus
from warpproxy.diagnosis.incidents import Incidents
from warpproxy.diagnosis.increases import Increases
from warpproxy.diagnosis.lan import client_test
from warpproxy.diagnosis.minutes import Minute, Minutes
from warpproxy.diagnosis.observer import Observer, Survey
from warpproxy.diagnosis.silence import Silence
from warpproxy.gain.component import Gain
from warpproxy.runtime import Component, Runtime

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.5
# A survey is work under the GIL. It gets this share of a core, and more while clients ask.
_OWN_CPU_SHARE, _ASKED_CPU_SHARE = 0.02, 0.05
#: The delivery rate is the mean over at least this long, where there are looks that old.
_RATE_WINDOW_S = 4.0
_SHORTEST_WINDOW_S = 0.9
_LONGEST_WINDOW_S = 15.0
_SAME_SITE_RTT_US = 2000
_REMEMBERED_PEERS = 1 << 15


class DeliveryRate:
    def __init__(self) -> None:
        self._increases = Increases()
        self._total_bytes = 0
        self._looks: deque[tuple[float, int]] = deque()

    def look(self, paths: Sequence[PathStatus], now_s: float) -> float:
        self._total_bytes += sum(each.delivered_bytes for each in self._increases.look(paths))
        looks = self._looks
        while looks and (
            now_s - looks[0][0] > _LONGEST_WINDOW_S
            or (len(looks) > 1 and now_s - looks[1][0] >= _RATE_WINDOW_S)
        ):
            looks.popleft()
        if not looks or now_s - looks[-1][0] >= _SHORTEST_WINDOW_S / 4:
            looks.append((now_s, self._total_bytes))
        then_s, then_bytes = looks[0]
        if now_s - then_s < _SHORTEST_WINDOW_S:
            return sum(path.delivery_rate_bps for path in paths if path.idle_s < _SHORTEST_WINDOW_S)
        return 8 * (self._total_bytes - then_bytes) / (now_s - then_s)


class Surveyor(Component):
    """It has a thread of its own, and `survey` is safe from any other."""

    def __init__(self, runtime: Runtime, gain: Gain) -> None:
        super().__init__(runtime)
        #: What peers have acknowledged. What the relay writes comes in bursts.
        self.delivery_rate_bps = 0.0
        #: The present minute, which the history does not have yet.
        self.unsaved: Sequence[Minute] = ()
        self.observer = Observer()
        self._gain = gain
        self._rate = DeliveryRate()
        self._silent_peers: set[str] = set()
        self._latest: Survey | None = None
        self._expires_s = 0.0
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="diagnosis", daemon=True)
        self._is_client = client_test(runtime.config.capture.gateway, runtime.splice)
        self._is_own = functools.lru_cache(_REMEMBERED_PEERS)(is_own_address)

    async def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join)

    def survey(self) -> Survey:
        with self._lock:
            if self._latest is None or time.monotonic() >= self._expires_s:
                began_s = time.thread_time()
                self._latest = self._look()
                cost_s = time.thread_time() - began_s
                self._expires_s = time.monotonic() + cost_s / _ASKED_CPU_SHARE
            return self._latest

    def is_ours(self, address: str) -> bool:
        """It is this host's, or a gateway's client's."""
        return self._is_own(address) or self._is_client(address)

    def _watch(self) -> None:
        silence, incidents, minutes = Silence(self.runtime.splice), Incidents(), Minutes()
        rest_s, has_failed = LOOK_EVERY_S, False
        while not self._stopping.wait(rest_s):
            began_s = time.thread_time()
            try:
                busy = self.runtime.relay.busy_descriptors()
                self._silent_peers = silence.look(busy, time.monotonic())
                survey, now_s = self.survey(), time.time()
                changes, ended = incidents.look(survey, now_s), minutes.look(survey, now_s)
                for change in changes:
                    log.info("%s: %s", change.peer or "the uplink", change.words)
                self.unsaved = minutes.so_far()
                self._gain.keep(ended, changes)
            except Exception:
                if not has_failed:
                    log.exception("the diagnosis fails; traffic is not affected")
                has_failed = True
            rest_s = max(LOOK_EVERY_S, (time.thread_time() - began_s) / _OWN_CPU_SHARE)
        self._gain.keep(self.unsaved, ())

    def _look(self) -> Survey:
        congestion, now_s = self.runtime.congestion, time.monotonic()
        paths = congestion.paths()
        self.delivery_rate_bps = self._rate.look(paths, now_s)
        return self.observer.look(
            paths,
            congestion.bottlenecks(),
            now_s,
            silent_peers=self._silent_peers,
            is_inside=self._inside_test(self.runtime.config),
        )

    def _inside_test(self, config: Config) -> Callable[[PathStatus], bool]:
        lans, targets = config.capture.gateway, {each.target.host for each in config.forward}

        def is_inside(path: PathStatus) -> bool:
            if lans:
                return self._is_client(path.peer)
            if path.base_rtt_us >= _SAME_SITE_RTT_US or path.peer in targets:
                return False
            # A sidecar's peers may all be in one rack.
            return self._is_own(path.peer) or not config.capture.sidecar

        return is_inside
