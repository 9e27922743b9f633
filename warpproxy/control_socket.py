"""How a command asks a proxy in its network namespace, with no address and no token.

The socket is abstract. Like a signal, it obeys root and the proxy's own user. A request is one
word, and the answer is JSON. Each process has a socket that is named for its id, and capture has
one more, which passes from process to process with the flows.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from warpproxy.credentials import Peer, peer_of
from warpproxy.errors import WarpproxyError

_PROCESS = "warpproxy/process/"
_TIMEOUT_S = 3
_MAX_ANSWER_BYTES = 1 << 20


def listen(name: str) -> socket.socket:
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(socket.socket(socket.AF_UNIX))
        sock.bind(f"\0{name}")
        sock.listen()
        stack.pop_all()
    return sock


async def serve(
    listener: socket.socket, respond: Callable[[str], Awaitable[dict[str, object] | None]]
) -> asyncio.AbstractServer:
    """The listener stays the caller's."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            if peer_of(writer.get_extra_info("socket")).uid in (0, os.geteuid()):
                word = (await asyncio.wait_for(reader.readline(), _TIMEOUT_S)).decode().strip()
                writer.write(json.dumps(await respond(word)).encode())

    return await asyncio.start_unix_server(answer, sock=listener.dup(), limit=64)


def ask(
    name: str, word: str, is_proxy: Callable[[Peer], bool], timeout_s: float = _TIMEOUT_S
) -> dict[str, Any] | None:
    """None if no proxy is there, or it does not know the word. Anyone may have bound the name."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(timeout_s)
        try:
            sock.connect(f"\0{name}")
            if not is_proxy(peer := peer_of(sock)):
                return None
            if os.geteuid() not in (0, peer.uid):
                raise WarpproxyError("the proxy answers only root and its own user: use sudo")
            sock.sendall(f"{word}\n".encode())
            with sock.makefile("rb") as stream:
                answer = json.loads(stream.read(_MAX_ANSWER_BYTES))
        except (TimeoutError, BlockingIOError):
            raise WarpproxyError("the proxy does not answer: see its log, and restart it") from None
        except (OSError, ValueError, RecursionError):
            return None
    return answer if isinstance(answer, dict) else None


def listen_as_process() -> socket.socket:
    return listen(f"{_PROCESS}{os.getpid()}")


def running_pids() -> list[int]:
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    return sorted({int(pid) for pid in re.findall(rf" @{_PROCESS}([0-9]+)$", sockets, re.M)})


def ask_process(pid: int, word: str, timeout_s: float = _TIMEOUT_S) -> dict[str, Any] | None:
    # A proxy in another container of this pod has no id here.
    return ask(f"{_PROCESS}{pid}", word, lambda peer: peer.pid in (pid, 0), timeout_s)
