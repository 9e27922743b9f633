"""Errors that the bench's user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError

from warpproxy.errors import WarpproxyError


class BenchError(WarpproxyError):
    """The message is one line that names the cause and the fix."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not one of `known`."""
    known = list(known)
    close = get_close_matches(name.lower(), known, n=1)
    advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
    return f"unknown {kind} {name!r}: {advice}"


def first_problem(error: ValidationError) -> str:
    """A validation error as one line."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
