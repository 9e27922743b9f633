"""The control of downloads as Prometheus metrics."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric


class DownloadCollector:
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator["Metric"]:
        # Not at start-up, which has no time for it.
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        status = self._status()
        yield GaugeMetricFamily(
            "warpproxy_downlink_holding",
            "Whether downloads are held back to keep their queue short.",
            int(status["state"] == "holding"),
        )
        yield GaugeMetricFamily(
            "warpproxy_downlink_downloads", "The busy downloads.", status["downloads"]
        )
        yield GaugeMetricFamily(
            "warpproxy_downlink_queue_seconds",
            "The delay that all busy downloads have above their base RTT.",
            status["queue_us"] / 1e6,
        )
        yield GaugeMetricFamily(
            "warpproxy_downlink_target_seconds",
            "The delay that is allowed. It rises where less would cost throughput.",
            status["target_us"] / 1e6,
        )
        yield CounterMetricFamily(
            "warpproxy_downlink_over_limit",
            "Times that a download was left alone, because too many were busy.",
            status["over_limit"],
        )
        received = CounterMetricFamily(
            "warpproxy_downlink_received_bytes",
            "What busy downloads have brought, by group.",
            labels=["group"],
        )
        for group, count in status["group_bytes"].items():
            received.add_metric([group], count)
        yield received
