import mmap
from typing import final

from warpproxy.congestion.report import Introduction, Report

BOARD_BYTES: int
EXEMPT: int

@final
class Board:
    def __init__(self, memory: mmap.mmap | bytearray) -> None: ...
    def direct(
        self,
        bottleneck_id: int,
        is_local: bool,
        rate: float,
        flow_rate: float,
        flight_s: float,
        hungry_flows: int,
        report_every_s: float,
        least_patience_s: float,
    ) -> None: ...
    def route(
        self,
        path_id: int,
        peer: int,
        bottleneck_id: int,
        flow_cap: float,
        is_limited: bool,
        extra_flight_s: float,
    ) -> None: ...
    def forget(self, path_id: int) -> None: ...
    def bind(self, flow_id: int, path_id: int) -> None: ...
    def set_divided(self, is_divided: bool) -> None: ...
    def apportion(
        self, portion_id: int, bottleneck_id: int, flow_part: float, flow_cap: float
    ) -> None: ...
    def withdraw(self, portion_id: int) -> None: ...
    def assign(self, flow_id: int, portion_id: int) -> None: ...
    def limit_unknown_paths(self, rate: float) -> None: ...
    def mark_read(self) -> None: ...
    def ask_for_wakeups(self, wanted: bool) -> None: ...

@final
class RingReader:
    def __init__(self, consumer_page: mmap.mmap, producer_pages: mmap.mmap) -> None: ...
    def read(self, most: int) -> tuple[list[Introduction], list[Report]]: ...
