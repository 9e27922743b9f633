"""Gives each download a window: its share of the link's rate, times its RTT with a short queue.

The queue is the least delay that any busy download has above its base, since all of them cross the
downlink. While there is none, the windows are only kept within reach of what the senders use,
because a window that was offered cannot be taken back. Rates are bytes a second.
"""

from collections import deque
from collections.abc import Collection, Sequence
from math import inf

from warpproxy.congestion.sharing.maxmin import Claim, allocate
from warpproxy.downlink.download import Download
from warpproxy.downlink.target import Round, Target

SHORTEST_ROUND_S = 0.04
#: With fewer a sender waits for a delayed ACK.
_LEAST_SEGMENTS = 2
#: A target under zero leaves at least this part of each path filled.
_LEAST_FILLED = 0.25
#: An open window has room for this many times the rate, which slow start does not outgrow.
_OPEN_GAIN, _LEAST_OPEN_BYTES = 6, 256 << 10
#: The link's rate is the most that these last rounds have brought.
_RATE_ROUNDS = 4
#: The link is full after so many rounds with a queue of so many targets, and less growth than this.
_FULL_ROUNDS, _FULL_TARGETS, _GROWTH = 2, 1.5, 1.2
#: And so much of that queue's excess times its duration. A paced sender's overshoot is far less.
_FULL_BLOAT_S2 = 0.02
#: A round is an RTT. Until the windows hold, that may be overstated, so so many targets bound it.
_ROUND_TARGETS = 4
#: A round is calm if it has next to no queue, or a short one and less than this part of the rate.
_UNUSED_RATIO = 0.85
#: After so many calm rounds the windows widen by this much a round, and then open.
_CALM_ROUNDS, _WIDENING, _OPENING_ROUNDS = 1, 1.5, 6
#: An RTT sample counts for so many rounds, or if there is no such, for this long.
_FRESH_ROUNDS, _STALE_S = 3, 2
#: A download that takes less of its share is held back elsewhere. It gets room to double.
_USED_RATIO, _ROOM = 0.7, 2
_TRIM_GAIN, _LEAST_TRIM, _MOST_TRIM = 0.2, 0.75, 1.5


class Downlink:
    def __init__(self, now_s: float) -> None:
        self.target = Target()
        #: Whether the windows hold the queue down.
        self.is_holding = False
        #: The last round, and the rate that the link is taken to have.
        self.seen = Round(0, 0, 0)
        self._rate = 0.0
        self.round_s = SHORTEST_ROUND_S
        self._began_s = now_s
        self._rates = deque([0.0] * _RATE_ROUNDS, _RATE_ROUNDS)
        self._queues_s = deque([0.0], _RATE_ROUNDS)
        self._calm_rounds = self._full_rounds = 0
        self._bloat_s2 = 0.0

    @property
    def due_s(self) -> float:
        return self._began_s + self.round_s

    @property
    def _allowed_queue_s(self) -> float:
        return max(min(self.seen.queue_s, self.target.allowed_s), 0)

    def base_rtt_s(self, handshake_s: float) -> float:
        """For a new download, whose handshake has waited in the queue that we keep."""
        waited_s = self._allowed_queue_s if self.is_holding else 0
        return max(handshake_s - waited_s, handshake_s / 2)

    def steer(self, now_s: float, downloads: Collection[Download]) -> None:
        """Ends a round, and sets each download's window. To be called from `due_s` on."""
        if not downloads:
            self.is_holding = False
            self.target.expect_other_paths()
        # A silence tells nothing of the queue, so the round goes on.
        if self.is_holding and not any(each.round_bytes for each in downloads):
            self.round_s = now_s - self._began_s + SHORTEST_ROUND_S
            return
        span_s, self._began_s = now_s - self._began_s, now_s
        for each in downloads:
            each.end_round(span_s)
        self._rates.append(sum(each.rate for each in downloads))
        seen = self.seen = self._measure(now_s, span_s, downloads)
        # Senders that all pause empty the queue by themselves, and their rate is not the link's.
        if all(each.has_paused or not each.rate for each in downloads):
            self.is_holding, self._full_rounds, self._bloat_s2 = False, 0, 0
        self._decide(seen, span_s)
        most_s = inf if self.is_holding else _ROUND_TARGETS * self.target.queue_s
        self.round_s = max(seen.path_s + min(seen.queue_s, most_s), SHORTEST_ROUND_S)
        if downloads:
            self._set_windows(list(downloads))

    def _measure(self, now_s: float, span_s: float, downloads: Collection[Download]) -> Round:
        timed = _timed(now_s, span_s, downloads)
        queue_s = min((each.excess_s for each in timed), default=0)
        for each in timed:
            each.learn_path(queue_s, self._allowed_queue_s)
        rate = sum(each.mean_rate for each in downloads) or inf
        path_s = sum(each.path_s * each.mean_rate / rate for each in downloads)
        return Round(self._rates[-1], path_s, queue_s)

    def _decide(self, seen: Round, span_s: float) -> None:
        target = self.target
        self._queues_s.append(seen.queue_s)
        is_unused = seen.rate < _UNUSED_RATIO * self._rate and not target.has_rival
        calm_s = target.allowed_s if is_unused else target.least_s / 2
        is_calm = seen.queue_s < calm_s and not target.is_emptying
        self._calm_rounds = self._calm_rounds + 1 if is_calm else 0
        if self.is_holding and self._calm_rounds <= _CALM_ROUNDS:
            target.update(seen)
        else:
            target.rest(seen)
        if self.is_holding:
            self.is_holding = self._calm_rounds < _OPENING_ROUNDS
        else:
            excess_s = seen.queue_s - _FULL_TARGETS * target.queue_s
            is_full = excess_s > 0 and seen.rate < _GROWTH * self._rates[-2]
            self._full_rounds = self._full_rounds + 1 if is_full else 0
            self._bloat_s2 = self._bloat_s2 + excess_s * span_s if excess_s > 0 else 0
            if self._full_rounds >= _FULL_ROUNDS and self._bloat_s2 >= _FULL_BLOAT_S2:
                self.is_holding, self._full_rounds, self._bloat_s2 = True, 0, 0
                target.start(seen)
        if not target.is_amid_trial:
            # Without a long queue, a low rate is the senders' or the windows', and not the link's.
            may_fall = not self.is_holding or min(self._queues_s) > target.allowed_s
            self._rate = max(*self._rates, 0 if may_fall else self._rate)

    def _set_windows(self, downloads: Sequence[Download]) -> None:
        self._divide(downloads)
        for each in downloads:
            held_s = max(each.path_s + self.target.queue_s, _LEAST_FILLED * each.path_s)
            rtt_s = each.path_s + self._allowed_queue_s
            window_bytes = max(
                _OPEN_GAIN * each.peak_rate * max(rtt_s, SHORTEST_ROUND_S), _LEAST_OPEN_BYTES
            )
            each.resting_bytes = window_bytes
            if each.is_capped:
                window_bytes = min(window_bytes, each.share * rtt_s * each.trim)
            elif self.is_holding:
                window_bytes = min(window_bytes, each.share * held_s)
            each.window_bytes = max(window_bytes, _LEAST_SEGMENTS * each.segment_bytes)

    def _divide(self, downloads: Sequence[Download]) -> None:
        """What some leave of their shares goes to the others, and yet each has room to grow."""
        rate = self._rate * _WIDENING ** max(self._calm_rounds - _CALM_ROUNDS, 0)
        if not self.is_holding:
            rate = _OPEN_GAIN * max(self._rate, _LEAST_OPEN_BYTES / SHORTEST_ROUND_S)
        used_ratio = _USED_RATIO * min(self._rates[-1] / (self._rate or inf), 1)
        is_greedy = [each.mean_rate >= used_ratio * each.share for each in downloads]
        even_rate = rate / len(downloads)
        as_used = _allocate(downloads, is_greedy, [each.mean_rate for each in downloads], rate)
        with_room = _allocate(
            downloads,
            is_greedy,
            [max(_ROOM * each.mean_rate, even_rate) for each in downloads],
            rate,
        )
        for each, greedy, used, roomy in zip(downloads, is_greedy, as_used, with_room, strict=True):
            is_at_cap = each.is_capped and greedy and each.rate
            trim = each.trim * (each.share / each.rate) ** _TRIM_GAIN if is_at_cap else 1
            each.trim = min(max(trim, _LEAST_TRIM), _MOST_TRIM)
            claim = used if greedy else roomy
            each.share, each.is_capped = claim.rate, claim.is_held


def _timed(now_s: float, span_s: float, downloads: Collection[Download]) -> list[Download]:
    usable = [each for each in downloads if now_s - each.timed_at_s < _STALE_S]
    return [
        each for each in usable if now_s - each.timed_at_s < _FRESH_ROUNDS * max(span_s, each.rtt_s)
    ] or usable


def _allocate(
    downloads: Sequence[Download], is_greedy: Sequence[bool], demands: Sequence[float], rate: float
) -> list[Claim]:
    claims = [
        Claim(each.terms, each.host, 0, demand=inf if greedy else demand)
        for each, greedy, demand in zip(downloads, is_greedy, demands, strict=True)
    ]
    allocate(claims, {0: max(rate, 1)}, inf)
    return claims
