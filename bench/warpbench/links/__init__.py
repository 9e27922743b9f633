"""Degraded links between two network namespaces."""

from warpbench.links.emulated import EmulatedLink
from warpbench.links.link import Bottleneck, End, Lag, Link, LinkReport
from warpbench.links.netem import NetemLink

__all__ = ["Bottleneck", "EmulatedLink", "End", "Lag", "Link", "LinkReport", "NetemLink"]
