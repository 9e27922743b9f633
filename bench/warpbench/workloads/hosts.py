"""The workload `hosts`: two LAN hosts upload, each to a port and up to four peers of its own."""

import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from warpbench.namespaces import Namespace
from warpbench.testbed import CLIENT_ADDRESS, peer_address
from warpbench.topologies.sites import TwoSites
from warpbench.workloads import _load
from warpbench.workloads.load import Figures, abort

_WARM_UP_S = 3
_HOSTS = CLIENT_ADDRESS, "10.200.0.3"
_PORTS = 8000, 8001
_PEERS_EACH = 4


def play(network: TwoSites) -> Figures:
    scenario = network.scenario
    network.client.ip(f"address add {_HOSTS[1]}/24 dev eth0")
    network.start()
    hosts = [_connect(network, host, count) for host, count in enumerate(scenario.host_flows)]
    from_ns = time.monotonic_ns() + _WARM_UP_S * 10**9
    until_ns = from_ns + round(scenario.duration_s * 1e9)
    with ThreadPoolExecutor(2 * len(hosts)) as pool:
        sending = [
            pool.submit(_send, senders, offered_mbps, until_ns)
            for (senders, _), offered_mbps in zip(hosts, (scenario.host_offered, 0), strict=True)
        ]
        reading = [pool.submit(_read, receivers, from_ns, until_ns) for _, receivers in hosts]
        received_bytes = [each.result() for each in reading]
        for each in sending:
            each.result()
    network.check_carried(sum(received_bytes))
    first, second = (count * 8 / scenario.duration_s / 1e6 for count in received_bytes)
    figures = {"first_mbps": first, "second_mbps": second, "goodput_mbps": first + second}
    return figures | ({"first_of_second": first / second} if second else {})


def _connect(
    network: TwoSites, host: int, count: int
) -> tuple[list[socket.socket], list[socket.socket]]:
    def opened(namespace: Namespace, address: str, port: int) -> socket.socket:
        sock = namespace.socket()
        network.resources.callback(abort, sock)
        sock.settimeout(10)
        sock.bind((address, port))
        return sock

    listener = opened(network.server, "", _PORTS[host])
    listener.listen()
    senders, receivers = [], []
    for flow in range(count):
        senders.append(opened(network.client, _HOSTS[host], 0))
        senders[-1].connect((peer_address(256 * (host + 1) + flow % _PEERS_EACH), _PORTS[host]))
        receivers.append(listener.accept()[0])
        network.resources.callback(abort, receivers[-1])
    return senders, receivers


def _descriptors(socks: Sequence[socket.socket]) -> list[int]:
    for sock in socks:
        sock.setblocking(False)
    return [sock.fileno() for sock in socks]


def _send(socks: Sequence[socket.socket], offered_mbps: float, until_ns: int) -> None:
    if not offered_mbps:
        _load.stream(_descriptors(socks), True, until_ns)
        return
    step_ns = 20_000_000
    for due_ns in range(time.monotonic_ns(), until_ns, step_ns):
        time.sleep(max(due_ns - time.monotonic_ns(), 0) / 1e9)
        socks[0].sendall(bytes(round(offered_mbps * step_ns / 8000)))


def _read(socks: Sequence[socket.socket], from_ns: int, until_ns: int) -> int:
    _load.stream(_descriptors(socks), False, from_ns)
    return _load.stream(_descriptors(socks), False, until_ns)
