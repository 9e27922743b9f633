"""sgsnemu on the client and osmo-ggsn on the server, with the gateway between them."""

import errno
import signal
import time

import pytest

from support import require_programs, wait_until
from support.capture import CLIENT, SERVER, captured, converse
from warpbench.packets import tunnels
from warpbench.packets.sites import events

NO_FORWARDING = """table inet strict { chain c { type filter hook forward priority 0;
    iifname "warpgtp*" drop; }; }"""


def test_tcp_inside_osmocoms_tunnel(network, tmp_path):
    require_programs("osmo-ggsn", "sgsnemu")
    proxy = network.start("gateway", "--transit", "gtp")
    tunnels.gtp(tunnels.Ends(network.client, CLIENT[4], network.server, SERVER[4], tmp_path))
    listener = network.listen(tunnels.FAR_INNER)

    client, server = network.connect(listener)
    converse(client, server)
    assert (server.getpeername(), captured(proxy)) == (client.getsockname(), 1)
    assert events(proxy, "gtp")["wrapped"] > 20
    assert [row["kind"] for row in proxy.get_json("/api/v1/packets")["reports"]][-1] == "gtp"
    closed_port = network.socket(network.client, CLIENT[4]).connect_ex((tunnels.FAR_INNER, 1))
    assert closed_port == errno.ECONNREFUSED
    inside = network.listen(client.getsockname()[0], namespace=network.client)
    assert network.is_captured(proxy, inside, namespace=network.server)

    proxy.process.send_signal(signal.SIGSTOP)
    time.sleep(1.3)
    converse(*network.connect(listener))
    proxy.process.send_signal(signal.SIGCONT)
    converse(client, server)

    network.site.run("nft -f -", stdin=NO_FORWARDING)
    assert not network.is_captured(proxy, listener)
    wait_until(lambda: "let the firewall forward" in proxy.log)

    proxy.stop()
    for end in (client, server):
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    converse(*network.connect(listener))
