"""[[group]] and [uplink]: what is refused, and which group a flow is in."""

import tomllib
from ipaddress import IPv6Address, ip_address

import pytest

from warpproxy.config import Config, ConfigSources
from warpproxy.config.groups import GroupFinder
from warpproxy.congestion.report import Introduction
from warpproxy.errors import WarpproxyError
from warpproxy.proxy.groups import policy_of

GROUPS = """group = [
    {name = "backup", lan = "192.168.1.0/24, fd00:1::/64", ports = [873, "8000-8100"]},
    {name = "office", lan = ["192.168.0.0/16"], weight = 2},
    {name = "far", far = ["198.51.100.0/24", "::/0"], cap = "2 Mbit/s"},
]
"""
GATEWAY = {"--gateway": "absent0"}
FORWARD = {"--forward": ["0.0.0.0:1=192.0.2.1:2"]}


@pytest.fixture
def load(tmp_path):
    def load(text, flags=GATEWAY):
        (file := tmp_path / "warpproxy.toml").write_text(text)
        return ConfigSources(file, flags=flags).load()

    return load


def name_of(policy, local, peer, *ports, is_near=False):
    numbers = (
        int(IPv6Address(each if ":" in each else f"::ffff:{each}")) for each in (peer, local)
    )
    group = policy.group_of(Introduction(0, 1, *numbers, *ports, is_near=is_near))
    return group and group.name


@pytest.mark.parametrize(
    ("ends", "name"),
    [
        (("192.168.1.5", "198.51.100.1", 873, 40000), "backup"),
        (("192.168.1.5", "192.0.2.1", 40000, 8100), "backup"),
        (("fd00:1::5", "2001:db8::1", 8000, 40000), "backup"),
        (("192.168.1.5", "198.51.100.1", 8101, 40000), "office"),
        (("192.168.2.5", "192.0.2.1", 873, 40000), "office"),
        (("172.16.0.1", "198.51.100.255"), "far"),
        (("fd00:2::5", "2001:db8::1"), "far"),
        (("172.16.0.1", "192.0.2.1"), "other"),
        (("198.51.100.1", "192.168.1.5", 40000, 873), None),
    ],
)
def test_a_flow_is_in_the_first_group_that_it_matches_wholly(load, ends, name):
    assert name_of(policy_of(load(GROUPS)), *ends) == name


def test_a_forwards_near_peers_are_inside_the_site_unless_a_group_names_them(load):
    policy = policy_of(load('group = [{name = "a", far = "198.51.100.1"}]', FORWARD))
    assert name_of(policy, "192.0.2.9", "198.51.100.1", is_near=True) == "a"
    assert name_of(policy, "192.0.2.9", "198.51.100.2", is_near=True) is None
    assert name_of(policy, "192.0.2.9", "198.51.100.2") == "other"


def test_a_last_group_that_matches_all_takes_the_place_of_the_rest(load):
    assert policy_of(load("")) is None
    policy = policy_of(load('group = [{name = "a", ports = 22}, {name = "other", weight = 5}]'))
    assert [(group.name, group.weight) for group in policy.groups] == [("a", 1), ("other", 5)]


def two(first, second):
    return f'group = [{{name = "a", {first}}}, {{name = "b", {second}}}]'


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ('far = "10.1.0.0/16"', 'far = "10.0.0.0/8"'),
        ('far = "::/0"', 'far = "10.0.0.0/8"'),
        ('far = "0.0.0.0/0"', "ports = 80"),
        ('ports = ["1-80", "82-90"]', 'ports = "70-85"'),
    ],
)
def test_a_group_that_keeps_some_flows_is_accepted(first, second):
    assert len(Config.model_validate(tomllib.loads(two(first, second))).group) == 2


def entries(count, **keys):
    terms = "".join(f"{key} = {value}\n" for key, value in keys.items())
    return "".join(f'[[group]]\nname = "g{n}"\nports = {n + 1}\n{terms}' for n in range(count))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (entries(3, guarantee='"4 Mbit/s"') + '[uplink]\nrate = "10 Mbit/s"', "add up to 12 Mbit"),
        (entries(1, guarantee='"4 Mbit/s"', cap='"3 Mbit/s"'), "is under its guarantee"),
        (entries(1) * 2, "more than one .* is named 'g0'"),
        (entries(1) + '[[group]]\nname = "b"\nports = "1"', "'b' would get no flow, since 'g0'"),
        ('[[group]]\nname = "all"\n' + entries(1), "'g0' would get no flow"),
        (two('far = "10.0.0.0/8"', 'far = "10.1.0.0/16", ports = 80'), "'b' would get no flow"),
        (two('far = ["::/1", "8000::/1"]', 'far = "::/0"'), "'b' would get no flow"),
        (two('ports = ["1-80", "81-90"]', 'ports = "70-85"'), "'b' would get no flow"),
        (entries(257), "limit of 256"),
        (f'group = [{{name = "a", ports = {list(range(1, 258))}}}]', "ports: .* limit of 256"),
        (entries(1, weight=0), "weight: must be greater than or equal to 0.01"),
        (entries(1, weight="true"), "weight takes a number"),
        (entries(1, cap=10), "cap: 10 is not text"),
        (entries(1, lan="[]"), "lan: is empty"),
        (entries(1, far='""'), "far: is empty"),
        (entries(1, max_rate='"1 Mbit/s"'), "unknown key 'max_rate'"),
        ('group = [{name = "a", ports = [0]}]', "is not a port"),
        ('group = [{name = "other", ports = 1}]', "choose another name"),
        ('group = [{name = "a\\nb"}]', "printable"),
        ("group = [{ports = 1}]", "name: this key is required"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(WarpproxyError, match=message):
        load(text)


@pytest.mark.parametrize("text", [GROUPS, 'uplink.fairness = "host"'])
def test_only_a_gateway_knows_lan_hosts(load, text):
    with pytest.raises(WarpproxyError, match="needs --gateway"):
        load(text, FORWARD)


@pytest.mark.parametrize(
    ("lan", "far", "ports", "name"),
    [
        ("192.168.1.5", "192.0.2.1", (40000, 8100), "backup"),
        ("fd00:1::5", "2001:db8::1", (873, 40000), "backup"),
        ("192.168.1.5", "198.51.100.1", (8101, 40000), "office"),
        ("fd00:2::5", "2001:db8::1", (40000, 443), "far"),
        ("172.16.0.1", "192.0.2.1", (40000, 443), "other"),
    ],
)
def test_a_download_is_in_the_first_group_that_it_matches(load, lan, far, ports, name):
    assert GroupFinder(load(GROUPS).group).find(ip_address(lan), ip_address(far), ports) == name


@pytest.mark.parametrize(
    ("keys", "flags", "problem"),
    [
        ('download_cap = "2 Mbit/s"', FORWARD, "need --gateway or --sidecar"),
        ("download_weight = 2\n[downlink]\ncontrol = false", GATEWAY, "need downlink.control"),
        ("download_weight = true", GATEWAY, "takes a number"),
        ("download_weight = 0", GATEWAY, "download_weight"),
    ],
)
def test_terms_for_downloads_that_cannot_apply_are_refused(load, keys, flags, problem):
    with pytest.raises(WarpproxyError, match=problem):
        load(f'[[group]]\nname = "video"\n{keys}\n', flags)
