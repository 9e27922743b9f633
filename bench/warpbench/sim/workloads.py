"""Applications that react to what has arrived. Each is polled as the simulation advances."""

import math
from collections.abc import Callable

from warpbench.sim._tcp import Connection
from warpbench.workloads import plan

POLL_S = 0.005


class Messages:
    """A message, its answer, a pause, and again."""

    def __init__(self, connection: Connection, packets: int, pause_s: float) -> None:
        self._connection, self._packets, self._pause_s = connection, packets, pause_s
        self._asked_s: float | None = None
        self._timings: list[tuple[float, float]] = []

    def poll(self, now_s: float) -> None:
        connection = self._connection
        if connection.acked < connection.offered:
            return
        answered_s = connection.acked_ns / 1e9
        if self._asked_s is not None:
            self._timings.append((self._asked_s, answered_s - self._asked_s))
            self._asked_s = None
        if now_s >= answered_s + self._pause_s:
            self._asked_s = now_s
            connection.offer(self._packets)

    def timings(self) -> list[tuple[float, float]]:
        """Start and duration, which is infinite for a message that still waits."""
        return self._timings + ([] if self._asked_s is None else [(self._asked_s, math.inf)])


class Transfers:
    """One new connection after another."""

    def __init__(self, connect: Callable[[], Connection], from_s: float) -> None:
        self.connections: list[Connection] = []
        self.durations_s: list[float] = []
        self._connect = connect
        self._start_s = from_s + plan.TRANSFER_PAUSE_S

    def poll(self, now_s: float) -> None:
        if len(self.connections) == len(self.durations_s):
            if now_s >= self._start_s:
                self._start_s = now_s
                self.connections.append(self._connect())
        elif (latest := self.connections[-1]).received == latest.offered:
            self.durations_s.append(latest.received_ns / 1e9 - self._start_s)
            self._start_s = now_s + plan.TRANSFER_PAUSE_S


class Bursts:
    """A light flow."""

    def __init__(self, connection: Connection, first_s: float) -> None:
        self._connection, self._next_s = connection, first_s

    def poll(self, now_s: float) -> None:
        if now_s >= self._next_s:
            self._next_s += plan.LIGHT_PERIOD_S
            packets = math.ceil(plan.LIGHT_BURST_BYTES / self._connection.segment_bytes)
            self._connection.offer(packets)
