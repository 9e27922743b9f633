"""Takes a running proxy through start, reloads and a handover, to its stop."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Coroutine, Sequence

from warpproxy import control_socket, logs
from warpproxy.config import Config
from warpproxy.congestion import PathLimit
from warpproxy.errors import WarpproxyError
from warpproxy.handover import HandoverError, Predecessor, Successor, listen_for_successors
from warpproxy.handover.supervisor import notify_systemd, spawn_successor
from warpproxy.runtime import Component, Phase, Runtime

log = logging.getLogger(__name__)

LOG_FAILURES_EVERY_S = 0.5
POLL_EVERY_S = 0.02
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2)


def hold_signals() -> None:
    """Outside the event loop, a signal would end the process with kernel state left behind."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


class Lifecycle:
    """One change at a time: a reload, a handover and the drain all hold `_changing`."""

    def __init__(self, load_config: Callable[[], Config], on_ready: Callable[[], None]) -> None:
        self._load_config = load_config
        self._on_ready = on_ready
        self._components: Sequence[Component] = ()
        self._changing = asyncio.Lock()
        self._stop_requested = asyncio.Event()
        self._stop_now = asyncio.Event()
        self._tasks: set[asyncio.Task[object]] = set()
        self._handed_over = False
        self._runtime: Runtime

    def request_stop(self) -> None:
        self._stop_requested.set()

    async def serve(
        self, runtime: Runtime, components: Sequence[Component], predecessor: Predecessor | None
    ) -> None:
        self._runtime, self._components = runtime, components
        self._handle_signals()
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(hold_signals)
            stack.push_async_callback(self._cancel_tasks)
            async with self._changing:
                try:
                    for component in components:
                        stack.push_async_callback(component.stop)
                        await component.start()
                finally:
                    # Spliced flows need the filters until their resets have left.
                    stack.callback(runtime.relay.close)
                runtime.sockets.close_unclaimed()
                self._spawn(self._log_failures())
                successors = self._welcome_successors(stack)
                await self._welcome_requests(stack)
                runtime.phase = Phase.READY
                for component in components:
                    component.on_ready()
                self._on_ready()
                notify_systemd("READY=1")
                log.info(
                    "ready: process %d, congestion control %s, room for %d flows",
                    *(os.getpid(), runtime.congestion.algorithm, runtime.relay.max_flows),
                )
                if predecessor:
                    await self._take_over(predecessor)
            await self._stop_requested.wait()
            async with self._changing:
                successors.close()
                if not self._handed_over:
                    await self._drain()

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGINT, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGHUP, lambda: self._spawn(self._reload()))
        loop.add_signal_handler(signal.SIGUSR2, lambda: self._spawn(self._upgrade()))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _on_stop_signal(self) -> None:
        (self._stop_now if self._stop_requested.is_set() else self._stop_requested).set()

    def _spawn(self, work: Coroutine[None, None, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _log_failures(self) -> None:
        while True:
            await asyncio.sleep(LOG_FAILURES_EVERY_S)
            self._runtime.relay.log_failures()

    async def _welcome_requests(self, stack: contextlib.AsyncExitStack) -> None:
        try:
            with control_socket.listen_as_process() as listener:
                stack.callback((await control_socket.serve(listener, self._respond)).close)
        except OSError as error:
            log.warning("`warpproxy reload` cannot reach this process, but SIGHUP can: %s", error)

    async def _respond(self, word: str) -> dict[str, object] | None:
        if word == "reload":
            return {"problem": await self._reload()}
        request = self._runtime.control_requests.get(word)
        return request() if request else None

    async def _reload(self) -> str | None:
        """Returns why it was refused, or None."""
        async with self._changing:
            if self._stop_requested.is_set():
                return "the process is stopping"
            try:
                # With thousands of entries it takes a good part of the capture lease.
                config = await asyncio.to_thread(self._load_config)
                if fixed := list(self._runtime.config.changes_needing_restart(config)):
                    raise WarpproxyError(
                        f"{', '.join(fixed)} can change only in a new process: send SIGUSR2, "
                        "which starts one and keeps the flows (captured ones only in the same mode)"
                    )
                await self._apply(config)
            except WarpproxyError as error:
                log.error("reload refused, and the running config stays: %s", error)
                self._runtime.reload_problem = str(error)
            else:
                log.info("config reloaded")
                self._runtime.reload_problem = None
            return self._runtime.reload_problem

    async def _apply(self, config: Config) -> None:
        runtime = self._runtime
        async with contextlib.AsyncExitStack() as undo:
            runtime.relay.configure(config.relay)
            undo.callback(runtime.relay.configure, runtime.config.relay)
            runtime.congestion.set_limits(path_limits(config))
            undo.callback(runtime.congestion.set_limits, path_limits(runtime.config))
            for component in self._components:
                await component.reload(config)
                undo.push_async_callback(component.reload, runtime.config)
            undo.pop_all()
        runtime.config = config
        logs.configure(config)

    async def _drain(self) -> None:
        runtime = self._runtime
        runtime.phase = Phase.DRAINING
        notify_systemd("STOPPING=1")
        timeout_s = runtime.config.drain_timeout_s
        log.info("draining %d flows for up to %g s", runtime.relay.flow_count, timeout_s)
        deadline_s = time.monotonic() + timeout_s
        draining = [self._spawn(component.drain()) for component in self._components]
        await asyncio.sleep(0)
        while runtime.relay.flow_count or not all(task.done() for task in draining):
            if self._stop_now.is_set() or time.monotonic() >= deadline_s:
                break
            await asyncio.sleep(POLL_EVERY_S)
        if runtime.relay.flow_count:
            log.warning("resetting the %d flows that are left", runtime.relay.flow_count)
        runtime.relay.log_failures()

    async def _upgrade(self) -> None:
        if os.getpid() == 1:
            log.error(
                "SIGUSR2 ignored: a container ends with its process 1, and so would the flows"
            )
            return
        try:
            successor = spawn_successor()
        except OSError as error:
            log.error("cannot start a new process (%s): check the installation", error)
            return
        while (status := successor.poll()) is None:  # noqa: ASYNC110 - no event tells of its exit
            await asyncio.sleep(0.2)
        log.error("the new process ended with status %d; this one goes on", status)

    def _welcome_successors(self, stack: contextlib.AsyncExitStack) -> contextlib.ExitStack:
        """Returns what stops that again."""
        welcome = stack.enter_context(contextlib.ExitStack())
        try:
            listener = welcome.enter_context(listen_for_successors())
        except OSError as error:
            log.warning("no other process will be able to take over from this one: %s", error)
            return welcome
        welcome.callback(self._spawn(self._accept_successors(listener.dup())).cancel)
        return welcome

    async def _accept_successors(self, listener: socket.socket) -> None:
        with listener:
            while not self._stop_requested.is_set():
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                    with contextlib.closing(Successor(sock)) as successor:
                        async with self._changing:
                            await self._hand_over(successor)
                except (OSError, WarpproxyError) as error:
                    log.error("the handover failed, and this process goes on: %s", error)
                    await asyncio.sleep(1)

    async def _hand_over(self, successor: Successor) -> None:
        runtime = self._runtime
        runtime.shared_with_peer = True
        async with contextlib.AsyncExitStack() as undo:
            undo.callback(setattr, runtime, "shared_with_peer", False)
            # The successor gives the shared listeners its own options, and those must not stay.
            undo.push_async_callback(self._apply, runtime.config)
            sockets = dict(runtime.sockets.in_use)
            await asyncio.to_thread(successor.offer, sockets, runtime.relay.flow_count)
            for component in self._components:
                undo.push_async_callback(component.resume)
            await asyncio.gather(*(component.drain() for component in self._components))
            count = await asyncio.to_thread(successor.give_flows, runtime.relay)
            undo.pop_all()
        notify_systemd(f"MAINPID={successor.peer_pid}")
        log.info("handed %d flows over to process %d", count, successor.peer_pid)
        self._handed_over = True
        self.request_stop()

    async def _take_over(self, predecessor: Predecessor) -> None:
        try:
            count = await asyncio.to_thread(predecessor.take_flows, self._runtime.inherit)
        except HandoverError as error:
            log.error("the handover broke off, and this process goes on: %s", error)
        else:
            log.info("took %d flows over from process %d", count, predecessor.peer_pid)
        predecessor.close()
        self._runtime.shared_with_peer = False
        for component in self._components:
            component.on_taken_over()


def path_limits(config: Config) -> list[PathLimit]:
    return [PathLimit(path.network, path.max_rate, path.max_loss) for path in config.path]
