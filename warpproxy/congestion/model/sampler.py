"""Sums the reports of a bottleneck's flows into samples, a few in each round."""

from dataclasses import dataclass, field

import cython

from warpproxy.congestion.params import Params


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
    sent_bytes: float = 0
    delivered_bytes: float = 0
    #: Less what turned out to have arrived, so it can be negative.
    lost_bytes: float = 0
    duplicate_bytes: float = 0
    marked_bytes: float = 0
    segment_bytes: float = 1
    #: The most background loss that the operator allows for.
    max_loss: float = 0
    #: Flows that only our orders hold back. They were there when this was sent, too, if `is_fed`.
    hungry_flows: int = 0
    is_fed: bool = False
    #: Nothing that was sent for a while has arrived: the senders paused, or the link did.
    follows_gap: bool = False
    follows_pause: bool = False


@cython.cclass
@dataclass(eq=False)
class Sampler:
    params: Params
    #: The last one closed.
    sample: Sample
    _open: Sample = field(default_factory=Sample)
    _weight: float = 0
    _hungry_at_s: float = 0
    _heard_at_s: float = 0
    _silence_s: float = 0

    def count(
        self,
        now_s: float,
        sent_bytes: float,
        delivered_bytes: float,
        lost_bytes: float,
        duplicate_bytes: float,
        marked: float,
    ) -> None:
        sample = self._open
        self._silence_s = max(self._silence_s, now_s - self._heard_at_s)
        self._heard_at_s = now_s
        sample.delivered_bytes += delivered_bytes
        sample.sent_bytes += sent_bytes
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
            self._hungry_at_s = now_s
        if not self._weight or now_s - last.now_s < interval_s:
            return False
        sample.now_s = now_s
        sample.span_s = now_s - last.now_s
        sample.sent_span_s = sample.sent_at_s - last.sent_at_s
        sample.hungry_flows = hungry_flows
        sample.is_fed = self._hungry_at_s >= sample.sent_at_s
        # Flows send in pairs, and those of a slow link may all do so at once.
        pairs_s = 2 * max(hungry_flows, 1) * sample.segment_bytes / rate
        sample.report_s = max(report_s, pairs_s)
        gap_s = self.params.gap_reports * sample.report_s + sample.peak_jitter_s
        sample.follows_gap = min(self._silence_s, sample.sent_span_s) > gap_s or not last.sent_at_s
        sample.follows_pause = sample.follows_gap and not last.hungry_flows
        self.sample, self._open = sample, Sample()
        self._weight = self._silence_s = 0
        return True
