import mmap

from warpproxy.congestion._engine import Engine

class RingReader:
    def __init__(
        self, consumer_page: mmap.mmap, producer_pages: mmap.mmap, engine: Engine
    ) -> None: ...
    def drain(self) -> int: ...
    def ask_for_wakeups(self, wanted: bool) -> None: ...
