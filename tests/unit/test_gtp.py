"""GTP-U as scapy writes and reads it, through the stage that unwraps it."""

import os
import random

import pytest
from scapy.contrib.gtp import GTP_U_Header, GTP_UDPPort_ExtensionHeader, GTPPDUSessionContainer
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6PacketTooBig, IPv6

from support import packets
from support.packets import ENDS, MS
from warpproxy.packets._gtp import Gtp
from warpproxy.packets._stage import Output, Source

FUZZ_PACKETS = int(os.environ.get("FUZZ_PACKETS", "10000"))
DEVICE, FIRST_STAND_IN = 3, 250 << 24 | 1
INNER = {4: ("10.45.0.2", "203.0.113.9"), 6: ("2001:db8:45::2", "2001:db8:99::9")}
UP, DOWN = 1, -1


def ip(ends):
    return (IPv6 if ":" in ends[0] else IP)(src=ends[0], dst=ends[1])


def parsed(data):
    packet = (IP if data[0] >> 4 == 4 else IPv6)(data)
    recomputed = packet.copy()
    for layer in recomputed.iterpayloads():
        if "chksum" in layer.fields and not (isinstance(layer, UDP) and data[0] >> 4 == 4):
            del layer.chksum
    assert bytes(recomputed) == data
    return packet


class Rig:
    def __init__(self, outer=4, inner=4, is_5g=False):
        self.output, self.now_ns = Output(), 1000 * MS
        self.stage = Gtp(self.output, DEVICE, 4, 6, FIRST_STAND_IN, 1500)
        self.stage.take_new(True)
        self.outer, self.inner, self.is_5g = ENDS[outer], INNER[inner], is_5g

    def g_pdu(self, way, tunnel_id, inner):
        gtp = GTP_U_Header(teid=tunnel_id, gtp_type=255, S=1, seq=77)
        if self.is_5g:
            gtp.E, gtp.next_ex = 1, 0x85
            gtp /= GTPPDUSessionContainer(type=int(way == UP), QFI=9)
        return bytes(ip(self.outer[::way]) / UDP(sport=2152, dport=2152) / gtp / inner)

    def segment(self, way, data=b"", **fields):
        source_port, port = (40000, 443)[::way]
        return ip(self.inner[::way]) / TCP(sport=source_port, dport=port, **fields) / data

    def feed(self, data, source=Source.QUEUE):
        """Returns what was sent, or None if the packet passed untouched."""
        self.stage.feed(self.now_ns, data, 1, source)
        events, self.output.events[:] = list(self.output.events), []
        self.sent = [parsed(event[2]) for event in events if event[0] == "send"]
        return None if ("accept", 1) in events else self.sent

    def from_tunnel(self, way, tunnel_id, data=b"", **fields):
        return self.feed(self.g_pdu(way, tunnel_id, self.segment(way, data, **fields)))

    def from_proxy(self, syn, way, data=b"", **fields):
        source_port, port = (syn.sport, syn.dport)[::way]
        segment = ip((syn.src, syn.dst)[::way]) / TCP(sport=source_port, dport=port, **fields)
        return self.feed(bytes(segment / data), Source.DEVICE)

    def connect(self, up=1, down=2, ours=5000):
        """The client starts at 100, the server at 900, and both of our legs at `ours`."""
        (syn,) = self.from_tunnel(UP, up, flags="S", seq=100, options=[("MSS", 1460)])
        self.from_proxy(syn, UP, flags="S", seq=ours)
        assert self.from_tunnel(DOWN, down, flags="SA", seq=900, ack=ours + 1)
        self.from_proxy(syn, DOWN, flags="SA", seq=ours, ack=101)
        assert self.from_tunnel(UP, up, flags="A", seq=101, ack=ours + 1)
        return syn


@pytest.mark.parametrize(
    ("outer", "inner", "is_5g"), [(4, 4, False), (4, 6, True), (6, 4, True), (6, 6, False)]
)
def test_each_direction_keeps_its_own_tunnel_and_fits_the_mtu(outer, inner, is_5g):
    rig = Rig(outer, inner, is_5g)
    syn = rig.connect()
    data = random.Random(1).randbytes(dict(syn[TCP].options)["MSS"] - 1)
    for way, tunnel_id in (UP, 1), (DOWN, 2):
        (wrapped,) = rig.from_proxy(syn, way, data, flags="A", seq=5001)
        gtp = wrapped[GTP_U_Header]
        assert (wrapped.src, wrapped.dst, gtp.teid) == (*rig.outer[::way], tunnel_id)
        assert 1500 - 14 < len(wrapped) < 1500
        assert bytes(gtp).endswith(bytes(rig.segment(way, data, flags="A", seq=5001)[TCP]))
        if is_5g:
            container = gtp[GTPPDUSessionContainer]
            assert (container.type, container.QFI) == (int(way == UP), 9)


def test_the_same_inner_connection_in_two_tunnels_stays_apart():
    rig = Rig()
    syns = {2: rig.connect(1, 2), 4: rig.connect(3, 4, ours=70_000_000)}
    assert syns[2].src != syns[4].src
    assert syns[2].dst == syns[4].dst
    for down, syn in syns.items():
        assert rig.from_tunnel(DOWN, down, b"x", flags="A", seq=901)[0].dst == syn.src
        assert rig.from_proxy(syn, DOWN, b"x", flags="A", seq=1)[0].teid == down
    assert rig.from_tunnel(DOWN, 6, flags="A", seq=901, ack=2_000_000_000) is None


def test_a_handover_is_followed_even_if_the_server_has_nothing_to_say():
    rig = Rig()
    syn = rig.connect()
    rig.from_proxy(syn, DOWN, b"reply", flags="A", seq=5001)
    rig.now_ns += 1000 * MS
    keep_alive, resent = rig.from_proxy(syn, DOWN, b"reply", flags="A", seq=5001)
    assert (keep_alive.teid, keep_alive[TCP].seq, resent.teid) == (1, 5000, 2)
    rig.outer = ("192.0.2.77", rig.outer[1])
    assert rig.from_tunnel(DOWN, 8, flags="A", seq=901, ack=5001)
    (resent,) = rig.from_proxy(syn, DOWN, b"reply", flags="A", seq=5001)
    assert (resent.dst, resent.teid) == ("192.0.2.77", 8)


@pytest.mark.parametrize("inner", [4, 6])
def test_a_smaller_mtu_inside_reaches_our_socket(inner):
    rig = Rig(inner=inner)
    syn = rig.connect()
    rig.from_proxy(syn, UP, bytes(1300), flags="A", seq=5001)
    error = ICMP(type=3, code=4, nexthopmtu=1300) if inner == 4 else ICMPv6PacketTooBig(mtu=1320)
    quoted = bytes(rig.segment(UP, bytes(1300), flags="A", seq=5001))[:68]
    assert rig.feed(rig.g_pdu(DOWN, 2, ip(rig.inner[::-1]) / error / quoted)) is None
    (told,) = rig.sent
    assert (told.dst, told[ICMP].nexthopmtu, told[ICMP].payload.dst) == (syn.src, 1300, syn.dst)


def test_what_is_not_understood_or_not_ours_passes_untouched():
    rig = Rig()
    outer, syn = ip(rig.outer) / UDP(sport=2152, dport=2152), rig.segment(UP, flags="S")
    unknown = GTP_U_Header(gtp_type=255, E=1, next_ex=0x40) / GTP_UDPPort_ExtensionHeader(length=1)
    fragment = syn.copy()
    fragment.flags = "MF"
    for data in (
        bytes(outer / GTP_U_Header(gtp_type=1, S=1)),
        bytes(outer / GTP_U_Header(gtp_type=254)),
        bytes(outer / unknown / syn),
        rig.g_pdu(UP, 1, fragment),
        rig.g_pdu(UP, 1, syn)[:-1],
        rig.g_pdu(UP, 1, ip(rig.inner) / UDP()),
        rig.g_pdu(UP, 1, rig.segment(UP, flags="A")),
    ):
        assert (rig.feed(data), rig.sent) == (None, [])


def test_a_connection_that_capture_leaves_or_never_sees_goes_direct():
    rig = Rig()
    (syn,) = rig.from_tunnel(UP, 1, flags="S", seq=100)
    assert rig.from_proxy(syn, UP, flags="S", seq=100)
    assert rig.from_tunnel(DOWN, 2, flags="SA", seq=900, ack=101) is None

    assert rig.from_tunnel(UP, 1, flags="S", seq=200)
    rig.now_ns += 1000 * MS
    assert rig.from_tunnel(UP, 1, flags="S", seq=200) is None
    assert rig.stage.is_blocked(rig.now_ns)


def test_spoilt_packets_each_get_one_verdict():
    rng, rigs = random.Random(1), [Rig(4, 4, True), Rig(6, 6)]
    samples = []
    for rig in rigs:
        syn = rig.connect()
        error = ICMP(type=3, code=4) if rig is rigs[0] else ICMPv6PacketTooBig()
        quoted = rig.segment(UP, flags="A", seq=5001)
        samples += [
            (rig, rig.g_pdu(UP, 9, rig.segment(UP, flags="S", options=[("MSS", 9000)])), False),
            (rig, rig.g_pdu(DOWN, 2, rig.segment(DOWN, b"data", flags="A", seq=901)), False),
            (rig, rig.g_pdu(DOWN, 2, ip(rig.inner[::-1]) / error / quoted), False),
            (rig, bytes(ip((syn.src, syn.dst)) / quoted[TCP] / b"data"), True),
        ]
    for _ in range(FUZZ_PACKETS):
        rig, data, is_from_proxy = rng.choice(samples)
        rig.now_ns += MS // 100
        source = Source.DEVICE if is_from_proxy else Source.QUEUE
        rig.stage.feed(rig.now_ns, packets.spoil(data, rng), 1, source)
        assert sum(event[0] != "send" for event in rig.output.events) == (not is_from_proxy)
        rig.output.events.clear()
    assert all(rig.stage.totals()["wrapped"] > 100 for rig in rigs)
