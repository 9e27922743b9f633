"""The queue that keeps a link busy when its capacity comes and goes.

It grows with two signs: fades, in which delivery falls with a queue behind it, and a queue that is
usually there and yet runs dry. Jitter after the bottleneck gives neither.
"""

from dataclasses import dataclass
from math import exp, inf

import cython

from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import CONGESTED_OF_BASE, HOST_NOISE_S

#: Jitter cancels in this time, and a fade does not.
FADE_S = 0.25
#: Chance alone gives fades of this mean depth.
LEAST_FADING = 0.01
#: One fade alone is a step, which cruise can follow. They recur if two come within this time.
RECURS_WITHIN_S = 4
FADING_MEMORY_S = 20
DRYNESS_MEMORY_S = 4
#: Seconds of queue for each unit of mean depth, and of the time for which the link ran dry.
FADING_CUSHION_S = 8
DRY_CUSHION_S = 1.5
#: Beyond these, more queue buys less throughput than it costs in delay.
MOST_CUSHION_S = 0.08
MOST_CUSHION_JITTERS = 4
#: A window that leads needs no more than this part of the base RTT, or so many usual jitters.
RIDDEN_OF_BASE = 1.25
RIDDEN_JITTERS = 2
#: Fades that call for this much make the link one to ride, until they have not for so long.
DEEP_CUSHION_S = 0.04
DEEP_FOR_S = 2
#: Radio links have at least this jitter. A link with less is shared, and not fading.
ROUGH_S = 0.01


@cython.cclass
@dataclass(eq=False)
class CushionModel:
    size_s: float = 0
    #: The fades call for so much that the ACKs are a better guide than any rate.
    is_deep: bool = False
    mean_rate: float = 0
    #: The mean depth of the fades, and the part of the time for which the queue was dry.
    _fading: float = 0
    _dryness: float = 0
    _quick_rate: float = 0
    _watched_s: float = 0
    _unsteady_at_s: float = -inf
    _deep_at_s: float = -inf
    _faded_at_s: float = -inf
    _is_in_fade: bool = False
    _recurs: bool = False

    def update(self, sample: Sample, delay: DelayModel, is_steady: bool) -> None:
        is_busy: bool = not (sample.is_app_limited or sample.follows_pause)
        if is_busy:
            self._watch_fades(sample, delay)
        # A queue that a drain or a pause has emptied did not run dry.
        if not (is_busy and is_steady):
            self._unsteady_at_s = sample.now_s
        elif sample.is_timed and sample.sent_at_s > self._unsteady_at_s + delay.lag_s:
            self._watch_floor(sample, delay)
        # Other senders also take capacity away, but smoothly. A cushion against them feeds itself.
        roughness: float = min(sample.jitter_s / ROUGH_S, 1) ** 2
        most_s: float = min(MOST_CUSHION_JITTERS * sample.peak_jitter_s, MOST_CUSHION_S)
        fades_s: float = FADING_CUSHION_S * max(self._fading - LEAST_FADING, 0)
        fades_s *= self._recurs or self.is_deep
        self.size_s = min(roughness * (fades_s + DRY_CUSHION_S * self._dryness), most_s)
        deep_s: float = DEEP_CUSHION_S / (2 if self.is_deep else 1)
        if min(roughness * fades_s, most_s) > deep_s and (self.is_deep or roughness == 1):
            self._deep_at_s = sample.now_s
        self.is_deep = sample.now_s - self._deep_at_s < DEEP_FOR_S
        if self.is_deep:
            most_s = max(RIDDEN_OF_BASE * delay.base_rtt_s, RIDDEN_JITTERS * sample.jitter_s)
            self.size_s = min(self.size_s, most_s)

    def _watch_fades(self, sample: Sample, delay: DelayModel) -> None:
        # How long an outage lasts says nothing of the link that returns.
        span_s: float = min(sample.span_s, FADE_S)
        rate: float = sample.delivered_bytes / span_s
        scale_s: float = max(FADE_S, delay.base_rtt_s)
        self._quick_rate += (rate - self._quick_rate) * (1 - exp(-span_s / scale_s))
        # Until it has a long past, the mean is of what there is.
        slow_s: float = min(4 * scale_s, scale_s + self._watched_s / 2)
        self.mean_rate += (rate - self.mean_rate) * (1 - exp(-span_s / slow_s))
        jitter_s: float = min(sample.jitter_s, DEEP_CUSHION_S)
        queue_s: float = sample.delay_s - delay.base.level_s
        fade: float = 0
        if sample.follows_gap or queue_s > jitter_s + CONGESTED_OF_BASE * delay.base_rtt_s:
            # Jitter alone moves the quick rate by half its share of the time.
            fade = max(1 - self._quick_rate / (self.mean_rate + 1) - jitter_s / 2 / scale_s, 0)
        if fade > 0:
            if not self._is_in_fade:
                self._recurs = sample.now_s - self._faded_at_s < RECURS_WITHIN_S
            self._faded_at_s, self._is_in_fade = sample.now_s, True
        elif self._quick_rate > self.mean_rate:
            self._is_in_fade = False
        self._watched_s = min(self._watched_s + span_s, FADING_MEMORY_S)
        self._fading += (fade - self._fading) * min(span_s / self._watched_s, 1)

    def _watch_floor(self, sample: Sample, delay: DelayModel) -> None:
        is_dry: bool = (
            not sample.reordering
            and sample.delay_s < delay.base.lowest_s + HOST_NOISE_S / 2
            and delay.usual_level_s > delay.base.level_s + 2 * HOST_NOISE_S
        )
        self._dryness += (is_dry - self._dryness) * min(sample.span_s / DRYNESS_MEMORY_S, 1)
