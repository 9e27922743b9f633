from collections.abc import Mapping, Sequence
from typing import Self, final

from warpbench._link import Direction

@final
class Emulator:
    delivered: int
    delivered_late: int
    failed: int
    total_late_ns: int
    max_late_ns: int
    def __new__(
        cls,
        descriptors: Sequence[int],
        bottlenecks: Sequence[tuple[Direction, Direction]],
        routes: Mapping[int, tuple[int, int]],
        *,
        header_bytes: int,
        tick_ns: int,
        tolerance_ns: int,
    ) -> Self: ...
    def run(self, epoch_ns: int) -> None: ...
    def stop(self) -> None: ...
