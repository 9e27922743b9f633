from warpproxy.packets._stage import Output

class KernelOutput(Output):
    def __init__(self, netlink: int, notification: int) -> None: ...
