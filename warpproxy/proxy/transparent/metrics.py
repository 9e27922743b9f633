"""Capture's state as Prometheus metrics."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric


class CaptureCollector:
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator["Metric"]:
        # Not at start-up, which has no time for it.
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        status = self._status()
        yield GaugeMetricFamily(
            "warpproxy_capture_active",
            "Whether new connections are captured. If not, they go direct.",
            int(status["state"] == "capturing"),
        )
        yield GaugeMetricFamily(
            "warpproxy_capture_held_syns",
            "Connections between their held SYN and the relay.",
            status["held_syns"],
        )
        yield GaugeMetricFamily(
            "warpproxy_capture_max_held_syns",
            "The held SYNs at which new connections go direct.",
            status["max_held_syns"],
        )
        outcomes = CounterMetricFamily(
            "warpproxy_capture_handshakes", "Held SYNs by how they ended.", labels=["outcome"]
        )
        for outcome, count in status["handshakes"].items():
            outcomes.add_metric([outcome], count)
        yield outcomes
