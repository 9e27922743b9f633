import pytest

from warpproxy.packets.lossy_peers import LossyPeers


def readings(packets_each, gaps_at):
    """Which of 300 readings, a second apart, find the peer lossy."""
    peers, gaps, found = LossyPeers(), 0, []
    for step in range(300):
        gaps += gaps_at(step)
        counts = {"packets": step * packets_each, "gaps_given_up": gaps, "resent": gaps}
        if peers.find(step, {"peer": counts}):
            found.append(step)
    return found


def test_a_sender_that_loss_keeps_slow_rests_for_a_minute():
    assert readings(200, lambda step: step in (1, 3, 5, 7)) == list(range(7, 67))


@pytest.mark.parametrize(
    ("packets_each", "gaps_at"),
    [(2000, lambda _: 10), (200, lambda step: 500 * (step == 5)), (200, lambda s: s % 10 == 0)],
    ids=["fast", "one burst", "rare"],
)
def test_other_loss_leaves_the_hold_on(packets_each, gaps_at):
    assert readings(packets_each, gaps_at) == []
