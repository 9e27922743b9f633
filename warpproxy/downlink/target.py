"""Finds the shortest queue that costs no throughput, by trying wider and narrower windows.

On a full link that is ours alone, the window changes the delay and not the rate. If it does change
the rate, then the delay is jitter, a longer route or a rival's queue, and has to be allowed for.
A queue that outlasts nearly closed windows is a rival's, and then the senders are left to compete.
"""

from collections import deque
from enum import Enum, auto
from statistics import fmean
from typing import NamedTuple

#: The least target is a time, or a part of the RTT,
_LEAST_QUEUE_S, _LEAST_QUEUE_RTTS = 0.008, 0.15
#: or so many jitters. Jitter is how far the delay falls by itself in a round, as
#: a mean over these rounds. A larger fall than this is a queue's.
_JITTERS, _JITTER_ROUNDS, _LARGEST_FALL_S = 14, 24, 0.008
#: Busy hosts make this much of it, which needs no room.
_HOSTS_JITTER_S = 0.001
#: New downloads start as if so many rounds had shown at least this much.
_FIRST_JITTER_ROUNDS, _FIRST_JITTER_S = 6, 0.003
#: No trial runs while the windows are open, so what was found fades by this factor a round.
_UNTRIED_DECAY = 0.98
#: No buffer is this long.
_MOST_QUEUE_S = 4
#: A window takes a round to show, so a trial's first is not measured.
_TRIAL_ROUNDS, _RECOVERY_ROUNDS, _STEADY_ROUNDS = 3, 2, 6
#: Factors on what is in flight. A narrower trial halves the queue, as far as these allow.
_WIDER, _NARROWER, _NARROWEST = 1.25, 0.8, 0.6
#: A narrower window may cost throughput, so after each failure more trials are of wider ones.
_MOST_TRIALS_BETWEEN = 6
#: A change of rate counts if it is above this, and a part of the usual change between rounds.
_NOTABLE_RATIO, _NOISE_MARGIN, _NOISE_GAIN = 0.04, 0.5, 0.1
#: Under so many least targets there is little delay to save, so a doubt favours throughput.
_NEAR_LEASTS = 2
#: The windows allow for this many times an RTT that cannot be shortened. A rival's queue grows.
_SLACK, _SLACK_FOR_RIVAL = 1.15, 4
#: A queue is long when it is above the base RTT or the target, by so many least targets.
_LONG_LEASTS = 1.5
#: It is drained once it has been long for some rounds, and four times as many if that repeats.
_FIRST_PATIENCE_ROUNDS, _MOST_PATIENCE_ROUNDS = 7, 224
#: A drain leaves this part of the path filled. It has taken hold if the rate is down to this part.
_DRAIN_ROUNDS, _DRAINED_RTTS, _DRAINED_RATIO = 5, 0.25, 0.5
#: A rival keeps at least this part of the queue through a drain.
_RIVALS_RATIO = 0.25
#: A paced rival keeps no queue through a drain, but takes the link bit by bit. Then the queue stays
#: above so many targets, at this part of the rate, for more rounds than a slower link explains.
_SQUEEZED_TARGETS, _SQUEEZED_RATIO, _SQUEEZED_ROUNDS = 1.3, 0.85, 12
#: Beside a rival, the time from one try at a shorter queue to the next.
_RIVAL_S = 4


class Round(NamedTuple):
    """The downloads' bytes a second, and their RTT in its two parts."""

    rate: float
    path_s: float
    queue_s: float

    def queue_with(self, factor: float) -> float:
        """The queue that makes the RTT so many times as long."""
        return min(factor * (self.path_s + self.queue_s) - self.path_s, _MOST_QUEUE_S)


class Trial(Enum):
    NONE = auto()
    WIDER = auto()
    NARROWER = auto()
    DRAIN = auto()


class Target:
    def __init__(self) -> None:
        self.trial = Trial.NONE
        self.has_rival = False
        #: What the windows aim at now, and the least that they would outside a trial.
        self.queue_s = self.least_s = _LEAST_QUEUE_S
        #: What the trials have found necessary.
        self._found_s = 0.0
        self._drained_s = 0.0
        self._recent = deque([Round(0, 0, 0)], _TRIAL_ROUNDS)
        self._baseline_rate = self._noise_ratio = 0.0
        self._rate_before_long = self._rate_at_target = 0.0
        self._rounds = self._trials_between = self._trials_left = 0
        self._long_rounds = self._squeezed_rounds = 0
        self._jitter_rounds, self._jitter_s = _FIRST_JITTER_ROUNDS, _FIRST_JITTER_S
        self._patience_rounds = _FIRST_PATIENCE_ROUNDS

    @property
    def allowed_s(self) -> float:
        """The target outside a trial."""
        return max(self._found_s, self.least_s)

    @property
    def is_amid_trial(self) -> bool:
        """Whether the rate is of a trial's making, and so not the link's."""
        return self._rounds < 0 if self.trial is Trial.NONE else self._rounds > 0

    @property
    def is_emptying(self) -> bool:
        """Whether a trial may be why there is no queue."""
        return self.trial in (Trial.NARROWER, Trial.DRAIN) or self._rounds < 0

    def start(self, seen: Round) -> None:
        """Works down from a queue that nothing has held."""
        self.has_rival, self._trials_between, self._long_rounds = False, 0, 0
        self._baseline_rate = self._rate_before_long = seen.rate
        self._found_s = seen.queue_with(_SLACK)
        self._narrow(seen)

    def rest(self, seen: Round) -> None:
        """Takes a round in which the windows hold nothing back."""
        self._recent.append(seen)
        if seen.rate:
            self._learn_jitter(seen)
        self._found_s *= _UNTRIED_DECAY
        self._settle()

    def expect_other_paths(self) -> None:
        """For when all downloads have ended."""
        self._jitter_rounds = _FIRST_JITTER_ROUNDS
        self._jitter_s = max(self._jitter_s, _FIRST_JITTER_S)

    def _settle(self) -> None:
        self._begin(Trial.NONE, self.allowed_s)

    def _learn_jitter(self, seen: Round) -> None:
        fall_s = min(max(self._recent[-2].queue_s - seen.queue_s, 0), _LARGEST_FALL_S)
        self._jitter_rounds = min(self._jitter_rounds + 1, _JITTER_ROUNDS)
        self._jitter_s += (fall_s - self._jitter_s) / self._jitter_rounds
        for_jitter_s = _JITTERS * (self._jitter_s - _HOSTS_JITTER_S)
        self.least_s = max(_LEAST_QUEUE_S, _LEAST_QUEUE_RTTS * seen.path_s, for_jitter_s)

    def update(self, seen: Round) -> None:
        self._rounds += 1
        self._recent.append(seen)
        if self.trial is Trial.DRAIN:
            self._watch_drain(seen)
            return
        if seen.queue_s <= _SQUEEZED_TARGETS * self.allowed_s:
            self._squeezed_rounds, self._rate_at_target = 0, seen.rate
        elif seen.rate < _SQUEEZED_RATIO * self._rate_at_target:
            self._squeezed_rounds += 1
            # A link that has slowed stays there, so half of the rounds must show a second fall.
            if self._squeezed_rounds == _SQUEEZED_ROUNDS // 2:
                self._rate_at_target = seen.rate
        if seen.queue_s < min(seen.path_s, self.allowed_s) + _LONG_LEASTS * self.least_s:
            self._long_rounds = 0
            self._patience_rounds = max(self._patience_rounds - 1, _FIRST_PATIENCE_ROUNDS)
            self._rate_before_long = max(each.rate for each in self._recent)
        elif self.trial is not Trial.NARROWER:
            self._long_rounds += 1
        if self.trial is Trial.NONE:
            self._wait(seen)
        elif self._rounds >= _TRIAL_ROUNDS:
            self._judge(seen)

    def _begin(self, trial: Trial, queue_s: float) -> None:
        self.trial, self.queue_s, self._rounds = trial, queue_s, 0

    def _wait(self, seen: Round) -> None:
        if self._rounds > _RECOVERY_ROUNDS and seen.rate:
            # Rises stand for falls too, since a fall may be a rival's doing.
            rise_ratio = max(1 - self._recent[-2].rate / seen.rate, 0)
            self._noise_ratio += _NOISE_GAIN * (2 * rise_ratio - self._noise_ratio)
            self._learn_jitter(seen)
            self.queue_s = self.allowed_s
        self._baseline_rate = fmean(each.rate for each in self._recent)
        if self.has_rival:
            if self._rounds * (seen.path_s + seen.queue_s) >= _RIVAL_S:
                self._narrow(seen)
        elif self._long_rounds >= self._patience_rounds:
            self._long_rounds, self._drained_s = 0, min(each.queue_s for each in self._recent)
            self._patience_rounds = min(4 * self._patience_rounds, _MOST_PATIENCE_ROUNDS)
            self._begin(Trial.DRAIN, (_DRAINED_RTTS - 1) * seen.path_s)
        elif self._squeezed_rounds >= _SQUEEZED_ROUNDS:
            self._found_s = seen.queue_with(_WIDER)
            self._settle()
        elif self._rounds >= _STEADY_ROUNDS:
            self._trials_left -= 1
            (self._narrow if self._trials_left < 0 else self._widen)(seen)

    def _widen(self, seen: Round) -> None:
        self._begin(Trial.WIDER, seen._replace(queue_s=self.allowed_s).queue_with(_WIDER))

    def _narrow(self, seen: Round) -> None:
        """At the least target this empties the queue, which shows the base RTTs."""
        from_s = max(min(seen.queue_s, self._found_s), self.least_s)
        rtt_s = seen.path_s + from_s
        rtt_s = min(max(seen.path_s + from_s / 2, _NARROWEST * rtt_s), _NARROWER * rtt_s)
        queue_s = rtt_s - seen.path_s
        self._begin(
            Trial.NARROWER, max(queue_s, self.least_s) if self._found_s > self.least_s else queue_s
        )

    def _watch_drain(self, seen: Round) -> None:
        if seen.queue_s < max(_LONG_LEASTS * self.least_s, _RIVALS_RATIO * self._drained_s):
            self._recover(seen)
        elif self._rounds >= _DRAIN_ROUNDS:
            self.has_rival = seen.rate < _DRAINED_RATIO * self._rate_before_long
            self._recover(seen)

    def _judge(self, seen: Round) -> None:
        rate = fmean(each.rate for each in list(self._recent)[1:])
        margin = self._baseline_rate * (_NOTABLE_RATIO + _NOISE_MARGIN * self._noise_ratio)
        if self.trial is Trial.NARROWER:
            is_unmoved = self.has_rival and seen.queue_with(1 / _SLACK) > self.queue_s
            if self.queue_s < _NEAR_LEASTS * self.least_s:
                margin = self._baseline_rate * _NOTABLE_RATIO
            if rate < self._baseline_rate - margin or is_unmoved:
                self._trials_between = min(2 * self._trials_between + 1, _MOST_TRIALS_BETWEEN)
                self._trials_left = self._trials_between
                self._recover(seen)
            else:
                self._keep_narrower(seen)
        elif rate > self._baseline_rate + margin:
            needed_s = max(seen.queue_with(_SLACK), _NEAR_LEASTS * self.least_s)
            self._found_s = max(self._found_s, min(needed_s, self.queue_s))
            self._baseline_rate, self._trials_left = rate, min(self._trials_left, 1)
            self._widen(seen)
        else:
            self._settle()

    def _keep_narrower(self, seen: Round) -> None:
        is_least = self.queue_s <= self.least_s
        self._found_s = 0 if is_least else self.queue_s
        self.has_rival = False
        # An RTT under its base shows that the base had been measured in a queue.
        if is_least and min(each.queue_s for each in self._recent) > -_LEAST_QUEUE_S / 4:
            self._trials_left = self._trials_between = _MOST_TRIALS_BETWEEN
            self._recover(seen)
        else:
            self._trials_between = 0
            self._narrow(seen)

    def _recover(self, seen: Round) -> None:
        if self.has_rival:
            self._found_s = max(self._found_s, seen.queue_with(_SLACK_FOR_RIVAL))
        self._settle()
        self._rounds = -_RECOVERY_ROUNDS
