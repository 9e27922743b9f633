"""`warpproxy ecmp` on one router. tests/fleet/check_scale_out.py sends traffic through it."""

import json
from ipaddress import ip_network

import pytest
from click.testing import CliRunner

from support import require_programs
from support.capture import kernel_state
from warpbench.namespaces import connect
from warpproxy.cli.ecmp import command
from warpproxy.ecmp import kernel
from warpproxy.ecmp.gateways import LOST_AFTER_S, Choice, Gateway, Health, Watch, choose
from warpproxy.errors import WarpproxyError

A, B, C = (Gateway.parse(f"10.1.0.{host},fd00:1::{host}") for host in (11, 12, 13))
NETWORKS = [ip_network(text) for text in ("0.0.0.0/0", "fd00:20::/32", "fd01::7/128")]


@pytest.fixture
def router(new_namespace):
    require_programs("nft")
    router = new_namespace()
    connect(router, "10.1.0.2/24", new_namespace(), "10.1.0.11/24")
    router.ip("address add fd00:1::2/64 dev eth0 nodad", "route add default via 10.1.0.99")
    with router.entered():
        yield router


def next_hops(router, target):
    (route,) = json.loads(router.run(f"ip -json route get fibmatch {target}"))
    # IPv6 lists first the hop that the hash chose.
    return sorted(hop.get("gateway") for hop in route.get("nexthops", [route]))


def test_routes_follow_the_choice_and_leave_nothing_behind(router):
    before = kernel_state(router)
    routes = kernel.Router(NETWORKS, [A, B, C])
    for _ in range(2):
        routes.apply(Choice(for_new=(A, C), keeping=(A, B, C)))
    assert next_hops(router, "10.20.0.1") == ["10.1.0.11", "10.1.0.13"]
    assert next_hops(router, "fd00:20::1") == ["fd00:1::11", "fd00:1::13"]
    assert next_hops(router, "10.20.0.1 mark 2") == ["10.1.0.12"]
    assert next_hops(router, "10.1.0.50") == [None]

    routes.apply(Choice(for_new=(C,), keeping=(A, C)))
    assert next_hops(router, "fd00:20::1 mark 2") == ["fd00:1::13"]
    kernel.remove()
    assert kernel_state(router) == before


def test_a_gateway_keeps_its_pin_when_the_list_changes(router):
    kernel.Router(NETWORKS, [B, C]).apply(Choice((B, C), (B, C)))
    kernel.Router(NETWORKS, [A, C]).apply(Choice((A,), (A, C)))
    assert next_hops(router, "10.20.0.1 mark 2") == ["10.1.0.13"]
    assert "fwmark 0x1/" not in router.run("ip rule")


def test_what_others_remove_is_put_back(router):
    routes = kernel.Router(NETWORKS, [A, B])
    routes.apply(choice := Choice((A, B), (A, B)))
    applied = kernel_state(router)
    router.run("nft flush ruleset")
    router.ip("rule delete priority 32002", f"route flush table {kernel.FIRST_TABLE}")
    routes.apply(choice)
    assert kernel_state(router) == applied


def test_a_gateway_beyond_another_router_is_refused(router):
    with pytest.raises(WarpproxyError, match="none of this router's subnets"):
        kernel.Router(NETWORKS[:1], [Gateway.parse("10.9.0.1")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--route 10.2.0.0/16", "--via 1 to 64"),
        ("--route 10.2.0.1/16 --via 10.1.0.11", "host bits"),
        ("--route 10.2.0.0/16 --via 10.1.0.11,10.1.0.12", "two gateways"),
        ("--route 10.2.0.0/16 --via 10.1.0.11 --via 10.1.0.11", "given twice"),
        ("--route 10.2.0.0/16 --route 10.0.0.0/8 --via 10.1.0.11", "overlap"),
        ("--route fd00::/16 --via 10.1.0.11", "no address for the IPv6"),
        ("--route fd00::/16 --via fe80::1%eth0", "link-local"),
        ("--route fd00::/16 --via fd01::1%eth0", "link-local"),
        ("--remove --via 10.1.0.11", "leave out"),
    ],
)
def test_mistakes_are_named(arguments, message):
    result = CliRunner().invoke(command, arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_a_gateway_is_lost_only_after_a_silence():
    watch = Watch(answered_s=0)
    watch.on_probe(1, Health.READY)
    watch.on_probe(1 + LOST_AFTER_S - 0.1, None)
    assert watch.health is Health.READY
    watch.on_probe(1 + LOST_AFTER_S, None)
    assert watch.health is Health.LOST


@pytest.mark.parametrize(
    ("health", "choice"),
    [
        ("ready unready lost", Choice((A,), (A, B))),
        ("unready unready lost", Choice((A, B), (A, B))),
        ("lost lost lost", Choice((A, B, C), (A, B, C))),
    ],
)
def test_some_gateway_is_always_chosen(health, choice):
    assert choose(dict(zip((A, B, C), map(Health, health.split()), strict=True))) == choice
