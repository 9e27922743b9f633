"""Whether a flow or a path meets a queue, or losses, that the rest of its group does not."""

from dataclasses import dataclass

import cython

#: Losses by which a member must miss a fourfold band around its group's: chance seldom does.
APART_LOSSES = 16


@cython.cclass
@dataclass(eq=False)
class Divergence:
    #: Its delay above the group's, smoothed.
    excess_s: float = 0
    #: How far that excess moves from one look to the next: jitter does so, and a queue does not.
    wobble_s: float = 0
    _last_excess_s: float = 0
    _apart_s: float = 0
    _lost_packets: float = 0
    _expected_losses: float = 0

    def has_own_queue(
        self, excess_s: float, span_s: float, allowed_s: float, round_s: float
    ) -> bool:
        """It must last, since paths of different lengths see one queue at different times."""
        self.excess_s += (excess_s - self.excess_s) / 4
        self.wobble_s += (abs(excess_s - self._last_excess_s) - self.wobble_s) / 8
        self._last_excess_s = excess_s
        if min(self.excess_s, excess_s) > allowed_s or max(self.excess_s, excess_s) < -allowed_s:
            self._apart_s += min(span_s, round_s / 2)
        else:
            self._apart_s = 0
        return self._apart_s >= 2 * round_s

    def has_own_loss(self, lost_packets: float, expected_losses: float) -> bool:
        """Far more than the group's, or next to none of it."""
        self._lost_packets += lost_packets
        self._expected_losses += expected_losses
        lost, expected = self._lost_packets, self._expected_losses
        if expected > 2 * APART_LOSSES:
            self._lost_packets, self._expected_losses = lost / 2, expected / 2
        return max(lost - 4 * expected, expected - 4 * max(lost, 0)) > APART_LOSSES
