"""The metrics, from every collector in a module named *metrics.py.

Each collector is given a blank stand-in for the proxy. So it must yield its families even when
they have no samples.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from unittest.mock import MagicMock

from prometheus_client import Metric
from prometheus_client.registry import Collector

from scripts.reference.text import PACKAGE, bullets
from warpproxy.admin.bottleneck_metrics import MOST_SERIES


def section() -> Iterator[str]:
    yield "## Metrics"
    yield (
        "The usual `process_*` metrics are served too. `path` numbers the paths to one peer from "
        f"0. `bottleneck` is a place among the {MOST_SERIES} with the most paths, and not an id."
    )
    yield bullets(_entry(family) for family in sorted(_families(), key=lambda each: each.name))


def _entry(family: Metric) -> str:
    name = family.name + ("_total" if family.type == "counter" else "")
    if labels := ",".join(getattr(family, "_labelnames", ())):
        name += f"{{{labels}}}"
    return f"`{name}`: {family.documentation}"


def _families() -> Iterator[Metric]:
    for file in PACKAGE.rglob("*metrics.py"):
        name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        families = [family for each in _collectors(name) for family in each.collect()]
        named = set(re.findall(r'"(warpproxy_\w+)"', file.read_text()))
        if missing := named - {family.name for family in families}:
            raise ValueError(f"{name} must yield {min(missing)} even when it has no samples")
        yield from families


def _collectors(module: str) -> Iterator[Collector]:
    for kind in vars(importlib.import_module(module)).values():
        if hasattr(kind, "collect") and kind.__module__ == module:
            yield kind(*(_blank() for _ in inspect.signature(kind).parameters))


def _blank() -> MagicMock:
    blank = MagicMock()
    blank.runtime.config.admin.max_metric_paths = 0
    return blank
