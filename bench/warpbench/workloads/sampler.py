"""Watches a run from the outside: the sending sockets, and what the proxies say of their paths."""

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from http.client import HTTPException
from statistics import fmean
from typing import Any

from warpbench.closing import Closing
from warpbench.errors import BenchError
from warpbench.links import Link, netlink
from warpbench.links.link import INTERVAL_S
from warpbench.namespaces import Namespace
from warpbench.proxy_process import ProxyProcess
from warpbench.results import PathSample, SenderSample

_LEFT_OUT = {"peer", "diagnosis", "straggler"}


class Sampler(Closing):
    """Samples at the end of each of the link's intervals, on a thread, until it is closed.

    Each proxy comes with the peer whose path is kept. `every_verdict` keeps the others' verdicts.
    """

    def __init__(
        self,
        link: Link,
        sender: Namespace,
        ports: Collection[int],
        proxies: Sequence[tuple[ProxyProcess, str]],
        *,
        at_server: bool = False,
        every_verdict: bool = False,
    ) -> None:
        self.sender: list[SenderSample] = []
        self.paths: list[PathSample] = []
        self.verdicts: list[tuple[float, str, str]] = []
        self._at_server, self._every_verdict = at_server, every_verdict
        self.algorithms: set[str] = set()
        self._link, self._namespace, self._ports, self._proxies = link, sender, ports, proxies
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._closed.wait(INTERVAL_S - self._link.elapsed_s() % INTERVAL_S):
            self._sample_sockets()
            for index, (proxy, peer) in enumerate(self._proxies):
                # A missed sample is a gap in a plot. The trial itself notices a proxy that died.
                with suppress(OSError, HTTPException, BenchError):
                    self._sample_paths(index, proxy, peer)

    def _is_watched(self, sock: netlink.TcpSocket) -> bool:
        return (sock.local_port if self._at_server else sock.peer_port) in self._ports

    def _sample_sockets(self) -> None:
        time_s = round(self._link.elapsed_s(), 3)
        sockets = [s for s in netlink.tcp_sockets(self._namespace) if self._is_watched(s)]
        if not sockets:
            return
        self.algorithms.update(s.algorithm for s in sockets)
        self.sender.append(
            SenderSample(
                time_s=time_s,
                rtt_ms=round(fmean(s.rtt_us for s in sockets) / 1000, 3),
                window_packets=sum(s.window_packets for s in sockets),
                pacing_mbps=round(sum(s.pacing_bytes_per_s for s in sockets) / 125_000, 3),
                acked_bytes=sum(s.acked_bytes for s in sockets),
                retransmitted_packets=sum(s.retransmitted_packets for s in sockets),
            )
        )

    def _sample_paths(self, index: int, proxy: ProxyProcess, peer: str) -> None:
        query = "" if self._every_verdict else f"?peer={peer}"
        paths = proxy.get_json(f"/api/v1/paths{query}", timeout_s=1)["paths"]
        time_s = round(self._link.elapsed_s(), 3)
        self.verdicts += [(time_s, path["peer"], path["verdict"]) for path in paths]
        for path in (path for path in paths if path["peer"] == peer):
            fields: dict[str, Any] = {
                key: round(value, 4) if isinstance(value, float) else value
                for key, value in path.items()
                if key not in _LEFT_OUT
            }
            self.paths.append(PathSample(time_s=time_s, proxy=index, **fields))

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
