from warpbench._link import Direction

class Algorithm: ...

class Connection:
    def __init__(
        self,
        algorithm: Algorithm,
        forward: Direction,
        back: Direction,
        index: int,
        *,
        lane: int,
        ecn: bool,
        open_ns: int,
        handshake_ns: int,
    ) -> None: ...
    @property
    def offered(self) -> int: ...
    @property
    def received(self) -> int: ...
    @property
    def sent(self) -> int: ...
    @property
    def retransmitted(self) -> int: ...
    def offer(self, packets: int) -> None: ...
    def stop(self) -> None: ...
