from pathlib import Path

from warpbench.packets.cli import PacketResults, summarise


def test_stored_results_open_and_are_judged_by_their_targets():
    stored = Path(__file__).parents[1] / "samples/packets-1.json"
    rows = summarise(PacketResults.model_validate_json(stored.read_text())).rows
    assert {(cells[1], cells[3], tone) for cells, tone in rows if cells[2]} == {
        ("goodput_mbps", "29.81", "good"),
        ("extra_bytes_pct", "10.07", "good"),
        ("of_direct", "0.80", "bad"),
    }
