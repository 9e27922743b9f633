"""What crosses the link, from near_host to far_host. Each returns its figures."""

import json
import socket
import statistics
import struct
import threading
import time
from collections.abc import Callable

from warpbench.deployments.cases import FAR_HOST_ADDRESS
from warpbench.errors import BenchError
from warpbench.namespaces import Namespace, stop_process
from warpbench.testbed import CLIENT_ADDRESS
from warpbench.topologies.sites import Sites
from warpbench.topologies.tunnels import spawn_quietly, wait_for
from warpbench.workloads.traffic import Route, Traffic

Figures = dict[str, float]
#: Takes far_host's address, inside the tunnel if there is one, and the seconds to run for.
Workload = Callable[[Sites, str, float], Figures]

_PORT = 5201
_VOICE_INTERVAL_S, _VOICE_BYTES = 0.02, 172


def bulk(sites: Sites, address: str, duration_s: float) -> Figures:
    """One CUBIC flow."""
    (goodput_mbps,) = _cubic_flows(sites, [address], duration_s)
    return {"goodput_mbps": goodput_mbps}


def bulk_with_overhead(sites: Sites, address: str, duration_s: float) -> Figures:
    """Also the IP bytes that the gateways put on the link, both ways, over those of the hosts."""
    figures = bulk(sites, address, duration_s)
    on_link = sum(_sent_bytes(sites.hosts[host], "wan0") for host in ("near", "far"))
    by_hosts = sum(_sent_bytes(sites.hosts[host], "eth0") for host in ("near_host", "far_host"))
    return figures | {"extra_bytes_pct": 100 * (on_link / by_hosts - 1)}


def beside_cubic(sites: Sites, address: str, duration_s: float) -> Figures:
    """One CUBIC flow in the tunnel, and one outside it."""
    inside, outside = _cubic_flows(sites, [address, FAR_HOST_ADDRESS], duration_s)
    return {"share": inside / (inside + outside)}


def quic(sites: Sites, _: str, duration_s: float, algorithm: str = "cubic") -> Figures:
    """far_host fetches a file over HTTP/3, from ngtcp2's server."""
    server, client, home = sites.hosts["near_host"], sites.hosts["far_host"], sites.directory
    server.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=bench "
        f"-keyout {home}/tls.key -out {home}/tls.crt"
    )
    for name in ("served", "fetched"):
        (home / name).mkdir()
    with (home / "served/file").open("wb") as file:
        file.truncate(1 << 30)
    where = f"{CLIENT_ADDRESS} {_PORT}"
    identity = f"{home}/tls.key {home}/tls.crt"
    spawn_quietly(server, f"gtlsserver -q --cc={algorithm} -d {home}/served {where} {identity}")
    wait_for(lambda: server.run(f"ss -Hlu sport {_PORT}"), "gtlsserver")
    windows = "--max-data=16M --max-stream-data-bidi-local=16M"
    fetching = spawn_quietly(
        client, f"gtlsclient -q {windows} --download={home}/fetched {where} https://bench/file"
    )
    time.sleep(duration_s)
    stop_process(fetching)
    return {"goodput_mbps": (home / "fetched/file").stat().st_size * 8e-6 / duration_s}


def voice(sites: Sites, address: str, duration_s: float) -> Figures:
    """Fifty datagrams a second, one way. Delays are those above the least."""
    count, delays_s = round(duration_s / _VOICE_INTERVAL_S), {}
    with (
        sites.hosts["near_host"].socket(kind=socket.SOCK_DGRAM) as sender,
        sites.hosts["far_host"].socket(kind=socket.SOCK_DGRAM) as receiver,
    ):
        receiver.bind(("", _PORT))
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
            sender.sendto(datagram, (address, _PORT))
        listener.join()
    least_s = min(delays_s.values())
    added_ms = [1e3 * (delay_s - least_s) for delay_s in delays_s.values()]
    return {
        "lost_pct": 100 * (1 - len(delays_s) / count),
        "added_p50_ms": statistics.median(added_ms),
        "added_p99_ms": statistics.quantiles(added_ms, n=100, method="inclusive")[-1],
        "added_max_ms": max(added_ms),
    }


def _sent_bytes(host: Namespace, device: str) -> int:
    (link,) = json.loads(host.run(f"ip -json -stats link show {device}"))
    sent, header_bytes = link["stats64"]["tx"], 14 * (link["link_type"] == "ether")
    return int(sent["bytes"] - header_bytes * sent["packets"])


def _cubic_flows(sites: Sites, addresses: list[str], duration_s: float) -> list[float]:
    with Traffic(sites.link, seed=1) as traffic:
        flows = []
        for port, address in enumerate(addresses, _PORT):
            flows.append(traffic.receive(sites.hosts["far_host"], port))
            traffic.upload(Route(sites.hosts["near_host"], address, port, "cubic"))
        time.sleep(duration_s)
        if traffic.problems:
            raise BenchError(f"the transfer failed: {traffic.problems[0]}")
        return [sum(each.total_bytes for each in flow) * 8e-6 / duration_s for flow in flows]
