"""Short flows that end in every way, with their bytes checked."""

import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from warpbench.workloads.load import abort

ENDINGS = ("close", "client reset", "server reset", "stalled reset", "refused")
_DATA = random.Random(0).randbytes(400_000)
_SIZES = (1, 100, 5000, 20_000, 100_000, len(_DATA))
_TIMEOUT_S = 60


def serve(listener: socket.socket) -> None:
    """Answer on threads until the listener is shut down."""
    with suppress(OSError):
        while True:
            threading.Thread(target=_answer, args=(listener.accept()[0],), daemon=True).start()


def _answer(sock: socket.socket) -> None:
    with sock, suppress(OSError, ValueError):
        sock.settimeout(_TIMEOUT_S)
        ending, size = sock.recv(2)
        sock.sendall(_DATA[: _SIZES[size]])
        if ENDINGS[ending] == "server reset":
            sock.recv(1)
            abort(sock)
        else:
            sock.shutdown(socket.SHUT_WR)
            sock.recv(1)


def keep_asking(
    dial: Callable[[random.Random, bool], socket.socket],
    seed: int,
    stop: threading.Event,
    rate: float,
) -> Counter[str]:
    """Returns the count of each ending, and of "wrong". `dial` is told whether to be refused."""
    chance = random.Random(seed)
    counts: Counter[str] = Counter()
    while not stop.is_set():
        start_s = time.monotonic()
        ending, size = chance.choice(ENDINGS), chance.randrange(len(_SIZES))
        try:
            with dial(chance, ending == "refused") as sock:
                sock.settimeout(_TIMEOUT_S)
                is_right = _ask(sock, ending, size)
        except ConnectionResetError:
            is_right = ending == "refused"
        except OSError:
            is_right = False
        counts[ending if is_right else "wrong"] += 1
        stop.wait(max(0, start_s + 1 / rate - time.monotonic()))
    return counts


def _ask(sock: socket.socket, ending: str, size: int) -> bool:
    if ending == "refused":
        sock.recv(1)
        return False
    sock.sendall(bytes([ENDINGS.index(ending), size]))
    if ending in ("client reset", "stalled reset"):
        is_right = sock.recv(1) == _DATA[:1]
        if ending == "stalled reset":
            time.sleep(0.05)
        abort(sock)
        return is_right
    with sock.makefile("rb") as reader:
        if reader.read(_SIZES[size]) != _DATA[: _SIZES[size]]:
            return False
    if ending == "close":
        return sock.recv(1) == b""
    sock.sendall(b"!")
    try:
        sock.recv(1)
    except ConnectionResetError:
        return True
    return False
