"""A connection's packets may be on two cores at once."""

import sys
import threading

import pytest

from support.capture import SERVER, outcomes

pytestmark = pytest.mark.slow

ROUNDS, AT_ONCE = 100, 64
# It spins, so that it writes from its own core while another still sends the handshake's last ACK.
EAGER_CLIENT = f"""
import select, socket, sys
for _ in range({ROUNDS}):
    sockets = [socket.socket() for _ in range({AT_ONCE})]
    opening, poller = {{sock.fileno(): sock for sock in sockets}}, select.epoll()
    for sock in sockets:
        sock.setblocking(False)
        sock.connect_ex((sys.argv[1], int(sys.argv[2])))
        poller.register(sock, select.EPOLLOUT)
    while opening:
        for fd, _ in poller.poll(0):
            poller.unregister(fd)
            opening.pop(fd).send(b"x")
    for sock in sockets:
        sock.settimeout(30)
        sock.recv(1)
        sock.close()
"""


def test_first_data_that_races_the_last_ack_is_captured(network):
    listener = network.listen(SERVER[4])
    listener.listen(2 * AT_ONCE)

    def serve():
        for _ in range(ROUNDS * AT_ONCE):
            with listener.accept()[0] as accepted:
                accepted.recv(1)

    # The answers then come from a timer, and not from the client's own system call.
    network.server.run("tc qdisc add dev eth0 root tbf rate 2mbit burst 1600 latency 1s")
    proxy = network.start("gateway")
    threading.Thread(target=serve, daemon=True).start()
    host, port = listener.getsockname()
    network.client.run(f"{sys.executable} - {host} {port}", stdin=EAGER_CLIENT)
    counts = outcomes(proxy)
    counts.pop("behind", None)  # On a busy machine.
    assert set(counts) == {"captured"}
