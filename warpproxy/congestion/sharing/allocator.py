"""Divides a bottleneck's rate among its flows, max-min fair.

Flows that want less than a share, or whose path has a lower cap, take what they take. The
claimants get even parts of the rest.
"""

from dataclasses import dataclass
from math import exp

import cython


@cython.cclass
@dataclass(eq=False)
class Allocator:
    #: Flows with data to send, other than those at an operator's limit.
    hungry_flows: int = 0
    claimants: int = 0
    #: What each flow may send.
    flow_rate: float = 0
    #: What all send, if the operator's groups hold every hungry flow back. Otherwise 0.
    held_rate: float = 0
    _other_bytes: float = 0
    _other_rate: float = 0

    def count_other(self, sent_bytes: float) -> None:
        """Sent by a flow that is no claimant."""
        self._other_bytes += sent_bytes

    def update(self, span_s: float, round_s: float) -> None:
        kept = exp(-span_s / round_s)
        self._other_rate = self._other_rate * kept + self._other_bytes / span_s * (1 - kept)
        self._other_bytes = 0

    def divide(self, rate: float) -> None:
        spare_rate = max(rate - self._other_rate, 0)
        even_rate = rate / max(self.hungry_flows, 1)
        if self.claimants:
            # Light flows that crowd the link become claimants when the share falls to them.
            self.flow_rate = max(spare_rate / self.claimants, even_rate / 4)
        else:
            self.flow_rate = min(even_rate + spare_rate, rate)
