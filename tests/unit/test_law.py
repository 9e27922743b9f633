"""ext/bpf/law.h, compiled on its own."""

import subprocess
from pathlib import Path

import pytest

from support import require_programs

ROOT = Path(__file__).parents[2]
# Prints whether each span is flagged. Each argument is a span: its packets, and those overtaken.
SPANS = """
#include <stdio.h>
#include "law.h"

static struct warp_board board;

int main(int count, char **spans)
{
	struct warp_socket socket = { .now_us = 1, .segment_bytes = 1448, .srtt_us = 40000 };
	struct warp_report report;
	struct warp_flow flow;
	u32 packets, overtaken;

	warp_on_open(&flow, &socket, &board);
	while (*++spans && sscanf(*spans, "%u:%u", &packets, &overtaken) == 2) {
		socket.now_us += 10000;
		socket.totals.delivered_bytes += packets * socket.segment_bytes;
		socket.totals.reordered_packets += overtaken;
		warp_on_ack(&flow, &socket, &board);
		warp_write_report(&flow, &socket, &board, &report);
		printf("%d", !!(report.flags & WARP_REORDERED));
	}
	return 0;
}
"""


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    require_programs("cc")
    program = tmp_path_factory.mktemp("law") / "spans"
    includes = [f"-I{ROOT / folder}" for folder in ("ext/bpf", "build/include")]
    subprocess.run(["cc", *includes, "-xc", "-", "-o", program], input=SPANS, text=True, check=True)
    return lambda *spans: subprocess.check_output([program, *spans], text=True)


@pytest.mark.parametrize("gigabytes", [0, 1, 5])
def test_reordering_is_flagged_however_late_it_begins_and_only_while_it_lasts(flagged, gigabytes):
    """The totals wrap after four gigabytes."""
    history = ["690000:0"] * gigabytes
    assert flagged(*history, "100:10", "100:10", "100:0") == "0" * gigabytes + "110"


def test_a_stray_packet_or_two_is_no_reordering(flagged):
    assert flagged("2:1", "100:2", "1000:20") == "000"
