"""The one nftables table of a running proxy."""

import contextlib
import re

from warpproxy.capture.marks import Kind, Marks
from warpproxy.capture.netlink import DUMP, NETLINK_NETFILTER, Netlink, attributes
from warpproxy.capture.nftables import NEEDS_NET_ADMIN, NftablesError, shared_nftables
from warpproxy.config.capture import DEFAULT_MARK_MASK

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

    def __init__(self, mark_mask: int = DEFAULT_MARK_MASK, *, is_visitor: bool = False) -> None:
        """A visitor leaves the low slots, and what a killed proxy has left there, alone."""
        self._is_visitor = is_visitor
        self._mark_mask = mark_mask
        self._marks: Marks | None = None

    @property
    def marks(self) -> Marks:
        """Claims the lowest free slot on first use. Raises NftablesError."""
        if self._marks is None:
            count = Marks(0, self._mark_mask).slots
            first = count // 2 if self._is_visitor else 0
            self._marks = Marks(_claim([*range(first, count), *range(first)]), self._mark_mask)
        return self._marks

    @property
    def slot(self) -> int:
        return self.marks.slot

    @property
    def name(self) -> str:
        return table_name(self.slot)

    def mark(self, kind: Kind) -> int:
        return self.marks.of(kind)

    def define(self, body: str, replacing: tuple[str, ...] = ()) -> None:
        """Add sets, chains and rules at once, in place of the rules in the chains `replacing`."""
        name = self.name
        emptying = "".join(f"flush chain {name} {chain}\n" for chain in replacing)
        shared_nftables().run(f"{emptying}table {name} {{\nflags owner\n{body}\n}}\n")

    def inherit_set(self, name: str) -> bool:
        """Copy the keys that the other tables have in this set. False if none has such a set."""
        is_found = False
        for slot in tables().keys() - {self.slot}:
            with contextlib.suppress(NftablesError):
                keys = (" . ".join(map(_quoted, key)) for key in set_keys(slot, name))
                if elements := ", ".join(keys):
                    shared_nftables().run(f"add element {self.name} {name} {{ {elements} }}")
                is_found = True
        return is_found

    def close(self) -> None:
        if self._marks is not None:
            name, self._marks = self.name, None
            shared_nftables().run(f"delete table {name}")


def _quoted(part: str | int) -> str:
    """For an interface's name, which may be a keyword. Addresses and ports may be quoted too."""
    return f'"{part}"'


def _claim(slots: list[int]) -> int:
    nftables = shared_nftables()
    taken = tables()
    for slot in slots:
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
    raise NftablesError(
        f"{len(slots)} proxies already run here: stop one, or widen capture.mark_mask"
    )
