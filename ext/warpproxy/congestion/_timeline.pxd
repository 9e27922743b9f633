cdef enum:
    BINS = 256


cdef inline double clamp(double value, double low, double high) noexcept nogil:
    return low if value < low else high if value > high else value


cdef inline double lower_mean(const double *values, int count) noexcept nogil:
    """The mean of the values that are not above the mean. Jitter's long tail cannot reach it."""
    cdef double mean = 0, lower_sum = 0
    cdef int index, lower_count = 0
    for index in range(count):
        mean += values[index]
    mean /= count
    for index in range(count):
        if values[index] <= mean:
            lower_sum += values[index]
            lower_count += 1
    return lower_sum / lower_count if lower_count else mean


# Running totals of a path.
cdef struct Totals:
    double sent_bytes
    double fresh_bytes       # sent for the first time
    double delivered_bytes
    double lost_bytes        # net of what turned out to have arrived
    double duplicate_bytes
    double marked_bytes
    double starved_s         # time in which no flow had anything to send
    double slack_s           # link time that we left unused on purpose: the most a queue can fall
    double built_s           # no total: the queue that we have built, if the capacity is right


cdef struct Bin:
    double end_s
    Totals totals
    double rtt_s             # the mean of the bin's samples
    double rtt_max_s
    # When the packets behind those samples left, and some of the totals at that moment.
    double sent_at_s
    double sent_before_bytes
    double starved_before_s
    double slack_before_s
    double built_before_s


cdef class Timeline:
    cdef Bin _bins[BINS]
    cdef long count          # bins ever added
    cdef int depth           # bins at hand since the path was last idle
    cdef Totals totals       # up to the last report; the path adds to them
    cdef double _resumed_s
    cdef Totals _resumed_totals
    cdef double wall_clock_offset_s  # added to our time, gives one that other hosts share
    cdef double segment_bytes
    cdef double in_flight_bytes
    cdef double unreceived_s  # under reordering: the mean delay, with lost packets as late ones
    cdef bint backlogged     # some flow has data waiting
    cdef unsigned flags      # of the reports in the newest bin

    cdef inline Bin *back(self, int age) noexcept:
        return &self._bins[(self.count - 1 - age) & (BINS - 1)]

    cdef void resume(self, double now_s) noexcept
    cdef void add(self, double now_s, double acked_at_s, double rtt_s, double rtt_max_s) noexcept
    cdef double flight_time_s(self, double now_s, double flight_bytes) noexcept
    cdef double busy_s(self) noexcept
    cdef int age_at(self, double time_s) noexcept
    cdef double level_s(self, int newest_age, int bins) noexcept
    cdef double range_s(self, int oldest_age) noexcept
    cdef int lowest(self, int newest_age, int oldest_age) noexcept
    cdef double delivery_rate(self, int oldest_age) noexcept
    cdef double starved_share(self, int oldest_age) noexcept
