"""Tells congestive loss from the link's own.

The background is the loss seen while we send below capacity. A cumulative sum of the losses above
it raises the alarm: shallow buffers and policers show in no other way.
"""

cimport cython
from libc.math cimport exp, sqrt

from warpproxy.congestion._classifier cimport ALL_CONGESTION, ALL_JITTER, Forced
from warpproxy.congestion._protocol cimport WARP_TIMED_OUT
from warpproxy.congestion._timeline cimport Bin, Timeline, Totals, clamp

DEFAULT_TOLERATED_RATIO = 0.1

# The sum grows on loss above 1.5 times the background: best for noticing that it has doubled.
cdef double ALLOWED_OF_BACKGROUND = 1.5
cdef double ALLOWED_RATIO = 0.001
# On a link that loses nothing, three packets are an alarm. Chance needs more room.
cdef double ALARM_PACKETS = 2.5
cdef double CHANCE_PACKETS = 5
# The background is the mean over this many packets, which gives 0.5% to within a fifth.
cdef double BACKGROUND_PACKETS = 6000
cdef double DUPLICATE_MEMORY_S = 2
cdef double SILENCE_S = 0.2


@cython.final
cdef class LossMeter:
    def __init__(self, Timeline timeline, int forced):
        self._timeline = timeline
        self._forced = <Forced>forced
        self.tolerated_ratio = DEFAULT_TOLERATED_RATIO

    cdef void update(self, double rtt_s, bint calm) noexcept:
        """Take in the newest bin. It is `calm` if it was sent below capacity."""
        cdef Bin *newest = self._timeline.back(0)
        cdef Totals *totals = &newest.totals
        cdef double segment_bytes = self._timeline.segment_bytes
        cdef double lost = (totals.lost_bytes - self._seen.lost_bytes) / segment_bytes
        cdef double packets = (
            (totals.delivered_bytes - self._seen.delivered_bytes) / segment_bytes + lost
        )
        cdef double elapsed_s = min(newest.end_s - self._seen_s, rtt_s)
        self.marked = totals.marked_bytes > self._seen.marked_bytes
        self._recent_duplicates *= exp(-elapsed_s / (2 * rtt_s))
        self._recent_duplicates += (
            (totals.duplicate_bytes - self._seen.duplicate_bytes) / segment_bytes
        )
        self._peak_duplicates = max(
            self._recent_duplicates, self._peak_duplicates * exp(-elapsed_s / DUPLICATE_MEMORY_S)
        )
        # An outage loses everything in flight, which says nothing about the rate.
        cdef bint silent = newest.end_s - self._seen_s > 2 * rtt_s + SILENCE_S
        self._seen, self._seen_s = totals[0], newest.end_s
        if self._timeline.flags & WARP_TIMED_OUT or silent and self._timeline.depth > 1:
            self._timed_out_s = newest.end_s
        if newest.sent_at_s < self._timed_out_s + rtt_s or self._forced == ALL_JITTER:
            self.forgive()
            return

        cdef double kept = exp(-max(packets, 0) / BACKGROUND_PACKETS)
        if calm and self._forced != ALL_CONGESTION:
            self._calm_lost_packets = self._calm_lost_packets * kept + lost
            self._calm_packets = self._calm_packets * kept + packets
        self.background_ratio = clamp(
            self._calm_lost_packets / max(self._calm_packets, 50), 0, self.tolerated_ratio
        )
        cdef double allowed_ratio = min(
            ALLOWED_OF_BACKGROUND * self.background_ratio + ALLOWED_RATIO, self.tolerated_ratio
        )
        if self._surplus_packets == 0:
            self.onset_s = newest.end_s - elapsed_s
        self._surplus_packets = max(self._surplus_packets + lost - allowed_ratio * packets, 0)
        self.alarmed = self._surplus_packets > ALARM_PACKETS + self.doubt_packets()

    cdef void forgive(self) noexcept:
        """The losses so far have been answered."""
        self._surplus_packets = 0
        self.alarmed = False

    cdef double doubt_packets(self) noexcept:
        """How many apparent losses chance and reordering can account for.

        A packet that was merely overtaken counts as lost until its duplicate is reported.
        """
        cdef double chance = CHANCE_PACKETS * min(self.background_ratio / ALLOWED_RATIO, 1)
        return chance + self._peak_duplicates + 2 * sqrt(self._peak_duplicates)

    cdef double excess_bytes(self, Totals *since) noexcept:
        """What was lost since then, beyond the background."""
        cdef Totals *totals = &self._timeline.totals
        cdef double lost_bytes = totals.lost_bytes - since.lost_bytes
        cdef double carried_bytes = totals.delivered_bytes - since.delivered_bytes + lost_bytes
        return max(lost_bytes - self.background_ratio * carried_bytes, 0)
