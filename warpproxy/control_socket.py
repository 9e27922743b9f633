"""How `warpproxy reload` reaches a proxy in its network namespace, and hears the outcome.

The socket is abstract, so it needs no address or token. Like a signal, it obeys root and the
proxy's own user. The answer is a JSON object whose `problem` is null if the config was applied.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from warpproxy.credentials import peer_of
from warpproxy.errors import WarpproxyError

_NAME = "warpproxy/reload/"
_REQUEST = b"reload\n"
_REQUEST_TIMEOUT_S = 3
#: A reload waits for a handover under way, and that for up to a minute.
_ANSWER_TIMEOUT_S = 80
_MAX_ANSWER_BYTES = 1 << 16


async def serve(reload: Callable[[], Awaitable[str | None]]) -> asyncio.AbstractServer:
    """`reload` returns why it refused, or None."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            uid = peer_of(writer.get_extra_info("socket")).uid
            if await asyncio.wait_for(reader.readline(), _REQUEST_TIMEOUT_S) != _REQUEST:
                return
            is_allowed = uid in (0, os.geteuid())
            problem = await reload() if is_allowed else "only root and its own user may: use sudo"
            writer.write(json.dumps({"problem": problem}).encode())

    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(f"\0{_NAME}{os.getpid()}")
    except OSError:
        sock.close()
        raise
    return await asyncio.start_unix_server(answer, sock=sock, limit=64)


def running_pids() -> list[int]:
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    return sorted({int(pid) for pid in re.findall(rf" @{_NAME}([0-9]+)$", sockets, re.MULTILINE)})


def request(pid: int) -> None:
    """Returns once the config is applied. Raises WarpproxyError if it is not."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(_ANSWER_TIMEOUT_S)
        try:
            sock.connect(f"\0{_NAME}{pid}")
            if peer_of(sock).pid != pid:
                raise ConnectionRefusedError
            sock.sendall(_REQUEST)
            with sock.makefile("rb") as stream:
                problem = json.loads(stream.read(_MAX_ANSWER_BYTES))["problem"]
        except ConnectionRefusedError:
            raise WarpproxyError(
                f"process {pid} is no proxy in these network and PID namespaces: "
                "run this where the proxy runs, or send it SIGHUP"
            ) from None
        except (OSError, ValueError, KeyError, TypeError):
            raise WarpproxyError(
                f"process {pid} did not say whether it has reloaded: see its log"
            ) from None
    if problem is not None:
        raise WarpproxyError(f"reload refused, and the running config stays: {problem}")
