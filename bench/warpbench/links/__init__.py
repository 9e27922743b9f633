"""Degraded links between two network namespaces."""

from warpbench.links.emulated import Branches, EmulatedLink
from warpbench.links.link import Bottleneck, End, Lag, Link, LinkReport
from warpbench.links.netem import NetemLink

__all__ = [
    "Bottleneck",
    "Branches",
    "EmulatedLink",
    "End",
    "Lag",
    "Link",
    "LinkReport",
    "NetemLink",
]
