"""The figures of a relay run, and the targets that they are held against."""

from statistics import median
from typing import Literal, NamedTuple

from pydantic import BaseModel

from warpbench.contenders.relays import BYPASS, DIRECT, GATEWAY, OURS, PEERS, TPROXY
from warpbench.report.summary import Summary, Tone
from warpbench.results import Machine
from warpbench.workloads.staleness import RATES_MBPS

FORMAT_VERSION = 1


class RelayResults(BaseModel):
    version: int = FORMAT_VERSION
    kind: Literal["relay"] = "relay"
    command: list[str]
    machine: Machine
    versions: dict[str, str]
    #: By relay, then by figure: one value for each round.
    samples: dict[str, dict[str, list[float]]]

    def add(self, relay: str, figures: dict[str, float]) -> None:
        for key, value in figures.items():
            self.samples[relay].setdefault(key, []).append(value)

    def median(self, relay: str, key: str) -> float | None:
        values = self.samples.get(relay, {}).get(key)
        return median(values) if values else None


class Row(NamedTuple):
    key: str
    label: str
    required: float | None = None
    #: The requirement is a multiple of the best of these. With none it is absolute.
    against: tuple[str, ...] = ()
    more_is_better: bool = False
    #: Whose figure is judged.
    subject: str = OURS


_HAPROXY = ("haproxy",)
ROWS = (
    *(
        row
        for key, label in (("bulk_1_gbps", "1 flow, Gbit/s"), ("bulk_64_gbps", "64 flows, Gbit/s"))
        for row in (
            Row(key, label, 0.95, _HAPROXY, more_is_better=True),
            Row(key, "  captured", 0.75, (TPROXY,), more_is_better=True, subject=GATEWAY),
            Row(key, "  left alone", 0.9, (DIRECT,), more_is_better=True, subject=BYPASS),
        )
    ),
    Row("bulk_1_cpu_s_per_gb", "1 flow, CPU s/GB", 1.1, _HAPROXY),
    Row("bulk_64_cpu_s_per_gb", "64 flows, CPU s/GB", 1.1, _HAPROXY),
    Row("round_trip_p50_us", "round trip p50, us", 1.1, PEERS),
    Row("round_trip_p99_us", "round trip p99, us", 1, PEERS),
    Row("connections_per_s", "connections/s", 0.7, _HAPROXY, more_is_better=True),
    Row("connections_per_s", "  captured", 1, (TPROXY,), more_is_better=True, subject=GATEWAY),
    Row("connections_per_s", "  left alone", 0.9, (DIRECT,), more_is_better=True, subject=BYPASS),
    Row("connection_cpu_us", "CPU us per connection"),
    Row("connections_failed", "connections failed", 0),
    Row("connections_failed", "  captured", 0, subject=GATEWAY),
    Row("connect_added_p50_us", "half rate: added connect p50, us", subject=GATEWAY),
    Row("connect_added_p99_us", "half rate: added connect p99, us", 1000, subject=GATEWAY),
    Row("connect_captured_pct", "half rate: % captured", 99, more_is_better=True, subject=GATEWAY),
    Row("connect_first_bytes_p50_us", "half rate: first bytes wait p50, us", subject=GATEWAY),
    Row("connect_first_bytes_p99_us", "half rate: first bytes wait p99, us", 500, subject=GATEWAY),
    Row("light_added_p50_us", "300/s: added connect p50, us", subject=GATEWAY),
    Row("light_added_p99_us", "300/s: added connect p99, us", subject=GATEWAY),
    Row("light_first_bytes_p50_us", "300/s: first bytes wait p50, us", subject=GATEWAY),
    Row("light_first_bytes_p99_us", "300/s: first bytes wait p99, us", 500, subject=GATEWAY),
    Row("idle_900_bytes_per_flow", "900 idle: bytes each"),
    Row("idle_900_open_cpu_us_per_flow", "900 idle: CPU us to open each"),
    Row("idle_9000_bytes_per_flow", "9,000 idle: bytes each", 4096),
    Row("idle_9000_open_cpu_us_per_flow", "9,000 idle: CPU us to open each"),
    Row("idle_9000_descriptors_per_flow", "9,000 idle: descriptors each", 2),
    Row("idle_9000_cpu_pct", "9,000 idle: % of a core", 2),
    *(
        Row(f"age_{rate}_{key}", f"{rate} Mbit/s: {label}", required, (), more, GATEWAY)
        for rate in RATES_MBPS
        for key, label, required, more in (
            ("direct_ms", "age of data sent direct, ms", None, False),
            ("added_ms", "added age, median, ms", 120, False),
            ("added_p95_ms", "added age, p95, ms", 120, False),
            ("goodput_of_direct", "goodput / direct", 0.97, True),
        )
    ),
    Row("paths_control_cpu_pct", "1,000 paths: control, % of a core", 10),
    Row("paths_modelled", "1,000 paths: modelled"),
    Row("start_ready_s", "start: s to ready", 1),
    Row("start_rss_mb", "start: RSS, MB", 80),
)


def judge(results: RelayResults, row: Row) -> tuple[float, bool] | None:
    """Our figure, as a ratio if the row has peers, and whether it passes. None if unknown."""
    ours = results.median(row.subject, row.key)
    if ours is None or row.required is None:
        return None
    if row.against:
        peers = [value for peer in row.against if (value := results.median(peer, row.key))]
        if not peers:
            return None
        ours /= max(peers) if row.more_is_better else min(peers)
    return ours, ours >= row.required if row.more_is_better else ours <= row.required


def summarise(results: RelayResults) -> Summary:
    table = Summary("Medians", ["measure", *results.samples, "ratio", "required", "met"], 1)
    for row in ROWS:
        medians = [results.median(relay, row.key) for relay in results.samples]
        if all(value is None for value in medians) or (
            row.subject != OURS and row.subject not in results.samples
        ):
            continue
        cells = [row.label, *map(_number, medians), "", "", ""]
        tone: Tone = "plain"
        if judged := judge(results, row):
            ratio, met = judged
            required = f"{'>=' if row.more_is_better else '<='} {row.required:g}"
            cells[-3:] = [f"{ratio:.2f}" if row.against else "", required, "yes" if met else "NO"]
            tone = "good" if met else "bad"
        table.rows.append((cells, tone))
    return table


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
