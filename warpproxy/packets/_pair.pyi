from collections.abc import Sequence
from enum import IntEnum
from typing import Self, final

from warpproxy.packets._stage import Output, Stage
from warpproxy.packets.greeting import SessionKeys
from warpproxy.packets.site import IpAddress, IpNetwork

class Inlet(IntEnum):
    CHANNEL = 4
    OUTBOUND = 5
    INBOUND = 6
    ELSEWHERE = 7

@final
class Pair(Stage):
    def __new__(
        cls,
        output: Output,
        sodium: tuple[int, ...],
        door: int,
        max_hold_ms: float,
        max_repair_ms: float,
    ) -> Self: ...
    def open_session(
        self,
        keys: SessionKeys,
        socket: int,
        address: IpAddress,
        port: int,
        own_address: IpAddress | None,
    ) -> bool: ...
    def end_session(self, session_id: int) -> None: ...
    def set_site(self, text: bytes) -> None: ...
    def set_networks(self, session_id: int, networks: Sequence[IpNetwork]) -> None: ...
    def take_letters(self) -> list[tuple[bytes, IpAddress, int, IpAddress]]: ...
    def foreign_sources(self) -> set[tuple[IpAddress, bool]]: ...
    def sessions(
        self, now_ns: int
    ) -> list[tuple[int, IpAddress, bool, bool, bool, bool, int, int, bytes, dict[str, int]]]: ...
    def totals(self) -> dict[str, int]: ...
