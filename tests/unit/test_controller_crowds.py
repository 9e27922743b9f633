"""Random crowds in the simulator. `warpbench` draws more of them, and larger ones."""

import pytest

from warpbench.links.random_links import random_crowds
from warpbench.sim.trial import simulate

CROWDS = 12
# A run costs as much as it has packets.
MOST_MBPS = 30
DRAWN = random_crowds(100)
SMALL = [name for name, crowd in DRAWN.items() if crowd.link.rate_mbps <= MOST_MBPS][:CROWDS]
PAUSING = [name for name in SMALL if DRAWN[name].up]


def play(crowd):
    ours, cubics = (simulate(crowd, algorithm).figures for algorithm in ("warp", "cubic"))
    assert ours.drop_pct <= max(5, 2 * cubics.drop_pct)
    return ours, cubics


@pytest.mark.parametrize("name", SMALL)
def test_a_crowd_neither_floods_nor_starves_where_cubic_would_not(name):
    ours, cubics = play(DRAWN[name].changed({"up": "0", "pause_ms": "0"}))
    assert ours.no_progress_s < 3 or cubics.no_progress_s >= 3


@pytest.mark.parametrize("name", PAUSING)
def test_nor_does_a_crowd_that_pauses(name):
    play(DRAWN[name])
