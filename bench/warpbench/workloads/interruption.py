"""Stops a gateway in the middle of a transfer, which must then complete without it."""

import hashlib
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from warpbench.errors import BenchError
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import SERVER_ADDRESS, LinkKind, Testbed

_LINK = {"rate": 50, "rtt": 20, "buf": 20}
_SIZE_BYTES = 20_000_000
_STOP_AFTER_BYTES = _SIZE_BYTES // 10
_PATIENCE_S = 60


@dataclass(frozen=True)
class Interruption:
    stopped_at_bytes: int
    #: From SIGTERM until the process had gone.
    stop_s: float
    gone_at_bytes: int

    def __str__(self) -> str:
        return (
            f"The gateway was stopped {self.stopped_at_bytes / 1e6:.1f} MB into an upload of "
            f"{_SIZE_BYTES / 1e6:g} MB, and had gone {self.stop_s:.1f} s later, at "
            f"{self.gone_at_bytes / 1e6:.1f} MB. The upload completed, with every byte intact."
        )


def interrupt_transfer(link_kind: LinkKind) -> Interruption:
    upload, digest = random.Random(1).randbytes(_SIZE_BYTES), hashlib.sha256()
    received_bytes = 0

    def receive(server: socket.socket, until_bytes: float) -> None:
        nonlocal received_bytes
        while received_bytes < until_bytes and (data := server.recv(1 << 16)):
            digest.update(data)
            received_bytes += len(data)

    with (
        Testbed(LinkSpec.parse(_LINK), kind=link_kind) as bed,
        ProxyProcess(bed.site, ["--gateway", "lan0"]) as proxy,
        ThreadPoolExecutor(2) as pool,
    ):
        proxy.wait_ready()
        bed.link.start()
        try:
            with bed.server.entered():
                listener = socket.create_server((SERVER_ADDRESS, 0))
            with bed.client.entered():
                client = socket.create_connection(listener.getsockname(), _PATIENCE_S)
            with listener, client, listener.accept()[0] as server:
                server.settimeout(_PATIENCE_S)
                pool.submit(client.sendall, upload)
                receive(server, _STOP_AFTER_BYTES)
                rest = pool.submit(receive, server, _SIZE_BYTES)
                proxy.check_relayed(_STOP_AFTER_BYTES)
                stopped_at_bytes, began_s = received_bytes, time.monotonic()
                status = proxy.stop(_PATIENCE_S)
                outcome = Interruption(stopped_at_bytes, time.monotonic() - began_s, received_bytes)
                rest.result()
        except OSError as error:
            raise BenchError(f"the upload did not outlive the gateway: {error}") from None
        bed.link.stop()
    if status or digest.digest() != hashlib.sha256(upload).digest():
        raise BenchError(f"the upload did not outlive the gateway, which exited with {status}")
    return outcome
