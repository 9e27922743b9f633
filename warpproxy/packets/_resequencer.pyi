from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address
from typing import Self, final

from warpproxy.packets._stage import Output, Stage

MAX_PEERS: int
MAX_STREAMS: int
MAX_HELD_PACKETS: int
MAX_HELD_BYTES: int
COARSE_BITS: int

class Protocol(IntEnum):
    TCP = 0
    ESP = 1
    WIREGUARD = 2

@final
class Resequencer(Stage):
    def __new__(cls, output: Output, protocol: Protocol, max_hold_ms: float) -> Self: ...
    def totals(self) -> dict[str, int]: ...
    def peers(
        self, now_ns: int
    ) -> list[tuple[IPv4Address | IPv6Address, int, int, int, dict[str, int]]]: ...
