"""The recording format: a path's ACK reports, as JSON Lines.

    {"format": "warpproxy-recording", "version": 1, "fields": ["time_us", ...], ...}
    [1000, ...]
    [2000, ...]
    {"end": true, "reports": 2, "lost": 0}

The header names the columns, so a later release can add some without a new version. A file
without its last line was cut off.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import IO, Any

from warpproxy.errors import WarpproxyError

FORMAT = "warpproxy-recording"
VERSION = 1
MAX_LINE_BYTES = 16384
MAX_DURATION_S = 3600


@dataclass(frozen=True, slots=True)
class Header:
    peer: str
    algorithm: str
    release: str
    started: str
    fields: Sequence[str]


def encode_header(header: Header) -> bytes:
    return _line({"format": FORMAT, "version": VERSION, **asdict(header)})


def encode_reports(reports: Iterable[Sequence[int]]) -> bytes:
    return b"".join(_line(report) for report in reports)


def encode_end(reports: int, lost: int) -> bytes:
    return _line({"end": True, "reports": reports, "lost": lost})


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


class RecordingReader:
    """Streams a recording. Once `rows()` is exhausted, `damage` says why it is not whole."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self.header = _parse_header(self._next_value(), name)
        self.reports = 0
        self.lost = 0
        self.damage: str | None = None

    def rows(self) -> Iterator[dict[str, int]]:
        fields = self.header.fields
        while _is_row(value := self._next_value(), len(fields)):
            self.reports += 1
            yield dict(zip(fields, value, strict=True))
        if isinstance(value, dict) and value.get("end") is True:
            self._check_end(value)
        elif isinstance(value, dict) and value.get("format") == FORMAT:
            self.damage = _second_recording(self.reports + 2)
        elif self._file.read(1):
            self.damage = f"line {self.reports + 2} is damaged"
        else:
            self.damage = "it was cut off"

    def reject(self, fault: str) -> None:
        """The last row makes no sense, so the recording ends before it."""
        self.damage = f"line {self.reports + 1} {fault}"
        self.reports -= 1

    def _check_end(self, end: dict[str, Any]) -> None:
        if type(end.get("lost")) is int:
            self.lost = end["lost"]
        if end.get("reports") != self.reports:
            self.damage = "its last line counts a different number of reports"
        elif self._file.read(MAX_LINE_BYTES).strip():
            self.damage = _second_recording(self.reports + 3)

    def _next_value(self) -> Any:
        try:
            return json.loads(self._file.readline(MAX_LINE_BYTES))
        except (ValueError, RecursionError):
            return None


def _second_recording(line: int) -> str:
    return f"more follows from line {line}: keep each recording in a file of its own"


def _is_row(value: object, width: int) -> bool:
    return (
        isinstance(value, list)
        and len(value) == width
        and all(type(number) is int for number in value)
    )


def _parse_header(value: object, name: str) -> Header:
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise WarpproxyError(
            f"{name} does not start with a recording's header: make one with `warpproxy record`"
        )
    version = value.get("version")
    if type(version) is int and version > VERSION:
        raise WarpproxyError(
            f"{name} is a version {version} recording and this release reads version {VERSION}: "
            "upgrade warpproxy"
        )
    texts = [value.get(key) for key in ("peer", "algorithm", "release", "started")]
    fields = value.get("fields")
    if (
        version != VERSION
        or not isinstance(fields, list)
        or not all(isinstance(text, str) and text.isprintable() for text in texts + fields)
    ):
        raise WarpproxyError(f"{name} has a damaged header: record it again")
    return Header(value["peer"], value["algorithm"], value["release"], value["started"], fields)
