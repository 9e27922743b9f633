"""What a check has to say."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

_MOST_NAMED = 8


class Status(StrEnum):
    OK = "ok"
    #: The proxy runs, but slower, or with traffic that goes direct.
    WARN = "warn"
    #: It cannot do what it is asked to.
    FAIL = "fail"


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    fix: str | None = None


def some_of(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
