"""The capture rules, as text for nftables. docs/capture.md follows a connection through them.

A SYN is held only after the host's firewall has accepted it, and only while the lease runs. Later
packets are steered by the socket that they belong to, and so need no lease.
"""

from collections.abc import Mapping

from warpproxy.capture.marks import Marks
from warpproxy.capture.policy import Policy
from warpproxy.capture.rules.gateway import GatewayRules
from warpproxy.capture.rules.handshake import HandshakeRules
from warpproxy.capture.rules.sidecar import SidecarRules
from warpproxy.capture.rules.text import Ports

__all__ = ["Ports", "ruleset"]


def ruleset(marks: Marks, policy: Policy, ports: Mapping[int, Ports]) -> str:
    """`ports` has an entry for each IP version to capture."""
    mode = GatewayRules if policy.config.gateway else SidecarRules
    parts = (HandshakeRules(marks, policy, ports), policy.chains(), mode(marks, policy, ports))
    return "\n".join(text for part in parts for text in part)
