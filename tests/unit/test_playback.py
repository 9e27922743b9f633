import io
import json
import random
from dataclasses import asdict

import pytest

from warpproxy.congestion import Report, Verdict
from warpproxy.errors import WarpproxyError
from warpproxy.recording import jsonl as recording
from warpproxy.recording.playback import play

FIELDS = ["time_us", "span_us", "delivered_bytes", "rtt_samples"]
FIELDS += ["rtt_min_us", "rtt_mean_us", "rtt_max_us"]


def played(rows, fields=FIELDS):
    header = recording.encode_header(recording.Header("10.0.0.2", "warp", "0.1.0", "now", fields))
    content = header + recording.encode_reports(rows) + recording.encode_end(len(rows), 0)
    return play(io.BytesIO(content), "a.jsonl")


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


@pytest.mark.parametrize("number", [-1, 2**32])
def test_a_number_out_of_range_ends_the_replay(number):
    rows = steady(9)
    rows[5][2] = number
    playback = played(rows)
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
    if seed % 2:
        rows.sort()
    playback = played(rows, Report._fields)
    assert json.loads(json.dumps(asdict(playback), allow_nan=False))["reports"] == 100
