"""Small statistics."""

import math
from collections.abc import Sequence


def quantile(values: Sequence[float], part: float) -> float:
    """The least value that this part of the values does not exceed."""
    return sorted(values)[max(math.ceil(part * len(values)), 1) - 1]


def jain_index(rates: Sequence[float]) -> float:
    """1 when all are equal, 1/n when one has everything, and 0 when nothing moved."""
    squares = sum(rate * rate for rate in rates)
    return sum(rates) ** 2 / (len(rates) * squares) if squares else 0.0


def message_figures(times_ms: Sequence[float]) -> dict[str, float]:
    parts = {f"message_p{pct}_ms": quantile(times_ms, pct / 100) for pct in (50, 95, 99)}
    return {"message_mean_ms": sum(times_ms) / len(times_ms), **parts}
