"""Scenario files: each TOML table is a link, the traffic on it and the targets to meet."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationError, model_validator

from warpbench.errors import BenchError, first_problem, unknown
from warpbench.linkspec import LinkSpec, Table

FORMAT_VERSION = 1
BUNDLED = Path(__file__).parent / "scenarios"
WARMUP_S = 3.0
_DELAY_LINE_KEYS = ("rtt", "loss", "jitter", "reorder", "hold", "stall", "every", "rtt2", "at")


class Scenario(Table):
    """docs/warpbench.md describes each key."""

    link: LinkSpec = LinkSpec()
    duration_s: float = Field(default=20, ge=0.5, le=3600)
    workload: Literal["bulk", "warm-transfers", "requests"] = "bulk"
    rival: Literal["cubic", "bbr"] | None = None
    senders: int = Field(default=1, ge=1, le=16)
    flows: int = Field(default=1, ge=1, le=128)
    second_delay_line: LinkSpec | None = None
    second_link: LinkSpec | None = None
    freeze_s: tuple[NonNegativeFloat, PositiveFloat] | None = None

    goodput: NonNegativeFloat | None = None
    of_bbr: NonNegativeFloat | None = None
    of_cubic: NonNegativeFloat | None = None
    queue_p95_ms: NonNegativeFloat | None = None
    queue_of_bbr: NonNegativeFloat | None = None
    drop_pct: NonNegativeFloat | None = None
    share: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    jain: NonNegativeFloat | None = None
    fill: NonNegativeFloat | None = None
    transfer_of_bbr: NonNegativeFloat | None = None
    request_p99_ms: NonNegativeFloat | None = None
    recovery_s: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _refuse_what_cannot_be_measured(self) -> Self:
        split = self.second_delay_line or self.second_link
        rules = {
            "second_delay_line needs senders = 2": self.second_delay_line and self.senders != 2,
            f"second_delay_line takes only {', '.join(_DELAY_LINE_KEYS)}": (
                self.second_delay_line
                and self.second_delay_line.options().keys() - _DELAY_LINE_KEYS
            ),
            "senders times flows is at most 128": self.senders * self.flows > 128,
            "fill needs second_link": self.fill and not self.second_link,
            "second_link excludes senders": self.second_link and self.senders > 1,
            "rival excludes senders and second_link": self.rival and (self.senders > 1 or split),
            "warm-transfers runs alone: drop senders, flows, rival and second_link": (
                self.workload == "warm-transfers"
                and (self.senders * self.flows > 1 or self.rival or split)
            ),
            "share needs rival or senders": self.share and not self.rival and self.senders == 1,
            "share is [least, most], within 0 and 1": (
                self.share and not self.share[0] <= self.share[1] <= 1
            ),
            "jain needs senders": self.jain and self.senders == 1,
            "recovery_s needs a link with an outage": self.recovery_s and not self.link.outage_ms,
            'request_p99_ms needs workload = "requests"': (
                self.request_p99_ms and self.workload != "requests"
            ),
            'transfer_of_bbr needs workload = "warm-transfers"': (
                self.transfer_of_bbr and self.workload != "warm-transfers"
            ),
        }
        for message, broken in rules.items():
            if broken:
                raise ValueError(message)
        return self

    def changed(self, changes: Mapping[str, str]) -> Self:
        """With other values for some of its own keys, or its link's."""
        table = self.model_dump(by_alias=True)
        link = table["link"]
        for key, value in changes.items():
            if key not in table and key not in link:
                raise BenchError(unknown("key", key, [*link, *table]))
            (table if key in table else link)[key] = value
        try:
            return self.model_validate(table)
        except ValidationError as error:
            raise BenchError(first_problem(error)) from None

    def with_traces(self, directory: Path) -> Self:
        """The same scenario, its links' trace names resolved in `directory`."""
        links = {"link": self.link, "second_link": self.second_link}
        return self.model_copy(
            update={
                key: link.model_copy(update={"trace": str(directory / link.trace)})
                for key, link in links.items()
                if link and link.trace
            }
        )

    @property
    def traces(self) -> list[str]:
        return [link.trace for link in (self.link, self.second_link) if link and link.trace]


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
        try:
            scenarios[name] = Scenario.model_validate(table)
        except ValidationError as error:
            raise BenchError(f"{origin}: scenario {name!r}: {first_problem(error)}") from None
    return scenarios
