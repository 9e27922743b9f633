"""How a held SYN can end."""

from enum import StrEnum


class Outcome(StrEnum):
    """All but the first and the last went direct. _machine.pxd has them in the same order."""

    CAPTURED = "captured"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"
    NO_ANSWER = "no_answer"
    ASYMMETRIC = "asymmetric"
    OTHER_ROUTE = "other_route"
    FIREWALLED = "firewalled"
    UNHEARD = "unheard"
    BOUND_PORT = "bound_port"
    NO_ROOM = "no_room"
    NOT_CAPTURING = "not_capturing"
    ABANDONED = "abandoned"
