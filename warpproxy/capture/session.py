"""Everything that a transparent mode holds in the kernel, from set-up to removal."""

import contextlib
import errno
import socket
from collections.abc import Iterator, Mapping

from warpproxy.capture.conntrack import Conntrack
from warpproxy.capture.injector import LOOPBACK, Injector
from warpproxy.capture.lease import Lease
from warpproxy.capture.packet_log import PacketLog, log_group
from warpproxy.capture.policy import Policy, matched_entries
from warpproxy.capture.routes import Routes, RuleChanges
from warpproxy.capture.rules import Ports, ruleset
from warpproxy.capture.segments import FAMILIES
from warpproxy.capture.socket_lists import foreign_time_waits
from warpproxy.capture.table import OwnedTable
from warpproxy.errors import WarpproxyError


def usable_versions() -> list[int]:
    """The IP versions that have a loopback address, through which held SYNs come back."""
    versions = []
    for version, family in FAMILIES.items():
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((LOOPBACK[version], 0))
            probe.connect(probe.getsockname())
            versions.append(version)
    return versions


@contextlib.contextmanager
def explaining(action: str, fix: str) -> Iterator[None]:
    """Turns an OSError into a line for the operator."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            fix = "raise `ulimit -n`"
        raise WarpproxyError(f"cannot {action} ({error.strerror}): {fix}") from None


def _decoy(version: int) -> socket.socket:
    return socket.create_server((LOOPBACK[version], 0), family=FAMILIES[version], backlog=0)


class Session:
    """Nothing is captured until the lease is first renewed. A failed set-up leaves no route."""

    def __init__(
        self,
        table: OwnedTable,
        policy: Policy,
        listener_ports: Mapping[int, int],
        *,
        evicts_at_close: bool = True,
    ) -> None:
        self._table = table
        self._chains = "\n".join(policy.chains())
        #: The entries of the policy that matched in rules which have been replaced.
        self.matched_before: frozenset[str] = frozenset()
        marks, slot = table.marks, table.slot
        with contextlib.ExitStack() as stack:
            with explaining("open a raw socket", "run as root, or grant CAP_NET_RAW"):
                self.injectors = {
                    version: stack.enter_context(contextlib.closing(Injector(marks, version)))
                    for version in listener_ports
                }
            with explaining(
                f"listen to NFLOG group {log_group(slot)}",
                "load the module nfnetlink_log, or stop what uses the group",
            ):
                self.packet_log = stack.enter_context(contextlib.closing(PacketLog(slot)))
                self.conntrack = stack.enter_context(contextlib.closing(Conntrack()))
            with explaining("add routing rules", "use a kernel with policy routing"):
                routes = stack.enter_context(contextlib.closing(Routes()))
                changes = stack.enter_context(contextlib.closing(RuleChanges()))
                for version in listener_ports:
                    stack.callback(routes.remove, slot, version)
                    routes.install(marks, version)
            with explaining("listen on the loopback address", "free some ports"):
                ports = {
                    version: Ports(port, stack.enter_context(_decoy(version)).getsockname()[1])
                    for version, port in listener_ports.items()
                }
            table.define(ruleset(marks, policy, ports))
            if policy.config.gateway and evicts_at_close:
                stack.callback(self._evict_all)
            self.lease = Lease(marks, self.injectors, routes, changes)
            stack.callback(self.lease.shut)
            self._resources = stack.pop_all()

    def set_policy(self, policy: Policy) -> None:
        """Safe from any one thread. With thousands of entries it takes longer than the lease."""
        chains = "\n".join(policy.chains())
        if chains != self._chains:
            self.matched_before = self.matched_before | matched_entries(self._table.slot, policy)
            self._table.define(chains, replacing=policy.chain_names)
            self._chains = chains

    def _evict_all(self) -> None:
        """Else the host would not forward a connection that reuses our legs' ports, for 60 s."""
        for version, injector in self.injectors.items():
            with contextlib.suppress(OSError):
                for ends in foreign_time_waits(version):
                    injector.evict(ends)

    def close(self) -> None:
        """The rules hold nothing from now on, and go with the table."""
        self._resources.close()
