"""What a running proxy has seen."""

from collections.abc import Iterator, Mapping
from typing import Any

from warpproxy import control_socket
from warpproxy.capture.coverage import Outcome
from warpproxy.doctor.finding import Finding, Status, some_of
from warpproxy.errors import WarpproxyError

_STATES = {
    "drained": ("is drained", "warpproxy drain --resume"),
    "full": ("has all the flows that it may", "raise `ulimit -n` and relay.max_flows"),
    "hindered": ("has nowhere to capture", "see the other checks, and its log"),
}
#: Why connections go direct although the operator has not asked for that, and what would help.
_UNASKED = {
    Outcome.ASYMMETRIC: ("one direction went around this host", "route both through it"),
    Outcome.UNSUPPORTED: ("they use MD5, AO, Multipath TCP or Fast Open", "list them in --bypass"),
    Outcome.NO_ROOM: ("there was no room", "raise `ulimit -n` and relay.max_flows"),
    Outcome.BEHIND: ("the proxy was behind", "give it more CPU, or raise capture.max_delay_ms"),
}
_NOTABLE_RATIO = 0.01


def bystanders() -> Iterator[Finding]:
    """The gateways and sidecars that have no filter to be found by: they watch, or lack eBPF."""
    for pid in control_socket.running_pids():
        try:
            if status := control_socket.ask_process(pid, "bystander"):
                yield _bystander(f"process {pid}", status)
        except WarpproxyError as error:
            cause, _, fix = str(error).rpartition(": ")
            yield Finding("process", Status.WARN, f"{pid}: {cause}", fix)


def _bystander(proxy: str, status: Mapping[str, Any]) -> Finding:
    check, verb = ("watching", "watches") if "watched" in status else ("capture", "captures")
    if status.get("problem"):
        cause, _, fix = str(status["problem"]).partition(": ")
        return Finding(check, Status.FAIL, f"{proxy} {verb} nothing: {cause}", fix or "see its log")
    if not status.get("watched"):
        fix = "route traffic through it, and check --accelerate and --bypass"
        return Finding(check, Status.WARN, f"{proxy} only watches, and has seen no peer", fix)
    detail = f"{proxy} only watches, and speeds nothing up; peers seen: {status['watched']}"
    return Finding(check, Status.OK, detail)


def capture(status: Mapping[str, Any]) -> Iterator[Finding]:
    yield _state(status)
    for name, problem in status["problems"].items():
        cause, _, fix = problem.partition(": ")
        yield Finding("capture", Status.WARN, f"{name}: {cause}", fix)
    counts = status["connections"]
    for outcome, (cause, fix) in _UNASKED.items():
        if counts[outcome] > _NOTABLE_RATIO * sum(counts.values()):
            detail = f"{counts[outcome]} of {sum(counts.values())} connections went direct: {cause}"
            yield Finding("coverage", Status.WARN, detail, fix)
    entries = [f"{kind} {entry}" for kind in ("bypass", "accelerate") for entry in status[kind]]
    if unused := sorted({*entries} - {*status["matched"]}):
        detail = f"no SYN has matched so far: {some_of(unused)}"
        yield Finding("policy", Status.WARN, detail, "correct or remove them, unless they are idle")
    elif entries:
        yield Finding("policy", Status.OK, "every entry has matched")


def _state(status: Mapping[str, Any]) -> Finding:
    proxy = f"process {status['pid']}"
    if status["state"] in _STATES:
        problem, fix = _STATES[status["state"]]
        return Finding("capture", Status.WARN, f"{proxy} {problem}: connections go direct", fix)
    carried, total = status["connections"][Outcome.CARRIED], sum(status["connections"].values())
    if not carried:
        route = f"route traffic through {some_of(status['gateway'])}, and " * any(status["gateway"])
        fix = f"{route}check --accelerate and --bypass"
        return Finding("capture", Status.WARN, f"{proxy} has captured none of {total} so far", fix)
    detail = (
        f"{proxy} has {status['flows']} flows, and has captured {carried} of {total} connections"
    )
    return Finding("capture", Status.OK, detail)
