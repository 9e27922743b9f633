from typing import Self, final

from warpproxy.packets._channel import Channel
from warpproxy.packets._stage import Output

@final
class Repair:
    def __new__(
        cls, output: Output, channel: Channel, max_hold_ms: float, max_repair_ms: float
    ) -> Self: ...
