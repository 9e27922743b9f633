"""The workloads `quic` and `voice`, which send over UDP from the near side to the far one."""

import socket
import statistics
import struct
import threading
import time

from warpbench.namespaces import stop_process
from warpbench.topologies.sites import ADDRESSES, TwoSites
from warpbench.topologies.tunnels import spawn_quietly
from warpbench.workloads.load import Figures
from warpbench.workloads.plan import FIRST_PORT

_VOICE_INTERVAL_S, _VOICE_BYTES = 0.02, 172


def quic(network: TwoSites) -> Figures:
    """The far host fetches a file over HTTP/3, from ngtcp2's server."""
    server, client, home = network.client, network.server, network.directory
    algorithm, duration_s = network.scenario.quic_algorithm, network.scenario.duration_s
    network.start()
    server.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=bench "
        f"-keyout {home}/tls.key -out {home}/tls.crt"
    )
    for name in ("served", "fetched"):
        (home / name).mkdir()
    with (home / "served/file").open("wb") as file:
        file.truncate(1 << 30)
    where = f"{ADDRESSES[network.scenario.client]} {FIRST_PORT}"
    identity = f"{home}/tls.key {home}/tls.crt"
    spawn_quietly(server, f"gtlsserver -q --cc={algorithm} -d {home}/served {where} {identity}")
    server.wait_for_listener(FIRST_PORT, "gtlsserver")
    windows = "--max-data=16M --max-stream-data-bidi-local=16M"
    fetching = spawn_quietly(
        client, f"gtlsclient -q {windows} --download={home}/fetched {where} https://bench/file"
    )
    time.sleep(duration_s)
    stop_process(fetching)
    network.check_carried(0)
    return {"goodput_mbps": (home / "fetched/file").stat().st_size * 8e-6 / duration_s}


def voice(network: TwoSites) -> Figures:
    """Fifty datagrams a second, one way. Delays are those above the least."""
    network.start()
    count, delays_s = round(network.scenario.duration_s / _VOICE_INTERVAL_S), {}
    with (
        network.client.socket(kind=socket.SOCK_DGRAM) as sender,
        network.server.socket(kind=socket.SOCK_DGRAM) as receiver,
    ):
        receiver.bind(("", FIRST_PORT))
        receiver.settimeout(1)

        def listen() -> None:
            try:
                while True:
                    number, sent_s = struct.unpack_from("!Id", receiver.recv(_VOICE_BYTES))
                    delays_s[number] = time.monotonic() - sent_s
            except TimeoutError:
                pass

        (listener := threading.Thread(target=listen)).start()
        start_s = time.monotonic()
        for number in range(count):
            time.sleep(max(start_s + number * _VOICE_INTERVAL_S - time.monotonic(), 0))
            datagram = struct.pack("!Id", number, time.monotonic()).ljust(_VOICE_BYTES)
            sender.sendto(datagram, (network.address(), FIRST_PORT))
        listener.join()
    network.check_carried(0)
    if len(delays_s) < 2:
        raise ConnectionError("nothing arrived")
    least_s = min(delays_s.values())
    added_ms = [1e3 * (delay_s - least_s) for delay_s in delays_s.values()]
    return {
        "lost_pct": 100 * (1 - len(delays_s) / count),
        "added_p50_ms": statistics.median(added_ms),
        "added_p99_ms": statistics.quantiles(added_ms, n=100, method="inclusive")[-1],
        "added_max_ms": max(added_ms),
    }
