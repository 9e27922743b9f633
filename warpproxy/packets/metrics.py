"""The packet path's state as Prometheus metrics."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from warpproxy.packets.service import Duty

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric


class PacketCollector:
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator["Metric"]:
        # Not at start-up, which has no time for it.
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        status = self._status()
        yield GaugeMetricFamily(
            "warpproxy_packets_active",
            "Whether the packet path is at work. If not, packets pass untouched.",
            int(status["state"] == Duty.ACTIVE),
        )
        held = GaugeMetricFamily(
            "warpproxy_packets_held_bytes", "What waits for an earlier packet.", labels=["service"]
        )
        events = CounterMetricFamily(
            "warpproxy_packets_events",
            "What the packet path has seen and done.",
            labels=["service", "event"],
        )
        partners = GaugeMetricFamily(
            "warpproxy_pair_partners", "The gateways that this one is paired with now."
        )
        for service, totals in status["services"].items():
            held.add_metric([service], totals.pop("held_bytes", 0))
            if "partners" in totals:
                partners.add_metric([], totals.pop("partners"))
            for event, count in totals.items():
                events.add_metric([service, event], count)
        yield from (held, events, partners)
