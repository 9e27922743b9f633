from collections.abc import Iterable, Sequence

from warpbench.linkspec import LinkSpec, QueueInterval

class QueueLog:
    @property
    def arrived(self) -> int: ...
    @property
    def dropped(self) -> int: ...
    @property
    def marked(self) -> int: ...
    @property
    def drop_pct(self) -> float: ...
    def queue_ms(self, quantile: float) -> float: ...
    def series(self) -> list[QueueInterval]: ...

class Direction:
    def __init__(
        self,
        spec: LinkSpec,
        seed: int | str,
        *,
        carries_data: bool,
        other_lanes: Sequence[LinkSpec] = (),
        warmup_ms: float = 3000,
        interval_ms: float = 100,
    ) -> None: ...
    @property
    def log(self) -> QueueLog: ...
    def transmit(self, packets: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, bool]]: ...
