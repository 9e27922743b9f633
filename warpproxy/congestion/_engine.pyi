import mmap
from collections.abc import Callable, Sequence

from warpproxy.congestion.report import Report
from warpproxy.congestion.status import PathLimit, PathSample, PathStatus

BOARD_BYTES: int
MOST_PATHS: int
MOST_PATHS_PER_PEER: int
PATH_LIFETIME_S: int
FLOW_LIFETIME_S: int
FORCED_VERDICTS: tuple[str | None, ...]

class Engine:
    wall_clock_offset_s: float
    def __init__(
        self,
        board: mmap.mmap | bytearray | None = None,
        *,
        steers: bool = True,
        splits: bool = True,
        forced_verdict: str | None = None,
    ) -> None: ...
    def take(self, report: Report) -> None: ...
    def set_limits(self, limits: Sequence[PathLimit]) -> None: ...
    def expire(self, now_us: int) -> None: ...
    def path_ids(self) -> list[int]: ...
    def status(self, path_id: int, now_us: int) -> PathStatus | None: ...
    def history(self, path_id: int, now_us: int, span_s: float = 60) -> list[PathSample]: ...
    def recorders(self, path_id: int) -> list[Callable[[Report], None]]: ...
