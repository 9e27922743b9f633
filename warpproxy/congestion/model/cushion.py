"""The queue that keeps a link busy when its capacity comes and goes.

It grows with two signs: fades, in which delivery falls with a queue behind it, and a queue that is
usually there and yet runs dry. Jitter after the bottleneck gives neither.
"""

from dataclasses import dataclass
from math import exp, inf

import cython

from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import Params


@cython.cclass
@dataclass(eq=False)
class CushionModel:
    params: Params
    size_s: float = 0
    #: The mean depth of the fades, and the part of the time for which the queue was dry.
    fading: float = 0
    dryness: float = 0
    _quick_rate: float = 0
    _slow_rate: float = 0
    _watched_s: float = 0
    _ceiling_s: float = inf

    def update(self, sample: Sample, delay: DelayModel, is_steady: bool, overflows: bool) -> None:
        params = self.params
        if sample.is_fed and sample.sent_span_s and not sample.follows_pause:
            self._watch_fades(sample, delay)
            if is_steady and sample.is_timed:
                self._watch_floor(sample, delay)
        ceiling_s: float = self._ceiling_s * exp(min(sample.span_s / params.jitter_memory_s, 1))
        if overflows and delay.queue_s > delay.interval_s:
            # The buffer is full, and half of it must stay free for the fades.
            lowered_s: float = ceiling_s * exp(-sample.span_s / delay.round_s)
            ceiling_s = min(ceiling_s, max(delay.queue_s / 2, lowered_s))
        self._ceiling_s = min(ceiling_s, params.most_cushion_s)
        wanted_s: float = params.fading_cushion_s * max(self.fading - params.least_fading, 0)
        wanted_s += params.dry_cushion_s * self.dryness
        # Other senders also take capacity away, but smoothly. A cushion against them feeds itself.
        roughness: float = min(sample.jitter_s / params.rough_s, 1)
        self.size_s = min(wanted_s * roughness * roughness, self._ceiling_s)

    def _watch_fades(self, sample: Sample, delay: DelayModel) -> None:
        params = self.params
        rate: float = sample.delivered_bytes / sample.span_s
        scale_s: float = max(params.fade_s, delay.base_rtt_s)
        self._quick_rate += (rate - self._quick_rate) * (1 - exp(-sample.span_s / scale_s))
        self._slow_rate += (rate - self._slow_rate) * (1 - exp(-sample.span_s / scale_s / 4))
        jitter_s: float = min(sample.jitter_s, params.most_cushion_s / 2)
        fade: float = 0
        if sample.delay_s - delay.base_s > jitter_s + params.congested_of_base * delay.base_rtt_s:
            # Jitter alone moves the quick rate by half its share of the time.
            fade = max(1 - self._quick_rate / (self._slow_rate + 1) - jitter_s / 2 / scale_s, 0)
        self._watched_s = min(self._watched_s + sample.span_s, params.memory_s / 2)
        self.fading += (fade - self.fading) * min(sample.span_s / self._watched_s, 1)

    def _watch_floor(self, sample: Sample, delay: DelayModel) -> None:
        params = self.params
        is_dry: bool = (
            not sample.reordering
            and sample.delay_s < delay.lowest_s + params.shortest_sample_s / 2
            and delay.usual_level_s > delay.base_s + 2 * params.shortest_sample_s
        )
        self.dryness += (is_dry - self.dryness) * min(sample.span_s / params.jitter_memory_s, 1)
