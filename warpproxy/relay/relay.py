"""The pump's Python face."""

import socket

from warpproxy.config.relay import RelayConfig
from warpproxy.relay.status import FlowStatus, Limit, Mode, RelayStats


class Relay:
    """Owns every flow's two sockets."""

    def __init__(self, config: RelayConfig, congestion_name: bytes) -> None:
        self._config = config

    def prepare(self, sock: socket.socket) -> None:
        """Give a listener, or a socket that is about to dial, the options of a leg."""

    def has_room(self) -> bool:
        """Whether one more flow fits. If not, the connection is counted as refused."""
        return True

    def count_failure(self, error: OSError, target: object) -> Limit | None:
        """Count and log a failed accept or dial. Returns the limit that it met, if any."""
        return None

    def adopt(self, client: socket.socket, server: socket.socket, mode: Mode) -> None:
        """Take over a connected pair. Both objects are left detached."""
        raise NotImplementedError

    def flows(self, after_id: int = 0, limit: int = 100) -> list[FlowStatus]:
        """A page of flows in order of id."""
        return []

    def stats(self) -> RelayStats:
        """Totals, at a cost that does not depend on the number of flows."""
        raise NotImplementedError
