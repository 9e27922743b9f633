from warpbench.sim._tcp import Algorithm
from warpproxy.congestion.engine import Engine

BOARD_BYTES: int
CLOCK_START_US: int

class Proxy:
    frozen: bool
    def __init__(self, forced_verdict: str | None = None) -> None: ...
    @property
    def engine(self) -> Engine: ...

class Warp(Algorithm):
    def __init__(self, proxy: Proxy, peer: int, host: int = 0) -> None: ...
