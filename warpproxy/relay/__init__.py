"""Moves bytes between pairs of sockets, on native threads."""

from warpproxy.relay.relay import Relay
from warpproxy.relay.status import FlowStatus, Limit, Mode, RelayStats

__all__ = ["FlowStatus", "Limit", "Mode", "Relay", "RelayStats"]
