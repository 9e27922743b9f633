"""Selectors, logged packets and netlink, against any input."""

import struct
from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpproxy.capture import netlink
from warpproxy.capture.prefixes import ranges_by_value
from warpproxy.capture.segments import Ends, Segment
from warpproxy.config import ConfigSources
from warpproxy.config.capture import Selector
from warpproxy.errors import WarpproxyError

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
ports = st.integers(1, 65535)


@st.composite
def ends(draw):
    address = st.binary(min_size=(size := draw(st.sampled_from([4, 16]))), max_size=size)
    return Ends(draw(address), draw(ports), draw(address), draw(ports))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("10.0.0.0/8", "10.0.0.0/8"),
        (" 10.1.2.3:443 ", "10.1.2.3/32:443"),
        (":80-80", ":80"),
        ("[2001:DB8::/32]:1-65535", "[2001:db8::/32]:1-65535"),
        ("2001:db8::443", "2001:db8::443/128"),
        ("::/0", "::/0"),
    ],
)
def test_selectors(text, canonical):
    assert str(Selector.parse(text)) == canonical


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"--bypass": ["443"]}, "write :443"),
        ({"--bypass": [443]}, "in quotes"),
        ({"--bypass": [":0"]}, "from 1 to 65535"),
        ({"--bypass": [":90-80"]}, "rising range"),
        ({"--bypass": ["10.0.0.0/8:"]}, "from 1 to 65535"),
        ({"--accelerate": ["10.1.2.3/8"]}, "host bits"),
        ({"--accelerate": ["example.com:80"]}, "not a CIDR"),
        ({"--accelerate": [":80"] * 1025}, "limit of 1024"),
        ({"--gateway": 'eth0" accept'}, "not an interface name"),
        ({"--gateway": "eth*"}, "not an interface name"),
        ({"--gateway": "eth0", "--sidecar": True}, "keep one"),
    ],
)
def test_mistakes_are_named(flags, cause):
    with pytest.raises(WarpproxyError, match=cause):
        ConfigSources(flags=flags).load()


@quick
@given(st.from_regex(r'\[?(10\.0\.0\.0|fd00::|)(/\d|%x)?\]?[:\d"\n-]{0,8}', fullmatch=True))
def test_a_selector_is_refused_or_is_safe_to_put_in_a_rule(text):
    try:
        selector = Selector.parse(text)
    except ValueError:
        return
    assert set(str(selector)) <= set("0123456789abcdef.:/[]-")
    assert Selector.parse(str(selector)) == selector


@quick
@given(ends(), st.integers(0, 10), st.binary(min_size=40, max_size=60))
def test_a_resent_syn_keeps_its_header_and_gets_a_valid_checksum(ends, option_words, rest):
    bare = Segment.bare_syn(ends)
    header = bytearray(bare.tcp_header + rest[: 4 * option_words])
    header[12] = (5 + option_words) << 4
    logged = Segment.parse(bare.ip_header + header + b"data on the SYN")
    assert logged.ends == ends
    tcp = logged.packet()[len(bare.ip_header) :]
    assert tcp[:16] + tcp[18:] == header[:16] + header[18:]
    covered = ends.source + ends.destination + struct.pack("!HH", 6, len(tcp)) + tcp
    total = sum(word for (word,) in struct.iter_unpack("!H", covered))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    assert total == 0xFFFF


@quick
@given(ends(), st.data())
def test_a_damaged_packet_is_passed_over(ends, data):
    packet = bytearray(Segment.bare_syn(ends).packet())
    assert Segment.parse(bytes(packet[: data.draw(st.integers(0, len(packet) - 1))])) is None
    packet[data.draw(st.integers(0, len(packet) - 1))] = data.draw(st.integers(0, 255))
    if segment := Segment.parse(bytes(packet)):
        assert len(segment.packet()) <= len(packet)


@quick
@given(st.dictionaries(st.integers(0, 0x3FFF), st.binary(max_size=9)), st.binary(max_size=64))
def test_netlink_attributes(values, noise):
    encoded = b"".join(netlink.attribute(kind, value) for kind, value in values.items())
    assert netlink.attributes(encoded) == values
    assert sum(map(len, netlink.attributes(noise).values())) <= len(noise)
    assert sum(len(body) for _, body in netlink.messages(noise)) <= len(noise)


@quick
@given(st.lists(st.tuples(st.integers(0, 63), st.integers(26, 32), st.integers(0, 2)), max_size=12))
def test_ranges_agree_with_the_longest_prefix(drawn):
    values = {IPv4Network((host, length), strict=False): value for host, length, value in drawn}
    found = [
        (host, value)
        for value, ranges in ranges_by_value(values.items()).items()
        for first, last in (map(IPv4Address, text.split("-")) for text in ranges)
        for host in range(int(first), int(last) + 1)
    ]
    assert sorted(found) == [
        (host, values[max(holding, key=lambda network: network.prefixlen)])
        for host in range(64)
        if (holding := [network for network in values if IPv4Address(host) in network])
    ]
