"""Small calls through a gateway: how soon a lost one is repaired, and how seldom one is resent."""

import socket
import time
from contextlib import ExitStack

import pytest

from support import require_root
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import SERVER_ADDRESS, Testbed

pytestmark = pytest.mark.slow

RTT_S = 0.04
CALL_BYTES = 100
# With these, the answer carries the ACK, as late as we like. A duplicate is still answered at once.
DELAYED_ACKS = """table inet peer {
    chain out {
        type filter hook output priority 0
        tcp flags == ack meta length 52 drop
    }
    chain in { type filter hook input priority 0; }
}"""


class Caller:
    def __init__(self, stack, link):
        self.testbed = testbed = stack.enter_context(Testbed(LinkSpec.parse(link)))
        proxy = stack.enter_context(
            ProxyProcess(testbed.site, ["--gateway=lan0", "--drain-timeout=0"])
        )
        proxy.wait_ready(30)
        testbed.link.start()
        testbed.server.run("nft -f -", stdin=DELAYED_ACKS)
        listener = stack.enter_context(testbed.server.socket())
        listener.bind((SERVER_ADDRESS, 80))
        listener.listen()
        self._client = stack.enter_context(testbed.client.socket())
        self._client.settimeout(10)
        self._client.connect((SERVER_ADDRESS, 80))
        self._server = stack.enter_context(listener.accept()[0])

    def call(self, ack_delay_s=0.0):
        """Gives the time that it took."""
        began_s = time.monotonic()
        self._client.sendall(bytes(CALL_BYTES))
        self._server.recv(CALL_BYTES, socket.MSG_WAITALL)
        time.sleep(ack_delay_s)
        self._server.sendall(b"!")
        assert self._client.recv(1) == b"!"
        return time.monotonic() - began_s

    def resent(self):
        return self.testbed.site.counters()["TcpRetransSegs"]


@pytest.fixture
def caller():
    require_root()
    with ExitStack() as stack:
        yield lambda **link: Caller(stack, {"rtt": RTT_S * 1000, **link})


def test_once_a_path_has_lost_a_call_the_next_do_not_wait_for_the_stock_timeout(caller):
    calls, lengths_s = caller(), []
    for _ in range(4):
        for _ in range(25):
            calls.call()
        # The quota is spent on the first packet.
        calls.testbed.server.run(
            f"nft add rule inet peer in meta length {52 + CALL_BYTES} quota until 200 bytes drop"
        )
        lengths_s.append(calls.call())
    assert 1.9 * RTT_S < min(lengths_s) < RTT_S + 0.2 < lengths_s[0]


@pytest.mark.parametrize("delay_s", [0.04, 0.2])
def test_a_peer_that_delays_some_acks_gets_no_needless_resends(caller, delay_s):
    calls = caller(jitter=1)
    for number in range(70):
        calls.call(delay_s * (number > 25 and number % 3 == 0))
    assert calls.resent() <= 1
