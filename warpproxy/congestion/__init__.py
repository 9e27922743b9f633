"""Congestion control: ACK reports in, verdicts and directives out."""

from warpproxy.congestion.control import CongestionControl
from warpproxy.congestion.recording import Recorder, replay
from warpproxy.congestion.report import Report
from warpproxy.congestion.stale import remove_stale
from warpproxy.congestion.status import Limiter, PathLimit, PathSample, PathStatus, Verdict

__all__ = [
    "CongestionControl",
    "Limiter",
    "PathLimit",
    "PathSample",
    "PathStatus",
    "Recorder",
    "Report",
    "Verdict",
    "remove_stale",
    "replay",
]
