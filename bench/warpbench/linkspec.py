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


def refuse_broken(rules: Mapping[str, object]) -> None:
    """Each rule is its message, and whether it is broken."""
    for message, broken in rules.items():
        if broken:
            raise ValueError(message)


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
    delays: str = ""
    #: The part of each recording that has passed when the link starts.
    trace_phase: float = _option("phase", most=1)
    drops_head: bool = Field(default=False, validation_alias="head", serialization_alias="head")
    pressure_ms: float = _option("pressure")
    burst_packets: float = _option("burst", most=10_000)
    tail_ms: float = _option("tail", most=1000)
    late_pct: float = _option("late", most=100)
    late_ms: float = _option("late_ms", most=10_000)
    routes: int = _option("routes", 1, least=1, most=64)
    spread_ms: float = _option("spread", most=10_000)
    cross_mbps: float = _option("cross", most=10_000)
    cross_spell_ms: float = _option("cross_ms")
    handover_ms: float = _option("handover")
    handover_gap_ms: float = _option("gap")
    codel_ms: float = _option("codel", most=1000)
    slot_ms: float = _option("slot", most=1000)
    return_loss_pct: float = _option("ack_loss", most=100)
    return_rate_mbps: float = _option("ack_rate", most=100_000)
    walk: float = _option("walk", most=10)
    fade_ms: float = _option("fade")
    fade_every_ms: float = _option("fade_every")

    @model_validator(mode="after")
    def _refuse_options_without_effect(self) -> Self:
        varies = self.period_ms or self.handover_ms or self.walk or self.fade_ms
        rules = {
            "stall and every go together, and every must be the longer": (
                (self.stall_ms or self.stall_every_ms)
                and not 0 < self.stall_ms < self.stall_every_ms
            ),
            "fade and fade_every go together, and fade_every must be the longer": (
                (self.fade_ms or self.fade_every_ms) and not 0 < self.fade_ms < self.fade_every_ms
            ),
            "rate2 and period go together": bool(self.second_rate_mbps) != bool(self.period_ms),
            "rate2, cross and ack_rate must be at least 0.01": any(
                0 < mbps < 0.01
                for mbps in (self.second_rate_mbps, self.cross_mbps, self.return_rate_mbps)
            ),
            "at needs rtt2": self.later_from_ms and not self.later_rtt_ms,
            "outage_at needs outage": self.outage_from_ms and not self.outage_ms,
            "hold needs jitter": self.hold_ms and not self.jitter_ms,
            "routes and spread go together": (self.routes > 1) != bool(self.spread_ms),
            "late and late_ms go together": bool(self.late_pct) != bool(self.late_ms),
            "burst needs loss": self.burst_packets and not self.loss_pct,
            "burst must be at least 1, and at least loss / (100 - loss)": self.burst_packets
            and (
                self.burst_packets < 1 or self.burst_packets * (100 - self.loss_pct) < self.loss_pct
            ),
            "cross and cross_ms go together": bool(self.cross_mbps) != bool(self.cross_spell_ms),
            "gap needs a longer handover": 0 < self.handover_gap_ms >= self.handover_ms,
            "handover must be at least 1": 0 < self.handover_ms < 1,
            "police replaces the queue, so it excludes trace, ecn and codel": (
                self.police_kb and (self.trace or self.ecn_ms or self.codel_ms)
            ),
            "police must hold one packet: at least 1.5": 0 < self.police_kb * 1000 < MTU_BYTES,
            "trace sets the capacity, so it excludes rate2, handover, walk, fade and pressure": (
                self.trace and (varies or self.pressure_ms)
            ),
            "delays sets the delay, so it excludes rtt2": self.delays and self.later_rtt_ms,
            "phase needs trace or delays": self.trace_phase and not (self.trace or self.delays),
            "head excludes police, codel, ecn, cross and pre": self.drops_head
            and any(
                (self.police_kb, self.codel_ms, self.ecn_ms, self.cross_mbps, self.delay_first)
            ),
        }
        refuse_broken(rules)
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

    def with_traces(self, directory: Path | None) -> Self:
        """The same link, the names of its recordings resolved in `directory`, or made bare."""
        names = {"trace": self.trace, "delays": self.delays}
        return self.model_copy(
            update={
                key: str(directory / name) if directory else Path(name).name
                for key, name in names.items()
                if name
            }
        )

    @property
    def buffer_bytes(self) -> float:
        return self.buffer_ms * self.rate_mbps * 125

    def base_rtt_ms(self, time_s: float) -> float:
        """The RTT without queue or jitter at that time."""
        if self.delays:
            return 2 * min(read_delays(self.delays))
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


def _read_numbers(path: str) -> tuple[int, ...]:
    try:
        return tuple(int(line) for line in Path(path).read_text("utf-8-sig").split())
    except OSError as error:
        raise BenchError(f"cannot read the trace {path}: {error.strerror}") from None
    except ValueError:
        raise BenchError(f"{path} is not a trace: each line must be a whole number of ms") from None


@lru_cache(maxsize=8)
def read_delays(path: str) -> tuple[int, ...]:
    """On each line, the one-way delay in ms that holds for the next 10 ms."""
    delays_ms = _read_numbers(path)
    if not delays_ms or not 0 <= min(delays_ms) <= max(delays_ms) <= _HOUR_MS:
        raise BenchError(f"{path} is not a trace of delays: each must lie between 0 and an hour")
    return delays_ms


@lru_cache(maxsize=8)
def read_trace(path: str) -> tuple[int, ...]:
    """A mahimahi trace: on each line, a time in ms at which 1500 bytes can be delivered."""
    times_ms = _read_numbers(path)
    in_order = all(earlier <= later for earlier, later in pairwise((0, *times_ms)))
    if not times_ms or not in_order or not 0 < times_ms[-1] <= 1000 * _HOUR_MS:
        raise BenchError(f"{path} is not a trace: times must rise from 0, for up to 1000 hours")
    return times_ms
