from warpproxy.packets._stage import Output

class Repair:
    def __init__(
        self, output: Output, version: int, max_hold_ms: float, max_repair_ms: float
    ) -> None: ...
