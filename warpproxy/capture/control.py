"""How `drain` and `doctor` reach the proxies that capture in their network namespace.

The socket is abstract, so it belongs to the namespace as the rules do, and needs no address or
token. It answers root and the proxy's own user. A request is one word, and the answer is JSON.
The words are the admin server's actions, run by the same code, and `status`.
"""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from warpproxy.capture.marks import SLOTS
from warpproxy.errors import WarpproxyError

_TIMEOUT_S = 3
_MAX_ANSWER_BYTES = 1 << 20


def _address(slot: int) -> str:
    return f"\0warpproxy/capture/{slot}"


def _peer_uid(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("=iII", credentials)[1])


async def serve(
    slot: int, requests: Mapping[str, Callable[[], Awaitable[dict[str, object]]]]
) -> asyncio.AbstractServer:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            if _peer_uid(writer.get_extra_info("socket")) in (0, os.geteuid()):
                word = (await asyncio.wait_for(reader.readline(), _TIMEOUT_S)).decode().strip()
                if word in requests:
                    writer.write(json.dumps(await requests[word]()).encode())

    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(_address(slot))
    except OSError:
        sock.close()
        raise
    return await asyncio.start_unix_server(answer, sock=sock, limit=64)


def listening_slots() -> list[int]:
    found = []
    for slot in range(SLOTS):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            with contextlib.suppress(ConnectionRefusedError):
                with contextlib.suppress(BlockingIOError):
                    sock.connect(_address(slot))
                found.append(slot)
    return found


def ask(slot: int, word: str) -> dict[str, Any] | None:
    """The proxy's state after the request, or None if it has gone."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(_TIMEOUT_S)
        try:
            sock.connect(_address(slot))
            sock.sendall(f"{word}\n".encode())
            with sock.makefile("rb") as stream:
                answer: dict[str, Any] = json.loads(stream.read(_MAX_ANSWER_BYTES))
        except ConnectionRefusedError:
            return None
        except (TimeoutError, BlockingIOError):
            raise WarpproxyError(
                "the proxy does not answer, so new connections go direct: restart it"
            ) from None
        except (OSError, ValueError):
            if os.geteuid() in (0, _peer_uid(sock)):
                return None
            raise WarpproxyError("the proxy answers only root and its own user: use sudo") from None
    return answer
