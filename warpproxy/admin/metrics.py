"""Prometheus metrics, gathered at each scrape at a cost that does not depend on the flows."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from warpproxy.admin.api import RELEASE
from warpproxy.admin.bottleneck_metrics import BottleneckCollector
from warpproxy.admin.group_metrics import GroupCollector
from warpproxy.admin.interfaces import read_interfaces
from warpproxy.admin.link import ProxyLink
from warpproxy.admin.path_metrics import PathCollector


def build_registry(link: ProxyLink) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_ProxyCollector(link))
    registry.register(PathCollector(link))
    registry.register(BottleneckCollector(link))
    registry.register(GroupCollector(link))
    return registry


class _ProxyCollector(Collector):
    def __init__(self, link: ProxyLink) -> None:
        self._link = link
        self._runtime = link.runtime

    def collect(self) -> Iterator[Metric]:
        yield from self._state()
        yield from self._relay()
        yield from _interfaces()
        for collector in tuple(self._runtime.collectors):
            yield from collector.collect()

    def _state(self) -> Iterator[Metric]:
        sender = self._link.sender
        info = GaugeMetricFamily(
            "warpproxy_info",
            "The release, and the algorithm that sends.",
            labels=["version", "algorithm"],
        )
        info.add_metric([RELEASE, sender.algorithm], 1)
        yield info
        ready = self._runtime.why_not_ready() is None
        yield _gauge("ready", "1 while the proxy is fit to take new connections.", ready)
        yield _gauge(
            "observe_only", "1 if the proxy only reports what it would do.", sender.observe_only
        )
        yield _gauge(
            "reload_failed",
            "1 if the last reload was refused, so that an older config runs.",
            self._runtime.reload_problem is not None,
        )
        yield _gauge(
            "congestion_fallback",
            "1 if the eBPF algorithm could not be loaded and a stock one sends.",
            self._runtime.congestion.fallback_reason is not None,
        )
        yield _gauge(
            "timestamps_fallback",
            "1 if the rules for TCP timestamps are wanted and cannot be loaded.",
            self._runtime.timestamps_problem is not None,
        )

    def _relay(self) -> Iterator[Metric]:
        stats = self._runtime.relay.stats()
        relayed = {"to_server": stats.bytes_to_server, "to_client": stats.bytes_to_client}
        refused = {limit.value: count for limit, count in stats.refused.items()}
        yield _counters("relayed_bytes", "Bytes written to the other leg.", "direction", relayed)
        yield _counter("spliced_bytes", "Relayed bytes that were not copied.", stats.bytes_spliced)
        yield _gauge("flows", "Open flows.", stats.flows)
        yield _gauge("max_flows", "The limit on open flows.", stats.max_flows)
        yield _counter("flows_opened", "Flows opened.", stats.flows_opened)
        endings = "Flows ended: closed, reset, timeout, dial_failed, handed_over or let_go."
        yield _counters("flows_ended", endings, "outcome", stats.flows_ended)
        yield _counters(
            "flows_refused", "Connections refused or bypassed at a limit.", "limit", refused
        )
        yield _gauge("buffer_bytes", "Buffer memory that flows have reserved.", stats.buffer_bytes)
        yield _gauge("max_buffer_bytes", "The limit on buffer memory.", stats.max_buffer_bytes)
        yield _counter(
            "buffer_shortages", "Times that the limit cut a flow's buffers.", stats.buffer_shortages
        )
        yield _gauge("pipes", "Open pipes for splice().", stats.pipes)
        yield _gauge("max_pipes", "The limit on pipes.", stats.max_pipes)
        yield _counter(
            "pipe_shortages", "Times that data was copied for want of a pipe.", stats.pipe_shortages
        )
        yield _counter("flows_moved", "Busy flows moved between workers.", stats.flows_moved)
        yield _gauge("workers", "Relay threads.", stats.workers)


def _interfaces() -> Iterator[Metric]:
    interfaces = read_interfaces()
    for name, text in (
        ("bytes", "Bytes through an interface of the proxy's network namespace."),
        ("packets", "Packets through an interface."),
        ("errors", "Packets that an interface found or sent damaged: a bad link."),
        ("drops", "Packets that an interface dropped: a busy link or host."),
    ):
        family = CounterMetricFamily(
            f"warpproxy_interface_{name}", text, labels=["device", "direction"]
        )
        for counters in interfaces:
            family.add_metric([counters.device, counters.direction], getattr(counters, name))
        yield family


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"warpproxy_{name}", text, value=value)


def _counter(name: str, text: str, value: float) -> Metric:
    return CounterMetricFamily(f"warpproxy_{name}", text, value=value)


def _counters(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"warpproxy_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
