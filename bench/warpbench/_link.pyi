from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from warpbench._queue_log import QueueLog
from warpbench.linkspec import LinkSpec

class Direction:
    def __new__(
        cls,
        spec: LinkSpec,
        seed: int | str,
        *,
        carries_data: bool,
        other_lanes: Sequence[LinkSpec] = (),
        far_links: Mapping[int, LinkSpec] | None = None,
        warmup_ms: float = 3000,
        interval_ms: float = 100,
    ) -> Self: ...
    @property
    def log(self) -> QueueLog: ...
    @property
    def far_logs(self) -> list[QueueLog]: ...
    def transmit(self, packets: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, bool]]: ...
