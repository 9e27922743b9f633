"""--transit gtp: the TCP inside GTP-U takes the ordinary captured path."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator
from ipaddress import IPv4Network

from warpproxy.capture.marks import Kind
from warpproxy.capture.rules.gateway import UNWRAPPING_DEVICE
from warpproxy.capture.segments import FAMILIES
from warpproxy.capture.session import explaining, usable_versions
from warpproxy.packets._gtp import Gtp
from warpproxy.packets._stage import Output
from warpproxy.packets.device import open_device, smallest_mtu
from warpproxy.packets.queues import Role, enlarge_buffer
from warpproxy.packets.service import Duty, Report, Service
from warpproxy.packets.table import AFTER_FIREWALL, PacketTable, chain, queue_chain

log = logging.getLogger(__name__)

#: To the registered port, with version 1 and the type of a message that carries a user's packet.
_G_PDU = "udp dport 2152 @th,64,16 & 0xf0ff == 0x30ff"
_BEFORE_CONNTRACK = -310
#: Reserved, and routed nowhere else. Each slot has a /16.
_STAND_INS = IPv4Network("250.0.0.0/8")


class GtpTransit(Service):
    name = "gtp"
    whole_packets = True

    def __init__(self, table: PacketTable, output: Output, lan: str) -> None:
        self._table, self._lan, self._versions = table, lan, usable_versions()
        self._device = f"{UNWRAPPING_DEVICE}{table.slot}"
        self._mark = table.marks.of(Kind.WRAPPED)
        self._stand_ins = IPv4Network((_STAND_INS[table.slot << 16], 16))
        self._was_blocked = False
        with contextlib.ExitStack() as stack:
            with explaining(f"make the device {self._device}", "give the proxy /dev/net/tun"):
                device = open_device(self._device, self._stand_ins)
            stack.callback(os.close, device)
            raw = dict.fromkeys(FAMILIES, -1)
            with explaining("open a raw socket", "run as root, or grant CAP_NET_RAW"):
                for version in self._versions:
                    sock = socket.socket(FAMILIES[version], socket.SOCK_RAW, socket.IPPROTO_RAW)
                    raw[version] = stack.enter_context(sock).fileno()
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, self._mark)
                    enlarge_buffer(sock, socket.SO_SNDBUF)
            first = int(self._stand_ins[1])
            self._stage = Gtp(output, device, raw[4], raw[6], first, smallest_mtu())
            self._resources = stack.pop_all()
        self.stages = {Role.GTP: self._stage}

    def close(self) -> None:
        self._resources.close()

    def rules(self) -> Iterator[str]:
        # What we wrap would not be encrypted.
        in_clear = "meta ipsec missing rt ipsec missing"
        taking = f"{self._table.switch('gtp')} {in_clear} goto {queue_chain(Role.GTP)}"
        yield chain("gtp_take", ["jump bypass", taking])
        yield chain(
            "transit_gtp",
            (f'{_G_PDU} {way} "{self._lan}" goto gtp_take' for way in ("iifname", "oifname")),
            f"forward priority {AFTER_FIREWALL}",
        )
        marks = self._table.marks
        # A leg that came with an upgrade has lost its device, and would take the default route.
        orphan = (
            f"ip saddr {_STAND_INS} ip daddr {_STAND_INS} {marks.is_own()} "
            f'oif != lo oifname != "{UNWRAPPING_DEVICE}*"'
        )
        # Wrapped packets have been through NAT, and would clash with their own flow in conntrack.
        yield chain(
            "gtp_out",
            [f'{marks.is_kind(Kind.WRAPPED)} oifname "{self._lan}" notrack', f"{orphan} drop"],
            f"output priority {_BEFORE_CONNTRACK}",
        )

    def renew(self, duty: Duty) -> None:
        self._stage.take_new(duty is Duty.ACTIVE)
        # The connections that we have split cannot go on without us.
        if duty is Duty.ACTIVE or (duty is not Duty.STALLED and self.totals()["connections"]):
            for version in self._versions:
                self._table.turn_on("gtp", version)
        problem = self.problem()
        if problem and not self._was_blocked:
            log.warning("GTP-U passes untouched for a minute, for %s", problem)
        self._was_blocked = problem is not None

    def totals(self) -> dict[str, int]:
        return self._stage.totals()

    def problem(self) -> str | None:
        if self._stage.is_blocked(time.monotonic_ns()):
            return (
                "its inner SYNs are not forwarded: turn on net.ipv4.ip_forward, and let the "
                f"firewall forward from {self._device} to itself"
            )
        return None

    async def reports(self, duty: Duty) -> list[Report]:
        totals = self.totals()
        if not totals["packets"]:
            return []
        finding = (
            f"GTP-U: {totals['connections']} inner connections have been unwrapped, "
            f"with {totals['handovers']} changes of tunnel."
        )
        if problem := self.problem():
            words = "silent", finding, f"New ones pass untouched, for {problem}."
        elif duty is not Duty.ACTIVE:
            words = "silent", finding, f"New ones pass untouched, for the packet path is {duty}."
        else:
            words = "healthy", finding, "Their hosts are the paths in this range of stand-ins."
        return [Report(self.name, str(self._stand_ins), *words, totals)]
