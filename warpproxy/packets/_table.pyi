from typing import Self, final

@final
class Table:
    def __new__(cls, capacity: int, entry_bytes: int) -> Self: ...
