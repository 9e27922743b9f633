"""The part of a flow's RTT that its ACKs spend waiting on the way back. It is not ours to drain.

The peer's timestamps split the RTT in two, each part off by the same unknown offset. So only the
rise of the way back above its own lowest is known, and that is enough.
"""

from dataclasses import dataclass
from math import inf

import cython

#: The tick of the peer's clock, as Linux, the BSDs and Windows have it.
TICK_S = 0.001
#: Two crystals differ by no more than this.
MOST_DRIFT = 1e-4
_WRAP_S = 2**32 * 1e-6
_MEMORY_REPORTS = 32
_MOSTLY = 0.9


@cython.cclass
@dataclass(eq=False)
class ReturnPath:
    #: False once the peer's clock has said what no path could: it ticks at another rate.
    is_trusted: bool = True
    _base_s: float = inf
    _lowest_rtt_s: float = inf
    _updated_s: float = 0
    _stamped_ratio: float = 1

    def wait_s(
        self, now_s: float, rtt_s: float, forward_s: float, usual_s: float, jitter_s: float
    ) -> float:
        """`forward_s` is by the two clocks. Where it is 0 for none, the path's `usual_s` holds."""
        if not (rtt_s and self.is_trusted):
            return 0
        if self._lowest_rtt_s == inf:
            self._lowest_rtt_s = rtt_s - usual_s
        self._lowest_rtt_s = min(self._lowest_rtt_s, rtt_s)
        most_s: float = rtt_s - self._lowest_rtt_s
        self._stamped_ratio += ((forward_s != 0) - self._stamped_ratio) / _MEMORY_REPORTS
        if not forward_s:
            return min(usual_s, most_s)
        if self._base_s == inf:
            self._base_s, self._updated_s = (
                rtt_s - forward_s - usual_s - TICK_S * (usual_s > 0),
                now_s,
            )
        self._base_s += MOST_DRIFT * (now_s - self._updated_s)
        self._updated_s = now_s
        wait_s: float = (rtt_s - forward_s - self._base_s + _WRAP_S / 2) % _WRAP_S - _WRAP_S / 2
        self._base_s += min(wait_s, 0)
        self.is_trusted = wait_s < most_s + 2 * jitter_s + 4 * TICK_S
        # ACKs with SACK blocks have no timestamp. Where those are many, delays with and without
        # the way back's jitter would not compare, so only its queue is taken out.
        if self._stamped_ratio < _MOSTLY:
            wait_s = min(wait_s, usual_s + 2 * TICK_S)
        # Another proxy's coarse clock passes for a growing wait, until that is plainly too long.
        return min(max(wait_s - TICK_S, 0), most_s) * self.is_trusted
