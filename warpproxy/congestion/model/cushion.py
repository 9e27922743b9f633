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
    #: The fades call for so much that the ACKs are a better guide than any rate.
    is_deep: bool = False
    #: The mean depth of the fades, and the part of the time for which the queue was dry.
    fading: float = 0
    dryness: float = 0
    _quick_rate: float = 0
    mean_rate: float = 0
    _watched_s: float = 0
    _deep_at_s: float = -inf
    _faded_at_s: float = -inf
    _is_in_fade: bool = False
    #: The last fade came soon after another. One alone is a step, which the law can follow.
    _recurs: bool = False

    def update(self, sample: Sample, delay: DelayModel, is_steady: bool) -> None:
        params = self.params
        if sample.is_fed and not sample.follows_pause:
            self._watch_fades(sample, delay)
            if is_steady and sample.is_timed:
                self._watch_floor(sample, delay)
        # Other senders also take capacity away, but smoothly. A cushion against them feeds itself.
        # So the usual jitter must show a rough link, and after that its peak is enough.
        jitters: float = 2 * params.room_jitters
        jitter_s: float = max(sample.jitter_s, self.is_deep * sample.peak_jitter_s / jitters)
        roughness: float = min(jitter_s / params.rough_s, 1) ** 2
        most_s: float = min(jitters * sample.peak_jitter_s, params.most_cushion_s)
        fades_s: float = params.fading_cushion_s * max(self.fading - params.least_fading, 0)
        fades_s *= self._recurs or self.is_deep
        self.size_s = min(roughness * (fades_s + params.dry_cushion_s * self.dryness), most_s)
        deep_s: float = params.most_cushion_s / (4 if self.is_deep else 2)
        if min(roughness * fades_s, most_s) > deep_s and (self.is_deep or roughness == 1):
            self._deep_at_s = sample.now_s
        self.is_deep = sample.now_s - self._deep_at_s < params.drain_every_s

    def _watch_fades(self, sample: Sample, delay: DelayModel) -> None:
        params = self.params
        # How long an outage lasts says nothing of the link that returns.
        span_s: float = min(sample.span_s, params.fade_s)
        rate: float = sample.delivered_bytes / span_s
        scale_s: float = max(params.fade_s, delay.base_rtt_s)
        self._quick_rate += (rate - self._quick_rate) * (1 - exp(-span_s / scale_s))
        # Until it has a long past, the mean is of what there is.
        slow_s: float = min(4 * scale_s, scale_s + self._watched_s / 2)
        self.mean_rate += (rate - self.mean_rate) * (1 - exp(-span_s / slow_s))
        jitter_s: float = min(sample.jitter_s, params.most_cushion_s / 2)
        fade: float = 0
        if (
            sample.follows_gap
            or sample.delay_s - delay.base_s
            > jitter_s + params.congested_of_base * delay.base_rtt_s
        ):
            # Jitter alone moves the quick rate by half its share of the time.
            fade = max(1 - self._quick_rate / (self.mean_rate + 1) - jitter_s / 2 / scale_s, 0)
        if fade > 0:
            if not self._is_in_fade:
                self._recurs = sample.now_s - self._faded_at_s < params.jitter_memory_s
            self._faded_at_s, self._is_in_fade = sample.now_s, True
        elif self._quick_rate > self.mean_rate:
            self._is_in_fade = False
        self._watched_s = min(self._watched_s + span_s, params.memory_s / 2)
        self.fading += (fade - self.fading) * min(span_s / self._watched_s, 1)

    def _watch_floor(self, sample: Sample, delay: DelayModel) -> None:
        params = self.params
        is_dry: bool = (
            not sample.reordering
            and sample.delay_s < delay.lowest_s + params.shortest_sample_s / 2
            and delay.usual_level_s > delay.base_s + 2 * params.shortest_sample_s
        )
        self.dryness += (is_dry - self.dryness) * min(sample.span_s / params.jitter_memory_s, 1)
