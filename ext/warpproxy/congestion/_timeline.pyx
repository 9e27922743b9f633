"""A path's recent past, in bins of about a sixth of a round trip.

Each bin ties what came back to when it was sent, so that an effect can be laid beside its cause.
"""

cimport cython


@cython.final
cdef class Timeline:
    cdef void resume(self, double now_s) noexcept:
        """Sending starts after a pause, which no measurement may span."""
        self.depth = 0
        self._resumed_s = now_s
        self.totals.built_s = 0
        self._resumed_totals = self.totals

    cdef void add(self, double now_s, double acked_at_s, double rtt_s, double rtt_max_s) noexcept:
        """Close a bin at `now_s`, whose samples came at `acked_at_s` on average."""
        self.count += 1
        self.depth = min(self.depth + 1, BINS)
        cdef Bin *newest = self.back(0)
        newest.end_s = now_s
        newest.totals = self.totals
        newest.rtt_s = rtt_s
        newest.rtt_max_s = rtt_max_s
        newest.sent_at_s = acked_at_s - rtt_s

        cdef int age = self.age_at(newest.sent_at_s)
        cdef Bin *later = self.back(age)
        cdef Totals *before = &self._resumed_totals
        cdef double before_s = self._resumed_s
        if later.end_s <= newest.sent_at_s and age > 0:
            before, before_s = &later.totals, later.end_s
            later = self.back(age - 1)
        cdef Totals *after = &later.totals
        cdef double part = clamp(
            (newest.sent_at_s - before_s) / max(later.end_s - before_s, 1e-6), 0, 1
        )
        newest.sent_before_bytes = before.sent_bytes + part * (after.sent_bytes - before.sent_bytes)
        newest.starved_before_s = before.starved_s + part * (after.starved_s - before.starved_s)
        newest.slack_before_s = before.slack_s + part * (after.slack_s - before.slack_s)
        newest.built_before_s = before.built_s + part * (after.built_s - before.built_s)

    cdef double flight_time_s(self, double now_s, double flight_bytes) noexcept:
        """How long it took to send what is in flight: by Little's law, the mean delay.

        Time without data is left out, or a straggler would bring the whole gap with it.
        """
        cdef double oldest_bytes = self.totals.fresh_bytes - max(flight_bytes, 0)
        cdef double flight_s = 0, later_s = now_s, then_s, busy_s
        cdef Totals *later = &self.totals
        cdef Totals *then
        cdef int age
        for age in range(self.depth + (self.depth < BINS)):
            then_s, then = self._resumed_s, &self._resumed_totals
            if age < self.depth:
                then_s, then = self.back(age).end_s, &self.back(age).totals
            busy_s = later_s - then_s
            if later.fresh_bytes - then.fresh_bytes < 2 * self.segment_bytes:
                busy_s -= later.starved_s - then.starved_s
            if then.fresh_bytes < oldest_bytes:
                return flight_s + busy_s * (
                    (later.fresh_bytes - oldest_bytes) / (later.fresh_bytes - then.fresh_bytes)
                )
            flight_s += busy_s
            later_s, later = then_s, then
        return flight_s

    cdef double busy_s(self) noexcept:
        """Since the last pause."""
        return self.back(0).end_s - self._resumed_s

    cdef int age_at(self, double time_s) noexcept:
        """The newest bin that had ended by then, or else the oldest."""
        cdef int young = 0, old = self.depth - 1, middle
        while young < old:
            middle = (young + old) // 2
            if self.back(middle).end_s <= time_s:
                old = middle
            else:
                young = middle + 1
        return young

    cdef double level_s(self, int newest_age, int bins) noexcept:
        """The RTT's lower envelope over those bins."""
        cdef double rtts_s[BINS]
        cdef int index
        bins = max(min(bins, self.depth - newest_age), 1)
        for index in range(bins):
            rtts_s[index] = self.back(newest_age + index).rtt_s
        return lower_mean(rtts_s, bins)

    cdef double range_s(self, int oldest_age) noexcept:
        """From the lowest to the highest RTT since that bin."""
        cdef double highest_s = 0
        cdef int age
        for age in range(oldest_age + 1):
            highest_s = max(highest_s, self.back(age).rtt_s)
        return highest_s - self.back(self.lowest(0, oldest_age)).rtt_s

    cdef int lowest(self, int newest_age, int oldest_age) noexcept:
        """The age of the bin with the lowest RTT in that range."""
        cdef int age, best = newest_age
        for age in range(newest_age + 1, min(oldest_age + 1, self.depth)):
            if self.back(age).rtt_s < self.back(best).rtt_s:
                best = age
        return best

    cdef double delivery_rate(self, int oldest_age) noexcept:
        """Bytes a second since that bin, from floor to floor.

        Jitter only ever makes an ACK late. So at each end of the span the bin that is furthest
        ahead of the mean rate is the one that jitter has touched least.
        """
        cdef Bin *first = self.back(oldest_age)
        cdef Bin *last = self.back(0)
        cdef Bin *other
        cdef int age
        if last.end_s <= first.end_s:
            return 0
        cdef double rate = _rate_between(first, last)
        for age in range(1, oldest_age // 4 + 1):
            other = self.back(age)
            if _lead_bytes(other, last, rate) > 0:
                last = other
            other = self.back(oldest_age - age)
            if _lead_bytes(other, first, rate) > 0:
                first = other
        return _rate_between(first, last)

    cdef double starved_share(self, int oldest_age) noexcept:
        """For how much of the time in which those bins were sent the senders had no data."""
        cdef Bin *first = self.back(oldest_age)
        cdef Bin *last = self.back(0)
        cdef double span_s = max(last.sent_at_s - first.sent_at_s, 1e-6)
        return clamp((last.starved_before_s - first.starved_before_s) / span_s, 0, 1)


cdef inline double _rate_between(Bin *first, Bin *last) noexcept:
    cdef double delivered_bytes = last.totals.delivered_bytes - first.totals.delivered_bytes
    return delivered_bytes / max(last.end_s - first.end_s, 1e-6)


cdef inline double _lead_bytes(Bin *one, Bin *other, double rate) noexcept:
    cdef double delivered_bytes = one.totals.delivered_bytes - other.totals.delivered_bytes
    return delivered_bytes - rate * (one.end_s - other.end_s)
