"""A recording, run through the classifier."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

from warpproxy.congestion import PathStatus, Report, Verdict, replay
from warpproxy.diagnosis.explanation import finding
from warpproxy.diagnosis.paths import diagnose
from warpproxy.errors import WarpproxyError
from warpproxy.recording.jsonl import RecordingReader

_POINT_INTERVAL_S = 1.0


@dataclass(frozen=True, slots=True)
class Point:
    time_s: float
    status: PathStatus


@dataclass(frozen=True, slots=True)
class Playback:
    peer: str
    algorithm: str
    release: str
    started: str
    reports: int
    lost_reports: int
    #: Why the recording is not whole.
    damage: str | None
    duration_s: float
    verdict_shares: dict[Verdict, float]
    finding: str | None
    #: A point each second, at each change of verdict, and at the end.
    timeline: list[Point]


def play(file: IO[bytes], name: str) -> Playback:
    reader = RecordingReader(file, name)
    header = reader.header
    verdicts: Counter[Verdict] = Counter()
    timeline: list[Point] = []
    start_us = point = None
    for time_us, status in _replayed(reader, name):
        start_us = time_us if start_us is None else start_us
        point = Point((time_us - start_us) / 1e6, replace(status, peer=header.peer))
        verdicts[status.verdict] += 1
        if not timeline or _is_news(point, timeline[-1]):
            timeline.append(point)
    if point is not None and point is not timeline[-1]:
        timeline.append(point)
    return Playback(
        peer=header.peer,
        algorithm=header.algorithm,
        release=header.release,
        started=header.started,
        reports=reader.reports,
        lost_reports=reader.lost,
        damage=reader.damage,
        duration_s=point.time_s if point else 0.0,
        verdict_shares={key: verdicts[key] / max(verdicts.total(), 1) for key in Verdict},
        finding=finding(point.status, diagnose(point.status)) if point else None,
        timeline=timeline,
    )


def _is_news(point: Point, last: Point) -> bool:
    changed = point.status.verdict is not last.status.verdict
    return changed or point.time_s // _POINT_INTERVAL_S > last.time_s // _POINT_INTERVAL_S


def _replayed(reader: RecordingReader, name: str) -> Iterator[tuple[int, PathStatus]]:
    try:
        yield from replay(_reports(reader, name))
    except OverflowError:
        reader.damage = f"line {reader.reports + 1} holds a number that is out of range"
        reader.reports -= 1


def _reports(reader: RecordingReader, name: str) -> Iterator[Report]:
    """Columns that this release does not know are ignored, and those it added take defaults."""
    known = [field for field in Report._fields if field in reader.header.fields]
    missing = [field for field in Report._fields if field not in {*known, *Report._field_defaults}]
    if missing:
        raise WarpproxyError(f"{name} lacks the column {missing[0]}: record it again")
    for row in reader.rows():
        yield Report(**{field: row[field] for field in known})
