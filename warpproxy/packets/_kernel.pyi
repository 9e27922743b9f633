from typing import final

from warpproxy.packets._stage import Output

@final
class KernelOutput(Output):
    def __init__(self, netlink: int, notification: int) -> None: ...
