"""Taps a path's reports, and plays them back through the classifier."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from warpproxy.congestion.engine import Engine
from warpproxy.congestion.report import Report
from warpproxy.congestion.status import PathStatus

MOST_WAITING_REPORTS = 50_000


class Recorder:
    """Collects one path's reports until it is closed. `lost` counts those that found it full."""

    def __init__(self, taps: list[Callable[[Report], None]]) -> None:
        self.lost = 0
        self._waiting: deque[Report] = deque()
        self._taps = taps
        taps.append(self._add)

    def _add(self, report: Report) -> None:
        if len(self._waiting) < MOST_WAITING_REPORTS:
            self._waiting.append(report)
        else:
            self.lost += 1

    def drain(self) -> list[Report]:
        """The reports since the last call, oldest first."""
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def close(self) -> None:
        if self._add in self._taps:
            self._taps.remove(self._add)


def replay(reports: Iterable[Report], *, steered: bool = False) -> Iterator[tuple[int, PathStatus]]:
    """The path's status after each report, with the report's time in microseconds.

    The recorded sender does not obey this replay's controller, so by default the path is only
    observed. With `steered`, a recording that begins with the path gives the very same decisions.
    """
    engine = Engine(steers=steered)
    for report in reports:
        engine.wall_offset_us = report.wall_offset_us
        engine.take(report)
        for path_id in engine.path_ids()[-1:]:
            if status := engine.status(path_id, report.time_us):
                yield report.time_us, status
