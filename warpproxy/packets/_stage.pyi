from enum import IntEnum
from typing import Self

MAX_COPY_BYTES: int

class Source(IntEnum):
    QUEUE = 0
    SAMPLE = 1

class Output:
    @property
    def events(self) -> list[tuple[object, ...]]: ...

class Stage:
    def __new__(cls, output: Output) -> Self: ...
    @property
    def flushed_packets(self) -> int: ...
    def feed(
        self,
        now_ns: int,
        packet: bytes,
        ticket: int = 0,
        source: Source = ...,
        queue: int = 0,
        interface: int = 0,
    ) -> None: ...
    def advance(self, now_ns: int) -> int: ...
