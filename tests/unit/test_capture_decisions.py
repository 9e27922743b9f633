"""Marks, the reading of forward rules, and what earlier handshakes decide."""

from ipaddress import ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpproxy.capture import forward_rules
from warpproxy.capture.marks import LOCAL_BIT, Kind, Marks
from warpproxy.config import ConfigSources
from warpproxy.config.capture import CaptureConfig
from warpproxy.doctor.neighbours import cluster_ips
from warpproxy.errors import WarpproxyError
from warpproxy.proxy.transparent._history import History

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
ESTABLISHED = "ct state established,related counter packets 9 bytes 540 accept"
LIMIT = "limit rate over 125 kbytes/second drop"


def listing(*rules, family="inet", hook="forward", table="site", **chains):
    chains["base"] = [f"type filter hook {hook} priority filter; policy accept;", *rules]
    lines = [f"table {family} {table} {{"]
    for name, body in chains.items():
        lines += [f"\tchain {name} {{", *(f"\t\t{rule}" for rule in body), "\t}"]
    return "\n".join([*lines, "}"])


def covered(text):
    return [each.network and str(each.network) for each in forward_rules.hindrances(text, "lan0")]


@pytest.mark.parametrize(
    "rule",
    [
        LIMIT,
        f'iifname "lan0" oifname "wan0" {LIMIT}',
        f"ct state established {LIMIT}",
        f"meta l4proto {{ tcp, udp }} {LIMIT}",
        f"ip saddr != 10.1.0.5 {LIMIT}",
        "quota over 5 gbytes used 3 bytes drop",
        "update @rates { ip saddr limit rate over 1 mbytes/second } drop",
        "ct bytes > 1000000 meta mark set 0x00000100",
        'meta hour "22:00"-"23:59" reject',
        "queue flags bypass to 0",
        "meta priority set 1:10",
        'xt match "string" counter packets 0 bytes 0 drop',
    ],
)
def test_a_rule_that_must_see_each_packet(rule):
    assert covered(listing(rule, ESTABLISHED)) == [None]
    assert covered(listing("jump inner", inner=[rule])) == [None]
    assert covered(listing(ESTABLISHED, rule)) == []
    assert covered(listing("jump early", rule, early=[ESTABLISHED])) == []
    assert covered(listing("jump early", rule, early=["tcp dport 80 return", "accept"])) == [None]
    assert covered(listing(rule, hook="input")) == []
    assert covered(listing(rule, table="warpproxy_0")) == []


@pytest.mark.parametrize(
    "rule",
    [
        'limit rate 3/minute burst 10 packets counter packets 0 bytes 0 log prefix "[drop] "',
        f"ct state new {LIMIT}",
        f"tcp flags syn / fin,syn,rst,ack {LIMIT}",
        f"icmp type echo-request {LIMIT}",
        f"meta l4proto udp {LIMIT}",
        f'iifname "docker0" oifname "wan0" {LIMIT}',
        'tcp dport 25 drop comment "over its quota "',
        "tcp flags syn tcp option maxseg size set rt mtu",
        'oifname "vpn0" accept',
    ],
)
def test_a_rule_that_the_syn_settles(rule):
    assert covered(listing(rule)) == []


def test_only_what_a_rule_covers_goes_direct():
    assert covered(listing(f"ip saddr 10.1.0.5 {LIMIT}")) == ["10.1.0.5/32"]
    assert covered(listing("ip6 daddr fd00::/8 jump slow", slow=[LIMIT])) == ["fd00::/8"]
    assert covered(listing(LIMIT, family="ip")) == ["0.0.0.0/0"]
    assert covered(listing(LIMIT, hook="postrouting")) == []
    assert covered(listing(f'iifname "lan0" {LIMIT}', hook="postrouting")) == [None]


@quick
@given(
    st.lists(
        st.lists(
            st.sampled_from(
                [*LIMIT.split(), *["jump", "base", "ip", "saddr", "::/999", "{", "}", '"', "`"]]
            )
        )
    )
)
def test_any_listing_can_be_read(rules):
    for each in forward_rules.hindrances(listing(*map(" ".join, rules)), "lan0"):
        assert each.network is None or ip_network(each.network)


def test_the_default_marks_are_the_released_ones():
    assert (Marks(0).prefix, Marks(0).prefix_mask, Marks(0).slots) == (0x7740_0000, 0xFFC0_0000, 64)
    assert Marks(1).of(Kind.DIVERTED) == 0x7741_0040


@quick
@given(st.sets(st.integers(0, 31), min_size=11))
def test_any_mask_tells_slots_and_kinds_apart_and_keeps_to_its_bits(places):
    mask = sum(1 << place for place in places)
    slots = [Marks(slot, mask) for slot in range(Marks(0, mask).slots)]
    values = {marks.of(kind): (marks, kind) for marks in slots for kind in Kind}
    assert len(values) == len(slots) * len(Kind) >= 2 * len(Kind)
    for value, (marks, kind) in values.items():
        assert value & ~mask == 0
        assert value & marks.prefix_mask == slots[0].prefix != 0
        assert bool(value & marks.local_bit) == bool(kind & LOCAL_BIT)


@pytest.mark.parametrize(
    ("text", "cause"), [("0xff", "8 bits"), ("ffff", "such as"), ("0", "such as")]
)
def test_a_bad_mask_is_named(text, cause):
    with pytest.raises(WarpproxyError, match=cause):
        ConfigSources(environment={"WARPPROXY_CAPTURE_MARK_MASK": text}).load()


def use_of(server, source_port=40000):
    addresses = {"source": b"\1" * 16, "destination": bytes([server] * 16)}
    return addresses | {"source_port": source_port, "destination_port": 80, "version": 6}


def test_history():
    history = History(secret=1)
    first, second, third = map(use_of, (2, 3, 4))
    history.rehearsed(first, 100)
    assert [history.is_proven(use_of(2, source_port=1), s) for s in (159, 161)] == [True, False]
    assert not history.is_proven(second, 100)
    assert history.dial_timeout_s(first, 0.8) == 0.8
    history.connected(first, 0.6)
    assert history.dial_timeout_s(first, 0.8) == pytest.approx(1.8)
    assert [history.failed(ends) for ends in (first, first, second, third)] == [0, 0, 0, 1]
    history.captured(first, 0.001)
    assert not history.failed(second)
    assert [history.count_dial(first, now_s) for now_s in (0, 59, 61)] == [1, 2, 1]


def test_only_a_client_known_to_be_near_is_given_up_at_its_first_repeat():
    history, ends = History(secret=1), use_of(2)
    assert [history.patience_s(ends, is_near) for is_near in (True, False)] == [0.3, 2.5]
    history.captured(ends, 0.1)
    assert history.patience_s(ends, False) == pytest.approx(0.6)
    for rtt_s in (1.2, 0.001):
        history.captured(ends, rtt_s)
        assert history.patience_s(ends, True) == 2.5


@pytest.mark.parametrize(
    ("accelerate", "warns"),
    [(["10.244.0.0/16"], True), (["10.96.0.0/12"], False), ([":80"], False), ([], False)],
)
def test_doctor_notices_a_cluster_ip(accelerate, warns):
    config = CaptureConfig(sidecar=True, accelerate=accelerate)
    pod = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "ODD_SERVICE_HOST": "db"}
    assert bool(list(cluster_ips(config, pod))) == warns
    assert not list(cluster_ips(config, {}))
