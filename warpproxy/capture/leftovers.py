"""What a proxy that was killed leaves behind: routing rules that no longer match anything."""

import contextlib

from warpproxy.capture.nftables import shared_nftables
from warpproxy.capture.routes import Routes
from warpproxy.capture.segments import FAMILIES
from warpproxy.capture.session import explaining
from warpproxy.capture.table import table_name, tables


def find() -> list[str]:
    return _sweep(remove=False)


def remove() -> list[str]:
    """Leaves alone what belongs to a running proxy."""
    return _sweep(remove=True)


def _sweep(*, remove: bool) -> list[str]:
    found = []
    nftables = shared_nftables()
    with (
        explaining("change the routing rules", "run as root, or grant CAP_NET_ADMIN"),
        contextlib.closing(Routes()) as routes,
    ):
        # Before the tables are listed: a proxy that starts meanwhile makes its table first.
        routed = [(slot, version) for version in FAMILIES for slot in sorted(routes.slots(version))]
        is_owned = tables()
        for slot, version in routed:
            if not is_owned.get(slot):
                found.append(f"the IPv{version} routing rules of slot {slot}")
                if remove:
                    routes.remove(slot, version)
    # A saved copy of a table, loaded without its owner flag.
    for slot in (slot for slot, owned in is_owned.items() if not owned):
        found.append(f"the nftables table {table_name(slot)}")
        if remove:
            nftables.run(f"delete table {table_name(slot)}")
    return found
