"""Links, proxies and flows, in simulated time."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

from warpbench._queue_log import QueueLog
from warpbench.links.directions import data_logs, link_pairs
from warpbench.linkspec import MTU_BYTES, LinkSpec
from warpbench.scenario import WARMUP_S, Stock
from warpbench.sim._network import run
from warpbench.sim._rivals import Bbr, Cubic
from warpbench.sim._tcp import Connection
from warpbench.sim._warp import CLOCK_START_US, Proxy, Warp
from warpproxy.congestion import PathStatus

SEGMENT_BYTES = 1448
ENDLESS = 1 << 40
FIRST_PEER = 2
_WINDOW_BYTES = 24 << 20  # of a 32 MB buffer


class Simulation:
    """The same calls with the same seed give the same result, to the packet."""

    def __init__(
        self,
        *links: LinkSpec,
        seed: int = 1,
        other_lanes: Sequence[LinkSpec] = (),
        far_links: Mapping[int, LinkSpec] | None = None,
        interval_ms: float = 100,
        warmup_s: float = WARMUP_S,
        mtu_bytes: int = MTU_BYTES,
        loses_both_ways: bool = False,
    ) -> None:
        """`other_lanes` and `far_links` lie behind the first link's bottleneck."""
        self._links = links
        self._mtu_bytes = mtu_bytes
        self.segment_bytes = mtu_bytes - (MTU_BYTES - SEGMENT_BYTES)
        self._pairs = link_pairs(
            links,
            seed,
            other_lanes=other_lanes,
            far_links=far_links,
            warmup_s=warmup_s,
            interval_s=interval_ms / 1000,
            loses_both_ways=loses_both_ways,
        )
        self._directions = [pair[way] for way in (0, 1) for pair in self._pairs]
        self._connections: list[Connection] = []
        self._proxies: list[Proxy] = []
        self._now_ns = 0

    @property
    def now_s(self) -> float:
        return self._now_ns / 1e9

    def queue_log(self, link: int = 0) -> QueueLog:
        return self._pairs[link][0].log

    def queue_logs(self) -> list[QueueLog]:
        return data_logs(self._pairs)

    def add_proxy(self, forced_verdict: str | None = None) -> Proxy:
        self._proxies.append(Proxy(forced_verdict))
        return self._proxies[-1]

    def connect(
        self,
        sender: Proxy | Stock,
        *,
        packets: int = ENDLESS,
        link: int = 0,
        lane: int = 0,
        peer: int = FIRST_PEER,
        host: int = 0,
        after_s: float = 0,
        until_s: float = math.inf,
        closes_when_done: bool = False,
        payload_bytes: int | None = None,
        window_bytes: int = _WINDOW_BYTES,
        backwards: bool = False,
        is_answered: bool = False,
    ) -> Connection:
        """A flow to the address that is `peer` after 10.0.0.0, from `host` after 192.168.0.0.

        It sends its SYN `after_s` from now, and is cut off `until_s` from now. Where it
        `is_answered`, a reply carries the ACK of the last packet that was offered.
        """
        if isinstance(sender, Proxy):
            algorithm: Warp | Cubic | Bbr = Warp(sender, peer, host)
        else:
            algorithm = Cubic() if sender == "cubic" else Bbr()
        there, back = self._pairs[link]
        if backwards:
            there, back = back, there
        connection = Connection(
            algorithm,
            there,
            back,
            len(self._connections),
            lane=lane,
            ecn=self._links[link].ecn_ms > 0,
            open_ns=self._now_ns + round(after_s * 1e9),
            close_ns=None if until_s == math.inf else self._now_ns + round(until_s * 1e9),
            closes_when_done=closes_when_done,
            mtu_bytes=self._mtu_bytes,
            payload_bytes=payload_bytes,
            window_bytes=window_bytes,
            paws=not isinstance(sender, Proxy),  # the proxy keeps it off reordered segments
            is_answered=is_answered,
        )
        connection.offer(packets)
        self._connections.append(connection)
        return connection

    def advance(self, duration_s: float) -> None:
        until_ns = self._now_ns + round(duration_s * 1e9)
        run(self._directions, self._connections, self._proxies, self._now_ns, until_ns)
        self._now_ns = until_ns

    def goodputs_mbps(self, connections: Sequence[Connection], duration_s: float) -> list[float]:
        """Advance, and give what each connection's receiver got meanwhile."""
        before = [connection.received for connection in connections]
        self.advance(duration_s)
        return [
            (connection.received - packets) * self.segment_bytes * 8 / duration_s / 1e6
            for connection, packets in zip(connections, before, strict=True)
        ]

    def no_progress_s(self, connection: Connection) -> float:
        """The longest so far, for a flow that always has data."""
        return connection.longest_wait_ns(self._now_ns) / 1e9

    @property
    def clock_us(self) -> int:
        """What the proxies' clock reads."""
        return CLOCK_START_US + self._now_ns // 1000

    def paths(self, proxy: Proxy, most: int | None = None) -> list[PathStatus]:
        engine = proxy.engine
        statuses = (engine.status(path_id, self.clock_us) for path_id in engine.path_ids())
        return list(islice(filter(None, statuses), most))
