"""One answer from the paths of a ring of four hosts, a to b to c to d."""

import pytest

from warpproxy.diagnosis.job import Edge, explain_job

USUAL = {
    "diagnosis": "full",
    "delivery_rate_bps": 40e6,
    "backlogged_share": 0.8,
    "lowest_rtt_us": 20_000,
}
LOSS = {"diagnosis": "loss", "loss_event_ratio": 0.02}
QUEUE = {"diagnosis": "congestion", "lift_us": 30_000}
REORDER = {"diagnosis": "jitter", "jitter_us": 9000, "reordered_share": 1}
SHAKY = {"diagnosis": "jitter", "jitter_us": 8000, "scatter_us": 8000}
SHAKEN = {"diagnosis": "jitter", "jitter_us": 25_000, "scatter_us": 25_000}
NOTICES = {"delivery_rate_bps": 3000, "backlogged_share": 0}


@pytest.mark.parametrize(
    ("changes", "scope", "hosts", "diagnosis"),
    [
        ({}, "none", "", None),
        ({"bc": LOSS, "cd": LOSS}, "host", "c", "loss"),
        ({"bc": QUEUE, "cd": {"lift_us": 20_000}}, "host", "c", "congestion"),
        ({"ab": SHAKY, "bc": REORDER, "cd": REORDER, "da": SHAKY}, "host", "c", "jitter"),
        ({"bc": QUEUE | SHAKY, "cd": QUEUE | SHAKY, "ab": SHAKY}, "host", "c", "congestion"),
        ({"bc": LOSS | SHAKY, "cd": LOSS, "da": QUEUE | SHAKY}, "host", "c", "loss"),
        (
            {"bc": {"diagnosis": "slow_receiver", "backlogged_share": 0}},
            "host",
            "c",
            "slow_receiver",
        ),
        ({"bc": {"diagnosis": "slow_receiver"}}, "none", "", None),
        ({"bc": {"diagnosis": "unreachable", **NOTICES}}, "host", "c", "unreachable"),
        ({"bc": LOSS}, "link", "bc", "loss"),
        ({"bc": LOSS, "bd": {}}, "host", "c", "loss"),
        ({"bc": LOSS, "ac": {}}, "host", "b", "loss"),
        ({"ab": LOSS, "cd": LOSS}, "several", "", "loss"),
        (dict.fromkeys(["ab", "bc", "cd", "da"], SHAKEN), "none", "", "jitter"),
        ({"ab": SHAKY, "bc": SHAKEN, "cd": SHAKEN}, "host", "c", "jitter"),
        # What the job's own bursts do to healthy paths.
        ({"bc": SHAKY, "cd": SHAKY}, "none", "", None),
        ({"bc": QUEUE | {"lift_us": 9000}}, "none", "", None),
        ({"bc": LOSS | {"loss_event_ratio": 0.002, "link_loss_ratio": 0.03}}, "none", "", None),
        (
            {
                "ab": {"lift_us": 9000},
                "da": {"lift_us": 9000},
                "bc": QUEUE,
                "cd": QUEUE | {"lift_us": 20_000},
            },
            "host",
            "c",
            "congestion",
        ),
        ({"cb": QUEUE | NOTICES}, "none", "", None),
    ],
)
def test_the_bad_paths_name_what_they_share(changes, scope, hosts, diagnosis):
    ring = {ends: {} for ends in ("ab", "bc", "cd", "da")} | changes
    answer = explain_job([Edge(*ends, **USUAL | changed) for ends, changed in ring.items()])
    assert (answer.scope, answer.hosts, answer.diagnosis) == (scope, tuple(hosts), diagnosis)


def test_a_bad_paths_finding_supports_the_answer():
    ring = {"ab": {}, "bc": QUEUE | SHAKY | {"finding": "Jitter."}, "cd": {}, "da": {}}
    [path] = explain_job([Edge(*ends, **USUAL | more) for ends, more in ring.items()]).paths
    assert path.finding == "A queue lifts the RTT's floor by 30 ms, from a base of 20 ms."


def test_two_hosts_cannot_tell_which_end_is_at_fault():
    answer = explain_job([Edge(*ends, **USUAL | LOSS) for ends in ("ab", "ba")])
    assert (answer.scope, answer.hosts) == ("link", ("a", "b"))
    assert explain_job([]).summary == "There is not enough traffic to tell."
