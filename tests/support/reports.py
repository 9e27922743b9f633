"""Made-up reports, for the engine."""

from warpbench.sim.simulation import CLOCK_START_US
from warpproxy.congestion import Report
from warpproxy.congestion.engine import Engine
from warpproxy.congestion.kernel._board import BOARD_BYTES, Board
from warpproxy.congestion.report import ReportFlag

#: 96 Mbit/s over 40 ms.
ORDINARY = Report(
    time_us=CLOCK_START_US,
    span_us=5000,
    flags=ReportFlag.HUNGRY,
    sent_bytes=60_000,
    delivered_bytes=60_000,
    rtt_samples=20,
    rtt_min_us=40_000,
    rtt_mean_us=41_000,
    rtt_max_us=42_000,
    in_flight_bytes=500_000,
)


def steering_engine(**options):
    return Engine(Board(bytearray(BOARD_BYTES)), **options)
