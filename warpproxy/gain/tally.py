"""Samples, added up by group."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from warpproxy.gain.estimate import Estimate, Moments, compare
from warpproxy.gain.samples import Sample


@dataclass(slots=True)
class Tally:
    bytes: int = 0
    contended: int = 0
    rate: Moments = field(default_factory=Moments)
    rtt: Moments = field(default_factory=Moments)
    connect: Moments = field(default_factory=Moments)

    def add(self, sample: Sample) -> None:
        self.bytes += sample.bytes
        self.contended += sample.is_contended
        self.rate.add(sample.rate_bps)
        self.rtt.add(sample.rtt_us)
        self.connect.add(sample.connect_us)


class Stratum(NamedTuple):
    """Samples that may be compared.

    Were two holdouts pooled, the hours with the larger one would weigh more in the direct group,
    and a difference between the hours would pass for a gain.
    """

    holdout_percent: float
    is_upload: bool


class Comparison:
    """Both groups of some traffic."""

    def __init__(self) -> None:
        #: For each stratum, by whether the group is proxied.
        self.strata: dict[Stratum, dict[bool, Tally]] = defaultdict(
            lambda: {True: Tally(), False: Tally()}
        )

    def group(self, *, is_proxied: bool) -> list[Tally]:
        return [groups[is_proxied] for groups in self.strata.values()]

    def estimate(
        self, quantity: Callable[[Tally], Moments], confidence: float = 0.95
    ) -> Estimate | None:
        pairs = ((quantity(each[True]), quantity(each[False])) for each in self.strata.values())
        return compare(pairs, confidence)

    def one_way(self, *, is_upload: bool) -> "Comparison":
        part = Comparison()
        part.strata.update(item for item in self.strata.items() if item[0].is_upload == is_upload)
        return part
