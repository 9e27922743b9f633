"""Loss, and the part of it that is the link's own.

Loss is congestion until a drain acquits it: what is still lost while every proxy holds back is the
background.
"""

from dataclasses import dataclass, field
from math import exp, sqrt

import cython

from warpproxy.congestion.model.sampler import Sample
from warpproxy.congestion.params import Params


@cython.cclass
@dataclass(eq=False)
class LossModel:
    params: Params
    ratio: float = 0
    #: The link's own loss as drains have shown it, and with what we assume until they have.
    acquitted: float = 0
    background: float = 0
    #: The ratio above the background, with ECN marks, less what chance and reordering explain.
    excess: float = 0
    #: The last sample's lost bytes, without an outage's.
    lost_bytes: float = 0
    #: All that were taken for lost, and have not turned up since.
    claimed_bytes: float = 0
    _packets: float = 0
    _ratio: float = 0
    _duplicated: float = 0
    _marked: float = 0
    _run: float = 1
    _calm_from_s: float = 0
    _calm_until_s: float = 0
    _calm_packets: float = 0
    _calm_lost_packets: float = 0
    _drain_packets: float = 0
    _drain_lost_packets: float = 0
    _most_ratio: float = 0
    _outage_bytes: float = 0
    _outage_until_s: float = 0
    _confirmed_bytes: float = 0
    #: When the sum of the claims was how much: its running minimum, oldest first.
    _claims: list[tuple[float, float]] = field(default_factory=list)

    def update(self, sample: Sample, round_s: float, window_bytes: float, has_room: bool) -> None:
        params = self.params
        # Silences that come one after another are timeouts, which loss itself has caused.
        is_outage = sample.follows_gap and not sample.follows_pause
        if is_outage and sample.now_s > self._outage_until_s + params.drain_every_s / 2:
            # An outage loses what was in flight, which says nothing about the rate.
            self._outage_bytes, self._outage_until_s = (
                window_bytes,
                sample.now_s + params.patience_lags * round_s,
            )
        # Heavy loss alone can pass for reordering. Real reordering comes with jitter.
        wait_s = min(round_s + sample.peak_jitter_s, params.window_jitters * sample.peak_jitter_s)
        wait_s *= sample.reordering
        self.lost_bytes = confirmed_bytes = self._confirm(sample, wait_s)
        if sample.now_s < self._outage_until_s and self.lost_bytes > 0:
            excused_bytes = min(self.lost_bytes, self._outage_bytes)
            self.lost_bytes -= excused_bytes
            self._outage_bytes -= excused_bytes
        lost = self.lost_bytes / sample.segment_bytes
        packets = sample.delivered_bytes / sample.segment_bytes + max(lost, 0)

        if packets:
            self._measure_ratio(sample, round_s, packets, lost)
        # A drain needs to know when the packets were lost, and not when that was confirmed.
        claimed = lost + (sample.lost_bytes - confirmed_bytes) / sample.segment_bytes
        self._measure_background(sample, packets - max(lost, 0) + max(claimed, 0), claimed)
        if has_room:
            # It may yet be a policer behind the queue, so only a little is excused.
            self.background = min(
                max(self.background, 2 * params.assumed_background), sample.max_loss
            )
        # Chance moves both ratios, and further where losses come in runs. What drains have shown
        # gets two standard errors, and what we only assume gets one. Slow senders always have few
        # packets, and in a crowd of them no more than the tolerated loss may pass for chance.
        variance = self._run * (self.background + 3 * self.acquitted) / max(self._packets, 1)
        variance += self.acquitted / (self._calm_packets + params.background_losses)
        # A packet that was only overtaken counts as lost until its duplicate is reported.
        doubt = min(sqrt(variance), params.tolerated_loss) + self._duplicated / 2
        self.excess = max(self.ratio - self.background - doubt, 0)
        self.excess += params.mark_weight * self._marked

    def _confirm(self, sample: Sample, wait_s: float) -> float:
        """The bytes that have now been missing for `wait_s`, and so were not just overtaken."""
        claims = self._claims
        self.claimed_bytes += sample.lost_bytes
        while claims and claims[-1][1] >= self.claimed_bytes:
            claims.pop()
        claims.append((sample.now_s, self.claimed_bytes))
        while claims[0][0] < sample.now_s - wait_s:
            del claims[0]
        before_bytes, self._confirmed_bytes = self._confirmed_bytes, claims[0][1]
        return self._confirmed_bytes - before_bytes

    def _measure_ratio(self, sample: Sample, round_s: float, packets: float, lost: float) -> None:
        params = self.params
        # A ratio is known as well as its count of losses, so a high one needs fewer packets.
        evidence = packets * max(self.ratio, 2 * params.target_loss)
        part = 1 - exp(-min(sample.span_s / round_s, evidence / params.ratio_losses))
        sent_bytes = packets * sample.segment_bytes
        self._ratio += (max(lost / packets, -1) - self._ratio) * part
        self._marked += (min(sample.marked_bytes / sent_bytes, 1) - self._marked) * part
        self._duplicated += (sample.duplicate_bytes / sent_bytes - self._duplicated) * part
        self._packets += packets - self._packets * part
        self.ratio = max(self._ratio, 0)
        if lost > 0:
            self._run += (min(lost, params.loss_rounds) - self._run) / params.loss_rounds

    def _measure_background(self, sample: Sample, packets: float, lost: float) -> None:
        params = self.params
        kept = exp(-sample.span_s / params.memory_s)
        trust: float = 0
        if self._calm_from_s < sample.sent_at_s < self._calm_until_s:
            # Needless repairs come in bursts, and their duplicates may return after the drain.
            needless = max(self._duplicated, self.ratio * sample.reordering / 4)
            trust = 1 / (1 + needless / params.tolerated_loss)
            evidence = trust * packets * max(self.background, 2 * params.assumed_background)
            kept *= exp(-evidence / params.background_losses)
        self._calm_packets = self._calm_packets * kept + trust * packets
        self._calm_lost_packets = self._calm_lost_packets * kept + trust * lost
        if trust:
            self._drain_packets += packets
            self._drain_lost_packets += max(lost, 0)
            # The link's own loss shows in every drain. More than this one allows was a crowd's.
            most_lost = self._drain_lost_packets + self._run
            most_lost += 2 * sqrt(self._run * most_lost)
            most_lost *= self._calm_packets / max(self._drain_packets, 1)
            self._calm_lost_packets = min(self._calm_lost_packets, most_lost)
            # One drain may have met a newcomer's startup, so heavy loss takes two to acquit.
            most_lost = self._most_ratio * (self._calm_packets + params.background_losses)
            self._calm_lost_packets = min(self._calm_lost_packets, most_lost)
        measured = max(self._calm_lost_packets, 0) / (self._calm_packets + params.background_losses)
        self.acquitted = min(measured, sample.max_loss)
        # The assumption fades as the calm packets outnumber those that it would lose one of.
        assumed = params.assumed_background / (1 + self._calm_packets * params.assumed_background)
        self.background = min(self.acquitted + assumed, sample.max_loss)

    def forget(self) -> None:
        """The losses so far have been answered."""
        self._ratio = self.ratio = self.background
        self._marked = self.excess = 0

    def acquit(self, from_s: float, until_s: float) -> None:
        """What is sent in this time meets no full buffer."""
        if from_s > self._calm_from_s + self.params.fade_s:
            shown = self._drain_lost_packets / max(self._drain_packets, 1)
            self._most_ratio = max(shown, self.acquitted) + 2 * self.params.tolerated_loss
            self._drain_packets = self._drain_lost_packets = 0
        self._calm_from_s, self._calm_until_s = from_s, until_s
