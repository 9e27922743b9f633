"""The packet marks by which the rules know the proxy's own packets.

    0111 0111 01ss ssss  0000 0000 0kkk kkkk      s: the process's slot    k: the kind

The bits that kube-proxy, Cilium, Tailscale and the AWS CNI test are left clear or unmatched.
"""

from enum import IntEnum

SLOTS = 64
PREFIX = 0x7740_0000
PREFIX_MASK = 0xFFC0_0000
#: Everything but the slot. Flows outlive their process in a handover, and keep its marks.
ANY_SLOT_MASK = 0xFFC0_FFFF
#: Kinds with this bit are routed to this host, whatever their destination.
LOCAL_BIT = 0x40
_SLOT_SHIFT = 16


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

    #: Notes: packets that only update a set, and are then dropped. That takes microseconds, where
    #: a transaction would make every other reader of the ruleset start again.
    NOTE_ALIVE = LOCAL_BIT | 0x10
    NOTE_OPEN = LOCAL_BIT | 0x11
    NOTE_SETTLED = LOCAL_BIT | 0x12
    NOTE_AVOID_PORT = LOCAL_BIT | 0x13
    NOTE_AVOID_CLIENT = LOCAL_BIT | 0x14
    NOTE_AVOID_HOST = LOCAL_BIT | 0x15
    #: For the packet path's own table.
    NOTE_PACKET_LEASE = LOCAL_BIT | 0x30


def mark(slot: int, kind: int) -> int:
    return PREFIX | slot << _SLOT_SHIFT | kind


def slot_of(value: int) -> int | None:
    """None for a mark that is not ours."""
    return (value >> _SLOT_SHIFT) % SLOTS if value & PREFIX_MASK == PREFIX else None
