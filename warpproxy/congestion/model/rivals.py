"""Do the other senders back off when they lose packets?

A burst of losses meets every flow. If they are loss-based, the queue falls within a few rounds.
Many of them back off at different times and keep it full, but then little is lost.
"""

from dataclasses import dataclass
from math import inf

from warpproxy.congestion.model.delay import DelayModel
from warpproxy.congestion.model.sampler import Sample

#: CUBIC's beta: RFC 9438.
CUBIC_BETA = 0.7
#: Rounds in which a back-off shows, and how long rivals that made none are taken to make none.
ANSWER_ROUNDS = 3
HEEDLESS_FOR_S = 10
#: Rivals that ignore loss keep it above this, as a mean over so many rounds.
HEEDLESS_LOSS = 0.01
HEEDLESS_ROUNDS = 8


@dataclass(slots=True, eq=False)
class RivalModel:
    is_heedless: bool = False
    #: The burst whose effect is awaited, and the queue that overflowed.
    _burst_at_s: float = inf
    _full_queue_s: float = 0
    _mean_loss: float = 0
    _heedless_at_s: float = -inf

    def on_burst(self, now_s: float) -> None:
        self._burst_at_s = min(self._burst_at_s, now_s)

    def update(self, sample: Sample, delay: DelayModel, loss: float, is_losing: bool) -> None:
        rounds = min(sample.span_s / delay.round_s, 1)
        self._mean_loss += (loss - self._mean_loss) * rounds / HEEDLESS_ROUNDS
        # Half of what a back-off by all would take out.
        fall_s = (delay.base_rtt_s + self._full_queue_s) * (1 - CUBIC_BETA) / 2
        heeded_s = max(self._full_queue_s - fall_s, self._full_queue_s / 2)
        if self._burst_at_s == inf:
            self._full_queue_s = max(self._full_queue_s * is_losing, delay.queue_s)
        elif sample.is_timed and sample.delay_s - delay.base.level_s < heeded_s:
            self._burst_at_s = inf
        elif sample.now_s - self._burst_at_s > ANSWER_ROUNDS * delay.round_s:
            if self._mean_loss > HEEDLESS_LOSS:
                self._heedless_at_s = sample.now_s
            self._burst_at_s = inf
        self.is_heedless = sample.now_s - self._heedless_at_s < HEEDLESS_FOR_S
