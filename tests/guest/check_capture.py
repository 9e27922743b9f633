"""The parts of capture that lean hardest on the kernel, on the oldest one that is supported."""

import socket

import pytest

from support import wait_until
from support.capture import (
    CLIENT,
    SERVER,
    Network,
    chain,
    clock_is_coarse,
    converse,
    outcomes,
    sacks_lose_timestamps,
)
from warpproxy.capture import features
from warpproxy.capture.inspector import Inspector
from warpproxy.capture.segments import Ends


def test_the_kernel_has_every_feature_and_shows_a_sockets_options():
    assert features.missing() == []
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 3000)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 7)
        sock.bind(("127.0.0.1", 4000))
        sock.connect(listener.getsockname())
        options = Inspector().options(Ends.between(sock.getsockname(), sock.getpeername()))
    assert options == (3000, False, 7, 0, 0, True)


@pytest.mark.parametrize("place", ["gateway", "outbound"])
def test_flows_are_captured_and_outlive_conntrack(new_namespace, start_proxy, place):
    with Network(new_namespace, start_proxy) as network:
        host, proxy = network.host_of(place), network.start(place)
        assert proxy.get_json("/api/v1/status")["algorithm"] == "warp"
        pairs = [network.connect(network.listen(address)) for address in SERVER.values()]
        wait_until(lambda: outcomes(proxy) == {"captured": 2})
        assert sacks_lose_timestamps(host, pairs[0][0], network.server, pairs[0][1])
        assert clock_is_coarse(pairs[0][0], network.server, pairs[0][1])

        unknown = "iif != lo meta l4proto tcp ct state != established drop"
        chain(host, "input", unknown)
        host.run("conntrack -F")
        for pair in pairs:
            converse(*pair)
        chain(host, "input", f"iif lo ip saddr {{ {CLIENT[4]}, {SERVER[4]} }} drop", priority=1)
        converse(*network.connect(network.listen()))
        assert outcomes(proxy) == {"captured": 2, "firewalled": 1}
