"""Whatever the models believe, sustained heavy loss cuts the rate."""

from dataclasses import dataclass
from math import inf

import cython

from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import FLOOD_OF_MAX_LOSS

#: From this round of heavy loss on, each cuts the rate to that part. A round has so many packets.
HEAVY_ROUNDS = 3
CUT = 0.7
LEAST_PACKETS = 20


@cython.cclass
@dataclass(eq=False)
class Guard:
    most_rate: float = inf
    _began_s: float = 0
    _delivered_bytes: float = 0
    _lost_bytes: float = 0
    _heavy_rounds: int = 0

    def update(self, sample: Sample, round_s: float, rate: float) -> None:
        """`rate` is what the mode would send."""
        self._delivered_bytes += sample.delivered_bytes
        self._lost_bytes += sample.lost_bytes
        sent_bytes = self._delivered_bytes + self._lost_bytes
        span_s = sample.now_s - self._began_s
        if span_s < round_s or sent_bytes < LEAST_PACKETS * sample.segment_bytes:
            return
        is_heavy = self._lost_bytes > FLOOD_OF_MAX_LOSS * sample.max_loss * sent_bytes
        self._heavy_rounds = self._heavy_rounds + 1 if is_heavy else 0
        if self._heavy_rounds >= HEAVY_ROUNDS:
            self.most_rate = CUT * min(self.most_rate, rate)
        elif not is_heavy:
            self.most_rate = 2 * self.most_rate if self.most_rate < rate else inf
        # What was taken for lost and then arrived is owed to the next round.
        self._lost_bytes = max(min(self._lost_bytes, 0), -self._delivered_bytes)
        self._began_s, self._delivered_bytes = sample.now_s, 0
