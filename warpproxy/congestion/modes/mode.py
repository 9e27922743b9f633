"""What the modes have in common. They set gains and bounds, and never an estimate.

    startup --> drain <---- every two seconds, or a queue that stays ----+
                 | |                                                     |
                 | +--- the queue went, or was none ---> cruise ---------+
                 |                                                       |
                 +--- it stayed twice: a rival's ------> compete --------+

Cruise gives way to `ride` while the capacity comes and goes.
A path within the site stays `local`, unpaced, until it loses or queues.
"""

from dataclasses import dataclass

from warpproxy.congestion.model.estimates import Estimates, Intent
from warpproxy.congestion.reasons import Reason


@dataclass(slots=True, eq=False)
class Mode:
    """Its orders are a rate, and the delay that the window covers at that rate."""

    model: Estimates
    rate: float = 0
    flight_s: float = 0

    def intent(self) -> Intent:
        return Intent.STEADY

    def report_s(self) -> float:
        """How often the flows should report."""
        return self.model.delay.interval_s

    def enter(self, reason: Reason) -> None:
        """The next call is `on_sample`, with the same sample."""

    def on_sample(self) -> Reason | None:
        """Renew the orders, or say why it is another mode's turn."""
        raise NotImplementedError
