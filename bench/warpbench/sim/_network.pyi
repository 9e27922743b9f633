from typing import Self, final

from warpbench._link import Direction
from warpbench.sim._tcp import Connection
from warpbench.sim._warp import Proxy

@final
class Timers:
    def __new__(cls, count: int) -> Self: ...

def run(
    directions: list[Direction],
    connections: list[Connection],
    proxies: list[Proxy],
    now_ns: int,
    until_ns: int,
) -> None: ...
