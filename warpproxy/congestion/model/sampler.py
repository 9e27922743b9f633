"""Sums the reports of a bottleneck's flows into samples, a few in each round."""

from dataclasses import dataclass, field

import cython

#: A rising queue is seen within a fraction of a round.
SAMPLES_PER_ROUND = 5
#: Reports come a little early as often as late, so a sample is due at this part of its interval.
DUE_OF_INTERVAL = 0.8
#: Silence for this many reports is a pause or an outage.
GAP_REPORTS = 4
#: Data that left at this part of the ordered rate was held back by us, and not by its senders.
PACED_OF_RATE = 0.75


@cython.cclass
@dataclass(eq=False)
class Sample:
    """What came back in the `span_s` before `now_s`. A delay is an RTT less its path's offset."""

    now_s: float = 0
    span_s: float = 0
    #: How long a flow takes to report and to hear new orders: a slow one waits for its next ACK.
    report_s: float = 0
    #: When the newest packet that was timed had been sent, and how long after the last sample's.
    sent_at_s: float = 0
    sent_span_s: float = 0
    #: Each path's lowest delay, and its offset and jitter, averaged over the paths.
    delay_s: float = 0
    offset_s: float = 0
    jitter_s: float = 0
    peak_jitter_s: float = 0
    #: False if only repairs came back that could not be timed, so the delay is a guess.
    is_timed: bool = False
    #: 1 if the paths reorder packets, and 0 if not.
    reordering: float = 0
    delivered_bytes: float = 0
    #: Less what turned out to have arrived, so it can be negative.
    lost_bytes: float = 0
    duplicate_bytes: float = 0
    marked_bytes: float = 0
    segment_bytes: float = 1
    #: The most background loss that the operator allows for.
    max_loss: float = 0
    #: Flows that only our orders hold back now, and whether none did when this was sent.
    hungry_flows: int = 0
    is_app_limited: bool = False
    #: Nothing that was sent for a while has arrived: the senders paused, or the link did.
    follows_gap: bool = False
    follows_pause: bool = False


@cython.cclass
@dataclass(eq=False)
class Sampler:
    #: The last one closed.
    sample: Sample
    _open: Sample = field(default_factory=Sample)
    hungry_at_s: float = 0
    _weight: float = 0
    _heard_at_s: float = 0
    _silence_s: float = 0

    def count(
        self,
        now_s: float,
        delivered_bytes: float,
        lost_bytes: float,
        duplicate_bytes: float,
        marked: float,
    ) -> None:
        sample = self._open
        self._silence_s = max(self._silence_s, now_s - self._heard_at_s)
        self._heard_at_s = now_s
        sample.delivered_bytes += delivered_bytes
        sample.lost_bytes += lost_bytes
        sample.duplicate_bytes += duplicate_bytes
        sample.marked_bytes += marked

    def time(self, path: Sample, weight: float) -> None:
        """Add one path's delay and jitter."""
        sample = self._open
        self._weight += weight
        part = weight / self._weight
        sample.sent_at_s += (path.sent_at_s - sample.sent_at_s) * part
        sample.delay_s += (path.delay_s - sample.delay_s) * part
        sample.offset_s += (path.offset_s - sample.offset_s) * part
        sample.jitter_s += (path.jitter_s - sample.jitter_s) * part
        sample.peak_jitter_s += (path.peak_jitter_s - sample.peak_jitter_s) * part
        sample.reordering += (path.reordering - sample.reordering) * part
        sample.is_timed = sample.is_timed or path.is_timed
        sample.max_loss += (path.max_loss - sample.max_loss) * part
        sample.segment_bytes += (path.segment_bytes - sample.segment_bytes) * part

    def close(
        self, now_s: float, interval_s: float, report_s: float, hungry_flows: int, rate: float
    ) -> bool:
        """True if there is a new sample. Flows report every `report_s`, and send at `rate`."""
        sample, last = self._open, self.sample
        if hungry_flows:
            self.hungry_at_s = now_s
        if not self._weight or now_s - last.now_s < DUE_OF_INTERVAL * interval_s:
            return False
        sample.now_s = now_s
        sample.span_s = now_s - last.now_s
        sample.sent_span_s = sample.sent_at_s - last.sent_at_s
        sample.hungry_flows = hungry_flows
        # A burst shorter than a round is over before an ACK can tell that it waited.
        paced_bytes = PACED_OF_RATE * rate * max(sample.sent_span_s, sample.span_s / 2)
        is_paced = sample.delivered_bytes > paced_bytes
        sample.is_app_limited = self.hungry_at_s < sample.sent_at_s and not is_paced
        # Flows send in pairs, and those of a slow link may all do so at once.
        pairs_s = 2 * max(hungry_flows, 1) * sample.segment_bytes / rate
        sample.report_s = max(report_s, pairs_s)
        gap_s = GAP_REPORTS * sample.report_s + sample.peak_jitter_s
        sample.follows_gap = min(self._silence_s, sample.sent_span_s) > gap_s or not last.sent_at_s
        sample.follows_pause = sample.follows_gap and not last.hungry_flows
        self.sample, self._open = sample, Sample()
        self._weight = self._silence_s = 0
        return True
