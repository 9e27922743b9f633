from warpbench._queue_log import QueueLog
from warpbench.linkspec import LinkSpec

class Bottleneck:
    def __init__(
        self, spec: LinkSpec, seed: int | str, carries_data: bool, log: QueueLog
    ) -> None: ...
    @property
    def log(self) -> QueueLog: ...
