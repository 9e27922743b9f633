from typing import Self, final

from warpproxy.packets._kernel import KernelOutput
from warpproxy.packets._stage import Stage

MAX_STAGES: int

@final
class Loop:
    def __new__(cls, output: KernelOutput, stages: dict[int, Stage], stop_event: int) -> Self: ...
    @property
    def heartbeat_ns(self) -> int: ...
    def run(self) -> None: ...
