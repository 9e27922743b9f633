"""kcptun as a contender: a tunnel over UDP with forward error correction, at both ends."""

import math
import subprocess

from warpbench.linkspec import LinkSpec
from warpbench.scenario import Scenario
from warpbench.testbed import SERVER_ADDRESS, SITE_ADDRESS, Testbed

_PORT = 4000
_SPARE_MTU_BYTES = 100  # its example has 1400 on a link of 1500
_BUFFER_BYTES = 16 << 20
_LEAST_WINDOW_PACKETS = 32
# Its manual's quick start, but in the default mode: fast3 resends so much that less arrives.
_FLAGS = f"--mode fast --nocomp --quiet --sockbuf {_BUFFER_BYTES} --smuxbuf {_BUFFER_BYTES}"
_WINDOW_GAIN = 1.5  # raised step by step, as the manual says, until more only adds drops


def carries(scenario: Scenario) -> bool:
    """A tunnel leads to one port."""
    alone = scenario.flow_count == 1 and not scenario.light_peers
    return (
        alone
        and scenario.topology == "site"
        and not scenario.download
        and scenario.workload in ("bulk", "transfers")
    )


def window_packets(link: LinkSpec, mtu_bytes: int) -> int:
    """It has no congestion control. Its manual says that a window carries wnd * mtu / rtt."""
    rtt_ms = max(link.rtt_ms, link.later_rtt_ms) + 2 * link.jitter_ms
    packets = link.rate_mbps * 125 * rtt_ms / mtu_bytes
    return max(math.ceil(_WINDOW_GAIN * packets), _LEAST_WINDOW_PACKETS)


def start(testbed: Testbed, scenario: Scenario, port: int) -> None:
    """The site then forwards `port` to the server's. Both processes end with the testbed."""
    mtu_bytes = min(scenario.mtu, 1500) - _SPARE_MTU_BYTES
    window = window_packets(scenario.link, mtu_bytes)
    flags = f"{_FLAGS} --mtu {mtu_bytes} --sndwnd {window} --rcvwnd {window}"
    ends = (
        (testbed.server, f"kcptun-server -l :{_PORT} -t {SERVER_ADDRESS}:{port}", _PORT),
        (testbed.site, f"kcptun-client -l {SITE_ADDRESS}:{port} -r {SERVER_ADDRESS}:{_PORT}", port),
    )
    for host, command, listens_on in ends:
        host.spawn(f"{command} {flags}", stderr=subprocess.DEVNULL)
        host.wait_for_listener(listens_on, command)
