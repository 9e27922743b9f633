"""The packet path's own nftables table, which the kernel removes when the process dies.

Every rule that queues a packet asks for a lease: an element of a set, which lapses unless a note
renews it. A note is a datagram that updates the set and is then dropped.
"""

import contextlib
import socket
import struct
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address

from warpproxy.capture.injector import LOOPBACK
from warpproxy.capture.marks import Kind, Marks
from warpproxy.capture.nftables import NftablesError, shared_nftables
from warpproxy.capture.segments import FAMILIES
from warpproxy.packets import compat
from warpproxy.packets.queues import Role

LEASE_S = 1.2
IP_KEYWORDS = {4: "ip", 6: "ip6"}
AFTER_FIREWALL = 2_000_000_100
_BEFORE_CAPTURE = -420
_LEASES = 4096


def leased(role: Role, version: int) -> str:
    """The set of the addresses that have a lease."""
    return f"@leased_{role.name.lower()}{version}"


def queue_chain(role: Role) -> str:
    return f"queue_{role.name.lower()}"


def chain(name: str, rules: Iterable[str], hook: str = "") -> str:
    return "\n".join([f"chain {name} {{", f"type filter hook {hook};" if hook else "", *rules, "}"])


class PacketTable:
    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        slot = self.slot = marks.slot
        self.name = f"warpproxy_packets_{slot}"
        self._note_sockets: dict[int, socket.socket] = {}
        self._roles: list[Role] = []
        self._note_mark = marks.of(Kind.NOTE_PACKET_LEASE)
        self._switch_ports: dict[str, int] = {}
        shared_nftables().run(f"create table inet {self.name} {{ flags owner; }}")

    def add_roles(self, roles: Iterable[Role]) -> None:
        """Each gets its sets of leases and a chain that queues. Raises NftablesError or OSError."""
        parts, notes = [], []
        for role in roles:
            self._add_queue_chain(role)
            self._roles.append(role)
            for version, ip in IP_KEYWORDS.items():
                name = leased(role, version)
                parts.append(dynamic_set(name, version, LEASE_S, _LEASES))
                notes.append(f"udp dport {role.number(self.slot)} update {name} {{ {ip} daddr }}")
        taking = [f"meta mark {self._note_mark:#x} {verdict}" for verdict in ("jump notes", "drop")]
        parts.append(chain("notes", notes))
        parts.append(chain("notes_out", taking, f"output priority {_BEFORE_CAPTURE}"))
        self.define("\n".join(parts))
        for version, family in FAMILIES.items():
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                sock = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
                sock.setblocking(False)
                # The mark routes a note to this host, whatever its address.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, self._note_mark)
                sock.bind((LOOPBACK[version], 0))
                self._note_sockets[version] = sock
                stack.pop_all()

    def define(self, body: str, flushing: Iterable[str] = ()) -> None:
        """`flushing` names what to empty in the same transaction, such as "chain x"."""
        flushes = (what.replace(" ", f" inet {self.name} ") for what in flushing)
        script = "".join(f"flush {what}\n" for what in flushes)
        shared_nftables().run(f"{script}table inet {self.name} {{\nflags owner\n{body}\n}}\n")

    def renew(self, role: Role, address: IPv4Address | IPv6Address) -> None:
        self._note(address.version, str(address), role.number(self.slot))

    def switch(self, name: str) -> str:
        """Adds a lease that is for a whole IP version. Returns the match for it."""
        port = self._switch_ports[name] = len(self._switch_ports) + 1
        self.define(
            f"set {name} {{ type nf_proto; {_expiring(LEASE_S, 64)} }}\n"
            + chain("notes", [f"udp dport {port} update @{name} {{ meta nfproto }}"])
        )
        return f"meta nfproto @{name}"

    def turn_on(self, switch: str, version: int) -> None:
        self._note(version, LOOPBACK[version], self._switch_ports[switch])

    def _note(self, version: int, address: str, port: int) -> None:
        if sock := self._note_sockets.get(version):
            # The rule that takes a note drops it, so an error tells nothing.
            with contextlib.suppress(OSError):
                sock.sendto(b"", (address, port))

    def sampling(self, role: Role) -> str:
        """The statement that shows the loop a copy of a packet's headers."""
        return f"log group {role.number(self.slot)} queue-threshold 1"

    def stop_queueing(self) -> None:
        """Before the loop ends. To delete the table would drop what the queues still hold."""
        self.define("", [f"chain {queue_chain(role)}" for role in self._roles])

    def close(self) -> None:
        for sock in self._note_sockets.values():
            sock.close()
        shared_nftables().run(f"delete table inet {self.name}")

    def _add_queue_chain(self, role: Role) -> None:
        name, number = queue_chain(role), role.number(self.slot)
        try:
            self.define(chain(name, [f"queue flags bypass to {number}"]))
        except NftablesError:
            self.define(chain(name, []))
            # xt_NFQ_info_v3: the first queue, how many, and the flag for bypass.
            compat.append_target(self.name, name, "NFQUEUE", 3, struct.pack("=3H2x", number, 1, 1))


def dynamic_set(name: str, version: int, timeout_s: float, size: int) -> str:
    return f"set {name[1:]} {{ type ipv{version}_addr; {_expiring(timeout_s, size)} }}"


def _expiring(timeout_s: float, size: int) -> str:
    return f"flags dynamic, timeout; timeout {round(timeout_s * 1000)}ms; size {size};"
