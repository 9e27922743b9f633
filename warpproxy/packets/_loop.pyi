from warpproxy.packets._kernel import KernelOutput
from warpproxy.packets._stage import Stage

MAX_STAGES: int

class Loop:
    def __init__(self, output: KernelOutput, stages: dict[int, Stage], stop_event: int) -> None: ...
    @property
    def heartbeat_ns(self) -> int: ...
    def run(self) -> None: ...
