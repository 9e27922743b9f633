"""The thread that joins connections reads frames from lo. Spoilt ones harm no flow."""

import socket
import struct

from support import packets, require_programs, require_root
from support.capture import Network, captured, converse
from warpproxy.capture._tables import ETHERTYPE_HELD, FIRST_LEG_PORT


def random_frame(rng, slot):
    """A notice, which stands where the MAC addresses would, and then a packet."""
    mtu = rng.choice([0, 0, 1, 1280, 0xFFFF])
    notice = struct.pack(
        "=IIHBB", slot, rng.getrandbits(32), mtu, rng.randrange(256), FIRST_LEG_PORT & 0xFF
    )
    packet = packets.segment(rng.getrandbits(32), ends=("127.0.0.2", "127.0.0.3"))
    return notice + ETHERTYPE_HELD.to_bytes(2) + packets.spoil(packet, rng)


def test_spoilt_notices_harm_no_flow(new_namespace, start_proxy, rng, rounds):
    require_root()
    require_programs("nft")
    with Network(new_namespace, start_proxy) as network:
        proxy = network.start("gateway")
        listener = network.listen()
        loopback = network.enter_context(network.site.socket(socket.AF_PACKET, socket.SOCK_RAW))
        loopback.bind(("lo", ETHERTYPE_HELD))
        loopback.settimeout(10)
        flow = network.flow(listener)
        (own_slot,) = struct.unpack_from("=I", loopback.recv(1 << 16))
        for _ in range(rounds):
            bit = 1 << rng.randrange(32)
            for slot in (own_slot, own_slot ^ bit, bit - 1, bit, rng.getrandbits(32)):
                loopback.send(random_frame(rng, slot))
        # Its notice waits behind those, so they have all been read when it is joined.
        network.flow(listener)
        converse(*flow)
        assert captured(proxy) == 2
        assert proxy.get_json("/api/v1/status")["flows"] == 2
        assert proxy.stop() == 0
