"""A recording, run through the classifier, and the decisions that it holds."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO

from warpproxy.congestion import PathStatus, Report, Verdict, replay
from warpproxy.congestion.reasons import Reason
from warpproxy.diagnosis.explanation import finding
from warpproxy.diagnosis.observer import Observer
from warpproxy.errors import WarpproxyError
from warpproxy.recording.jsonl import RecordingReader

_POINT_INTERVAL_S = 1.0
_LOOK_EVERY_S = 0.5
# Reports from different processors are a little out of order, but never by this much.
_MOST_DISORDER_US = 1_000_000
_BITS = dict.fromkeys(Report._fields, 32) | {"time_us": 64, "peer": 128}
# The state and the reason of each decision. Recordings of 0.2.0 have those of a probing mode too.
_DECISIONS = {reason.value: (reason.mode, reason.text) for reason in Reason} | {
    11: ("probe", "the queue is empty and nothing is lost"),
    12: ("cruise", "the probe built a queue"),
    13: ("cruise", "the probe lost packets"),
    14: ("cruise", "the senders have no more to send"),
    25: ("probe", "a queue has gone, and the link has had much more than we send"),
}


@dataclass(frozen=True, slots=True)
class Point:
    time_s: float
    status: PathStatus


@dataclass(frozen=True, slots=True)
class Decision:
    time_s: float
    state: str
    reason: str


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
    #: The live controller's. A recording without them gets the replay's own, which are advice.
    decisions: list[Decision]


class _Tape:
    """Passes reports on, and keeps their clock and the decisions that they led to."""

    def __init__(self) -> None:
        self.time_s = 0.0
        self.decisions: list[Decision] = []

    def run(self, reports: Iterable[Report]) -> Iterator[Report]:
        start_us = None
        for report in reports:
            start_us = report.time_us if start_us is None else start_us
            self.time_s = max(self.time_s, (report.time_us - start_us) / 1e6)
            if decision := _DECISIONS.get(report.decision):
                self.decisions.append(Decision(self.time_s, *decision))
            elif report.decision:
                text = f"reason {report.decision} is from a later release"
                self.decisions.append(Decision(self.time_s, "unknown", text))
            yield report


def play(file: IO[bytes], name: str) -> Playback:
    reader = RecordingReader(file, name)
    header = reader.header
    verdicts: Counter[Verdict] = Counter()
    timeline: list[Point] = []
    tape, has_decisions = _Tape(), "decision" in header.fields
    point = words = None
    observer, look_at_s = Observer(), 0.0
    for _, status in replay(tape.run(_reports(reader, name))):
        if not has_decisions and not (point and point.status.reason == status.reason):
            tape.decisions.append(Decision(tape.time_s, status.state, status.reason))
        point = Point(tape.time_s, replace(status, peer=header.peer))
        verdicts[status.verdict] += 1
        if tape.time_s >= look_at_s:
            look_at_s = tape.time_s + _LOOK_EVERY_S
            words = finding(observer.look([status], [], tape.time_s).paths[0])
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
        duration_s=tape.time_s,
        verdict_shares={key: verdicts[key] / max(verdicts.total(), 1) for key in Verdict},
        finding=words,
        timeline=timeline,
        decisions=tape.decisions,
    )


def _is_news(point: Point, last: Point) -> bool:
    changed = point.status.verdict is not last.status.verdict
    return changed or point.time_s // _POINT_INTERVAL_S > last.time_s // _POINT_INTERVAL_S


def _reports(reader: RecordingReader, name: str) -> Iterator[Report]:
    """Columns that this release does not know are ignored, and those it added take defaults."""
    known = [field for field in Report._fields if field in reader.header.fields]
    missing = [field for field in Report._fields if field not in {*known, *Report._field_defaults}]
    if missing:
        raise WarpproxyError(f"{name} lacks the column {missing[0]}: record it again")
    latest_us = 0
    for row in reader.rows():
        if any(row[field] >> _BITS[field] for field in known):
            reader.reject("holds a number that is out of range")
            return
        if row["time_us"] < latest_us - _MOST_DISORDER_US:
            reader.reject("goes back in time")
            return
        latest_us = max(latest_us, row["time_us"])
        yield Report(**{field: row[field] for field in known})
