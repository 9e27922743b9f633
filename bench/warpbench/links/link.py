"""What every kind of link has in common."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from warpbench._queue_log import QueueLog
from warpbench.closing import Closing
from warpbench.linkspec import MTU_BYTES, QueueInterval
from warpbench.namespaces import Namespace

INTERVAL_S = 0.1


@dataclass(frozen=True)
class End:
    """Where a link ends: a new device in a namespace, with addresses such as "10.0.0.1/24"."""

    namespace: Namespace
    addresses: Sequence[str]
    device: str = "wan0"
    mtu_bytes: int = MTU_BYTES

    def bring_up(self, *settings: str) -> None:
        self.namespace.ip(
            " ".join(["link set", self.device, f"mtu {self.mtu_bytes}", *settings, "up"]),
            *(
                f"address add {address} dev {self.device}{' nodad' if ':' in address else ''}"
                for address in self.addresses
            ),
        )


class Record(BaseModel):
    """A part of a results file."""

    model_config = ConfigDict(allow_inf_nan=False)


class Bottleneck(Record):
    """What the data met at one bottleneck. Only the series covers the warm-up."""

    queue_p50_ms: float
    queue_p95_ms: float
    drop_pct: float
    marked_packets: int = 0
    series: list[QueueInterval]

    @classmethod
    def of(cls, log: QueueLog) -> Self:
        return cls(
            queue_p50_ms=log.queue_ms(0.5),
            queue_p95_ms=log.queue_ms(0.95),
            drop_pct=log.drop_pct,
            marked_packets=log.marked,
            series=log.series(),
        )


class Lag(Record):
    """How well the emulator kept time."""

    late_pct: float
    mean_late_ms: float
    max_late_ms: float
    lost_packets: int
    cpu_pct: float
    realtime: bool

    @property
    def fell_behind(self) -> bool:
        return self.late_pct > 1 or self.lost_packets > 0


class LinkReport(Record):
    bottlenecks: list[Bottleneck] = Field(min_length=1)
    lag: Lag | None = None

    @property
    def fell_behind(self) -> bool:
        return self.lag is not None and self.lag.fell_behind


class Link(Closing):
    """Time zero, from which steps, outages and the warm-up count, is the call to start()."""

    def __init__(self) -> None:
        self.epoch_s = 0.0
        #: A link in series with this one. It starts and stops with it, and only its lag counts.
        self.before: Link | None = None
        self._resources = ExitStack()

    def elapsed_s(self) -> float:
        return time.monotonic() - self.epoch_s

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> LinkReport:
        """Ends the measurement."""

    def close(self) -> None:
        self._resources.close()
