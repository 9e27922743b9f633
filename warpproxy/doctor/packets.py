"""The packet path of a running proxy."""

from collections.abc import Iterator, Mapping
from typing import Any

from warpproxy.doctor.finding import Finding, Status

_FIXES = {
    "overloaded": "--bypass the busiest peers, or spread the traffic over more gateways",
    "stalled": "restart the proxy",
}
_NOTABLE_RATIO, _LEAST_PACKETS = 0.01, 10_000


def running(status: Mapping[str, Any] | None) -> Iterator[Finding]:
    if status is None:
        return
    if status["problem"]:
        cause, _, fix = status["problem"].rpartition(": ")
        yield Finding("packets", Status.WARN, f"downloads are not put in order: {cause}", fix)
    elif status["state"] in _FIXES:
        detail = f"the packet path is {status['state']}, so packets pass untouched"
        yield Finding("packets", Status.WARN, detail, _FIXES[status["state"]])
    else:
        seen = (f"{name} {totals['packets']}" for name, totals in status["services"].items())
        yield Finding("packets", Status.OK, f"{status['state']}; packets seen: {', '.join(seen)}")
    for name, totals in status["services"].items():
        if problem := status["problems"].get(name):
            yield Finding(name, Status.WARN, *problem.split(": ", 1))
        elif totals.get("partners") == 0:
            fix = "run a site with --pair and this host's address, and let its UDP port in"
            yield Finding(name, Status.WARN, "no site is paired with this hub", fix)
        elif name != "downloads" and not (totals["packets"] or totals.get("matched")):
            fix = "route it through the gateway's LAN interface, and check --bypass"
            yield Finding(name, Status.WARN, "none of its traffic has been seen", fix)
        if totals.get("flushed"):
            detail = f"Linux dropped {totals['flushed']} held packets as a netfilter hook went away"
            fix = "reload the firewall by flushing its chains, not by deleting them"
            yield Finding(name, Status.WARN, detail, fix)
        # One burst can reach a bound on the packets that are held, at any rate.
        if totals.get("over_limit", 0) > _NOTABLE_RATIO * max(totals["packets"], _LEAST_PACKETS):
            detail = (
                f"{totals['over_limit']} of {totals['packets']} packets passed untouched, "
                "as too many flows were followed or too many packets held"
            )
            yield Finding(name, Status.WARN, detail, "--bypass the peers that need no repair")
