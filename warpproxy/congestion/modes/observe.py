"""Another algorithm sends, so the orders are only advice and no drain can measure the base."""

from dataclasses import dataclass

from warpproxy.congestion.model.estimates import Intent
from warpproxy.congestion.modes.mode import Mode
from warpproxy.congestion.params import DRAIN_GAIN
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Observe(Mode):
    _reason: Reason = Reason.OBSERVED_CLEAR

    def intent(self) -> Intent:
        return Intent.WATCH

    def enter(self, reason: Reason) -> None:
        self._reason = reason

    def on_sample(self) -> Reason | None:
        model = self.model
        is_congested = model.verdict.is_congested
        self.rate = model.capacity.rate * (DRAIN_GAIN if is_congested else 1)
        self.flight_s = model.flight_s()
        reason = Reason.OBSERVED_QUEUE if is_congested else Reason.OBSERVED_CLEAR
        return None if reason is self._reason else reason
