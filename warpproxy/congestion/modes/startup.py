"""Finds a first capacity: send well above the best delivery, until that stops growing.

Neither delay nor loss ends the search by itself, since nothing is known yet of the link's own.
Together they do, and so does more loss than any link may have of its own.
"""

from dataclasses import dataclass

from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import BACKOFF, INITIAL_PACKETS, STARTUP_GAIN
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Startup(Mode):
    _best_rate: float = 0
    _grown_rate: float = 0
    _grown_at_s: float = 0
    _grown_bytes: float = 0
    _round_ends_s: float = 0
    _flat_rounds: float = 0
    _was_strained: bool = False
    _lost_bytes: float = 0
    _delivered_bytes: float = 0

    def enter(self, reason: Reason) -> None:
        self._best_rate = self.model.capacity.rate if reason is Reason.FALSE_START else 0
        self._grown_rate = self._flat_rounds = 0
        self._lost_bytes = self._delivered_bytes = 0

    def on_sample(self) -> Reason | None:
        model = self.model
        params, sample, delay, capacity = model.params, model.sample, model.delay, model.capacity
        verdict = model.verdict
        round_s = delay.base_rtt_s + sample.peak_jitter_s + delay.interval_s
        # Jitter may not have shown yet, so the window covers some in any case.
        flight_s = max(round_s + sample.peak_jitter_s, params.longest_sample_s / 2)
        overflows = verdict.excess_loss > params.max_loss / 2
        is_strained = overflows or (
            verdict.is_congested and verdict.queue_s > sample.peak_jitter_s + delay.base_rtt_s / 2
        )
        # A few packets cannot strain a link, whatever becomes of them.
        is_bulk = capacity.newest_rate * round_s > INITIAL_PACKETS * sample.segment_bytes
        is_strained = is_strained and (sample.is_fed or is_bulk)
        self._count_flat_rounds(max(flight_s, params.longest_sample_s), is_strained)
        # Growth against a buffer that overflows is taken from whoever backs off.
        is_flooding = overflows and delay.is_sure and is_bulk
        if self._has_lost_too_much() or is_flooding or self._flat_rounds >= params.flat_rounds:
            capacity.restore(self._plateau_rate(round_s))
            model.end_startup()
            return Reason.FLAT
        initial_rate = INITIAL_PACKETS * sample.segment_bytes / round_s
        initial_rate *= max(sample.hungry_flows / STARTUP_GAIN, 1)
        self.rate = (2 if is_strained else STARTUP_GAIN) * max(self._best_rate, initial_rate)
        if overflows or (delay.is_sure and is_bulk and verdict.is_congested):
            self.rate = params.growth * max(self._best_rate, sample.segment_bytes)
            flight_s = round_s + sample.peak_jitter_s
        window_bytes = self._window_bytes(round_s, flight_s, initial_rate)
        self.flight_s = window_bytes / self.rate - sample.offset_s
        return None

    def _window_bytes(self, round_s: float, flight_s: float, initial_rate: float) -> float:
        """Twice the pipe doubles delivery, and bounds what the last round can lose."""
        params, sample, delay = self.model.params, self.model.sample, self.model.delay
        # Jitter holds a window up, so it calls for more. But a buffer may have to hold all of that.
        is_queued = self.model.verdict.queue_s > sample.peak_jitter_s + delay.base_rtt_s / 8
        extra = 0 if is_queued else params.beyond_jitters * sample.peak_jitter_s / delay.base_rtt_s
        rate = min(self.rate, (2 if is_queued else STARTUP_GAIN) * initial_rate)
        rate = max(rate, min(2 + extra, STARTUP_GAIN) * self._best_rate)
        most_bytes = 2 * max(self._best_rate, initial_rate) * (round_s + params.most_cushion_s)
        return min(rate * flight_s, most_bytes)

    def _has_lost_too_much(self) -> bool:
        """By the guard's measure, which no outage excuses. Overtaken packets pass for lost."""
        params, sample = self.model.params, self.model.sample
        self._lost_bytes += sample.lost_bytes
        self._delivered_bytes += sample.delivered_bytes
        few_bytes = 3 * INITIAL_PACKETS * sample.segment_bytes * max(sample.hungry_flows, 1)
        most_ratio = max(params.guard_of_max_loss * sample.max_loss, sample.reordering)
        return self._lost_bytes > max(most_ratio * self._delivered_bytes, few_bytes)

    def _count_flat_rounds(self, round_s: float, is_strained: bool) -> None:
        sample, capacity = self.model.sample, self.model.capacity
        self._best_rate = max(self._best_rate, capacity.newest_rate)
        if sample.follows_pause or not sample.is_fed:
            # A wait for data is no part of the plateau.
            self._grown_at_s, self._grown_bytes = sample.now_s, capacity.delivered_bytes
        if (
            not sample.follows_pause
            and self._best_rate >= self.model.params.growth * self._grown_rate
        ):
            self._grown_at_s, self._grown_bytes = sample.now_s, capacity.delivered_bytes
            self._grown_rate, self._flat_rounds = self._best_rate, 0
            self._round_ends_s, self._was_strained = sample.now_s + round_s, False
        self._was_strained |= is_strained
        if sample.now_s >= self._round_ends_s:
            # A sender with too little data proves nothing, unless the link showed the strain.
            self._flat_rounds += 2 if self._was_strained else bool(sample.hungry_flows)
            self._round_ends_s, self._was_strained = sample.now_s + round_s, False

    def _plateau_rate(self, round_s: float) -> float:
        """The best rate was a short sample and may be lucky. The plateau is a long one."""
        plateau_s = self.model.sample.now_s - self._grown_at_s
        if plateau_s < round_s:
            return self._best_rate
        capacity = self.model.capacity
        rate = (capacity.delivered_bytes - self._grown_bytes) / plateau_s
        # Repairs can stall the plateau.
        rate = max(rate, self._best_rate / STARTUP_GAIN, BACKOFF * capacity.top_rate)
        return min(rate, self._best_rate)
