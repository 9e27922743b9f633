import io
import json
import random
from dataclasses import asdict
from pathlib import Path

import pytest
from click.testing import CliRunner

from warpproxy.cli.replay import command
from warpproxy.congestion import Report, Verdict
from warpproxy.congestion.reasons import Reason
from warpproxy.errors import WarpproxyError
from warpproxy.recording import jsonl as recording
from warpproxy.recording.playback import play

FIELDS = ["time_us", "span_us", "delivered_bytes", "rtt_samples"]
FIELDS += ["rtt_min_us", "rtt_mean_us", "rtt_max_us"]
FIRST_RELEASE = Path(__file__).parents[1] / "samples/recording-1.jsonl"


def encoded(rows, fields=FIELDS):
    header = recording.encode_header(recording.Header("10.0.0.2", "warp", "0.1.0", "now", fields))
    return header + recording.encode_reports(rows) + recording.encode_end(len(rows), 0)


def played(rows, fields=FIELDS):
    return play(io.BytesIO(encoded(rows, fields)), "a.jsonl")


def printed(tmp_path, content, *flags):
    (file := tmp_path / "a.jsonl").write_bytes(content)
    result = CliRunner().invoke(command, [str(file), *flags], catch_exceptions=False)
    assert result.exit_code == 0
    return result


def steady(count):
    return [[10**9 + 5000 * n, 5000, 50_000, 10, 40_000, 40_050, 40_100] for n in range(count)]


def test_columns_are_matched_by_name():
    plain = played(steady(500))
    assert plain.verdict_shares[Verdict.CLEAR] == 1
    assert plain.timeline[-1].status.base_rtt_us == pytest.approx(40_000, rel=0.01)
    assert [round(point.time_s, 1) for point in plain.timeline] == [0, 1, 2, 2.5]
    shuffled = [[7, *reversed(row)] for row in steady(500)]
    assert played(shuffled, ["from_a_later_release", *reversed(FIELDS)]) == plain


def test_a_recording_with_no_reports():
    assert (played([]).finding, played([]).damage) == (None, None)


def test_a_recording_without_times_is_refused():
    with pytest.raises(WarpproxyError, match="lacks the column time_us"):
        played([[1]], ["span_us"])


@pytest.mark.parametrize(
    ("column", "number"), [(2, -1), (2, 2**32), (0, -1), (0, 2**64), (7, 2**32), (7, -1)]
)
def test_a_number_out_of_range_ends_the_replay(column, number):
    rows = [[*row, 0] for row in steady(9)]
    rows[5][column] = number
    playback = played(rows, [*FIELDS, "decision"])
    assert (playback.reports, playback.damage) == (5, "line 7 holds a number that is out of range")


@pytest.mark.parametrize("seed", range(20))
def test_any_numbers_in_range_replay_to_valid_json(seed):
    draw = random.Random(seed)
    rows = [
        [
            0 if field == "peer" else draw.getrandbits(draw.choice([0, 3, 16, 32]))
            for field in Report._fields
        ]
        for _ in range(100)
    ]
    rows.sort()
    for row in rows[:: 2 + seed % 2]:
        row[0] = max(row[0] - draw.randrange(1000), 0)
    playback = played(rows, Report._fields)
    assert json.loads(json.dumps(asdict(playback), allow_nan=False))["reports"] == 100


def test_each_live_decision_is_printed_with_its_reason(tmp_path):
    rows = [[*row, 0] for row in steady(300)]
    room = "the queue is empty and nothing is lost"  # a reason that only 0.2.0 gives
    rows[20][-1], rows[250][-1], rows[260][-1] = int(Reason.FLAT), 11, 9999
    content = encoded(rows, [*FIELDS, "decision"])
    assert json.loads(printed(tmp_path, content, "--json").stdout)["decisions"] == [
        {"time_s": 0.1, "state": "drain", "reason": Reason.FLAT.text},
        {"time_s": 1.25, "state": "probe", "reason": room},
        {"time_s": 1.3, "state": "unknown", "reason": "reason 9999 is from a later release"},
    ]
    lines = printed(tmp_path, content).stdout.splitlines()[2:-2]
    assert f"  1.250 s  -> probe: {room}" in lines
    assert [float(line.split()[0]) for line in lines] == [0, 0.1, 1, 1.25, 1.3, 1.495]


def test_a_recording_without_decisions_gets_the_replays_advice():
    rows = steady(400)
    for number, row in enumerate(rows[200:]):
        row[4:] = [rtt_us + 1000 * number for rtt_us in row[4:]]
    clear, queue = played(rows).decisions
    assert (clear.time_s, clear.reason) == (0, Reason.OBSERVED_CLEAR.text)
    assert queue.reason == Reason.OBSERVED_QUEUE.text
    assert 1 < queue.time_s < 1.3


@pytest.mark.parametrize(("kept_lines", "line"), [(11, 12), (10, 11)], ids=["whole", "cut off"])
def test_a_second_recording_in_the_file_is_named(tmp_path, kept_lines, line):
    content = encoded(steady(9))
    first = b"".join(content.splitlines(keepends=True)[:kept_lines])
    result = printed(tmp_path, first + content, "--json")
    assert f"more follows from line {line}: keep each recording" in result.stderr
    assert [json.loads(result.stdout)[key] for key in ("reports", "complete")] == [9, False]


def test_blank_lines_at_the_end_are_no_damage():
    assert play(io.BytesIO(encoded(steady(9)) + b"\r\n\n"), "a.jsonl").damage is None


def test_time_never_runs_backwards():
    playback = played(steady(100)[::-1])
    assert (playback.reports, playback.damage, playback.duration_s) == (100, None, 0)
    rows = steady(500)
    playback = played([*rows, rows[0]])
    assert (playback.damage, playback.duration_s) == ("line 502 goes back in time", 2.495)


def test_a_recording_of_the_first_release_plays_whole():
    """Of a 40 ms link that reorders packets."""
    with FIRST_RELEASE.open("rb") as file:
        playback = play(file, FIRST_RELEASE.name)
    assert (playback.damage, playback.lost_reports) == (None, 0)
    assert playback.reports == FIRST_RELEASE.read_bytes().count(b"\n") - 2 > 50
    assert playback.verdict_shares[Verdict.JITTER] > 0.5
    assert 15_000 < playback.timeline[-1].status.base_rtt_us < 50_000
    assert playback.decisions
