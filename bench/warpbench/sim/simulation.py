"""Links, proxies and flows, in simulated time."""

from collections.abc import Sequence
from typing import Literal

from warpbench._link import Direction
from warpbench._queue_log import QueueLog
from warpbench.linkspec import LinkSpec
from warpbench.sim._network import run
from warpbench.sim._rivals import Bbr, Cubic
from warpbench.sim._tcp import Connection
from warpbench.sim._warp import CLOCK_START_US, Proxy, Warp
from warpproxy.congestion import PathStatus

SEGMENT_BYTES = 1460
ENDLESS = 1 << 40
Stock = Literal["cubic", "bbr"]


class Simulation:
    """The same calls with the same seed give the same result, to the packet."""

    def __init__(
        self,
        *links: LinkSpec,
        seed: int = 1,
        other_lanes: Sequence[LinkSpec] = (),
        interval_ms: float = 100,
        loses_both_ways: bool = False,
    ) -> None:
        """`other_lanes` are further delay lines behind the first link's bottleneck."""
        self._links = links
        self._lanes = [links[0], *other_lanes]
        self._forward, self._back = (
            [
                Direction(
                    link,
                    f"{seed}/{index}" + ("/back" if loses_both_ways and not is_forward else ""),
                    carries_data=is_forward or loses_both_ways,
                    other_lanes=() if index else other_lanes,
                    interval_ms=interval_ms,
                )
                for index, link in enumerate(links)
            ]
            for is_forward in (True, False)
        )
        self._connections: list[Connection] = []
        self._proxies: list[Proxy] = []
        self._now_ns = 0

    @property
    def now_s(self) -> float:
        return self._now_ns / 1e9

    def queue_log(self, link: int = 0) -> QueueLog:
        return self._forward[link].log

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
        peer: int = 2,
        after_s: float = 0,
        backwards: bool = False,
    ) -> Connection:
        """A flow to 10.0.0.`peer`, which sends its first packet a handshake from now."""
        if isinstance(sender, Proxy):
            algorithm: Warp | Cubic | Bbr = Warp(sender, peer)
        else:
            algorithm = Cubic() if sender == "cubic" else Bbr()
        spec = self._lanes[lane] if lane else self._links[link]
        there, back = self._forward[link], self._back[link]
        if backwards:
            there, back = back, there
        connection = Connection(
            algorithm,
            there,
            back,
            len(self._connections),
            lane=lane,
            ecn=spec.ecn_ms > 0,
            open_ns=self._now_ns + round(after_s * 1e9),
            handshake_ns=round(spec.base_rtt_ms(self.now_s) * 1e6),
        )
        connection.offer(packets)
        self._connections.append(connection)
        return connection

    def advance(self, duration_s: float) -> None:
        until_ns = self._now_ns + round(duration_s * 1e9)
        run(self._forward + self._back, self._connections, self._proxies, self._now_ns, until_ns)
        self._now_ns = until_ns

    def goodputs_mbps(self, connections: Sequence[Connection], duration_s: float) -> list[float]:
        """Advance, and give what each connection's receiver got meanwhile."""
        before = [connection.received for connection in connections]
        self.advance(duration_s)
        return [
            (connection.received - packets) * SEGMENT_BYTES * 8 / duration_s / 1e6
            for connection, packets in zip(connections, before, strict=True)
        ]

    @property
    def clock_us(self) -> int:
        """What the proxies' clock reads."""
        return CLOCK_START_US + self._now_ns // 1000

    def paths(self, proxy: Proxy) -> list[PathStatus]:
        engine = proxy.engine
        statuses = (engine.status(path_id, self.clock_us) for path_id in engine.path_ids())
        return [status for status in statuses if status]
