"""The results file: everything that a table or a report is drawn from."""

import gzip
import json
import os
import platform
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version as package_version
from pathlib import Path
from statistics import median
from typing import Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from warpbench.commit import measured_commit
from warpbench.contenders import CONTENDERS
from warpbench.errors import BenchError, first_problem, unknown
from warpbench.links.link import LinkReport, Record
from warpbench.linkspec import QueueInterval
from warpbench.migration import from_version_1
from warpbench.scenario import Scenario
from warpproxy.congestion.status import Verdict

FORMAT_VERSION = 2


class Figures(Record):
    """A run in numbers. None marks what was not measured. A workload may add its own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)

    goodput_mbps: float | None = None
    queue_p50_ms: float | None = None
    queue_p95_ms: float | None = None
    drop_pct: float | None = None
    retransmit_pct: float | None = None
    overhead_pct: float | None = None
    proxy_cpu_pct: float | None = None
    share: float | None = None
    jain: float | None = None
    fill: float | None = None
    far_drop_pct: float | None = None
    no_progress_s: float | None = None
    transfer_ms: float | None = None
    transfer_p95_ms: float | None = None
    request_p50_ms: float | None = None
    request_p95_ms: float | None = None
    request_p99_ms: float | None = None
    message_mean_ms: float | None = None
    message_p50_ms: float | None = None
    message_p95_ms: float | None = None
    message_p99_ms: float | None = None
    recovery_s: float | None = None
    reads_jitter: float | None = None

    def get(self, name: str) -> float | None:
        return dict(self).get(name)


class SenderSample(Record):
    """The sockets that send onto the link: their mean RTT, and sums of the rest."""

    time_s: float
    rtt_ms: float
    window_packets: int
    pacing_mbps: float
    acked_bytes: int
    retransmitted_packets: int


class PathSample(Record):
    """One entry of /api/v1/paths, with every other field that the proxy gave."""

    model_config = ConfigDict(extra="allow")

    time_s: float
    proxy: int
    verdict: Verdict
    state: str
    rtt_us: float
    base_rtt_us: float
    queue_us: float
    jitter_us: float
    capacity_bps: float
    confidence: float | None = None


class Run(Record):
    scenario: str
    contender: str
    seed: int
    figures: Figures
    algorithms: list[str] = Field(default_factory=list)
    problems: list[str] = Field(default_factory=list)
    counters: dict[str, int] = Field(default_factory=dict)
    link: LinkReport | None = None
    goodput_mbps: dict[str, list[float]] = Field(default_factory=dict)
    flows_mbps: list[float] = Field(default_factory=list)
    sender: list[SenderSample] = Field(default_factory=list)
    paths: list[PathSample] = Field(default_factory=list)
    steps_s: list[float] = Field(default_factory=list)
    #: What every rank of a training job ended with: for ddp, the SHA-256 of the parameters.
    digest: str | None = None
    proxy_log: str = ""
    #: Its own, since a file that was resumed may hold the runs of several.
    commit: str | None = None

    @property
    def key(self) -> tuple[str, str, int]:
        return self.scenario, self.contender, self.seed

    @property
    def queue_series(self) -> list[QueueInterval]:
        return self.link.bottlenecks[0].series if self.link else []

    def drop_series(self) -> None:
        self.goodput_mbps, self.sender, self.paths, self.proxy_log = {}, [], [], ""
        for bottleneck in self.link.bottlenecks if self.link else ():
            bottleneck.series = []


class Machine(Record):
    kernel: str
    architecture: str
    cpus: int
    python: str
    warpproxy: str
    commit: str | None = None

    @classmethod
    def this(cls) -> Self:
        return cls(
            kernel=platform.release(),
            architecture=platform.machine(),
            cpus=len(os.sched_getaffinity(0)),
            python=platform.python_version(),
            warpproxy=package_version("warpproxy"),
            commit=measured_commit(),
        )


class Results(Record):
    version: int = FORMAT_VERSION
    started: datetime | None = None
    command: list[str]
    machine: Machine
    link_kind: str
    complete: bool = False
    notes: list[str] = Field(default_factory=list)
    scenarios: dict[str, Scenario]
    runs: list[Run] = Field(default_factory=list)

    @model_validator(mode="after")
    def _refuse_stray_runs(self) -> Self:
        for run in self.runs:
            if run.scenario not in self.scenarios:
                raise ValueError(unknown("scenario", run.scenario, self.scenarios))
            if run.contender not in CONTENDERS:
                raise ValueError(unknown("contender", run.contender, CONTENDERS))
        return self

    @classmethod
    def begin(cls, command: list[str], link_kind: str, scenarios: dict[str, Scenario]) -> Self:
        return cls(
            started=datetime.now(UTC).replace(microsecond=0),
            command=command,
            machine=Machine.this(),
            link_kind=link_kind,
            scenarios=scenarios,
        )

    def runs_of(self, scenario: str) -> dict[str, list[Run]]:
        """By contender, in their usual order, and then by seed."""
        runs = sorted((run for run in self.runs if run.scenario == scenario), key=lambda r: r.seed)
        groups = {name: [run for run in runs if run.contender == name] for name in CONTENDERS}
        return {name: group for name, group in groups.items() if group}

    @classmethod
    def load_all(cls, paths: Sequence[Path]) -> Self:
        results = cls.load(paths[0])
        for path in paths[1:]:
            results.absorb(cls.load(path))
        return results

    def absorb(self, later: "Results") -> None:
        """Adds later results, whose runs replace those of the same scenario, contender and seed."""
        if later.link_kind != self.link_kind:
            raise BenchError(
                f"these results mix {self.link_kind} and {later.link_kind}: report them apart"
            )
        for name, scenario in later.scenarios.items():
            ours = self.scenarios.setdefault(name, scenario)
            if ours != scenario.model_copy(update={"contenders": ours.contenders}):
                raise BenchError(f"these results define {name!r} differently: report them apart")
        runs = {run.key: run for run in self.runs + later.runs}
        self.runs = list(runs.values())
        self.notes = list(dict.fromkeys(self.notes + later.notes))
        self.complete = self.complete and later.complete

    def save(self, path: Path) -> None:
        content = self.model_dump_json(by_alias=True, exclude_none=True).encode()
        write_whole(path, gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = path.read_bytes()
        except OSError as error:
            raise BenchError(f"cannot read {path}: {error.strerror}") from None
        try:
            content = json.loads(gzip.decompress(stored) if path.suffix == ".gz" else stored)
        except (ValueError, RecursionError, OSError, EOFError, zlib.error):
            content = None
        if not isinstance(content, dict) or "version" not in content:
            raise BenchError(f"{path} is not a results file: `warpbench run` writes one")
        if content["version"] not in (1, FORMAT_VERSION):
            raise BenchError(
                f"{path} has version {content['version']!r}: this warpbench reads {FORMAT_VERSION}"
            )
        try:
            return cls.model_validate(
                from_version_1(content) if content["version"] == 1 else content
            )
        except ValidationError as error:
            raise BenchError(f"{path} is damaged: {first_problem(error)}") from None
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
            raise BenchError(f"{path} is damaged: {type(error).__name__} {error}") from None


def median_figure(runs: Iterable[Run], figure: str) -> float | None:
    """None unless every run has the figure: a seed that failed to produce it must not vanish."""
    values = [run.figures.get(figure) for run in runs]
    known = [value for value in values if value is not None]
    return float(median(known)) if known and len(known) == len(values) else None


def write_whole(path: Path, content: str | bytes) -> None:
    """Leaves the old file or the new one, never a part."""
    data = content.encode() if isinstance(content, str) else content
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # /dev/null and pipes must stay what they are
            path.write_bytes(data)
            return
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Fails before an hour of measuring, not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None
