"""What the divider keeps count of: each group, and the flows that get the same orders."""

from dataclasses import dataclass
from math import exp, inf

import cython

from warpproxy.congestion.sharing.bottleneck import Bottleneck
from warpproxy.congestion.sharing.maxmin import Terms
from warpproxy.congestion.sharing.path import Path

#: What was sent above a cap is made up for in about this time.
_REPAY_S = 0.5
#: Reports come in heaps, and a heap of this much time at the cap is no excess.
_CREDIT_S = 0.1
#: The part of the cap that is left however deep the debt, which is remembered up to this many
#: seconds at the cap.
_LEAST_OF_CAP = 0.05
_MOST_DEBT_S = 2
_RATE_MEMORY_S = 1
#: A portion lends what it leaves, once it uses less than this part of its rate for about this long.
_SLACK_BELOW = 0.8
_USE_MEMORY_S = 0.1


@cython.cclass
@dataclass(eq=False)
class Account:
    """A group's, or the uplink's. New flows send before they have orders, and that is a debt."""

    terms: Terms
    cap: float = inf
    flows: int = 0
    hungry_flows: int = 0
    delivered_bytes: float = 0
    #: What the last division gave it.
    given_rate: float = 0
    debt_bytes: float = 0
    _settled_s: float = 0
    _settled_bytes: float = 0
    _recent_bytes: float = 0

    def settle(self, now_s: float) -> None:
        """Lower the cap of its terms by what it owes."""
        span_s: float = now_s - self._settled_s
        self._recent_bytes = self.delivery_rate(now_s) * _RATE_MEMORY_S
        self._settled_s, self._settled_bytes = now_s, self.delivered_bytes
        cap: float = self.cap
        if cap == inf:
            self.debt_bytes, self.terms.cap = 0, inf
            return
        owed_bytes: float = max(self.debt_bytes - cap * span_s, -cap * _CREDIT_S)
        self.debt_bytes = min(owed_bytes, cap * _MOST_DEBT_S)
        self.terms.cap = max(cap - max(self.debt_bytes, 0) / _REPAY_S, cap * _LEAST_OF_CAP)

    def delivery_rate(self, now_s: float) -> float:
        spans: float = max(now_s - self._settled_s, 1e-6) / _RATE_MEMORY_S
        new_bytes: float = (self.delivered_bytes - self._settled_bytes) * (1 - exp(-spans)) / spans
        return (self._recent_bytes * exp(-spans) + new_bytes) / _RATE_MEMORY_S

    def headroom(self) -> float:
        """The factor by which what it was given could grow."""
        return max(self.terms.cap / self.given_rate, 1) if self.given_rate else inf


@cython.cclass
@dataclass(eq=False)
class Portion:
    """The flows of one group and host at one bottleneck, which is None until they have reported."""

    id: int
    account: Account
    host: int
    bottleneck: Bottleneck | None
    #: Their path, if it has a `max_rate`.
    limited_path: Path | None
    flows: int = 0
    hungry_flows: int = 0
    #: Those that have reported lately.
    active_flows: int = 0
    #: Sent by all of them, and by those that are not hungry.
    sent_bytes: float = 0
    light_bytes: float = 0
    sent_rate: float = 0
    light_rate: float = 0
    #: What each may send now.
    ordered_rate: float = 0
    is_held: bool = False
    #: Since one of them last reported that it was not hungry.
    unsated_s: float = inf
    _allowed_rate: float = 0

    def measure(self, span_s: float) -> None:
        kept: float = exp(-span_s / _USE_MEMORY_S)
        senders: int = self.hungry_flows or min(self.active_flows, 1)
        self._allowed_rate = self._allowed_rate * kept + self.ordered_rate * senders * (1 - kept)
        self.sent_rate = self.sent_rate * kept + self.sent_bytes / span_s * (1 - kept)
        self.light_rate = self.light_rate * kept + self.light_bytes / span_s * (1 - kept)
        self.sent_bytes = self.light_bytes = 0
        self.unsated_s += span_s

    def is_slack(self) -> bool:
        """A sender of bursts looks hungry during each, and yet leaves most of its rate unused."""
        # One that never runs out of data may only be in a stall, so it needs more proof.
        part: float = _SLACK_BELOW if self.unsated_s < _RATE_MEMORY_S else _SLACK_BELOW / 2
        return self.hungry_flows > 0 and self.sent_rate < part * self._allowed_rate

    def demand(self) -> float:
        if not self.hungry_flows:
            return self.sent_rate if self.active_flows else 0
        if (path := self.limited_path) is None:
            return inf
        return self.light_rate + path.max_rate * self.hungry_flows / max(path.hungry_flows, 1)

    def flow_rate(self, rate: float) -> float:
        """Light flows that crowd the portion become hungry, once the even share falls to them."""
        even_rate: float = rate / max(self.active_flows, self.hungry_flows, 1)
        return max((rate - self.light_rate) / max(self.hungry_flows, 1), even_rate)
