"""Scores verdicts against the link's true queue, beside two naive classifiers. No I/O."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from warpbench.linkspec import LinkSpec, QueueInterval
from warpproxy.congestion.status import Verdict

CONGESTED_PART_OF_RTT = 0.25
_BANDS_PCT = (0, 55, 65, 75, 85, 95, 100)


class Reading(NamedTuple):
    """What the sender believed at one time."""

    time_s: float
    verdict: Verdict
    rtt_ms: float
    confidence: float | None = None


class Observation(NamedTuple):
    """One interval: the truth, and the reading at its end."""

    time_s: float
    congested: bool
    verdict: Verdict
    rtt_ms: float
    confidence: float | None = None


class Band(NamedTuple):
    """The verdicts that were given with a confidence in one range."""

    from_pct: int
    to_pct: int
    verdicts: int
    confidence_pct: float
    right_pct: float


@dataclass(frozen=True)
class Confusion:
    """Counts of intervals. A hit is congestion that was called congestion."""

    hits: int = 0
    misses: int = 0
    false_alarms: int = 0
    correct_rejections: int = 0

    def __add__(self, other: "Confusion") -> "Confusion":
        return Confusion(
            self.hits + other.hits,
            self.misses + other.misses,
            self.false_alarms + other.false_alarms,
            self.correct_rejections + other.correct_rejections,
        )

    @property
    def right_when_congested_pct(self) -> float | None:
        total = self.hits + self.misses
        return 100 * self.hits / total if total else None

    @property
    def right_when_uncongested_pct(self) -> float | None:
        total = self.correct_rejections + self.false_alarms
        return 100 * self.correct_rejections / total if total else None


def observe(
    link: LinkSpec, queue: Iterable[QueueInterval], readings: Sequence[Reading], interval_s: float
) -> list[Observation]:
    """Pairs each interval that carried packets with the reading nearest its end, if one is near.

    An interval is congested when its mean queue is more than a quarter of the base RTT.
    """
    times_s = [reading.time_s for reading in readings]
    observations = []
    for interval in queue:
        end_s = interval.start_s + interval_s
        after = bisect_left(times_s, end_s)
        near = [
            reading
            for reading in readings[max(after - 1, 0) : after + 1]
            if abs(reading.time_s - end_s) <= interval_s / 2
        ]
        if near and interval.arrived > interval.dropped:
            reading = min(near, key=lambda reading: abs(reading.time_s - end_s))
            threshold_ms = CONGESTED_PART_OF_RTT * link.base_rtt_ms(interval.start_s)
            congested = interval.queue_mean_ms > threshold_ms
            observations.append(Observation(end_s, congested, *reading[1:]))
    return observations


def _by_verdict(observations: Sequence[Observation]) -> Iterator[bool]:
    return (seen.verdict in (Verdict.CONGESTION, Verdict.BOTH) for seen in observations)


def _by_rtt_threshold(observations: Sequence[Observation]) -> Iterator[bool]:
    least_ms = math.inf
    for seen in observations:
        least_ms = min(least_ms, seen.rtt_ms or math.inf)
        yield seen.rtt_ms > (1 + CONGESTED_PART_OF_RTT) * least_ms


def _by_gradient_sign(observations: Sequence[Observation]) -> Iterator[bool]:
    previous_ms = math.inf
    for seen in observations:
        yield seen.rtt_ms > previous_ms
        previous_ms = seen.rtt_ms


CLASSIFIERS: dict[str, Callable[[Sequence[Observation]], Iterator[bool]]] = {
    "warpproxy": _by_verdict,
    "RTT threshold": _by_rtt_threshold,
    "gradient sign": _by_gradient_sign,
}


def score(runs: Iterable[Sequence[Observation]], from_s: float = 0) -> dict[str, Confusion]:
    """Each classifier's matrix, summed over the runs' intervals that end after `from_s`."""
    matrices = dict.fromkeys(CLASSIFIERS, Confusion())
    for observations in runs:
        for name, classify in CLASSIFIERS.items():
            pairs = [
                (seen.congested, called)
                for seen, called in zip(observations, classify(observations), strict=True)
                if seen.time_s > from_s
            ]
            cells = ((True, True), (True, False), (False, True), (False, False))
            matrices[name] += Confusion(*map(pairs.count, cells))
    return matrices


def calibration(observations: Sequence[Observation]) -> Iterator[Band]:
    """A verdict is right when it names congestion in a congested interval, and only then."""
    judged = [
        (100 * seen.confidence, called == seen.congested)
        for seen, called in zip(observations, _by_verdict(observations), strict=True)
        if seen.confidence is not None
    ]
    for least, most in pairwise(_BANDS_PCT):
        if band := [each for each in judged if least <= each[0] < most or each[0] == most == 100]:
            confidences, rights = zip(*band, strict=True)
            yield Band(least, most, len(band), fmean(confidences), 100 * fmean(rights))


def naming_delays_s(observations: Sequence[Observation], least_s: float = 0) -> list[float]:
    """For each queue that lasted `least_s`, the time until a verdict named it; inf if none did."""
    delays_s = []
    calls = zip(observations, _by_verdict(observations), strict=True)
    for congested, group in groupby(calls, lambda pair: pair[0].congested):
        episode = [(seen.time_s, called) for seen, called in group]
        if congested and episode[-1][0] - episode[0][0] >= least_s:
            named_s = next((time_s for time_s, called in episode if called), math.inf)
            delays_s.append(named_s - episode[0][0])
    return delays_s
