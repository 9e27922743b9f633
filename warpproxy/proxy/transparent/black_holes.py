"""Gets a gateway's legs past a link that drops large packets and sends no ICMP.

The endpoints may probe for the MTU (RFC 4821), but our legs do so only if this host's sysctl says
it, and there is no socket option. So when a leg's large segment keeps timing out, its header alone
is sent after it. If the peer answers that and still lacks the data, the leg gets a smaller MTU.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from warpproxy.capture.injector import Injector
from warpproxy.capture.marks import Kind, Marks
from warpproxy.capture.packet_log import Logged
from warpproxy.capture.segments import Ends, Segment
from warpproxy.capture.socket_lists import timing_out
from warpproxy.proxy.transparent.legs import Legs

log = logging.getLogger(__name__)

#: Where the kernel's own probing starts, and IPv6's least.
SAFE_MTU_BYTES = {4: 1064, 6: 1280}

_TIMEOUTS = 2
_MOST_WATCHED = 256
_LOG_INTERVAL_S = 60


class BlackHoles:
    def __init__(self, marks: Marks, injectors: Mapping[int, Injector], legs: Legs) -> None:
        self._marks = marks
        self._injectors = injectors
        self._legs = legs
        #: The legs that are timing out, and the segment that each has last resent.
        self._stuck: dict[Ends, Segment | None] = {}
        self._timeouts = 0
        self._quiet_until_s = 0.0

    async def look(self) -> None:
        """Raises OSError if there is no descriptor to spare."""
        timeouts, before = _host_timeouts(), self._timeouts
        self._timeouts = timeouts
        if timeouts == before and not self._stuck:
            return
        found = [
            ends
            for version in self._injectors
            for ends in await asyncio.to_thread(timing_out, version, _TIMEOUTS)
            if ends in self._legs
        ]
        self._stuck = {ends: self._stuck.get(ends) for ends in found[:_MOST_WATCHED]}
        for ends in self._stuck:
            self._injectors[ends.version].note(Kind.NOTE_WATCH, Segment.bare_syn(ends))

    def sent(self, logged: Logged) -> None:
        segment, marks = logged.segment, self._marks
        ends = segment.ends
        if ends in self._stuck and segment.packet_bytes > SAFE_MTU_BYTES[ends.version]:
            self._stuck[ends] = segment
            is_client_leg = logged.mark & marks.mask == marks.of(Kind.CLIENT_LEG)
            kind = Kind.CLIENT_LEG if is_client_leg else Kind.SERVER_LEG
            with contextlib.suppress(OSError):
                self._injectors[ends.version].send_as_leg(
                    segment.keepalive(), kind, logged.mark & ~marks.mask
                )

    def heard(self, answer: Segment) -> None:
        ends = answer.ends.reversed()
        if stuck := self._stuck.get(ends):
            del self._stuck[ends]
            if answer.acknowledged == stuck.sequence:
                self._lower_mtu(stuck)

    def _lower_mtu(self, stuck: Segment) -> None:
        mtu_bytes = SAFE_MTU_BYTES[stuck.ends.version]
        with contextlib.suppress(OSError):
            self._injectors[stuck.ends.version].lower_path_mtu(stuck, mtu_bytes)
        if time.monotonic() >= self._quiet_until_s:
            self._quiet_until_s = time.monotonic() + _LOG_INTERVAL_S
            log.warning(
                "the path to %s drops large packets without ICMP, so they are cut to %d bytes: "
                "correct the MTU, or clamp the MSS",
                stuck.ends.destination_address[0],
                mtu_bytes,
            )


def _host_timeouts() -> int:
    with open("/proc/thread-self/net/netstat") as counters:
        names, values = counters.readline().split(), counters.readline().split()
    return int(values[names.index("TCPTimeouts")])
