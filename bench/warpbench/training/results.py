"""The training bench's results file."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from warpbench.errors import BenchError, first_problem
from warpbench.linkspec import LinkSpec
from warpbench.results import Machine, write_whole

FORMAT = "warpbench-training"
FORMAT_VERSION = 1
_CPU_BOUND_PCT = 85


class Workload(BaseModel):
    model_config = ConfigDict(frozen=True)

    job: Literal["allreduce", "ddp"]
    ranks: int
    size_bytes: int
    steps: int
    #: An all-reduce goes on for more steps until this time has passed.
    seconds: float = 0
    master_delay_s: float = 0

    def arguments(self) -> list[str]:
        sizes = {"bytes": self.size_bytes, "steps": self.steps, "seconds": self.seconds}
        return [self.job, *(f"--{name}={value}" for name, value in sizes.items())]

    def __str__(self) -> str:
        return f"{self.job}, {self.size_bytes / 1e6:g} MB, {self.ranks} ranks"


class Run(BaseModel):
    workload: Workload
    link: LinkSpec
    contender: str
    seed: int
    #: From the moment at which the last rank ended one step to the same moment of the next.
    steps_s: list[PositiveFloat] = Field(min_length=1)
    #: What every rank ended with: for ddp, the SHA-256 of the parameters.
    result: str
    drop_pct: float
    machine_cpu_pct: float
    emulator_late_pct: float
    emulator_fell_behind: bool

    @property
    def limits(self) -> list[str]:
        """What, other than the link, may have set the pace."""
        flags = {
            "CPU": self.machine_cpu_pct > _CPU_BOUND_PCT,
            "emulator": self.emulator_fell_behind,
        }
        return [name for name, raised in flags.items() if raised]


class Results(BaseModel):
    format: str = FORMAT
    version: int = FORMAT_VERSION
    command: list[str]
    machine: Machine
    torch: str
    runs: list[Run] = []

    def save(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(by_alias=True))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise BenchError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise BenchError(
                f"{path} holds no training results: `warpbench training run` writes them"
            )
        if content.get("version") != FORMAT_VERSION:
            raise BenchError(
                f"{path} has version {content.get('version')!r}: "
                f"this warpbench reads {FORMAT_VERSION}"
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise BenchError(f"{path} is damaged: {first_problem(error)}") from None
