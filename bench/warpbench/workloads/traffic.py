"""Senders and receivers on plain blocking sockets, a thread each. Every byte is checked."""

import math
import random
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from warpbench.closing import Closing
from warpbench.errors import BenchError
from warpbench.links import Link
from warpbench.links.link import INTERVAL_S
from warpbench.namespaces import Namespace

ENDLESS_BYTES = 1 << 62
_CHUNK_BYTES = 1 << 18
# A prime, so that no lost or repeated run of whole segments, pages or pipes lines up again.
_PATTERN_BYTES = 1_048_573
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
# A message begins with its length, which counts these bytes too.
_LENGTH = struct.Struct("!I")


def set_algorithm(sock: socket.socket, algorithm: str) -> None:
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm.encode())
    except OSError:
        raise BenchError(f"this kernel has no {algorithm}: sudo modprobe tcp_{algorithm}") from None


class Pattern:
    """An endless, seeded byte stream."""

    def __init__(self, seed: int) -> None:
        period = random.Random(seed).randbytes(_PATTERN_BYTES)
        self._bytes = period + period[:_CHUNK_BYTES]

    def chunk(self, offset: int, most_bytes: int = _CHUNK_BYTES) -> memoryview:
        start = offset % _PATTERN_BYTES
        return memoryview(self._bytes)[start : start + min(most_bytes, _CHUNK_BYTES)]

    def matches(self, offset: int, data: memoryview) -> bool:
        return self._bytes.startswith(data, offset % _PATTERN_BYTES)


@dataclass(frozen=True)
class Route:
    """How one sender reaches the server's `port`: at `address`, directly or through a proxy."""

    namespace: Namespace
    address: str
    port: int
    algorithm: str


@dataclass
class Received:
    """What one connection delivered."""

    total_bytes: int = 0
    last_byte_s: float = 0.0
    interval_bytes: Counter[int] = field(default_factory=Counter)


class Traffic(Closing):
    """Owns a run's sockets and threads. Whatever goes wrong before close() is in `problems`."""

    def __init__(self, link: Link, seed: int) -> None:
        self.problems: list[str] = []
        self.closed = threading.Event()
        self._link = link
        self._pattern = Pattern(seed)
        self._sockets: list[socket.socket] = []
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def receive(
        self, namespace: Namespace, port: int, until_s: Callable[[], float] | None = None
    ) -> list[Received]:
        """Listens. The list grows by one for each connection.

        `until_s` gives the time at which a connection that has just arrived is to be reset.
        """
        connections: list[Received] = []

        def serve(sock: socket.socket) -> None:
            connections.append(received := Received())
            if until_s is None:
                self._check_stream(sock, received)
                return
            # The receiver ends it: a sender that stopped would leave seconds of data in buffers.
            with sock, suppress(TimeoutError):
                self._check_stream(sock, received, until_s())

        self._listen(namespace, port, serve)
        return connections

    def serve(
        self, namespace: Namespace, port: int, algorithm: str, size_bytes: int = ENDLESS_BYTES
    ) -> None:
        """Listens, and sends to each client that asks."""

        def serve(sock: socket.socket) -> None:
            if sock.recv(1):
                self._send_stream(sock, size_bytes)

        self._listen(namespace, port, serve, algorithm)

    def echo(self, namespace: Namespace, port: int) -> None:
        def serve(sock: socket.socket) -> None:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := sock.recv(4096):
                sock.sendall(data)

        self._listen(namespace, port, serve)

    def answer(
        self, namespace: Namespace, port: int, algorithm: str, answer_bytes: int
    ) -> list[Received]:
        """Listens, and answers each message. The list grows by one for each connection."""
        connections: list[Received] = []

        def serve(sock: socket.socket) -> None:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections.append(received := Received())
            with sock:
                while len(head := sock.recv(_LENGTH.size, socket.MSG_WAITALL)) == _LENGTH.size:
                    body_bytes = _LENGTH.unpack(head)[0] - _LENGTH.size
                    self._check_stream(sock, received, end_bytes=received.total_bytes + body_bytes)
                    sock.sendall(self._pattern.chunk(0, answer_bytes))

        self._listen(namespace, port, serve, algorithm)
        return connections

    def send_messages(
        self, route: Route, size_bytes: int, answer_bytes: int, pause_s: float | None
    ) -> list[tuple[float, float]]:
        """Sends a message on a new connection, in the background, and again after each pause.

        The list is as that of ask(). With no pause there is one message, timed from connect().
        """
        sock = self._socket(route.namespace, route.algorithm)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        body_bytes = max(size_bytes - _LENGTH.size, 1)
        timings: list[tuple[float, float]] = []

        def exchange(start_s: float) -> None:
            first, head = len(timings) * body_bytes, _LENGTH.pack(_LENGTH.size + body_bytes)
            timings.append((start_s, math.inf))
            for offset in range(0, body_bytes, _CHUNK_BYTES):
                chunk = self._pattern.chunk(first + offset, body_bytes - offset)
                sock.sendall(chunk if offset else head + chunk)
            if sock.recv(answer_bytes, socket.MSG_WAITALL) != self._pattern.chunk(0, answer_bytes):
                raise BenchError("a message got a wrong answer")
            timings[-1] = (start_s, self._link.elapsed_s() - start_s)

        def send() -> None:
            start_s = self._link.elapsed_s()
            sock.connect((route.address, route.port))
            exchange(start_s)
            while pause_s is not None and not self.closed.wait(pause_s):
                exchange(self._link.elapsed_s())
            sock.shutdown(socket.SHUT_WR)

        self._start(send)
        return timings

    def upload(
        self, route: Route, size_bytes: int = ENDLESS_BYTES, until_s: float = math.inf
    ) -> None:
        """Sends on a new connection, in the background. From `until_s` on, a reset is expected."""
        sock = self._socket(route.namespace, route.algorithm)

        def send() -> None:
            try:
                sock.connect((route.address, route.port))
                self._send_stream(sock, size_bytes)
            except ConnectionError:
                if self._link.elapsed_s() < until_s:
                    raise
                sock.close()

        self._start(send)

    def download(self, route: Route) -> Received:
        """Asks and receives on a new connection, in the background."""
        sock = self._socket(route.namespace, route.algorithm)
        received = Received()

        def fetch() -> None:
            sock.connect((route.address, route.port))
            sock.sendall(b"?")
            self._check_stream(sock, received)

        self._start(fetch)
        return received

    def burst(self, route: Route, size_bytes: int, first_s: float, period_s: float) -> None:
        """Sends so much in each period, on one connection, in the background."""
        sock = self._socket(route.namespace, route.algorithm)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def repeat() -> None:
            sock.connect((route.address, route.port))
            bursts = 0
            while not self.closed.wait(first_s + bursts * period_s - self._link.elapsed_s()):
                sock.sendall(self._pattern.chunk(bursts * size_bytes, size_bytes))
                bursts += 1

        self._start(repeat)

    def ask(self, route: Route, size_bytes: int, pause_s: float) -> list[tuple[float, float]]:
        """Repeats a request in the background. The list grows by (start, duration) in seconds.

        A request that still waits has an infinite duration.
        """
        sock = self._socket(route.namespace, route.algorithm)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        timings: list[tuple[float, float]] = []

        def repeat() -> None:
            sock.connect((route.address, route.port))
            while not self.closed.wait(pause_s):
                request = self._pattern.chunk(len(timings) * size_bytes, size_bytes)
                start_s = self._link.elapsed_s()
                timings.append((start_s, math.inf))
                sock.sendall(request)
                if sock.recv(size_bytes, socket.MSG_WAITALL) != request:
                    raise BenchError("a reply differs from its request")
                timings[-1] = (start_s, self._link.elapsed_s() - start_s)

        self._start(repeat)
        return timings

    def _send_stream(self, sock: socket.socket, size_bytes: int) -> None:
        for offset in range(0, size_bytes, _CHUNK_BYTES):
            sock.sendall(self._pattern.chunk(offset, size_bytes - offset))
        sock.shutdown(socket.SHUT_WR)

    def _check_stream(
        self,
        sock: socket.socket,
        received: Received,
        until_s: float = math.inf,
        end_bytes: int = ENDLESS_BYTES,
    ) -> None:
        buffer = memoryview(bytearray(min(_CHUNK_BYTES, end_bytes - received.total_bytes)))
        epoch_s = self._link.epoch_s
        while (left_s := epoch_s + until_s - time.monotonic()) > 0:
            if left_s < math.inf:
                sock.settimeout(left_s)
            wanted = buffer[: end_bytes - received.total_bytes]
            if not (wanted and (size := sock.recv_into(wanted))):
                return
            if not self._pattern.matches(received.total_bytes, buffer[:size]):
                raise BenchError(f"wrong bytes arrived after {received.total_bytes} right ones")
            received.last_byte_s = now_s = time.monotonic() - epoch_s
            received.interval_bytes[int(now_s / INTERVAL_S)] += size
            received.total_bytes += size

    def _listen(
        self,
        namespace: Namespace,
        port: int,
        serve: Callable[[socket.socket], None],
        algorithm: str = "cubic",
    ) -> None:
        listener = self._socket(namespace, algorithm)
        listener.bind(("", port))
        listener.listen(1024)

        def accept() -> None:
            while True:
                sock = self._own(listener.accept()[0])
                self._start(serve, sock)

        self._start(accept)

    def _socket(self, namespace: Namespace, algorithm: str) -> socket.socket:
        sock = self._own(namespace.socket())
        set_algorithm(sock, algorithm)
        return sock

    def _own(self, sock: socket.socket) -> socket.socket:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        with self._lock:
            self._sockets.append(sock)
        return sock

    def _start(self, work: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except (OSError, BenchError) as error:
                if not self.closed.is_set():
                    self.problems.append(str(error))

        thread = threading.Thread(target=guarded, daemon=True)
        with self._lock:
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        """Resets every connection, so that nothing lingers in 32 MB buffers."""
        self.closed.set()
        while self._threads:
            # Again each time: a thread may have been about to connect or accept.
            for sock in list(self._sockets):
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            self._threads[-1].join(0.05)
            with self._lock:
                self._threads = [thread for thread in self._threads if thread.is_alive()]
        while self._sockets:
            self._sockets.pop().close()
