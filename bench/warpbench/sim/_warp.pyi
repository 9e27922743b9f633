from warpbench.sim._tcp import Algorithm
from warpproxy.congestion.engine import Engine
from warpproxy.congestion.params import Params

BOARD_BYTES: int
CLOCK_START_US: int

class Proxy:
    frozen: bool
    def __init__(self, forced_verdict: str | None = None, params: Params | None = None) -> None: ...
    @property
    def engine(self) -> Engine: ...

class Warp(Algorithm):
    def __init__(self, proxy: Proxy, peer: int, host: int = 0) -> None: ...
