"""How a held SYN can end."""

import errno
from enum import StrEnum


class Outcome(StrEnum):
    """All but the first and the last went direct."""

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

    @classmethod
    def of_error(cls, code: int | None) -> "Outcome":
        """Of a dial."""
        if code in (errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE):
            return cls.REFUSED
        if code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS):
            return cls.NO_ROOM
        if code in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            return cls.NO_ROOM
        return cls.UNREACHABLE
