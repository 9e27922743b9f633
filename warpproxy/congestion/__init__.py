"""Congestion control: ACK reports in, verdicts and directives out."""

from warpproxy.congestion.control import CongestionControl
from warpproxy.congestion.status import Limiter, PathLimit, PathSample, PathStatus, Verdict

__all__ = ["CongestionControl", "Limiter", "PathLimit", "PathSample", "PathStatus", "Verdict"]
