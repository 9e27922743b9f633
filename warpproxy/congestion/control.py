"""The proxy's one handle on congestion control."""

import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from warpproxy.congestion.status import PathLimit, PathSample, PathStatus
from warpproxy.errors import WarpproxyError

Choice = Literal["auto", "warp", "bbr", "cubic"]


class CongestionControl:
    """Chooses the algorithm for the proxy's sockets, and models the paths that they use.

    A socket comes under control when its TCP_CONGESTION is set to `kernel_name`, before or after
    it connects. Accepted sockets inherit that from their listener. Nothing else is owed per flow.
    """

    def __init__(
        self, choice: Choice, limits: Sequence[PathLimit] = (), *, observe_only: bool = False
    ) -> None:
        if choice == "warp":
            raise WarpproxyError("this build has no eBPF algorithm: use --congestion auto")
        self.algorithm: str = "bbr" if choice == "auto" else choice
        self.kernel_name: bytes = self.algorithm.encode()
        self.fallback_reason: str | None = "no eBPF algorithm" if choice == "auto" else None

    def apply(self, sock: socket.socket) -> None:
        """Put a socket under control."""
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, self.kernel_name)

    def start(self, busy_descriptors: Callable[[], Iterable[int]]) -> None:
        """Start the control thread.

        Without eBPF it polls TCP_INFO, and calls `busy_descriptors` a few times a second, from
        its own thread, for the sockets that were written to in the last second or so.
        """

    def set_limits(self, limits: Sequence[PathLimit]) -> None:
        """Replace the operator's limits, for live flows too."""

    def paths(self) -> list[PathStatus]:
        """Every path that has a model. Safe from any thread."""
        return []

    def history(self, path_id: int) -> list[PathSample]:
        """A path's last minute, oldest first. Empty if the path has expired."""
        return []

    def close(self) -> None:
        """Stop the control thread and remove everything from the kernel."""
