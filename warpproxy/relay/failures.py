"""Counts connections that could not be served, and logs them without flooding."""

import errno
import logging
import math
import os
from collections import Counter

from warpproxy.relay.status import Limit

log = logging.getLogger(__name__)

#: Stands in for an errno when `max_flows` refuses a connection.
FLOW_LIMIT_REACHED = 0
LOG_EVERY_S = 5.0

LIMITS = {
    FLOW_LIMIT_REACHED: Limit.FLOWS,
    errno.EMFILE: Limit.DESCRIPTORS,
    errno.ENFILE: Limit.DESCRIPTORS,
    errno.EADDRNOTAVAIL: Limit.PORTS,
    errno.EADDRINUSE: Limit.PORTS,
    errno.ENOMEM: Limit.MEMORY,
    errno.ENOBUFS: Limit.MEMORY,
    errno.ENOSPC: Limit.MEMORY,
}
_ADVICE = {
    Limit.FLOWS: "the flow limit is reached; raise `ulimit -n`, and relay.max_flows if it is set",
    Limit.DESCRIPTORS: "out of descriptors; raise `ulimit -n` or fs.file-max",
    Limit.PORTS: "out of local ports; widen net.ipv4.ip_local_port_range",
    Limit.MEMORY: "out of memory; check the memory limit and fs.epoll.max_user_watches",
}


class FailureLog:
    """One line for each cause, at most every LOG_EVERY_S."""

    def __init__(self) -> None:
        self._logged: Counter[int] = Counter()
        self._logged_at_s: dict[int, float] = {}

    def update(self, error: int, total: int, last_target: str, now_s: float) -> None:
        count = total - self._logged[error]
        if count <= 0 or now_s - self._logged_at_s.get(error, -math.inf) < LOG_EVERY_S:
            return
        self._logged[error] = total
        self._logged_at_s[error] = now_s
        connections = "1 connection" if count == 1 else f"{count} connections"
        if error in LIMITS:
            log.warning("turned away %s: %s", connections, _ADVICE[LIMITS[error]])
        else:
            cause = os.strerror(error) if error > 0 else "the name does not resolve"
            log.warning("could not dial for %s, last to %s: %s", connections, last_target, cause)
