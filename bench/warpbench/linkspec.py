"""What a link does to packets. Each field's alias is its key in a scenario file."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from warpbench.errors import BenchError, first_problem, unknown

MTU_BYTES = 1500
_HOUR_MS = 3_600_000


def _option(key: str, default: float = 0, *, least: float = 0, most: float = _HOUR_MS) -> Any:
    return Field(default, ge=least, le=most, validation_alias=key, serialization_alias=key)


class Table(BaseModel):
    """A TOML table that refuses a key it does not know, and suggests the nearest."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: object) -> object:
        keys = [field.serialization_alias or name for name, field in cls.model_fields.items()]
        for key in table if isinstance(table, Mapping) else ():
            if key not in keys and key not in cls.model_fields:
                raise ValueError(unknown("key", key, keys))
        return table


class LinkSpec(Table):
    """In each direction a packet meets random loss, then the bottleneck, then a delay line."""

    rate_mbps: float = _option("rate", 100, least=0.01, most=100_000)
    rtt_ms: float = _option("rtt", 40, most=10_000)
    buffer_ms: float = _option("buf", 40, most=60_000)
    loss_pct: float = _option("loss", most=100)
    jitter_ms: float = _option("jitter", most=10_000)
    reorder: bool = False
    hold_ms: float = _option("hold")
    stall_ms: float = _option("stall")
    stall_every_ms: float = _option("every")
    delay_first: bool = Field(default=False, validation_alias="pre", serialization_alias="pre")
    second_rate_mbps: float = _option("rate2", most=100_000)
    period_ms: float = _option("period")
    later_rtt_ms: float = _option("rtt2", most=10_000)
    later_from_ms: float = _option("at")
    police_kb: float = _option("police", most=1_000_000)
    ecn_ms: float = _option("ecn")
    outage_ms: float = _option("outage")
    outage_from_ms: float = _option("outage_at")
    trace: str = ""

    @model_validator(mode="after")
    def _refuse_options_without_effect(self) -> Self:
        if (self.stall_ms or self.stall_every_ms) and not 0 < self.stall_ms < self.stall_every_ms:
            raise ValueError("stall and every go together, and every must be the longer")
        if bool(self.second_rate_mbps) != bool(self.period_ms):
            raise ValueError("rate2 and period go together")
        if 0 < self.second_rate_mbps < 0.01:
            raise ValueError("rate2 must be at least 0.01")
        if self.later_from_ms and not self.later_rtt_ms:
            raise ValueError("at needs rtt2")
        if self.outage_from_ms and not self.outage_ms:
            raise ValueError("outage_at needs outage")
        if self.hold_ms and not self.jitter_ms:
            raise ValueError("hold needs jitter")
        if self.police_kb and (self.trace or self.ecn_ms):
            raise ValueError("police replaces the queue, so it excludes trace and ecn")
        if 0 < self.police_kb * 1000 < MTU_BYTES:
            raise ValueError("police must hold one packet: at least 1.5")
        if self.trace and self.period_ms:
            raise ValueError("trace and rate2 both set the capacity: keep one")
        return self

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> Self:
        """From a scenario file's keys, such as {"rtt": 20, "jitter": 5}."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise BenchError(f"link: {first_problem(error)}") from None

    def options(self) -> dict[str, Any]:
        """The scenario file's keys that differ from their defaults."""
        return self.model_dump(by_alias=True, exclude_defaults=True)

    def __str__(self) -> str:
        options = {"rate": self.rate_mbps, "rtt": self.rtt_ms, **self.options()}
        return " ".join(
            f"{key}={Path(value).name if isinstance(value, str) else format(value, 'g')}"
            for key, value in options.items()
        )

    @property
    def buffer_bytes(self) -> float:
        return self.buffer_ms * self.rate_mbps * 125

    def base_rtt_ms(self, time_s: float) -> float:
        """The RTT without queue or jitter at that time."""
        changed = self.later_rtt_ms and time_s * 1000 >= self.later_from_ms
        return self.later_rtt_ms if changed else self.rtt_ms


class QueueInterval(NamedTuple):
    """The packets that reached a bottleneck in one interval, and their time in its queue."""

    start_s: float
    arrived: int
    dropped: int
    marked: int
    passed_bytes: int
    queue_mean_ms: float
    queue_min_ms: float
    queue_max_ms: float


@lru_cache(maxsize=8)
def read_trace(path: str) -> tuple[int, ...]:
    """A mahimahi trace: on each line, a time in ms at which 1500 bytes can be delivered."""
    try:
        times_ms = tuple(int(line) for line in Path(path).read_text("utf-8-sig").split())
    except OSError as error:
        raise BenchError(f"cannot read the trace {path}: {error.strerror}") from None
    except ValueError:
        raise BenchError(f"{path} is not a trace: each line must be a whole number of ms") from None
    in_order = all(earlier <= later for earlier, later in pairwise((0, *times_ms)))
    if not times_ms or not in_order or not 0 < times_ms[-1] <= 1000 * _HOUR_MS:
        raise BenchError(f"{path} is not a trace: times must rise from 0, for up to 1000 hours")
    return times_ms
