"""Congestion control: ACK reports in, verdicts and directives out."""

from warpproxy.congestion.kernel.control import CongestionControl
from warpproxy.congestion.kernel.stale import remove_stale
from warpproxy.congestion.recording import Recorder, replay
from warpproxy.congestion.report import Report
from warpproxy.congestion.status import (
    BottleneckStatus,
    Limiter,
    PathLimit,
    PathSample,
    PathStatus,
    Verdict,
)

__all__ = [
    "BottleneckStatus",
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
