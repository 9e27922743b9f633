"""How old a busy sender's data is when it arrives, as HTTP/2, SSH or live video would see it."""

import select
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from warpbench.contenders.relays import Options
from warpbench.linkspec import LinkSpec
from warpbench.stats import quantile
from warpbench.testbed import SERVER_ADDRESS, Testbed

RATES_MBPS = (2, 10, 100)
#: What browsers and HTTP/2 servers set.
UNSENT_LIMIT_BYTES = 16384
WARM_UP_S = 3
_RECORD = struct.Struct("d1016x")


class Arrivals(NamedTuple):
    median_age_ms: float
    p95_age_ms: float
    goodput_mbps: float


def beside_direct(options: Options, rate_mbps: int, duration_s: float) -> dict[str, float]:
    direct, proxied = (measure(way, rate_mbps, duration_s) for way in (None, options))
    figures = {
        "direct_ms": direct.median_age_ms,
        "added_ms": proxied.median_age_ms - direct.median_age_ms,
        "added_p95_ms": proxied.p95_age_ms - direct.p95_age_ms,
        "goodput_of_direct": proxied.goodput_mbps / direct.goodput_mbps,
    }
    return {f"age_{rate_mbps}_{key}": value for key, value in figures.items()}


def measure(options: Options | None, rate_mbps: float, duration_s: float) -> Arrivals:
    """One upload over a clean 40 ms link: through a gateway, or direct without `options`."""
    spec = LinkSpec.parse({"rate": rate_mbps, "rtt": 40, "buf": 40})
    with Testbed(spec) as bed, ExitStack() as stack:
        if options:
            stack.enter_context(options.start_proxy(bed.site, "--gateway", "lan0")).wait_ready()
        bed.link.start()
        with bed.server.entered():
            listener = stack.enter_context(socket.create_server((SERVER_ADDRESS, 8000)))
        sender = stack.enter_context(bed.client.socket())
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
        sender.settimeout(10)
        sender.connect(listener.getsockname())
        listener.settimeout(10)
        receiver = stack.enter_context(listener.accept()[0])
        ages_s = exchange(sender, receiver, WARM_UP_S, duration_s)
        bed.link.stop()
    return Arrivals(
        quantile(ages_s, 0.5) * 1e3,
        quantile(ages_s, 0.95) * 1e3,
        len(ages_s) * _RECORD.size * 8 / duration_s / 1e6,
    )


def exchange(
    sender: socket.socket, receiver: socket.socket, warm_up_s: float, duration_s: float
) -> list[float]:
    """The age of each record that arrives in the time after the warm-up."""
    start_s = time.monotonic() + warm_up_s
    ages_s = []
    receiver.settimeout(30)
    with ThreadPoolExecutor(1) as pool, receiver.makefile("rb") as stream:
        sending = pool.submit(_send, sender, start_s + duration_s)
        while record := stream.read(_RECORD.size):
            if start_s <= (now_s := time.monotonic()) < start_s + duration_s:
                ages_s.append(now_s - _RECORD.unpack(record)[0])
        sending.result()
    if not ages_s:
        raise ConnectionError("nothing arrived")
    return ages_s


def _send(sender: socket.socket, until_s: float) -> None:
    """Makes each record only when the socket asks for more."""
    sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_LIMIT_BYTES)
    writable = select.poll()
    writable.register(sender, select.POLLOUT)
    while time.monotonic() < until_s:
        if writable.poll(100):
            sender.sendall(_RECORD.pack(time.monotonic()))
    sender.shutdown(socket.SHUT_WR)
