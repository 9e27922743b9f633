from warpproxy.packets._session import Session
from warpproxy.packets._stage import Output, Stage

class Pair(Stage):
    def __init__(
        self,
        output: Output,
        session: Session,
        version: int,
        socket: int,
        port: int,
        max_hold_ms: float,
        max_repair_ms: float,
    ) -> None: ...
    def turn_on(self, partner: bytes, site: bytes) -> None: ...
    def turn_off(self) -> None: ...
    def totals(self) -> dict[str, int]: ...
    def state(self, now_ns: int) -> tuple[bool, bool, bool, bool, int, int, bytes]: ...
