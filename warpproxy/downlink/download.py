"""What is known of one download. Rates are bytes a second."""

from dataclasses import dataclass

from warpproxy.congestion.sharing.maxmin import Terms

#: The weight of a new round in the averages.
_RATE_GAIN, _OWN_DELAY_GAIN = 0.5, 0.15
#: The peak halves in 35 rounds.
_PEAK_DECAY = 0.98


@dataclass(eq=False)
class Download:
    terms: Terms
    host: int
    segment_bytes: int
    #: The least RTT. Until there are samples, it is the handshake's.
    base_rtt_s: float
    #: The answer: the most that its sender may have on the way.
    window_bytes: float = 0
    #: The window to leave it with when it falls idle.
    resting_bytes: float = 0
    #: What the window is meant to let through, and whether a group's cap is why.
    share: float = 0
    is_capped: bool = False
    #: Corrects a capped window for what whole segments and delayed ACKs take from it.
    trim: float = 1
    rate: float = 0
    mean_rate: float = 0
    peak_rate: float = 0
    #: The delay above its base that the other downloads do not have.
    own_delay_s: float = 0
    #: The latest sample, and its time.
    rtt_s: float = 0
    timed_at_s: float = float("-inf")
    round_bytes: int = 0
    #: Its sender ran out of data in this round.
    has_paused: bool = False

    def observe(
        self, now_s: float, arrived_bytes: int, rtt_s: float | None, *, has_paused: bool
    ) -> None:
        self.round_bytes += arrived_bytes
        self.has_paused = has_paused
        if rtt_s is not None:
            self.rtt_s = rtt_s
            self.timed_at_s = now_s

    def end_round(self, span_s: float) -> None:
        self.rate, self.round_bytes = self.round_bytes / span_s, 0
        self.mean_rate += _RATE_GAIN * (self.rate - self.mean_rate)
        self.peak_rate = max(self.rate, self.peak_rate * _PEAK_DECAY)

    def learn_path(self, queue_s: float, target_s: float) -> None:
        """Takes the shared queue, as it was measured from the bases so far."""
        own_s = min(self.excess_s - queue_s, self.base_rtt_s + target_s)
        self.base_rtt_s = min(self.base_rtt_s, self.rtt_s)
        self.own_delay_s += _OWN_DELAY_GAIN * (own_s - self.own_delay_s)

    @property
    def excess_s(self) -> float:
        return self.rtt_s - self.base_rtt_s

    @property
    def path_s(self) -> float:
        """Its RTT without the queue that all downloads share."""
        return self.base_rtt_s + self.own_delay_s
