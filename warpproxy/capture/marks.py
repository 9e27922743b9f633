"""The packet marks by which the rules know the proxy's own packets.

    0111 0111 01ss ssss  .... .... .kkk kkkk      s: the process's slot    k: the kind

That is the default layout. `capture.mark_mask` moves the three fields to other bits. The rest
belong to other software: no rule tests them, and a flow's sockets carry those of its SYN.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from warpproxy.config.capture import DEFAULT_MARK_MASK

SLOTS = 64
#: Kinds with this bit are routed to this host, whatever their destination.
LOCAL_BIT = 0x40
_KIND_BITS = 7
#: The prefix is as much of the start of this as there is room for.
_PATTERN = 0x7740_0000


class Kind(IntEnum):
    """What a marked packet is."""

    #: Sent by a socket that dials the server, in the client's name.
    SERVER_LEG = 0x01
    #: Sent by a socket that stands in for the server, toward the client.
    CLIENT_LEG = 0x02
    #: Sent by a socket that dials a --forward target.
    FORWARD_LEG = 0x03
    #: A held SYN on its way to the server after all. RELEASING turns into this, which makes the
    #: kernel route it, and apply IPsec policy, by its own header and not by the raw socket's.
    RELEASED = 0x04
    #: Sent to the other gateway of a pair.
    PAIR_FRAME = 0x30
    #: A segment of ours, wrapped in GTP-U.
    WRAPPED = 0x31

    #: Arriving at a gateway for one of our sockets, though addressed elsewhere.
    DIVERTED = LOCAL_BIT
    #: Sent by a sidecar's application to one of our sockets, though addressed elsewhere.
    LOOPED = LOCAL_BIT | 0x01
    #: A held SYN, sent to our listener. The client is on another host, or on this one.
    ADMITTED_REMOTE = LOCAL_BIT | 0x02
    ADMITTED_LOCAL = LOCAL_BIT | 0x03
    #: An application's SYN in a sidecar, between the choice to hold it and the holding.
    TO_HOLD = LOCAL_BIT | 0x04
    RELEASING = LOCAL_BIT | 0x05
    #: A SYN whose only work is to end a socket's TIME_WAIT.
    EVICTING = LOCAL_BIT | 0x06
    #: A SERVER_LEG while it calls connect(). No socket option asks for ECN, but our route does.
    ASKING_ECN = LOCAL_BIT | 0x07

    #: Notes: packets that only update a set, and are then dropped. That takes microseconds, where
    #: a transaction would make every other reader of the ruleset start again.
    NOTE_ALIVE = LOCAL_BIT | 0x10
    NOTE_OPEN = LOCAL_BIT | 0x11
    NOTE_SETTLED = LOCAL_BIT | 0x12
    NOTE_AVOID_PORT = LOCAL_BIT | 0x13
    NOTE_AVOID_CLIENT = LOCAL_BIT | 0x14
    NOTE_AVOID_HOST = LOCAL_BIT | 0x15
    NOTE_AVOID_SOURCE = LOCAL_BIT | 0x16
    NOTE_INHERITED = LOCAL_BIT | 0x17
    NOTE_WATCH = LOCAL_BIT | 0x18
    #: For the packet path's own table.
    NOTE_PACKET_LEASE = LOCAL_BIT | 0x30


@dataclass(frozen=True)
class Marks:
    """One process's marks, and the nftables expressions that test and set them."""

    slot: int
    mask: int = DEFAULT_MARK_MASK

    @cached_property
    def _fields(self) -> tuple[list[int], list[int], list[int]]:
        """The bits of the kind, the slot and the prefix, the lowest first."""
        bits = [1 << place for place in range(32) if self.mask >> place & 1]
        slot_end = _KIND_BITS + min(max((len(bits) - _KIND_BITS) * 3 // 8, 1), 6)
        return bits[:_KIND_BITS], bits[_KIND_BITS:slot_end], bits[slot_end:]

    @property
    def slots(self) -> int:
        """How many processes the layout can tell apart."""
        return 1 << len(self._fields[1])

    @cached_property
    def prefix(self) -> int:
        """Under `prefix_mask`, what the marks of every slot have in common."""
        bits = self._fields[2]
        return _spread(_PATTERN >> 32 - len(bits), bits)

    @cached_property
    def prefix_mask(self) -> int:
        return sum(self._fields[2])

    @cached_property
    def own(self) -> int:
        """Under `own_mask`, what this slot's marks have in common."""
        return self.prefix | _spread(self.slot, self._fields[1])

    @cached_property
    def own_mask(self) -> int:
        return self.prefix_mask | sum(self._fields[1])

    @property
    def any_slot_mask(self) -> int:
        """A socket that is still closing after a handover has the old process's slot."""
        return self.mask & ~sum(self._fields[1])

    @cached_property
    def local_bit(self) -> int:
        return _spread(LOCAL_BIT, self._fields[0])

    @cached_property
    def _by_kind(self) -> dict[Kind, int]:
        return {kind: self.own | _spread(kind, self._fields[0]) for kind in Kind}

    def of(self, kind: Kind) -> int:
        return self._by_kind[kind]

    def is_kind(self, *kinds: Kind, on: str = "meta", any_slot: bool = False) -> str:
        """`on` is `meta` or `socket`. A socket's mark is safe from other software's rules."""
        mask = self.any_slot_mask if any_slot else self.mask
        values = ", ".join(hex(self.of(kind) & mask) for kind in kinds)
        return f"{on} mark & {mask:#x} == {values if len(kinds) == 1 else f'{{ {values} }}'}"

    def is_own(self, on: str = "meta") -> str:
        return f"{on} mark & {self.own_mask:#x} == {self.own:#x}"

    def is_local(self, on: str = "meta") -> str:
        return f"{on} mark & {self.own_mask | self.local_bit:#x} == {self.own | self.local_bit:#x}"

    def is_any_proxys(self, on: str = "meta") -> str:
        return f"{on} mark & {self.prefix_mask:#x} == {self.prefix:#x}"

    def setting(self, kind: Kind) -> str:
        return f"meta mark set meta mark & {~self.mask & 0xFFFF_FFFF:#x} | {self.of(kind):#x}"


def _spread(value: int, bits: list[int]) -> int:
    return sum(bit for place, bit in enumerate(bits) if value >> place & 1)
