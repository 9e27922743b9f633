"""How gateways pair: greetings, keys, and what they tell each other of their sites."""

import random
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest

from support import packets
from support.packets import ENDS
from support.pair import KEY, Gateway, World, payload_of
from warpproxy.config.packets import PacketsConfig
from warpproxy.config.pair_keys import PairKey, read_keys
from warpproxy.packets.greeting import Greeter, Trouble
from warpproxy.packets.site import Site

NEAR, FAR = ENDS[4]
OTHER_KEY = PairKey(b"\xff" * 32)
SAMPLES = Path(__file__).parents[1] / "samples"


def greet(dialler, answerer, now_s=100):
    challenge = answerer.read(now_s, dialler.hello(now_s)).reply
    answer, keys, _ = dialler.read(now_s, challenge)
    return keys, answer


def test_each_direction_and_session_has_its_own_key():
    dialler, answerer, seen = Greeter([KEY]), Greeter([OTHER_KEY, KEY]), {KEY.secret}
    for _ in range(2):
        ours, answer = greet(dialler, answerer)
        theirs = answerer.read(100, answer).keys
        assert (ours.sealing, ours.opening) == (theirs.opening, theirs.sealing)
        assert (ours.session_id, ours.partner_door) == (theirs.session_id, answerer.door)
        seen |= {ours.sealing, ours.opening}
    assert len(seen) == 5


def test_an_answer_counts_once_and_only_while_it_is_fresh():
    dialler, answerer = Greeter([KEY]), Greeter([KEY])
    _, answer = greet(dialler, answerer)
    assert Greeter([KEY]).read(100, answer).keys is None
    assert answerer.read(100, answer).keys
    assert not any(answerer.read(now_s, answer).keys for now_s in range(100, 130))


def test_spoilt_greetings_open_nothing():
    dialler, answerer, rng = Greeter([KEY]), Greeter([KEY]), random.Random(1)
    _, answer = greet(dialler, answerer)
    for spoilt in {packets.spoil(answer, rng) for _ in range(3000)} - {answer}:
        outcome = answerer.read(100, spoilt)
        assert outcome.keys is None
        assert len(outcome.reply or b"") <= len(spoilt)


def test_two_that_dial_each_other_keep_one_session():
    world = World()
    gateways = Gateway(world, NEAR, FAR), Gateway(world, FAR, NEAR)
    world.run(2000)
    (near,), (far,) = (each.stage.sessions(world.now_ns) for each in gateways)
    assert near[:3] == (far[0], ip_address(FAR), True)


@pytest.mark.parametrize("restarts", ["site", "hub"])
def test_recordings_neither_block_pairing_nor_count_twice(restarts):
    world = World()
    site, hub = Gateway(world, NEAR, FAR), Gateway(world, FAR)
    world.run(1000)
    recorded = site.messages[:20] + hub.messages[:20]
    if restarts == "site":
        site.is_alive, site = False, Gateway(world, NEAR, FAR)
    else:
        hub.is_alive, hub = False, Gateway(world, FAR)
    for _ in range(100):
        for packet in recorded:
            world.launch(packet, 1)
        world.run(20)
    assert site.partners.count == hub.partners.count == 1
    assert (hub if restarts == "site" else site).stage.totals()["replayed"] > 1000


def test_a_wrong_key_an_old_version_and_ourselves_are_named():
    world = World()
    site, hub = Gateway(world, NEAR, FAR, [OTHER_KEY]), Gateway(world, FAR)
    lonely = Gateway(world, "203.0.113.1", "203.0.113.1")
    world.run(2000)
    assert [each.partners.last_incident.trouble for each in (site, hub, lonely)] == [
        Trouble.WRONG_KEY,
        Trouble.WRONG_KEY,
        Trouble.OURSELVES,
    ]
    assert not any(each.stage.sessions(world.now_ns) for each in world.gateways)
    assert Greeter([KEY]).read(100, b"\x13" + bytes(90)).trouble is Trouble.OLD_VERSION


def test_a_revoked_key_ends_its_session_alone():
    world = World()
    hub = Gateway(world, FAR, keys=[KEY, OTHER_KEY])
    kept, revoked = Gateway(world, NEAR, FAR), Gateway(world, "203.0.113.1", FAR, [OTHER_KEY])
    world.run(1000)
    ((before, _),) = kept.partners.links
    assert hub.partners.count == 2
    hub.partners.use_keys([PairKey(KEY.secret, "renamed")])
    world.run(3000)
    assert [(link.session_id, name) for link, name in hub.partners.links] == [
        (before.session_id, "renamed")
    ]
    assert revoked.partners.count == 0


def test_a_site_reaches_its_partner_encrypted_and_is_then_no_longer_sent():
    world = World()
    site, hub = Gateway(world, NEAR, FAR), Gateway(world, FAR)
    for text in (b"first site", b"second site"):
        site.stage.set_site(text)
        world.run(1500)
        assert hub.partners.links[0][0].site == text
    assert not any(b"site" in each for each in site.messages)
    assert len(payload_of(site.messages[-1])) == 39


def test_a_site_is_read_back_and_nonsense_is_left_out():
    site = Site((ip_address("fd00::1"),), (ip_network("10.0.0.0/9"), ip_network("fd00::/64")))
    assert Site.parse(bytes(site)) == site
    nonsense = Site((ip_address("127.0.0.1"),), tuple(map(ip_network, ("0.0.0.0/0", "ff00::/8"))))
    assert Site.parse(bytes(nonsense) + bytes(site) + b"\x05\x08a\x04\x04\xff\x04\xff") == site
    rng = random.Random(1)
    for _ in range(1000):
        assert all(net.prefixlen for net in Site.parse(packets.spoil(bytes(site), rng)).networks)
    assert site.apart_from(Site((), (ip_network("10.1.0.0/24"), ip_network("fd00::/48")))) == Site()


def test_key_files_of_both_versions_open(tmp_path):
    assert read_keys(SAMPLES / "pair-1.key") == [KEY]
    keys = read_keys(SAMPLES / "pair-2.key")
    assert [(key, key.name) for key in keys] == [(KEY, "ship-7"), (OTHER_KEY, "")]
    (path := tmp_path / "key").write_text(f"\ufeff {KEY.secret.hex().upper()}\r\n")
    assert read_keys(path) == [KEY]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (KEY.secret.hex()[1:], "line 1 .* 64 hex digits"),
        ("# none\n", "from 1 to 256 keys"),
        ("".join(f"{number:064x}\n" for number in range(257)), "has 257"),
        (f"{KEY.secret.hex()} {KEY.secret.hex()}", "bad name"),
        ("version 3", "upgrade"),
        pytest.param("#" * (2 << 20), "1 MiB", id="huge"),
    ],
    ids=range(6),
)
def test_a_bad_key_file_is_refused_without_showing_it(tmp_path, text, cause):
    (path := tmp_path / "key").write_text(text)
    with pytest.raises(ValueError, match=cause) as refusal:
        read_keys(path)
    assert KEY.secret.hex()[1:] not in str(refusal.value)


def test_a_partner_is_a_name_an_address_or_any():
    def parse(text):
        return PacketsConfig(pair=text, pair_key_file=SAMPLES / "pair-1.key").pair

    given = ["ANY", "Hub.Example", "[2001:DB8::1]", "::ffff:192.0.2.1"]
    assert list(map(parse, given)) == ["any", "hub.example", "2001:db8::1", "192.0.2.1"]
    for text in ("192.0.2.1:9471", "192.0.2", "hub example", "0.0.0.0", ""):
        with pytest.raises(ValueError, match="give"):
            parse(text)
