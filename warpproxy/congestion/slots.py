"""Ids for paths and bottlenecks. The low bits of an id are its slot on the kernel's board."""

from typing import TypeVar

SLOTS = 16384
_LARGEST_ID = 2**32 - 1

Item = TypeVar("Item")


class Slots(dict[int, Item]):
    """A dict by id, in which no two ids share a slot."""

    def __init__(self) -> None:
        super().__init__()
        self._last_id = 0
        self._id_in_slot: dict[int, int] = {}

    def free_id(self) -> int:
        """Never 0, which means none. There must be a free slot."""
        while True:
            self._last_id = self._last_id % _LARGEST_ID + 1
            if self._id_in_slot.get(self._last_id % SLOTS) not in self:
                self._id_in_slot[self._last_id % SLOTS] = self._last_id
                return self._last_id
