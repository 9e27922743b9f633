"""Which networks to bypass because the proxy loses there, and when to try them again."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from warpproxy.gain.estimate import Estimate
from warpproxy.gain.samples import Sample
from warpproxy.gain.tally import Comparison, Stratum

MOST_TRIALS = 4096
MOST_BYPASSED = 1024
#: Then a trial starts afresh, so that old wins cannot hide a new loss.
LONGEST_TRIAL_S = 6 * 3600
# A trial is judged after every sample, and at 95% chance alone would sooner or later end it.
_CONFIDENCE = 0.999
_TOLERATED_RATIO = 0.95


@dataclass(slots=True)
class _Trial:
    began_s: float
    comparison: Comparison = field(default_factory=Comparison)


class Trials:
    def __init__(self) -> None:
        #: Until when each network is bypassed.
        self.bypassed: dict[str, float] = {}
        self._trials: dict[str, _Trial] = {}

    def expire(self, now_s: float) -> list[str]:
        """Returns the networks whose turn has come again."""
        due = [network for network, until_s in self.bypassed.items() if until_s <= now_s]
        for network in due:
            del self.bypassed[network]
        return due

    def judge(
        self, samples: Iterable[Sample], holdout_percent: float, now_s: float, retry_after_s: float
    ) -> dict[str, Estimate]:
        """Returns the networks that are bypassed from now on, with the evidence."""
        changed = {}
        for sample in samples:
            if (network := sample.network) not in self.bypassed:
                comparison = changed[network] = self._trial(network, now_s).comparison
                groups = comparison.strata[Stratum(holdout_percent, sample.is_upload)]
                groups[sample.is_proxied].add(sample)
        lost = {}
        for network, comparison in changed.items():
            if len(self.bypassed) < MOST_BYPASSED and (evidence := _loss(comparison)):
                lost[network] = evidence
                self.bypassed[network] = now_s + retry_after_s
                self._trials.pop(network, None)
        return lost

    def _trial(self, network: str, now_s: float) -> _Trial:
        trial = self._trials.pop(network, None)
        if trial is None or now_s - trial.began_s > LONGEST_TRIAL_S:
            trial = _Trial(now_s)
        if len(self._trials) >= MOST_TRIALS:
            del self._trials[next(iter(self._trials))]  # the longest unused
        self._trials[network] = trial
        return trial


def _loss(comparison: Comparison) -> Estimate | None:
    """A bypass takes both directions, so a loss in one counts only if the other does not win."""
    ways = (comparison.one_way(is_upload=is_upload) for is_upload in (True, False))
    known = [each for way in ways if (each := way.estimate(lambda tally: tally.rate, _CONFIDENCE))]
    if any(estimate.low > 1 for estimate in known):
        return None
    return next((estimate for estimate in known if estimate.high < _TOLERATED_RATIO), None)
