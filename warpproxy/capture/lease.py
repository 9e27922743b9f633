"""The lease on which capture rests. If nobody renews it, the kernel lets every new SYN pass."""

import logging
import time
from collections.abc import Mapping

from warpproxy.capture.injector import Injector
from warpproxy.capture.marks import Kind, Marks
from warpproxy.capture.routes import Routes, RuleChanges
from warpproxy.capture.rules.handshake import LEASE_S

log = logging.getLogger(__name__)

RENEWAL_INTERVAL_S = 0.2
_REPAIR_INTERVAL_S = 5


class Lease:
    """Renewed from the loop that answers held SYNs, and only while the routes work."""

    def __init__(
        self, marks: Marks, injectors: Mapping[int, Injector], routes: Routes, changes: RuleChanges
    ) -> None:
        self._marks = marks
        self._injectors = injectors
        self._routes = routes
        self._changes = changes
        self._renewed_at_s: float | None = None
        self._repair_at_s = dict.fromkeys(injectors, 0.0)
        #: The IP versions whose routes do not work, and could not be repaired.
        self.unrouted: frozenset[int] = frozenset()

    @property
    def has_lapsed(self) -> bool:
        """If so, clients whose SYNs wait for us may have connected directly since."""
        return self._renewed_at_s is not None and time.monotonic() - self._renewed_at_s > LEASE_S

    def renew(self, *, is_open: bool) -> None:
        self._renewed_at_s = time.monotonic()
        has_changed = self._changes.have_come()
        self.unrouted = frozenset(
            v for v in self._injectors if not self._has_routes(v, has_changed)
        )
        for version, injector in self._injectors.items():
            takes_more = is_open and version not in self.unrouted
            injector.note(Kind.NOTE_OPEN if takes_more else Kind.NOTE_ALIVE)

    def shut(self) -> None:
        """Stop holding SYNs now."""
        for injector in self._injectors.values():
            injector.note(Kind.NOTE_ALIVE)

    def _has_routes(self, version: int, has_changed: bool) -> bool:
        is_overtaken = has_changed and self._routes.are_overtaken(self._marks.slot, version)
        if not is_overtaken and self._routes.deliver_locally(self._marks, version):
            return True
        if time.monotonic() < self._repair_at_s[version]:
            return False
        try:
            self._routes.install(self._marks, version)
        except OSError as error:
            cause = error.strerror
        else:
            if self._routes.deliver_locally(self._marks, version):
                log.warning("our IPv%d routing rules were removed or overtaken: put back", version)
                return True
            cause = "another rule comes first: see `ip rule`"
        self._repair_at_s[version] = time.monotonic() + _REPAIR_INTERVAL_S
        if version not in self.unrouted:
            log.error("IPv%d goes direct, for our routing rules do not work (%s)", version, cause)
        return False
