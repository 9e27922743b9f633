"""Metrics about bottlenecks: counts of all of them, and series for the widest few."""

import itertools
from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from warpproxy.admin.link import ProxyLink
from warpproxy.diagnosis.site import Link, UplinkState

MOST_SERIES = 16
# The metric's name, the field of BottleneckStatus, its factor to base units, and the help text.
_GAUGES = (
    ("capacity_bytes_per_second", "capacity_bps", 1 / 8, "Estimated capacity."),
    ("delivery_bytes_per_second", "delivery_rate_bps", 1 / 8, "Recent rate of acknowledged data."),
    ("queue_seconds", "queue_us", 1e-6, "Estimated queueing delay."),
    ("loss_ratio", "loss_ratio", 1, "Recent share of packets lost."),
    ("background_loss_ratio", "background_loss_ratio", 1, "The loss that sending less leaves."),
    ("flows", "flows", 1, "Sockets behind the bottleneck."),
    ("full", "is_full", 1, "1 while it can carry no more."),
    ("rivals", "has_rivals", 1, "1 while its queue is other traffic's."),
)


class BottleneckCollector(Collector):
    """Ids never come back, so the label is a place, which a bottleneck keeps while it is shown."""

    def __init__(self, link: ProxyLink) -> None:
        self._link = link
        self._places: dict[int, int] = {}

    def collect(self) -> Iterator[Metric]:
        survey = self._link.survey()
        is_full = survey.uplink.state is UplinkState.FULL
        yield GaugeMetricFamily("warpproxy_uplink_full", "1 while the uplink is full.", is_full)
        counts = GaugeMetricFamily("warpproxy_bottlenecks", "Known bottlenecks.", labels=["state"])
        for state, count in Counter(each.state for each in survey.bottlenecks.values()).items():
            counts.add_metric([state], count)
        yield counts

        far = (each for each in survey.bottlenecks.values() if each.state != "local")
        shown = {
            each.id: survey.links.get(each.id, Link(())).steadied(each)
            for each in itertools.islice(far, MOST_SERIES)
        }
        self._places = {key: place for key, place in self._places.items() if key in shown}
        free = sorted(set(range(MOST_SERIES)) - set(self._places.values()))
        newcomers = [key for key in shown if key not in self._places]
        self._places.update(zip(newcomers, free, strict=False))
        for name, field, scale, text in _GAUGES:
            gauge = GaugeMetricFamily(f"warpproxy_bottleneck_{name}", text, labels=["bottleneck"])
            for key, each in shown.items():
                gauge.add_metric([str(self._places[key])], getattr(each, field) * scale)
            yield gauge
