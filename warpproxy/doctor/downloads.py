"""The control of downloads in a running proxy."""

from collections.abc import Iterator, Mapping
from typing import Any

from warpproxy.diagnosis.units import duration
from warpproxy.doctor.finding import Finding, Status


def running(status: Mapping[str, Any] | None) -> Iterator[Finding]:
    if status is None:
        return
    queue = duration(status["queue_us"])
    if status["state"] == "off":
        yield Finding("downlink", Status.OK, "downlink.control is off: senders set their own rate")
    elif status["is_raised"]:
        detail = f"downloads meet {queue} of delay, and a shorter queue would slow them"
        fix = "unless that is jitter, route the link's other downloads through the proxy"
        yield Finding("downlink", Status.WARN, detail, fix)
    else:
        detail = f"{status['downloads']} busy downloads, with a queue of {queue}"
        yield Finding("downlink", Status.OK, detail)
    if status["over_limit"]:
        detail = f"too many downloads were busy, so one was left alone {status['over_limit']} times"
        yield Finding("downlink", Status.WARN, detail, "spread the traffic over more gateways")
