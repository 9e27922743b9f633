from typing import Self, final

from warpbench._queue_log import QueueLog
from warpbench.linkspec import LinkSpec

@final
class Bottleneck:
    def __new__(
        cls, spec: LinkSpec, seed: int | str, carries_data: bool, log: QueueLog
    ) -> Self: ...
    @property
    def log(self) -> QueueLog: ...
