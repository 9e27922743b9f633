"""How old a busy sender's data is when it arrives, as HTTP/2, SSH or live video would see it."""

import select
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

from warpbench.stats import quantile
from warpbench.topologies.sites import TwoSites
from warpbench.workloads.load import Figures, Rig
from warpbench.workloads.traffic import set_algorithm

#: What browsers and HTTP/2 servers set.
UNSENT_LIMIT_BYTES = 16384
WARM_UP_S = 3
_RECORD = struct.Struct("d1016x")


def play(network: TwoSites) -> Figures:
    rig, duration_s = Rig(network), network.scenario.duration_s
    network.start()
    sender = network.resources.enter_context(network.client.socket())
    set_algorithm(sender, network.trial.contender.client_algorithm)
    sender.settimeout(10)
    sender.connect(rig.address)
    with rig.listener.accept()[0] as receiver:
        ages_s = exchange(sender, receiver, WARM_UP_S, duration_s)
    rig.check_captured(1)
    return {
        "age_p50_ms": quantile(ages_s, 0.5) * 1e3,
        "age_p95_ms": quantile(ages_s, 0.95) * 1e3,
        "goodput_mbps": len(ages_s) * _RECORD.size * 8 / duration_s / 1e6,
    }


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
