from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.admin import CONGESTED, JITTERY, SLOW_RECEIVER, make_bottleneck, make_path, make_sample
from warpproxy.admin.path_metrics import SeriesSlots
from warpproxy.admin.survey import DeliveryRate
from warpproxy.congestion import Limiter, Verdict
from warpproxy.diagnosis import units
from warpproxy.diagnosis.explanation import Sender, action, finding
from warpproxy.diagnosis.increases import Increases
from warpproxy.diagnosis.paths import Diagnosis, diagnose, rank
from warpproxy.diagnosis.site import bottleneck_finding, find_trouble, find_uplink

FULL = {"limited_by": Limiter.CONGESTION}


@pytest.mark.parametrize(
    ("changes", "expected", "evidence"),
    [
        ({}, Diagnosis.HEALTHY, "base of 40 ms"),
        (FULL, Diagnosis.FULL, "carries 90 Mbit/s"),
        (JITTERY, Diagnosis.JITTER, "varies by 11 ms"),
        (CONGESTED, Diagnosis.CONGESTION, "queue of 35 ms"),
        (CONGESTED | JITTERY | {"verdict": Verdict.BOTH}, Diagnosis.BOTH, "11 ms on top"),
        (JITTERY | SLOW_RECEIVER, Diagnosis.SLOW_RECEIVER, "rate at 2.0 Mbit/s"),
        ({"limited_by": Limiter.OPERATOR}, Diagnosis.CAPPED, "holds it at 90 Mbit/s"),
        ({"loss_ratio": 0.01}, Diagnosis.LOSS, "1.0% of packets"),
        (CONGESTED | {"idle_s": 30}, Diagnosis.IDLE, "30 s; the last verdict was congestion"),
    ],
)
def test_a_finding_gives_its_evidence(changes, expected, evidence):
    path = make_path(1, **changes)
    assert diagnose(path) is expected
    assert evidence in finding(path, expected)


def test_only_warp_claims_to_act():
    path = make_path(1, **JITTERY)
    assert "holds its window" in action(path, Diagnosis.JITTER, Sender("warp"))
    assert "does not act" in action(path, Diagnosis.JITTER, Sender("bbr"))
    assert "would pace" in action(path, Diagnosis.JITTER, Sender("cubic", observe_only=True))


@pytest.mark.parametrize("state", ["compete", "drain", "of a later release"])
@pytest.mark.parametrize("has_rivals", [False, True])
def test_a_queue_is_other_traffics_only_if_there_are_rivals(state, has_rivals):
    path = make_path(1, **CONGESTED, state=state)
    bottleneck = make_bottleneck(
        1, [path], state=state, has_rivals=has_rivals, verdict=Verdict.CONGESTION
    )
    for words in (
        action(path, Diagnosis.CONGESTION, Sender("warp"), bottleneck),
        bottleneck_finding(bottleneck),
    ):
        assert ("other traffic's" in words) == has_rivals


def uplink_of(*groups):
    """Each group is how many peers are behind a bottleneck, and whether it is full."""
    paths, bottlenecks = [], {}
    for number, (peers, is_full) in enumerate(groups, 1):
        behind = [make_path(10 * number + n, bottleneck_id=number) for n in range(peers)]
        bottlenecks[number] = make_bottleneck(number, behind, is_full=is_full)
        paths += behind
    uplink = find_uplink(rank(paths), bottlenecks)
    return uplink.state, uplink.bottleneck and uplink.bottleneck.id


def test_the_uplink_is_the_bottleneck_that_most_peers_share():
    assert uplink_of() == ("idle", None)
    assert find_uplink(rank([make_path(1)]), {}).state == "unknown"
    assert uplink_of((1, True)) == ("full", 1)
    assert uplink_of((1, False), (7, True)) == ("full", 2)
    assert uplink_of((1, True), (7, False)) == ("not_full", 2)
    assert uplink_of((1, True), (1, False)) == ("not_full", None)
    assert uplink_of((1, True), (1, True)) == ("unknown", None)


def test_a_full_lan_is_not_the_uplink():
    client = make_path(1, bottleneck_id=1)
    ranking = rank([client], is_inside=lambda _: True)
    assert find_uplink(ranking, {1: make_bottleneck(1, [client], is_full=True)}).state == "idle"


@pytest.mark.parametrize(
    ("paths", "scope", "peers"),
    [
        ([FULL, {}], "none", 0),
        ([JITTERY], "peer", 1),
        ([CONGESTED, {}, {}], "peer", 1),
        ([CONGESTED, CONGESTED, {}, {}], "peer", 2),
        ([CONGESTED, CONGESTED, CONGESTED], "uplink", 3),
        ([SLOW_RECEIVER, SLOW_RECEIVER], "peer", 2),
    ],
)
def test_trouble_that_all_peers_have_is_the_uplinks(paths, scope, peers):
    trouble = find_trouble(rank(make_path(n, **changes) for n, changes in enumerate(paths)))
    assert (trouble.scope, trouble.peers) == (scope, peers)


@pytest.mark.parametrize("lone", [JITTERY, FULL | {"delivery_rate_bps": 8e6}])
def test_a_lone_peer_is_not_measured_against_our_own_client(lone):
    paths = [make_path(1, **lone), make_path(2, **FULL)]
    assert rank(paths).straggler
    assert rank(paths, is_inside=lambda path: path.id == 2).straggler is None


def test_a_path_that_is_missing_from_one_look_is_not_counted_twice():
    increases = Increases()
    looks = ([make_path(1, delivered_bytes=900)], [], [make_path(1, delivered_bytes=1000)])
    assert [each.delivered_bytes for paths in looks for each in increases.look(paths)] == [900, 100]


def test_the_delivery_rate_is_steady_although_acknowledgements_come_in_bursts():
    meter = DeliveryRate()
    rates_bps = [
        meter.look([make_path(1, delivered_bytes=second // 2 * 2_000_000)], second)
        for second in range(20)
    ]
    assert rates_bps[4:] == [8e6] * 16
    assert meter.look([make_path(1, delivered_bytes=10**9, idle_s=50)], 100) == 0


@pytest.mark.parametrize("trouble", [JITTERY, CONGESTED, SLOW_RECEIVER, {"loss_ratio": 0.05}])
def test_the_one_bad_peer_is_the_straggler(trouble):
    noisy_lan = {"verdict": Verdict.JITTER, "base_rtt_us": 30.0, "jitter_us": 200.0}
    ranking = rank([make_path(1, **FULL), make_path(2, **noisy_lan), make_path(3, **trouble)])
    assert ranking.straggler is ranking.paths[0]
    assert ranking.straggler.status.id == 3


@pytest.mark.parametrize(
    "paths",
    [
        [],
        [JITTERY],
        [JITTERY | {"state": "local"}, {}],
        [CONGESTED | {"limited_by": Limiter.SENDER, "delivery_rate_bps": 1e3}, {}],
        [{"verdict": Verdict.CONGESTION, "queue_us": 500.0}, {}],
        [CONGESTED | {"base_rtt_us": 50.0, "queue_us": 900.0}, {}],
        [CONGESTED | {"queue_us": 15_000.0, "state": "drain"}, {}],
        [{}, {}, FULL],
        [FULL, FULL],
        [FULL | {"bottleneck_id": 1}, FULL | {"bottleneck_id": 1, "delivery_rate_bps": 9e6}],
        [JITTERY, {"idle_s": 60}],
        [JITTERY, JITTERY, {}],
        [CONGESTED | {"idle_s": 60}, {}],
    ],
)
def test_no_straggler_unless_one_peer_stands_out(paths):
    assert rank(make_path(n, **changes) for n, changes in enumerate(paths)).straggler is None


def test_a_passing_verdict_does_not_change_the_diagnosis():
    samples = [
        replace(make_sample(tenths / 10, verdict, 0, 0), jitter_us=9000.0)
        for verdict, ages in [
            (Verdict.JITTER, range(30, 3, -1)),
            (Verdict.CONGESTION, range(3, 0, -1)),
        ]
        for tenths in ages
    ]
    [entry] = rank([make_path(1, **CONGESTED)], lambda *_: samples).paths
    assert (entry.status.verdict, entry.diagnosis) == (Verdict.CONGESTION, Diagnosis.JITTER)
    assert (entry.recent.jitter_us, entry.recent.confidence) == (9000, 0.9)


@pytest.mark.parametrize(
    ("queued", "otherwise", "tenths_queued", "diagnosis", "named"),
    [
        (Verdict.CONGESTION, Verdict.CLEAR, 28, Diagnosis.CONGESTION, True),
        (Verdict.CONGESTION, Verdict.CLEAR, 20, Diagnosis.CONGESTION, False),
        (Verdict.BOTH, Verdict.JITTER, 28, Diagnosis.BOTH, True),
        (Verdict.BOTH, Verdict.JITTER, 20, Diagnosis.JITTER, True),
    ],
)
def test_only_a_lasting_queue_is_blamed(queued, otherwise, tenths_queued, diagnosis, named):
    samples = [
        replace(
            make_sample(tenths / 10, queued if tenths < tenths_queued else otherwise, 0, 0),
            queue_us=30_000.0,
            jitter_us=15_000.0,
        )
        for tenths in range(30)
    ]
    paths = [make_path(1, **CONGESTED), make_path(2)]
    ranking = rank(paths, lambda path_id, _: samples if path_id == 1 else [])
    assert ranking.paths[0].diagnosis is diagnosis
    assert (ranking.straggler is ranking.paths[0]) == named


def test_a_narrow_clean_link_is_a_straggler():
    ranking = rank([make_path(1, **FULL), make_path(2, **FULL, delivery_rate_bps=9e6)])
    assert ranking.straggler.status.id == 2


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(Verdict),
    st.sampled_from(Limiter),
    st.lists(st.floats(0, 1e10), min_size=5, max_size=5),
    st.floats(0, 1),
)
def test_any_path_can_be_explained(verdict, limiter, values, loss_ratio):
    names = ("rtt_us", "base_rtt_us", "queue_us", "jitter_us", "delivery_rate_bps")
    numbers = dict(zip(names, values, strict=True))
    path = make_path(1, verdict=verdict, limited_by=limiter, loss_ratio=loss_ratio, **numbers)
    worst, idle = rank([make_path(0, idle_s=9), path]).paths
    assert idle.diagnosis is Diagnosis.IDLE
    assert finding(path, worst.diagnosis).endswith(".")
    assert action(path, worst.diagnosis, Sender("warp")).endswith(".")


def test_units_round_into_the_next_one():
    assert [units.duration(us) for us in (0, 999.6, 9960, 2.5e6)] == [
        "0 us",
        "1.0 ms",
        "10 ms",
        "2.5 s",
    ]
    assert [units.rate(bps) for bps in (12, 999_900, 94.2e6)] == [
        "12 bit/s",
        "1.0 Mbit/s",
        "94 Mbit/s",
    ]


def test_series_keep_their_paths_until_those_idle_or_a_straggler_comes():
    slots = SeriesSlots()

    def shown(*paths):
        return {entry.status.id: labels for labels, entry in slots.assign(rank(paths), 2)}

    first, second = make_path(1, peer="::1"), make_path(2, peer="::1")
    assert shown(first, second) == {1: ("::1", "0"), 2: ("::1", "1")}
    assert shown(make_path(0, **FULL), first, second).keys() == {1, 2}
    assert shown(make_path(0), make_path(1, idle_s=9), second) == {
        0: ("10.0.0.0", "0"),
        2: ("::1", "1"),
    }
    assert 7 in shown(make_path(0), second, make_path(7, **CONGESTED))
