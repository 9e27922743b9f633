from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address

from warpproxy.packets._stage import Output, Stage

MAX_PEERS: int
MAX_STREAMS: int
MAX_HELD_PACKETS: int
MAX_HELD_BYTES: int

class Protocol(IntEnum):
    TCP = 0
    ESP = 1
    WIREGUARD = 2

class Resequencer(Stage):
    def __init__(self, output: Output, protocol: Protocol, max_hold_ms: float) -> None: ...
    def totals(self) -> dict[str, int]: ...
    def peers(
        self, now_ns: int
    ) -> list[tuple[IPv4Address | IPv6Address, int, int, int, dict[str, int]]]: ...
