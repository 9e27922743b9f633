"""A gateway that is an IPsec endpoint. It needs a kernel with ESP, so it is run by name:

scripts/guest.sh --virtual-time .venv/bin/pytest tests/guest/check_ipsec.py
"""

import errno

import pytest

from support.capture import CLIENT, SERVER, SITE_WAN, Network, converse, outcomes
from warpbench.topologies.tunnels import TunnelEnd, ipsec

LAN = {4: "10.1.0.0/24", 6: "fd00:1::/64"}
BEHIND = {4: "10.9.0.2", 6: "fd00:9::2"}
IN_THE_CLEAR = """table inet watch { chain c { type filter hook prerouting priority 0;
    iifname %s meta l4proto tcp meta ipsec missing counter; }; }"""


@pytest.mark.timeout(900)
def test_tcp_that_enters_ipsec_at_the_gateway(new_namespace, start_proxy):
    with Network(new_namespace, start_proxy) as network:
        site, server = network.site, network.server
        for version, host in BEHIND.items():
            server.ip(f"address add {host} dev lo")
            site.ip(f"route add {host} via {SERVER[version]}")
            ipsec(
                TunnelEnd(site, SITE_WAN[version], LAN[version]),
                TunnelEnd(server, SERVER[version], host),
            )
        server.run("nft -f -", stdin=IN_THE_CLEAR % "eth0")
        proxy = network.start("gateway")

        for version, host in BEHIND.items():
            client, accepted = network.connect(network.listen(host))
            converse(client, accepted)
            assert accepted.getpeername() == client.getsockname()
            assert network.socket(network.client, host).connect_ex((host, 1)) == errno.ECONNREFUSED

            remote = network.socket(server, host)
            remote.bind((host, 0))
            inside = network.listen(CLIENT[version], namespace=network.client)
            assert network.is_captured(proxy, inside, client=remote)

        assert outcomes(proxy) == {"captured": 4}
        assert "counter packets 0 " in server.run("nft list table inet watch")
