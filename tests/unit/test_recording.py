import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpproxy.errors import WarpproxyError
from warpproxy.recording import jsonl as recording

HEADER = recording.Header("10.0.0.2", "warp", "0.1.0", "2026-01-01T00:00:00Z", ["time_us", "lost"])
FIRST_LINE = recording.encode_header(HEADER)
REPORTS = [(1000 * n, n % 3) for n in range(1, 13)]
ROWS = [{"time_us": time_us, "lost": lost} for time_us, lost in REPORTS]
WHOLE = FIRST_LINE + recording.encode_reports(REPORTS) + recording.encode_end(len(REPORTS), 2)


def read(content):
    reader = recording.RecordingReader(io.BytesIO(content), "a.jsonl")
    return list(reader.rows()), reader


@pytest.mark.parametrize("content", [WHOLE, b"\xef\xbb\xbf" + WHOLE.replace(b"\n", b"\r\n")])
def test_round_trip(content):
    rows, reader = read(content)
    assert (rows, reader.header, reader.lost, reader.damage) == (ROWS, HEADER, 2, None)


def test_a_cut_at_any_byte_gives_the_whole_reports_before_it():
    for size in range(len(FIRST_LINE), len(WHOLE) - 1):
        rows, reader = read(WHOLE[:size])
        assert rows == ROWS[: WHOLE[len(FIRST_LINE) : size].count(b"]")]
        assert reader.damage == "it was cut off"


@pytest.mark.parametrize("line", [b"[3000]", b"[3000,1.5]", b"[3000,true]", b"\xff", b"[" * 99_999])
def test_a_damaged_line_is_named(line):
    rows, reader = read(WHOLE.replace(b"[3000,0]", line))
    assert (rows, reader.damage) == (ROWS[:2], "line 4 is damaged")


def test_a_missing_line_is_noticed():
    assert "different number" in read(WHOLE.replace(b"[3000,0]\n", b""))[1].damage


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not start with"),
        (b"\x7fELF\0\0", "does not start with"),
        (WHOLE.replace(b'"version":1', b'"version":2'), "upgrade warpproxy"),
        (WHOLE.replace(b'"10.0.0.2"', b'"\\u001b[2J"'), "damaged header"),
        (WHOLE.replace(b'"fields"', b'"columns"'), "damaged header"),
    ],
)
def test_other_files_are_refused(content, message):
    with pytest.raises(WarpproxyError, match=message):
        read(content)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, len(WHOLE) - 1), st.binary(max_size=8))
def test_any_corruption_is_refused_or_gives_whole_rows(position, junk):
    try:
        rows, reader = read(WHOLE[:position] + junk + WHOLE[position + 1 :])
    except WarpproxyError:
        assert position < len(FIRST_LINE)
    else:
        assert len(rows) == len(REPORTS) or reader.damage
