"""Accepts and dials on the event loop, for targets that are names."""

import asyncio
import contextlib
import functools
import socket

from aiohappyeyeballs import AddrInfoType, start_connection

from warpproxy.config import Address
from warpproxy.relay import Mode, loopback
from warpproxy.runtime import Runtime

# Long enough to spare the resolver at a high connection rate, too short to hide a change.
ANSWER_LIFETIME_S = 1.0
# RFC 8305's delay before the next address is tried beside the first.
NEXT_ADDRESS_AFTER_S = 0.25
ACCEPTS_PER_TURN = 32
PAUSE_S = 0.1


class NamedForwarder:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._loop = asyncio.get_running_loop()
        self._targets: dict[socket.socket, Address] = {}
        self._spare = socket.socket()
        self._dials: set[asyncio.Task[None]] = set()
        self._answers: dict[Address, asyncio.Task[list[AddrInfoType]]] = {}

    def start_forwarding(self, listener: socket.socket, target: Address) -> None:
        self._targets[listener] = target
        self._watch(listener)

    def stop_forwarding(self, listener: socket.socket) -> None:
        if self._targets.pop(listener, None):
            self._loop.remove_reader(listener.fileno())

    async def finish_dials(self) -> None:
        if self._dials:
            await asyncio.wait(self._dials)

    async def close(self) -> None:
        self._spare.close()
        for dial in self._dials:
            dial.cancel()
        await self.finish_dials()

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._targets:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        relay, target = self._runtime.relay, self._targets[listener]
        for _ in range(ACCEPTS_PER_TURN):
            try:
                client, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                relay.count_failure(error, target)
                if not self._refuse_with_spare(listener):
                    self._loop.remove_reader(listener.fileno())
                    self._loop.call_later(PAUSE_S, self._watch, listener)
                return
            if relay.has_room(len(self._dials)):
                dial = self._loop.create_task(self._connect(client, target))
                self._dials.add(dial)
                dial.add_done_callback(self._dials.discard)
            else:
                client.close()

    def _refuse_with_spare(self, listener: socket.socket) -> bool:
        """Out of descriptors: spend the spare one on resetting the client."""
        self._spare.close()
        try:
            listener.accept()[0].close()
        except OSError:
            return False
        finally:
            with contextlib.suppress(OSError):
                self._spare = socket.socket()
        return True

    async def _connect(self, client: socket.socket, target: Address) -> None:
        relay = self._runtime.relay
        with client:
            try:
                async with asyncio.timeout(self._runtime.config.relay.connect_timeout_s):
                    server = await self._dial(await asyncio.shield(self._resolve(target)))
            except OSError as error:
                relay.count_failure(error, target)
            else:
                relay.adopt(client, server, Mode.FORWARD)

    async def _dial(self, addresses: list[AddrInfoType]) -> socket.socket:
        return await start_connection(
            addresses, happy_eyeballs_delay=NEXT_ADDRESS_AFTER_S, socket_factory=self._new_leg
        )

    def _new_leg(self, address: AddrInfoType) -> socket.socket:
        sock = _Leg(address[0], socket.SOCK_STREAM)
        self._runtime.relay.prepare(sock)
        loopback.limit_segments(sock, str(address[4][0]))
        if self._runtime.dial_mark:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, self._runtime.dial_mark)
        return sock

    def _resolve(self, target: Address) -> asyncio.Task[list[AddrInfoType]]:
        if target not in self._answers:
            self._answers[target] = self._loop.create_task(self._look_up(target))
            self._answers[target].add_done_callback(functools.partial(self._expire, target))
        return self._answers[target]

    async def _look_up(self, target: Address) -> list[AddrInfoType]:
        found = await self._loop.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM)
        return list(found)

    def _expire(self, target: Address, answer: asyncio.Task[list[AddrInfoType]]) -> None:
        if not answer.cancelled():
            answer.exception()  # Every dial that waited for it may have timed out.
        self._loop.call_later(ANSWER_LIFETIME_S, self._answers.pop, target)


class _Leg(socket.socket):
    """A server may accept, send and reset before the event loop has looked at the dial.

    The loop must not take that for a failed dial, nor use up the error: the relay has to deliver
    what was sent, and then pass the reset on.
    """

    def getsockopt(self, level: int, option: int, *size: int) -> int | bytes:  # type: ignore[override]
        if (level, option) == (socket.SOL_SOCKET, socket.SO_ERROR) and self._was_established():
            return 0
        value: int | bytes = super().getsockopt(level, option, *size)
        return value

    def _was_established(self) -> bool:
        # tcpi_bytes_acked counts the SYN once it is acknowledged.
        return any(super().getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)[120:128])
