"""Scenario files: each TOML table names a topology, a link, a workload, contenders and targets."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationError, model_validator

from warpbench.contenders import CONTENDERS
from warpbench.errors import BenchError, first_problem, unknown
from warpbench.linkspec import MTU_BYTES, LinkSpec, Table, refuse_broken

FORMAT_VERSION = 1
BUNDLED = Path(__file__).parent / "scenarios"
WARMUP_S = 3.0
DEFAULT_CHURN_S = 3.0
MOST_FLOWS = 512
_MOST_LINKS = 64
_DEFAULT_TRANSFER_KB = 1000
_DELAY_LINE_KEYS = (
    *("rtt", "loss", "burst", "jitter", "reorder", "hold", "tail", "slot"),
    *("stall", "every", "rtt2", "at", "ack_loss"),
)
_BOTTLENECK_KEYS = ("rate", "buf", "police", "codel")

Stock = Literal["cubic", "bbr"]
Statistic = Literal["mean", "p50", "p95", "p99"]
Host = Literal["near_host", "near", "far", "far_host"]
Mode = Literal["forward", "gateway", "sidecar", "pair", "wireguard", "esp", "gtp"]

FLOWS = ("bulk", "transfers", "warm-transfers", "requests")
TRAINING = ("allreduce", "ddp")
COSTS = ("throughput", "round-trips", "connections", "connect-time", "idle", "start", "datagrams")
#: The workloads that each topology can carry.
TOPOLOGIES = {
    "site": FLOWS,
    "sites": (*FLOWS, *COSTS, "quic", "voice", "hosts", "staleness", "crowd", "soak"),
    "fleet": ("bulk",),
    "cluster": TRAINING,
    "hub": ("calls",),
}
# Keys, and the topologies or workloads on which they have an effect.
_KEYS_OF = {
    "senders peers light_peers peer_rtts separate both_ends against near far_sysctl": ("site",),
    "second_delay_line second_link far_link stock_buffers mtu": ("site",),
    "download rival": ("site", "sites"),
    "flows up offered churn download rival": FLOWS,
    "proxies client server tunnel wire": ("sites",),
    "gateways": ("fleet",),
    "ranks steps step_mb master_delay_s": TRAINING,
    "connections": ("throughput", "idle", "crowd", "calls"),
    "per_s": ("connect-time", "soak"),
    "host_flows host_offered": ("hosts",),
    "quic_algorithm": ("quic",),
}
#: A figure, or its ratio to or difference from a contender's: "gbps / haproxy".
BOUNDED = re.compile(r"(\w+)(?: ([/-]) (\S+))?")


class Scenario(Table):
    """docs/warpbench.md describes the keys that have no comment here."""

    topology: str = "site"
    link: LinkSpec = LinkSpec()
    workload: str = "bulk"
    contenders: tuple[str, ...] = ()
    duration_s: float = Field(default=20, ge=0.05, le=7 * 86400)
    proxy_args: tuple[str, ...] = ()
    config: str = ""

    transfer_kb: float = Field(default=_DEFAULT_TRANSFER_KB, ge=0.1, le=1_000_000)
    up: int = Field(default=0, ge=0, le=1_000_000_000)
    down: int = Field(default=1, ge=1, le=100_000)
    pause_ms: float = Field(default=0, ge=0, le=60_000)
    offered: float = Field(default=0, ge=0, le=1000)
    both_ends: bool = False
    separate: bool = False
    rival: Stock | None = None
    rivals: int = Field(default=1, ge=1, le=64)
    against: Stock | None = None
    download: Stock | None = None
    senders: int = Field(default=1, ge=1, le=16)
    peers: int = Field(default=1, ge=1, le=MOST_FLOWS)
    flows: int = Field(default=1, ge=1, le=MOST_FLOWS)
    light_peers: int = Field(default=0, ge=0, le=16)
    peer_rtts: tuple[Annotated[float, Field(ge=0, le=10_000)], ...] = ()
    churn: float = Field(default=0, ge=0, le=1)
    #: The mean time for which a flow that churns is there, and away.
    churn_s: float = Field(default=DEFAULT_CHURN_S, ge=0.5, le=3600)
    second_delay_line: LinkSpec | None = None
    second_link: LinkSpec | None = None
    far_link: LinkSpec | None = None
    near: LinkSpec | None = None
    far_sysctl: tuple[Annotated[str, Field(pattern=r"^net(\.[\w-]+)+=.+$")], ...] = ()
    freeze_s: tuple[NonNegativeFloat, PositiveFloat] | None = None
    stock_buffers: bool = False
    mtu: int = Field(default=MTU_BYTES, ge=1280, le=9000)

    proxies: dict[Host, Mode] = Field(default={"near": "gateway"})
    client: Host = "near_host"
    server: Host = "far_host"
    tunnel: Literal["", "vxlan", "ipsec", "wireguard", "esp", "gtp"] = ""
    wire: bool = False
    gateways: int = Field(default=3, ge=1, le=16)
    ranks: int = Field(default=2, ge=2, le=16)
    steps: int = Field(default=5, ge=1, le=1_000_000)
    #: The size of the tensor or the model. A job lasts for `steps`, and at least for the duration.
    step_mb: float = Field(default=4, ge=0.001, le=1000)
    master_delay_s: float = Field(default=0, ge=0, le=120)
    #: Flows of `throughput` and `idle`, peers of `crowd`, or sites of a hub.
    connections: int = Field(default=1, ge=1, le=60_000)
    #: New connections a second.
    per_s: float = Field(default=0, ge=0, le=100_000)
    host_flows: tuple[Annotated[int, Field(ge=1, le=256)], Annotated[int, Field(ge=0, le=256)]] = (
        1,
        1,
    )
    #: Mbit/s that the first host sends, if not all that it can.
    host_offered: NonNegativeFloat = 0
    quic_algorithm: Literal["cubic", "reno", "bbr"] = "cubic"

    at_least: dict[str, float] = Field(default_factory=dict)
    at_most: dict[str, float] = Field(default_factory=dict)
    goodput: NonNegativeFloat | None = None
    of_bbr: NonNegativeFloat | None = None
    of_cubic: NonNegativeFloat | None = None
    #: A download's goodput as a multiple of the same download's with no proxy.
    of_direct: NonNegativeFloat | None = None
    of_best: dict[Statistic, PositiveFloat] = Field(default_factory=dict)
    queue_p95_ms: NonNegativeFloat | None = None
    queue_of_bbr: NonNegativeFloat | None = None
    drop_pct: NonNegativeFloat | None = None
    #: Drops may reach this multiple of the direct sender's, where that is more than `drop_pct`.
    drop_of_bbr: NonNegativeFloat | None = None
    drop_of_cubic: NonNegativeFloat | None = None
    #: The longest that a flow may deliver nothing, unless direct CUBIC's wait that long too.
    no_progress_s: NonNegativeFloat | None = None
    share: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    jain: NonNegativeFloat | None = None
    #: Goodput as a part of what the rate allows, on the emptier of two links.
    fill: NonNegativeFloat | None = None
    #: Time from connect() to the last byte, as a multiple of the direct sender's.
    transfer_of_bbr: NonNegativeFloat | None = None
    transfer_of_cubic: NonNegativeFloat | None = None
    transfer_p95_of_bbr: NonNegativeFloat | None = None
    transfer_p95_of_cubic: NonNegativeFloat | None = None
    request_p99_ms: NonNegativeFloat | None = None
    #: From the first new ACK after an outage until 80% of the earlier rate is back.
    recovery_s: NonNegativeFloat | None = None
    #: The part of the time in which every peer's verdict is jitter.
    reads_jitter: NonNegativeFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_seconds(cls, table: object) -> object:
        if not isinstance(table, Mapping) or "seconds" not in table:
            return table
        if "duration_s" in table:
            raise ValueError("seconds and duration_s are the same: keep one")
        return {"duration_s" if key == "seconds" else key: table[key] for key in table}

    @model_validator(mode="after")
    def _refuse_parts_that_do_not_fit(self) -> Self:
        if self.topology not in TOPOLOGIES:
            raise ValueError(unknown("topology", self.topology, TOPOLOGIES))
        if self.workload not in (workloads := TOPOLOGIES[self.topology]):
            raise ValueError(unknown(f"workload for {self.topology}", self.workload, workloads))
        given = self.model_dump(exclude_defaults=True)
        for keys, users in _KEYS_OF.items():
            for key in sorted(given.keys() & keys.split()):
                if self.topology not in users and self.workload not in users:
                    raise ValueError(f"{key} needs the topology or workload {' or '.join(users)}")
        bounds = [BOUNDED.fullmatch(key) for key in (*self.at_least, *self.at_most)]
        for name in (*self.contenders, *(found[3] for found in bounds if found and found[3])):
            if name not in CONTENDERS:
                raise ValueError(unknown("contender", name, CONTENDERS))
        rules = {
            'a bound is on "FIGURE", "FIGURE / CONTENDER" or "FIGURE - CONTENDER"': None in bounds,
            "duration_s must lie between 0.5 and 3600": (
                self.workload in FLOWS and not 0.5 <= self.duration_s <= 3600
            ),
            f"wire goes with the workloads {', '.join(COSTS)}": (
                self.wire != (self.workload in COSTS)
            ),
            "wire and hub have no link": "link" in given and (self.wire or self.topology == "hub"),
            "a hub takes at most 250 connections": self.topology == "hub"
            and self.connections > 250,
            "soak needs per_s": self.workload == "soak" and not self.per_s,
            "proxies names no host": not self.proxies,
        }
        refuse_broken(rules)
        return self

    @model_validator(mode="after")
    def _refuse_what_cannot_be_played(self) -> Self:
        line, far = self.second_delay_line, self.far_link
        split = line or self.second_link
        others = self.rival or self.against or self.light_peers
        least_bucket_kb = min((link.police_kb for link in self.links if link.police_kb), default=0)
        rules = {
            "second_delay_line needs senders = 2": line and self.senders != 2,
            f"second_delay_line takes only {', '.join(_DELAY_LINE_KEYS)}": (
                line and line.options().keys() - _DELAY_LINE_KEYS
            ),
            f"far_link takes only {', '.join(_BOTTLENECK_KEYS)}": (
                far and far.options().keys() - _BOTTLENECK_KEYS
            ),
            f"there are at most {MOST_FLOWS} flows in all": self.flow_count > MOST_FLOWS,
            "second_link excludes senders": self.second_link and self.senders > 1,
            "far_link needs peers": far and self.peers == 1,
            "peer_rtts and far_link exclude second_link and second_delay_line": (
                (self.peer_rtts or far) and split
            ),
            "peer_rtts has more RTTs than there are peers": len(self.peer_rtts) > self.peers,
            "rival excludes senders and second_link": self.rival and (self.senders > 1 or split),
            "rivals needs rival": self.rivals > 1 and not self.rival,
            "churn needs more than one flow": self.churn and self.flow_count == 1,
            "churn_s needs churn": self.churn_s != DEFAULT_CHURN_S and not self.churn,
            f"{self.workload} runs alone: drop the other flows, peers, senders and links": (
                self.times_transfers and (self.flow_count > 1 or others)
            ),
            'transfer_kb needs workload = "transfers" or "warm-transfers"': (
                self.transfer_kb != _DEFAULT_TRANSFER_KB and not self.times_transfers
            ),
            "download takes peers, flows and requests, and no rivals, lanes or links": self.download
            and (any((others, split, far, self.peer_rtts, self.churn)) or self.senders > 1),
            "up and offered exclude each other": self.up and self.offered,
            "pause_ms needs up": (
                self.pause_ms and not self.up and self.workload not in (*TRAINING, "requests")
            ),
            "down and both_ends need up or offered": (
                (self.down > 1 or self.both_ends) and not self.sends_messages
            ),
            "up and offered exclude workload, download, churn and freeze_s": self.sends_messages
            and any((self.workload != "bulk", self.download, self.churn, self.freeze_s)),
            "separate needs peers, and excludes other lanes, links and traffic": self.separate
            and (self.peers == 1 or any((others, split, far, self.peer_rtts, self.download))),
            f"separate takes at most {_MOST_LINKS} peers": self.separate
            and self.peers > _MOST_LINKS,
            "police must hold one packet of this mtu": 0 < least_bucket_kb * 1000 < self.mtu,
        }
        refuse_broken(rules)
        return self

    @model_validator(mode="after")
    def _refuse_what_cannot_be_measured(self) -> Self:
        transfer_targets = (
            *(self.transfer_of_bbr, self.transfer_p95_of_bbr),
            *(self.transfer_of_cubic, self.transfer_p95_of_cubic),
        )
        rules = {
            "fill needs second_link or far_link": (
                self.fill and not self.second_link and not self.far_link
            ),
            "share needs rival or senders": self.share and not self.rival and self.senders == 1,
            "share is [least, most], within 0 and 1": (
                self.share and not self.share[0] <= self.share[1] <= 1
            ),
            "jain needs senders, peers or flows, and no churn": (
                self.jain and (self.flow_count == 1 or self.churn)
            ),
            "of_direct needs download": self.of_direct and not self.download,
            "recovery_s needs a link with an outage": self.recovery_s and not self.link.outage_ms,
            'request_p99_ms needs workload = "requests"': (
                self.request_p99_ms and self.workload != "requests"
            ),
            'a target for transfers needs workload = "transfers" or "warm-transfers"': (
                any(transfer_targets) and not self.times_transfers
            ),
            "of_best needs up or offered": self.of_best and not self.times_messages,
            "no_progress_s needs bulk flows": self.no_progress_s
            and (self.times_transfers or self.sends_messages),
            "drop_of_bbr and drop_of_cubic exclude each other": (
                self.drop_of_bbr is not None and self.drop_of_cubic is not None
            ),
            "reads_jitter needs light_peers": self.reads_jitter and not self.light_peers,
        }
        refuse_broken(rules)
        return self

    @property
    def links(self) -> list[LinkSpec]:
        return [link for link in (self.link, self.second_link, self.far_link, self.near) if link]

    @property
    def pairs(self) -> int:
        """Of a sender and a peer, on each link. The fewer of the two take turns."""
        return max(self.senders, self.peers)

    @property
    def flow_count(self) -> int:
        return self.pairs * self.flows * (2 if self.second_link else 1)

    @property
    def times_transfers(self) -> bool:
        return self.workload in ("transfers", "warm-transfers")

    @property
    def sends_messages(self) -> bool:
        return bool(self.up or self.offered)

    @property
    def times_messages(self) -> bool:
        """A training step counts as one."""
        return self.sends_messages or self.workload in TRAINING

    @property
    def transfer_bytes(self) -> int:
        return round(self.transfer_kb * 1000)

    @property
    def warmup_s(self) -> float:
        return min(WARMUP_S, self.duration_s / 2)

    def __str__(self) -> str:
        shown = {"peers", "senders", "flows", "churn", "up", "pause_ms", "offered", "connections"}
        shown |= {"workload", "ranks", "steps", "step_mb"}
        traffic = self.model_dump(include=shown, exclude_defaults=True)
        words = (f"{key}={value}".removesuffix(".0") for key, value in traffic.items())
        return " ".join(["wire" if self.wire else str(self.link), *words])

    def changed(self, changes: Mapping[str, object]) -> Self:
        """With other values for some of its own keys, or its link's."""
        table = self.model_dump(by_alias=True)
        link = table["link"]
        for name, value in changes.items():
            key = "duration_s" if name == "seconds" else name
            if key not in table and key not in link:
                raise BenchError(unknown("key", key, [*link, *table]))
            (table if key in table else link)[key] = value
        try:
            return self.model_validate(table)
        except ValidationError as error:
            raise BenchError(first_problem(error)) from None

    def with_traces(self, directory: Path | None) -> Self:
        """The same scenario, its links' trace names resolved in `directory`, or made bare."""
        links = {"link": self.link, "second_link": self.second_link, "near": self.near}
        return self.model_copy(
            update={key: link.with_traces(directory) for key, link in links.items() if link}
        )

    @property
    def traces(self) -> list[str]:
        """The files of capacities and of delays."""
        return [name for link in self.links for name in (link.trace, link.delays) if name]


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def load_scenarios(source: str | Path, traces: Path | None = None) -> dict[str, Scenario]:
    """Reads a file, or a bundled set such as "scorecard". `traces` holds the links' traces."""
    path = BUNDLED / f"{source}.toml" if source in bundled_names() else Path(source)
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise BenchError(
            f"cannot read {path}: {error.strerror}. "
            f"Give a TOML file or one of {', '.join(bundled_names())}"
        ) from None
    except UnicodeDecodeError:
        raise BenchError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    scenarios = parse_scenarios(text, str(path))
    if traces is None:
        return scenarios
    return {name: scenario.with_traces(traces) for name, scenario in scenarios.items()}


def parse_scenarios(text: str, origin: str) -> dict[str, Scenario]:
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BenchError(f"{origin} is not valid TOML: {error}") from None
    if (version := tables.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise BenchError(f"{origin} has version {version!r}: this warpbench reads {FORMAT_VERSION}")
    if not tables:
        raise BenchError(f"{origin} has no scenarios: add a table such as [my-link]")
    scenarios = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise BenchError(f"{origin}: {name!r} must stand in a table such as [my-link]")
        if (model := table.pop("like", None)) is not None:
            if not isinstance(model, str) or model not in scenarios:
                raise BenchError(f"{origin}: {name!r} must be like a scenario that stands above it")
            tables[name] = table = tables[model] | table
        try:
            scenarios[name] = Scenario.model_validate(table)
        except ValidationError as error:
            raise BenchError(f"{origin}: scenario {name!r}: {first_problem(error)}") from None
    return scenarios
