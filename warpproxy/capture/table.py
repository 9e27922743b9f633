"""The one nftables table of a running proxy."""

import contextlib
import re

from warpproxy.capture import marks
from warpproxy.capture.netlink import DUMP, NETLINK_NETFILTER, Netlink, attributes
from warpproxy.capture.nftables import NEEDS_NET_ADMIN, NftablesError, shared_nftables

# The library's JSON leaves out a table's flags in some versions, so tables are listed directly.
_GET_TABLE, _INET = 10 << 8 | 1, 1
_NAME, _FLAGS = 1, 2
_OWNER = 0x2


def table_name(slot: int) -> str:
    return f"inet warpproxy_{slot}"


def tables() -> dict[int, bool]:
    """The slots that have a table in this network namespace, and whether a process owns it."""
    with contextlib.closing(Netlink(NETLINK_NETFILTER)) as connection:
        try:
            replies = connection.request(_GET_TABLE, bytes([_INET, 0, 0, 0]), DUMP)
        except PermissionError:
            raise NftablesError(NEEDS_NET_ADMIN) from None
        except OSError as error:
            raise NftablesError(
                f"nftables is out of reach ({error.strerror}): load the module nf_tables"
            ) from None
    found = {}
    for table in (attributes(reply[4:]) for reply in replies):
        if match := re.fullmatch(rb"warpproxy_(0|[1-9][0-9]?)\0", table[_NAME]):
            found[int(match[1])] = bool(int.from_bytes(table[_FLAGS]) & _OWNER)
    return found


def set_keys(slot: int, name: str) -> list[list[str | int]]:
    """The parts of each key in a set whose elements expire. Raises NftablesError."""
    listing = shared_nftables().listing(f"list set {table_name(slot)} {name}")
    keys = (
        each["elem"]["val"] for entry in listing for each in entry.get("set", {}).get("elem", ())
    )
    return [key["concat"] if isinstance(key, dict) else [key] for key in keys]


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
    nftables = shared_nftables()
    taken = tables()
    for slot in range(marks.SLOTS):
        if slot in taken:
            continue
        try:
            nftables.run(f"create table {table_name(slot)} {{ flags owner; }}")
        except NftablesError:
            taken = tables()
            if slot not in taken:
                raise
        else:
            return slot
    raise NftablesError(f"{marks.SLOTS} proxies already run in this network namespace: stop one")
