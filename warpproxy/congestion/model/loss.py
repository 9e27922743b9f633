"""Loss, and the part of it that is the link's own.

Loss is congestion until a drain acquits it: what is still lost while every proxy holds back is the
background.
"""

from dataclasses import dataclass, field
from math import exp, sqrt

import cython

from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import MARK_WEIGHT

#: The ratio is a mean over a round, and over enough packets for so many losses at that ratio.
RATIO_LOSSES = 3
LEAST_RATIO = 0.014
#: The background is one over this many losses, which gives it to a fifth, and over so many seconds.
BACKGROUND_LOSSES = 30
BACKGROUND_MEMORY_S = 40
#: The background until drains have measured it, and while the buffer plainly has room.
ASSUMED_BACKGROUND = 0.005
ROOMY_BACKGROUND = 0.01
#: One drain may have met a newcomer's startup, so it acquits only this much more than the last.
MOST_ACQUITTED_AT_ONCE = 0.03
#: Slow senders always have few packets, and in a crowd of them no more may pass for chance.
MOST_CHANCE = 0.015
#: A drain in which this part of the packets is resent in vain counts half.
NEEDLESS_FOR_HALF_TRUST = 0.015
#: Heavy loss alone can pass for reordering, but no overtaken packet is more jitters late.
OVERTAKEN_JITTERS = 4
#: An outage's losses are found within so many rounds. Silences that follow each other within this
#: time are no outages but timeouts, which loss itself has caused.
OUTAGE_ROUNDS = 3
OUTAGES_APART_S = 1


@cython.cclass
@dataclass(eq=False)
class LossModel:
    ratio: float = 0
    #: The link's own loss as drains have shown it, and with what we assume until they have.
    acquitted: float = 0
    background: float = 0
    #: The ratio above the background, with ECN marks, less what chance and reordering explain.
    excess: float = 0
    #: What the last sample confirmed as lost, and all that was claimed and has not turned up.
    lost_bytes: float = 0
    claimed_bytes: float = 0
    _packets: float = 0
    _ratio: float = 0
    _duplicated: float = 0
    _marked: float = 0
    _calm_from_s: float = 0
    _calm_until_s: float = 0
    _calm_packets: float = 0
    _calm_lost_packets: float = 0
    _drain_packets: float = 0
    _drain_lost_packets: float = 0
    _most_ratio: float = 0
    _outage_bytes: float = 0
    _outage_until_s: float = 0
    #: When the sum of the claims was how much: its running minimum, oldest first.
    _claims: list[tuple[float, float]] = field(default_factory=lambda: [(0.0, 0.0)])

    def update(self, sample: Sample, round_s: float, window_bytes: float, has_room: bool) -> None:
        wait_s = min(round_s + sample.peak_jitter_s, OVERTAKEN_JITTERS * sample.peak_jitter_s)
        self.lost_bytes = self._confirm(sample, wait_s * sample.reordering)
        self._excuse_outage(sample, round_s, window_bytes)
        if sent_bytes := sample.delivered_bytes + max(self.lost_bytes, 0):
            self._measure_ratio(sample, round_s, sent_bytes)
        self._measure_background(sample)
        if has_room:
            # It may yet be a policer behind the queue, so only a little is excused.
            self.background = min(max(self.background, ROOMY_BACKGROUND), sample.max_loss)
        # What drains have shown gets two standard errors, and what we only assume gets one.
        chance = sqrt((self.background + 3 * self.acquitted) / max(self._packets, 1))
        # A packet that was only overtaken counts as lost until its duplicate is reported.
        doubt = min(chance, MOST_CHANCE) + self._duplicated / 2
        self.excess = max(self.ratio - self.background - doubt, 0) + MARK_WEIGHT * self._marked

    def forget(self) -> None:
        """The losses so far have been answered."""
        self._ratio = self.ratio = self.background
        self._marked = self.excess = 0

    def begin_drain(self) -> None:
        shown = self._drain_lost_packets / max(self._drain_packets, 1)
        self._most_ratio = max(shown, self.acquitted) + MOST_ACQUITTED_AT_ONCE
        self._drain_packets = self._drain_lost_packets = 0

    def acquit(self, from_s: float, until_s: float) -> None:
        """What is sent in this time meets no full buffer."""
        self._calm_from_s, self._calm_until_s = from_s, until_s

    def _confirm(self, sample: Sample, wait_s: float) -> float:
        """The bytes that have now been missing for `wait_s`, and so were not just overtaken."""
        claims = self._claims
        before_bytes: float = claims[0][1]
        self.claimed_bytes += sample.lost_bytes
        while claims and claims[-1][1] >= self.claimed_bytes:
            claims.pop()
        claims.append((sample.now_s, self.claimed_bytes))
        while claims[0][0] < sample.now_s - wait_s:
            del claims[0]
        return claims[0][1] - before_bytes

    def _excuse_outage(self, sample: Sample, round_s: float, window_bytes: float) -> None:
        """It loses what was in flight, which says nothing about the rate."""
        is_outage: bool = sample.follows_gap and not sample.follows_pause
        if is_outage and sample.now_s > self._outage_until_s + OUTAGES_APART_S:
            self._outage_bytes = window_bytes
            self._outage_until_s = sample.now_s + OUTAGE_ROUNDS * round_s
        if sample.now_s < self._outage_until_s and self.lost_bytes > 0:
            excused_bytes: float = min(self.lost_bytes, self._outage_bytes)
            self.lost_bytes -= excused_bytes
            self._outage_bytes -= excused_bytes

    def _measure_ratio(self, sample: Sample, round_s: float, sent_bytes: float) -> None:
        packets: float = sent_bytes / sample.segment_bytes
        # A ratio is known as well as its count of losses, so a high one needs fewer packets.
        evidence: float = packets * max(self.ratio, LEAST_RATIO)
        part: float = 1 - exp(-min(sample.span_s / round_s, evidence / RATIO_LOSSES))
        self._ratio += (max(self.lost_bytes / sent_bytes, -1) - self._ratio) * part
        self._marked += (min(sample.marked_bytes / sent_bytes, 1) - self._marked) * part
        self._duplicated += (sample.duplicate_bytes / sent_bytes - self._duplicated) * part
        self._packets += packets - self._packets * part
        self.ratio = max(self._ratio, 0)

    def _measure_background(self, sample: Sample) -> None:
        kept: float = exp(-sample.span_s / BACKGROUND_MEMORY_S)
        self._calm_packets *= kept
        self._calm_lost_packets *= kept
        is_calm: bool = self._calm_from_s < sample.sent_at_s < self._calm_until_s
        if is_calm and sample.now_s > self._outage_until_s:
            self._count_calm(sample)
        measured = max(self._calm_lost_packets, 0) / (self._calm_packets + BACKGROUND_LOSSES)
        self.acquitted = min(measured, sample.max_loss)
        # The assumption fades as the calm packets outnumber those that it would lose one of.
        assumed = ASSUMED_BACKGROUND / (1 + self._calm_packets * ASSUMED_BACKGROUND)
        self.background = min(self.acquitted + assumed, sample.max_loss)

    def _count_calm(self, sample: Sample) -> None:
        """A drain needs to know when the packets were lost, and not when that was confirmed."""
        lost = sample.lost_bytes / sample.segment_bytes
        packets = sample.delivered_bytes / sample.segment_bytes + max(lost, 0)
        # Needless repairs come in bursts, and their duplicates may return after the drain.
        needless = max(self._duplicated, self.ratio * sample.reordering / 4)
        trust = 1 / (1 + needless / NEEDLESS_FOR_HALF_TRUST)
        kept = exp(-trust * packets * max(self.background, ROOMY_BACKGROUND) / BACKGROUND_LOSSES)
        self._calm_packets = self._calm_packets * kept + trust * packets
        self._drain_packets += packets
        self._drain_lost_packets += max(lost, 0)
        # The link's own loss shows in every drain. More than this one allows was a crowd's.
        most_lost = self._drain_lost_packets + 1
        most_ratio = (most_lost + 2 * sqrt(most_lost)) / max(self._drain_packets, 1)
        self._calm_lost_packets = min(
            self._calm_lost_packets * kept + trust * lost,
            most_ratio * self._calm_packets,
            self._most_ratio * (self._calm_packets + BACKGROUND_LOSSES),
        )
