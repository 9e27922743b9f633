from warpbench.sim._tcp import Algorithm
from warpproxy.congestion._engine import Engine

CLOCK_START_US: int

class Proxy:
    frozen: bool
    def __init__(self, forced_verdict: str | None = None) -> None: ...
    @property
    def engine(self) -> Engine: ...

class Warp(Algorithm):
    def __init__(self, proxy: Proxy, peer: int) -> None: ...
