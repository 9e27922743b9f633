"""Scenario files and traces: what is read, and what is refused with its cause."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpbench import runner
from warpbench._link import Direction
from warpbench.errors import BenchError
from warpbench.links.random_links import random_scenarios
from warpbench.linkspec import LinkSpec, read_trace
from warpbench.scenario import TOPOLOGIES, Scenario, bundled_names, load_scenarios, parse_scenarios

LINK_KEYS = list(LinkSpec().model_dump(by_alias=True))


@pytest.mark.parametrize("name", bundled_names())
def test_bundled_sets_load(name):
    assert load_scenarios(name)


def test_the_scorecard_keeps_its_rows_and_defaults():
    scorecard = load_scenarios("scorecard")
    clean = scorecard["clean"]
    assert len(scorecard) == 46
    assert (clean.link.rate_mbps, clean.link.rtt_ms, clean.link.buffer_bytes) == (100, 40, 500_000)
    assert (clean.duration_s, clean.goodput, clean.queue_p95_ms) == (20, 92, 10)


def test_seconds_is_another_name_for_the_duration():
    assert parse_scenarios("[a]\nseconds = 7", "file")["a"] == Scenario().changed({"seconds": "7"})
    assert load_scenarios("scorecard")["geostationary"].duration_s == 40


def test_a_file_saved_on_windows_works(tmp_path):
    path = tmp_path / "links.toml"
    path.write_bytes(b"\xef\xbb\xbf[mine]\r\nlink = { rtt = 5, trace = 'a.up' }\r\n")
    link = load_scenarios(path, tmp_path)["mine"].link
    assert (link.rtt_ms, link.trace) == (5, str(tmp_path / "a.up"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no scenarios"),
        ("[a", "not valid TOML"),
        ("version = 2\n[a]", "version 2"),
        ("rate = 5", "must stand in a table"),
        ("[a]\nlink = { jiter = 1 }", "did you mean jitter?"),
        ("[a]\nlink = { RTT = 1 }", "did you mean rtt?"),
        ("[a]\ngoodpt = 1", "did you mean goodput?"),
        ("[a]\nlink = { rate = 0 }", "link.rate"),
        ("[a]\nlink = { rate = nan }", "link.rate"),
        ("[a]\nlink = { loss = 101 }", "link.loss"),
        ("[a]\nlink = { stall = 30 }", "stall and every"),
        ("[a]\nlink = { rate2 = 30 }", "rate2 and period"),
        ("[a]\nshare = [0.3, 0.7]", "share needs"),
        ("[a]\nsenders = 2\nsecond_delay_line = { rate = 5 }", "takes only rtt"),
        ("[a]\nlink = { burst = 5 }", "burst needs loss"),
        ("[a]\nlink = { gap = 80 }", "longer handover"),
        ("[a]\nlink = { cross = 5 }", "cross and cross_ms"),
        ("[a]\nseconds = 5\nduration_s = 6", "keep one"),
        ("[a]\nrivals = 8", "rivals needs rival"),
        ("[a]\nof_direct = 1", "needs download"),
        ("[a]\npeer_rtts = [1, 2]", "more RTTs"),
        ("[a]\npeers = 2\nfar_link = { rtt = 5 }", "takes only rate"),
        ("[a]\nmtu = 9000\nlink = { police = 5 }", "one packet of this mtu"),
        ("[a]\nworkload = 'quic'", "unknown workload for site"),
        ("[a]\nranks = 4", "ranks needs the topology or workload allreduce"),
        ("[a]\ntopology = 'sites'\nworkload = 'idle'", "wire goes with"),
        ("[a]\nat_most = { 'x / bb' = 1 }", "did you mean bbr?"),
        ("[a]\nat_most = { 'x * bbr' = 1 }", "a bound is on"),
        ("[a]\nlike = 'b'\n[b]", "stands above it"),
        ("[a]\nfar_sysctl = ['kernel.panic=1']", "far_sysctl"),
        ("[a]\nrecovery_s = 2", "outage"),
        ("[a]\nsenders = 16\nflows = 128", "at most 512"),
    ],
)
def test_mistakes_are_named(text, cause):
    with pytest.raises(BenchError, match=re.escape(cause)):
        parse_scenarios(text, "file")


@pytest.mark.parametrize("content", [b"", b"0\n0\n", b"5\n3\n", b"-1\n4\n", b"1.5\n", b"\xff\xfe"])
def test_a_bad_trace_is_refused(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    with pytest.raises(BenchError, match="is not a trace"):
        read_trace(str(tmp_path / "trace"))


def test_changes_reach_the_link_or_the_scenario():
    changed = Scenario(link=LinkSpec(jitter_ms=2)).changed({"rtt": "7", "flows": "3"})
    assert (changed.link.rtt_ms, changed.link.jitter_ms, changed.flows) == (7, 2, 3)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.sampled_from([key for key in LINK_KEYS if key != "trace"]),
        st.one_of(st.floats(), st.floats(0, 2), st.integers(0, 200), st.text(max_size=2)),
        max_size=4,
    )
)
def test_a_link_is_refused_or_it_runs(options):
    with contextlib.suppress(BenchError):
        spec = LinkSpec.parse(options)
        assert LinkSpec.parse(spec.options()) == spec
        packets = [(index * 100_000, 1500, 0) for index in range(20)]
        delivered = Direction(spec, 1, carries_data=True).transmit(packets)
        assert all(time_ns >= packets[index][0] for index, time_ns, _ in delivered)


def test_random_links_are_log_uniform_and_repeatable():
    links = [scenario.link for scenario in random_scenarios(400).values()]
    assert all(2 <= link.rate_mbps <= 500 and 1 <= link.rtt_ms <= 600 for link in links)
    assert sum(link.rate_mbps < 31.6 for link in links) == pytest.approx(200, abs=30)
    assert sum(link.rtt_ms < 24.5 for link in links) == pytest.approx(200, abs=30)
    assert [scenario.link for scenario in random_scenarios(20).values()] == links[:20]
    features = {
        "burst",
        "tail",
        "cross",
        "handover",
        "codel",
        "slot",
        "ack_loss",
        "ack_rate",
        "walk",
    }
    assert all(30 < sum(key in link.options() for link in links) < 90 for key in features)
    assert random_scenarios(1, seed=2)["random-2-1"].link != links[0]


def test_a_scenario_takes_the_keys_of_the_one_that_it_is_like():
    text = "[a]\nflows = 2\npeers = 3\n[b]\nlike = 'a'\npeers = 4\n[c]\nlike = 'b'\nmtu = 1400"
    assert parse_scenarios(text, "file")["c"] == Scenario(flows=2, peers=4, mtu=1400)


def test_the_runner_has_every_topology_and_workload():
    assert runner.TOPOLOGIES.keys() == TOPOLOGIES.keys()
    assert runner.WORKLOADS.keys() == {name for names in TOPOLOGIES.values() for name in names}
