"""Metrics about the operator's groups. The config bounds their number."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from warpproxy.admin.link import ProxyLink

# The metric's name, the field of GroupStatus, its factor to base units, and the help text.
_GAUGES = (
    ("delivery_bytes_per_second", "delivery_rate_bps", 1 / 8, "Recent rate of acknowledged data."),
    ("cap_bytes_per_second", "cap_bps", 1 / 8, "The configured cap, if there is one."),
    ("guarantee_bytes_per_second", "guarantee_bps", 1 / 8, "The configured guarantee."),
    ("weight", "weight", 1, "The configured weight."),
    ("flows", "flows", 1, "Sockets in the group that were heard from in the last minute."),
)


class GroupCollector(Collector):
    def __init__(self, link: ProxyLink) -> None:
        self._congestion = link.runtime.congestion

    def collect(self) -> Iterator[Metric]:
        if not (groups := self._congestion.groups()):
            return
        delivered = CounterMetricFamily(
            "warpproxy_group_delivered_bytes", "Bytes that peers acknowledged.", labels=["group"]
        )
        for group in groups:
            delivered.add_metric([group.name], group.delivered_bytes)
        yield delivered
        for name, field, scale, text in _GAUGES:
            gauge = GaugeMetricFamily(f"warpproxy_group_{name}", text, labels=["group"])
            for group in groups:
                if (value := getattr(group, field)) is not None:
                    gauge.add_metric([group.name], value * scale)
            yield gauge
