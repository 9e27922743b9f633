from dataclasses import fields, replace
from itertools import islice, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.admin import CONGESTED, JITTERY, SLOW_RECEIVER, judged, make_bottleneck, make_path
from warpbench.diagnosis.cases import Case
from warpbench.diagnosis.check import surveys
from warpbench.linkspec import LinkSpec
from warpbench.sim.simulation import Simulation
from warpproxy.admin.path_metrics import SeriesSlots
from warpproxy.admin.survey import DeliveryRate
from warpproxy.congestion import Counts, Limiter, Verdict
from warpproxy.diagnosis import units
from warpproxy.diagnosis.evidence import Evidence
from warpproxy.diagnosis.explanation import Sender, action, finding
from warpproxy.diagnosis.increases import Increases
from warpproxy.diagnosis.observer import Observer, Survey
from warpproxy.diagnosis.paths import Diagnosis, OwnLoad, diagnose
from warpproxy.diagnosis.steady import Steady

FULL = {"limited_by": Limiter.CONGESTION}
BUSY = {"backlogged_share": 1, "full_share": 1}
STANDING = BUSY | {"queue_us": 40_000, "standing_queue_us": 25_000}


def survey_of(*changes):
    return Survey.of([judged(make_path(n, **each)) for n, each in enumerate(changes)], [])


@pytest.mark.parametrize(
    ("link", "workload", "fault", "uplink", "scope"),
    [
        ({"rate": 8}, "office", "none", "full", "none"),
        ({"rate": 8, "jitter": 8, "reorder": 1, "loss": 0.3}, "office", "jitter", "full", "uplink"),
        ({"rate": 20, "loss": 2}, "crowd", "loss", "full", "uplink"),
        ({"rate": 20, "buf": 100}, "bulk", "congestion", "full", "peer"),
        ({"rate": 20, "buf": 100}, "tokens", "congestion", "full", "peer"),
        ({"rate": 50, "loss": 2}, "tokens", "loss", "not_full", "peer"),
        ({"rate": 50}, "bursts", "none", "not_full", "none"),
    ],
)
def test_a_simulated_site_gets_one_answer_for_a_minute(link, workload, fault, uplink, scope):
    case = Case("site", LinkSpec.parse(link), workload, fault)
    looks = list(islice(surveys(case, Simulation(case.link)), 20, 140))
    answers = [
        (each.uplink.state, *each.trouble.gist[:2], each.trouble.is_straggler) for each in looks
    ]
    assert answers.count((uplink, scope, None if fault == "none" else fault, False)) >= 0.95 * 120
    assert sum(before != after for before, after in pairwise(answers)) <= 2
    if fault == "loss":
        assert 0.01 < looks[-1].trouble.worst.recent.link_loss_ratio < 0.04


def steady_course(observer, from_s, until_s, **more):
    """200 kbit/s on a base of 40 ms, in a burst each second. The controller's view wanders."""
    for now_s in (half / 2 for half in range(2 * from_s, 2 * until_s)):
        bursts = min(now_s, 20) // 1
        counts = Counts(25_000 * bursts, 17 * bursts, slices=bursts, prompt_slices=bursts)
        counts = counts._replace(rtt_sum_s=0.041 * bursts, floor_sum_s=0.04 * bursts)
        wandering = {"base_rtt_us": 9000 * now_s, "idle_s": max(now_s - 20, 0)}
        path = make_path(1, counts=counts, lowest_rtt_us=40_000, **wandering)
        yield observer.look([path], [], now_s, **more).paths[0]


def test_a_light_peers_rate_is_steady_and_an_idle_ones_figures_stand_still():
    looks = list(steady_course(Observer(), 0, 60))
    assert [looks[n].diagnosis for n in (2, 20, 60)] == ["unknown", "healthy", "idle"]
    assert all(180e3 < each.recent.delivery_rate_bps < 220e3 for each in looks[20:41])
    [idle] = {each.recent for each in looks[60:]}
    assert (idle.base_rtt_us, idle.delivery_rate_bps) == (40_000, 0)


def test_a_peer_is_unreachable_only_while_none_of_its_flows_gets_through():
    looks = list(steady_course(Observer(), 0, 40, silent_peers={"10.0.0.1"}))
    assert "unreachable" not in {each.diagnosis for each in looks[:42]}
    assert {each.diagnosis for each in looks[44:]} == {"unreachable"}


def test_a_passing_answer_does_not_replace_a_steady_one():
    steady = Steady("full", 0)
    offered = ["loss", "full", "loss", "jitter", "full", "loss", "loss", "loss"]
    stated = [steady.offer(value, now_s, 3) for now_s, value in enumerate(offered, 1)]
    assert stated == ["full"] * 7 + ["loss"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"slices": 2}, "unknown"),
        ({"blocked_share": 0.8}, "slow_receiver"),
        ({"capped_share": 0.8}, "capped"),
        ({"queue_us": 30_000}, "congestion"),
        ({"queue_us": 30_000, "reordered_share": 1}, "both"),
        # The ACKs of lone requests may wait for their replies.
        ({"queue_us": 30_000, "prompt_share": 0}, "unknown"),
        # Loss that comes with a queue is our own overflow.
        ({"loss_ratio": 0.05, "link_loss_ratio": 0.003, "calm_losses": 9}, "unknown"),
        ({"loss_ratio": 0.05, "link_loss_ratio": 0.05, "calm_losses": 2}, "unknown"),
        ({"loss_ratio": 0.05, "link_loss_ratio": 0.05, "calm_losses": 9}, "loss"),
        # Only a delay that scatters from ACK to ACK is jitter, and only that explains a lift.
        (BUSY | {"jitter_us": 20_000, "scatter_us": 1000}, "full"),
        (BUSY | {"jitter_us": 20_000, "scatter_us": 20_000}, "jitter"),
        (STANDING | {"jitter_us": 20_000, "scatter_us": 2000}, "congestion"),
        (STANDING | {"jitter_us": 8000, "scatter_us": 20_000}, "jitter"),
        # A queue that empties, with no rival in it, is our own.
        (STANDING | {"standing_queue_us": 0}, "full"),
        (STANDING | {"standing_queue_us": 0, "rivals_share": 1}, "congestion"),
        # Hardly a packet has met no queue, so the loss could be anyone's.
        (BUSY | {"loss_ratio": 0.01, "calm_packets": 100}, "unknown"),
    ],
)
def test_what_the_evidence_proves(changes, expected):
    assert diagnose(replace(judged(make_path(1)).recent, **changes), OwnLoad()) == expected


@pytest.mark.parametrize(
    ("changes", "evidence"),
    [
        ({}, "base RTT of 40 ms"),
        (FULL, "carries 90 Mbit/s"),
        (JITTERY, "varies by 11 ms"),
        (CONGESTED, "queue of 35 ms"),
        (CONGESTED | JITTERY | {"verdict": Verdict.BOTH}, "11 ms on top"),
        (JITTERY | SLOW_RECEIVER, "rate at 2.0 Mbit/s"),
        ({"limited_by": Limiter.OPERATOR}, "holds it at 90 Mbit/s"),
        ({"loss_ratio": 0.01}, "1.0% of packets"),
        (CONGESTED | {"idle_s": 30}, "nothing was sent for 30 s"),
    ],
)
def test_a_finding_gives_its_evidence(changes, evidence):
    assert evidence in finding(judged(make_path(1, **changes)))


@pytest.mark.parametrize(
    ("rtt_us", "blocked_share", "expected"),
    [(41_000, 0.7, "slow_receiver"), (55_000, 0.7, "full"), (55_000, 1, "slow_receiver")],
)
def test_a_window_that_leaves_a_queue_is_no_slow_receiver(rtt_us, blocked_share, expected):
    recent = judged(make_path(1)).recent
    recent = replace(recent, rtt_us=rtt_us, blocked_share=blocked_share, full_share=1)
    assert diagnose(recent.with_queue_before_window(), OwnLoad()) == expected


def test_our_queue_behind_a_jittery_peer_does_not_blame_the_uplink():
    def busy(number, diagnosis, **figures):
        entry = judged(make_path(number, **FULL), diagnosis=diagnosis)
        return replace(entry, recent=replace(entry.recent, **figures))

    jittery = busy(1, Diagnosis.JITTER, rtt_us=80_000, jitter_us=35_000, reordered_share=1)
    trouble = Survey.of([jittery, busy(2, Diagnosis.FULL, rtt_us=60_000)], []).trouble
    assert (trouble.scope, trouble.is_straggler) == ("peer", True)


def test_a_finding_accounts_for_all_the_loss_that_is_shown_beside_it():
    entry = judged(make_path(1, **FULL))
    entry = replace(entry, recent=replace(entry.recent, loss_ratio=0.05))
    assert finding(entry).endswith("A full buffer drops 5.0% of the packets.")
    assert finding(replace(entry, diagnosis=Diagnosis.UNKNOWN)).startswith("Not clear yet")


def test_only_warp_claims_to_act():
    path = judged(make_path(1, **JITTERY))
    assert "rides it out" in action(path, Sender("warp"))
    assert "does not act" in action(path, Sender("bbr"))
    assert "would pace" in action(path, Sender("cubic", observe_only=True))


@pytest.mark.parametrize(
    ("backlogged_share", "rivals_share", "is_theirs"), [(1, 0, False), (1, 1, True), (0, 0, True)]
)
def test_a_queue_is_other_traffics_only_if_we_cannot_have_made_it(
    backlogged_share, rivals_share, is_theirs
):
    path = judged(make_path(1, **CONGESTED, bottleneck_id=1))
    recent = replace(path.recent, backlogged_share=backlogged_share, rivals_share=rivals_share)
    survey = Survey.of([replace(path, recent=recent)], [make_bottleneck(1, [path.status])])
    assert (survey.uplink.state, "Other traffic" in survey.uplink.summary) == ("full", is_theirs)


def uplink_of(*groups):
    """Each group is how many peers are behind a bottleneck, and whether they fill it."""
    paths, bottlenecks = [], []
    for number, (peers, is_full) in enumerate(groups, 1):
        changes = {"bottleneck_id": number} | (FULL if is_full else {})
        behind = [make_path(10 * number + n, **changes) for n in range(peers)]
        bottlenecks.append(make_bottleneck(number, behind))
        paths += behind
    uplink = Survey.of([judged(path) for path in paths], bottlenecks).uplink
    return uplink.state, uplink.bottleneck and uplink.bottleneck.id


def test_the_uplink_is_the_bottleneck_that_most_peers_share():
    assert uplink_of() == ("idle", None)
    assert survey_of({}).uplink.state == "unknown"
    assert uplink_of((1, True)) == ("full", 1)
    assert uplink_of((1, False), (7, True)) == ("full", 2)
    assert uplink_of((1, True), (7, False)) == ("not_full", 2)
    assert uplink_of((1, True), (1, False)) == ("not_full", None)
    assert uplink_of((1, True), (1, True)) == ("unknown", None)


def test_a_full_lan_is_not_the_uplink():
    client = make_path(1, **FULL, bottleneck_id=1)
    survey = Survey.of([judged(client, is_inside=True)], [make_bottleneck(1, [client])])
    assert survey.uplink.state == "idle"


@pytest.mark.parametrize(
    ("paths", "scope", "peers"),
    [
        ([FULL, {}], "none", 0),
        ([JITTERY], "peer", 1),
        ([CONGESTED, {}, {}], "peer", 1),
        ([CONGESTED, CONGESTED, {}, {}], "peer", 2),
        ([CONGESTED, CONGESTED, CONGESTED], "uplink", 3),
        ([JITTERY, {"jitter_us": 8000}, {"jitter_us": 8000}], "uplink", 3),
        ([SLOW_RECEIVER, SLOW_RECEIVER], "peer", 2),
    ],
)
def test_trouble_that_all_peers_have_is_the_uplinks(paths, scope, peers):
    trouble = survey_of(*paths).trouble
    assert (trouble.scope, trouble.peers) == (scope, peers)


@pytest.mark.parametrize("lone", [JITTERY, FULL | {"delivery_rate_bps": 8e6}])
def test_a_lone_peer_is_not_measured_against_our_own_client(lone):
    peer, client = judged(make_path(1, **lone)), judged(make_path(2, **FULL))
    assert Survey.of([peer, client], []).trouble.is_straggler
    assert not Survey.of([peer, replace(client, is_inside=True)], []).trouble.is_straggler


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


@pytest.mark.parametrize(
    "trouble",
    [JITTERY, CONGESTED, SLOW_RECEIVER, {"loss_ratio": 0.05}, FULL | {"delivery_rate_bps": 9e6}],
)
def test_the_one_bad_peer_is_the_straggler(trouble):
    found = survey_of(FULL, {}, trouble).trouble
    assert (found.is_straggler, found.worst.status.id) == (True, 2)


@pytest.mark.parametrize(
    "paths",
    [
        [],
        [JITTERY],
        [{}, {}, FULL],
        [FULL, FULL],
        [FULL | {"bottleneck_id": 1}, FULL | {"bottleneck_id": 1, "delivery_rate_bps": 9e6}],
        [JITTERY, {"idle_s": 60}],
        [JITTERY, JITTERY, {}],
        [CONGESTED | {"idle_s": 60}, {}],
        # The light peer has sent too little to meet the same loss.
        [{"loss_ratio": 0.005}, {"delivery_rate_bps": 200e3}],
    ],
)
def test_no_straggler_unless_one_peer_stands_out(paths):
    assert not survey_of(*paths).trouble.is_straggler


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.builds(Evidence, **{each.name: st.floats(0, 1e10) for each in fields(Evidence)}))
def test_any_evidence_can_be_explained(evidence):
    diagnosis = diagnose(evidence, OwnLoad.of([(evidence, Diagnosis.FULL)]))
    path = judged(make_path(1), recent=evidence, diagnosis=diagnosis)
    survey = Survey.of([judged(make_path(0, idle_s=9)), path], [make_bottleneck(0, [])])
    assert survey.paths[0] is path
    for words in (finding(path), action(path, Sender("warp")), survey.uplink.summary):
        assert words.endswith(".")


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
        return {
            entry.status.id: labels
            for labels, entry in slots.assign(Survey.of([*map(judged, paths)], []), 2)
        }

    first, second = make_path(1, peer="::1"), make_path(2, peer="::1")
    assert shown(first, second) == {1: ("::1", "0"), 2: ("::1", "1")}
    assert shown(make_path(0, **FULL), first, second).keys() == {1, 2}
    assert shown(make_path(0), make_path(1, idle_s=9), second) == {
        0: ("10.0.0.0", "0"),
        2: ("::1", "1"),
    }
    assert 7 in shown(make_path(0), second, make_path(7, **CONGESTED))


@pytest.mark.parametrize("workload", ["bulk", "bursts", "tokens"])
def test_a_longer_route_is_soon_no_longer_taken_for_a_queue(workload):
    link = LinkSpec.parse({"rate": 20, "rtt": 40, "rtt2": 90, "at": 10_000})
    *_, last = islice(surveys(Case("route", link, workload, "none"), Simulation(link)), 140)
    assert last.trouble.scope == "none"
    assert 88_000 < last.paths[0].recent.base_rtt_us < 100_000
