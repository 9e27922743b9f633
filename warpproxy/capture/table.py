"""The one nftables table of a running proxy."""

import re

from warpproxy.capture import marks
from warpproxy.capture.nftables import NftablesError, shared_nftables


def table_name(slot: int) -> str:
    return f"inet warpproxy_{slot}"


def taken_slots() -> set[int]:
    """The slots whose tables exist in this network namespace."""
    names = (table["name"] for table in shared_nftables().query("list tables inet", "table"))
    matches = (re.fullmatch(r"warpproxy_(0|[1-9][0-9]?)", name) for name in names)
    return {int(match[1]) for match in matches if match}


class OwnedTable:
    """A table that no other process can change, and that the kernel removes when this one dies.

    Its name holds a slot number, which also sets the process's marks, routes and log group apart
    from those of other proxies in the namespace.
    """

    def __init__(self) -> None:
        self._slot: int | None = None

    @property
    def slot(self) -> int:
        """Claims the lowest free slot on first use. Raises NftablesError."""
        if self._slot is None:
            self._slot = _claim()
        return self._slot

    @property
    def name(self) -> str:
        return table_name(self.slot)

    def mark(self, kind: marks.Kind) -> int:
        return marks.mark(self.slot, kind)

    def define(self, body: str, replacing: tuple[str, ...] = ()) -> None:
        """Add sets, chains and rules at once, in place of the rules in the chains `replacing`."""
        name = self.name
        emptying = "".join(f"flush chain {name} {chain}\n" for chain in replacing)
        shared_nftables().run(f"{emptying}table {name} {{\nflags owner\n{body}\n}}\n")

    def add_elements(self, set_name: str, elements: list[str]) -> None:
        shared_nftables().run(f"add element {self.name} {set_name} {{ {', '.join(elements)} }}")

    def close(self) -> None:
        if self._slot is not None:
            name, self._slot = self.name, None
            shared_nftables().run(f"delete table {name}")


def _claim() -> int:
    taken = taken_slots()
    for slot in range(marks.SLOTS):
        if slot in taken:
            continue
        try:
            shared_nftables().run(f"create table {table_name(slot)} {{ flags owner; }}")
        except NftablesError:
            taken = taken_slots()
            if slot not in taken:
                raise
        else:
            return slot
    raise NftablesError(f"{marks.SLOTS} proxies already run in this network namespace: stop one")
