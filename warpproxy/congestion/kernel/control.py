"""The proxy's one handle on congestion control."""

import contextlib
import ctypes
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

from warpproxy.bpf.loader import BpfUnavailableError
from warpproxy.congestion.engine import WALL_CYCLE_US, Engine
from warpproxy.congestion.kernel._board import Board, RingReader
from warpproxy.congestion.kernel.program import Program
from warpproxy.congestion.kernel.tcp_info import Sampler, SplicedLegs
from warpproxy.congestion.limits import Limits, address_of
from warpproxy.congestion.recording import Recorder
from warpproxy.congestion.report import Report
from warpproxy.congestion.sharing.policy import Policy
from warpproxy.congestion.status import (
    BottleneckStatus,
    GroupStatus,
    PathLimit,
    PathSample,
    PathStatus,
    Verdict,
)
from warpproxy.errors import WarpproxyError

Choice = Literal["auto", "warp", "bbr", "cubic"]
Status = TypeVar("Status")

log = logging.getLogger(__name__)

# While reports pour in they are taken in batches, which spares the kernel a wake-up for each.
BATCH_EVERY_S = 0.002
LONGEST_BATCH_S = 0.02
BATCHES_PER_REPORT = 16
BUSY_REPORTS = 4
# The lock is held for no more than these, about 2 ms.
BATCH_REPORTS = 128
IDLE_WAIT_MS = 100
EXPIRE_EVERY_S = 5
FAULT_LOG_EVERY_S = 60
RESTART_AFTER_S = 1
SAMPLE_EVERY_S = 0.02
# Sampling TCP_INFO sleeps this many times as long as it works: 5% of a core at most.
SAMPLING_REST = 20
_PR_SET_NAME = 15


def _now_us() -> int:
    return time.monotonic_ns() // 1000


def _is_usable(name: bytes) -> bool:
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name)
        except OSError:
            return False
    return True


def _system_default() -> bytes:
    with socket.socket() as probe:
        return probe.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


def _wall_offset_us() -> int:
    """Read again and again, since the wall clock can step. Rounded, so that it does not flutter."""
    return round((time.time_ns() - time.monotonic_ns()) / 1e6) * 1000 % WALL_CYCLE_US


def _forced_verdict() -> Verdict | None:
    verdict = os.environ.get("WARPPROXY_DEBUG_VERDICT") or None
    if verdict not in (None, Verdict.JITTER, Verdict.CONGESTION):
        raise WarpproxyError("WARPPROXY_DEBUG_VERDICT must be jitter or congestion, or be unset")
    return Verdict(verdict) if verdict else None


def _planned_freeze() -> tuple[float, float] | None:
    """When the control thread is to stop, and for how long: the bench's test of the safe law."""
    if not (plan := os.environ.get("WARPPROXY_DEBUG_FREEZE")):
        return None
    try:
        start_s, duration_s = map(float, plan.split(":"))
    except ValueError:
        raise WarpproxyError("WARPPROXY_DEBUG_FREEZE must be START_S:DURATION_S, as 8:5") from None
    return start_s, duration_s


class CongestionControl:
    """Chooses the algorithm for the proxy's sockets, and models the paths that they use.

    A socket comes under control when its TCP_CONGESTION is set to `kernel_name`, before or after
    it connects. Accepted sockets inherit that from their listener. Nothing else is owed per flow.
    """

    def __init__(
        self,
        choice: Choice,
        limits: Sequence[PathLimit] = (),
        *,
        observe_only: bool = False,
        legs: SplicedLegs | None = None,
    ) -> None:
        self._legs = legs
        self.observe_only = observe_only
        self.fallback_reason: str | None = None
        self._freeze = _planned_freeze()
        self._forced_verdict = _forced_verdict()
        self._program: Program | None = None
        self._lock = threading.Lock()
        self._quiet_until_s = 0.0
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self.kernel_name: bytes = self._choose(choice)
        self.algorithm: str = "warp" if self._program else self.kernel_name.decode()
        self._board = Board(self._program.board) if self._program else None
        self._limits = Limits()
        self._policy: Policy | None = None
        self._engine = self._new_engine()
        self.set_limits(limits)

    def _new_engine(self) -> Engine:
        engine = Engine(
            self._board, steers=self._board is not None, forced_verdict=self._forced_verdict
        )
        engine.set_limits(self._limits)
        engine.set_policy(self._policy)
        return engine

    def _choose(self, choice: Choice) -> bytes:
        if choice in ("bbr", "cubic"):
            if not _is_usable(choice.encode()):
                raise WarpproxyError(
                    f"this kernel does not offer {choice} to this process: run `modprobe "
                    f"tcp_{choice}`, and add it to net.ipv4.tcp_allowed_congestion_control"
                )
            return choice.encode()
        if self.observe_only:
            return _system_default()
        try:
            self._program = Program(self._legs.flows_fd if self._legs else None)
        except BpfUnavailableError as error:
            if choice == "warp":
                raise
            self.fallback_reason = str(error)
            return b"bbr" if _is_usable(b"bbr") else _system_default()
        return self._program.name

    def apply(self, sock: socket.socket) -> None:
        """Put a socket under control."""
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, self.kernel_name)

    def start(self, busy_descriptors: Callable[[], Iterable[int]]) -> None:
        """Start the control thread.

        Without eBPF it polls TCP_INFO, and calls `busy_descriptors` up to 50 times a second, from
        its own thread, for the sockets that were written to in the last second or so.
        """
        if self.fallback_reason:
            log.warning("falling back to %s: %s", self.algorithm, self.fallback_reason)
        self._thread = threading.Thread(
            target=self._run, args=(busy_descriptors,), name="warp-control", daemon=True
        )
        self._thread.start()

    def _run(self, busy_descriptors: Callable[[], Iterable[int]]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_NAME, b"warp-control", 0, 0, 0)
        step = (
            self._ring_step(self._program, self._board)
            if self._program and self._board
            else self._poll_step(busy_descriptors)
        )
        started_s = expired_s = time.monotonic()
        while not self._closing.is_set():
            now_s = time.monotonic()
            try:
                step()
                if now_s - expired_s > EXPIRE_EVERY_S:
                    expired_s = now_s
                    with self._lock:
                        self._engine.expire(_now_us())
            except Exception:
                self._start_afresh()
            if self._freeze and now_s - started_s > self._freeze[0]:
                self._closing.wait(self._freeze[1])
                self._freeze = None

    def _start_afresh(self) -> None:
        """The models may be half changed, so all go. Meanwhile the kernel runs its safe law."""
        log.exception("the controller failed, and starts afresh: please report this")
        with self._lock:
            if self._board:
                for path_id in self._engine.path_ids():
                    self._board.forget(path_id)
            self._engine = self._new_engine()
        self._closing.wait(RESTART_AFTER_S)

    def _take(self, reports: Sequence[Report]) -> None:
        for first in range(0, len(reports), BATCH_REPORTS):
            with self._lock:
                self._engine.wall_offset_us = _wall_offset_us()
                for report in reports[first : first + BATCH_REPORTS]:
                    try:
                        self._engine.take(report)
                    except Exception:
                        self._discard(report)

    def _discard(self, report: Report) -> None:
        """Only that peer's bottleneck starts afresh."""
        self._engine.discard(report)
        if (now_s := time.monotonic()) > self._quiet_until_s:
            self._quiet_until_s = now_s + FAULT_LOG_EVERY_S
            peer = address_of(report.peer)
            log.exception("the model of %s failed, and starts afresh: please report this", peer)

    def _ring_step(self, program: Program, board: Board) -> Callable[[], None]:
        reader = RingReader(program.consumer_page, program.producer_pages)
        poller = select.poll()
        poller.register(program.ring_fd, select.POLLIN)

        def step() -> None:
            introductions, reports = reader.read(BATCH_REPORTS)
            for ends in introductions:
                with self._lock:
                    self._engine.introduce(ends)
            self._take(reports)
            if len(reports) == BATCH_REPORTS:
                return
            board.mark_read()
            # Each wake-up finds the caches cold, and flows that report seldom are in no hurry.
            rest_s = min(self._engine.least_report_s() / BATCHES_PER_REPORT, LONGEST_BATCH_S)
            is_busy = len(reports) >= (1 if rest_s > BATCH_EVERY_S else BUSY_REPORTS)
            board.ask_for_wakeups(not is_busy)
            if is_busy:
                time.sleep(max(rest_s, BATCH_EVERY_S))
            else:
                poller.poll(IDLE_WAIT_MS)

        return step

    def _poll_step(self, busy_descriptors: Callable[[], Iterable[int]]) -> Callable[[], None]:
        sampler = Sampler(self._legs)

        def step() -> None:
            began_s = time.thread_time()
            reports = list(sampler.sample(busy_descriptors(), _now_us()))
            self._take(reports)
            rest_s = SAMPLING_REST * (time.thread_time() - began_s)
            self._closing.wait(max(rest_s, SAMPLE_EVERY_S if reports else IDLE_WAIT_MS / 1000))

        return step

    def set_limits(self, limits: Sequence[PathLimit]) -> None:
        """Replace the operator's limits, for live flows too."""
        if limits and not self._program:
            log.warning(
                "the paths' rate and loss limits need warp, and %s ignores them", self.algorithm
            )
        self._limits = Limits(limits)
        with self._lock:
            self._engine.set_limits(self._limits)
            path_ids = self._engine.path_ids()
        for path_id in path_ids:
            with self._lock:
                self._engine.apply_limits(path_id)

    def set_policy(self, policy: Policy | None) -> None:
        """Replace the division of the uplink, for live flows too."""
        if policy and not self._program:
            log.warning("[[group]] and [uplink] need warp, and %s ignores them", self.algorithm)
        with self._lock:
            self._policy = policy
            self._engine.set_policy(policy)

    def groups(self) -> list[GroupStatus]:
        """In the policy's order, and none unless it is enforced. Safe from any thread."""
        with self._lock:
            return self._engine.groups(_now_us())

    def paths(self) -> list[PathStatus]:
        """Every path that has a model. Safe from any thread."""
        return self._statuses(Engine.path_ids, Engine.status)

    def bottlenecks(self) -> list[BottleneckStatus]:
        """Every group of paths that is sent to as one. Safe from any thread."""
        return self._statuses(Engine.bottleneck_ids, Engine.bottleneck_status)

    def _statuses(
        self,
        ids_of: Callable[[Engine], list[int]],
        status_of: Callable[[Engine, int, int], Status | None],
    ) -> list[Status]:
        with self._lock:
            ids = ids_of(self._engine)
        statuses = []
        for one_id in ids:
            # One at a time, so that a long list never holds up the control thread.
            with self._lock:
                statuses.append(status_of(self._engine, one_id, _now_us()))
        return [status for status in statuses if status]

    def history(self, path_id: int, seconds: float = 60) -> list[PathSample]:
        """A path's last `seconds`, a minute at most, oldest first. Empty if it has expired."""
        with self._lock:
            return self._engine.history(path_id, _now_us(), seconds)

    def record(self, path_id: int) -> Recorder:
        """Collect a path's reports from now on. Raises KeyError for an unknown path."""
        with self._lock:
            return Recorder(self._engine.recorders(path_id))

    def close(self) -> None:
        """Stop the control thread and remove everything from the kernel."""
        self._closing.set()
        if self._thread:
            self._thread.join()
        with self._lock:
            # The engine holds a view of the board, which cannot be unmapped before it goes.
            self._engine, self._board = Engine(steers=False), None
        if self._program:
            with contextlib.suppress(BufferError):
                self._program.close()
