"""The words that the capture rules are made of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from warpproxy.capture.injector import LOOPBACK, signature
from warpproxy.capture.marks import Kind, Marks
from warpproxy.capture.packet_log import Event, log_group
from warpproxy.capture.policy import Policy
from warpproxy.config import Address

BEFORE_CONNTRACK = -310
FIRST_NAT = -199
BEFORE_SOURCE_NAT = 99
AFTER_FIREWALL = 2_000_000_000
#: How long the rules remember a flow that sends nothing. Keepalives and window probes come sooner.
QUIET_FLOW_S = 150

# Protocols go by number, since their names need /etc/protocols.
TCP = "meta l4proto 6"
SYN = "tcp flags & (fin | syn | rst | ack) == syn"
SYN_ACK = "tcp flags & (syn | ack) == syn | ack"
#: While it dials, a server leg may have either mark.
SERVER_LEGS = (Kind.SERVER_LEG, Kind.ASKING_ECN)
LEGS = (*SERVER_LEGS, Kind.CLIENT_LEG)

# The kernel sizes a new hash table by the low 16 bits of its limit, and then lets it grow.
_SOME = (1 << 16) + 64
MANY = (1 << 20) + 64


@dataclass(frozen=True)
class Ports:
    """One IP version's listeners, on the loopback address."""

    listener: int
    #: An ordinary one that never accepts.
    decoy: int


@dataclass(frozen=True)
class Family:
    """The keys of sets, for one IP version."""

    version: int

    @property
    def ip(self) -> str:
        return "ip" if self.version == 4 else "ip6"

    @property
    def address_type(self) -> str:
        return f"ipv{self.version}_addr"

    @property
    def ends_type(self) -> str:
        return f"{self.address_type} . inet_service . {self.address_type} . inet_service"

    @property
    def ends(self) -> str:
        return f"{self.ip} saddr . tcp sport . {self.ip} daddr . tcp dport"

    @property
    def reversed_ends(self) -> str:
        return f"{self.ip} daddr . tcp dport . {self.ip} saddr . tcp sport"

    @property
    def route(self) -> str:
        return f"{self.ip} saddr . {self.ip} daddr . meta oif . rt {self.ip} nexthop"

    @property
    def service(self) -> str:
        return f"{self.ip} daddr . tcp dport"

    @property
    def use(self) -> str:
        """One client's use of a service, in a packet from the client."""
        return f"{self.ip} saddr . {self.service}"

    @property
    def reversed_use(self) -> str:
        """The same, in a packet to the client."""
        return f"{self.ip} daddr . {self.ip} saddr . tcp sport"

    def tproxy(self, port: int) -> str:
        return f"{TCP} tproxy {self.ip} to {Address(LOOPBACK[self.version], port)}"


def chain(name: str, *rules: str | Iterable[str], hook: str = "") -> str:
    lines = [line for rule in rules for line in ([rule] if isinstance(rule, str) else rule)]
    return "\n".join([f"chain {name} {{", *([f"type {hook};"] if hook else []), *lines, "}"])


def expiring_set(name: str, key: str, timeout_s: float, size: int = _SOME) -> str:
    timeout = f"timeout {round(timeout_s * 1000)}ms"
    return f"set {name} {{ type {key}; flags dynamic, timeout; {timeout}; size {size}; }}"


class Rules:
    """A part of the ruleset. Iterating gives its sets and chains."""

    def __init__(self, marks: Marks, policy: Policy, ports: Mapping[int, Ports]) -> None:
        self._marks = marks
        self._policy = policy
        self._ports = ports
        self._families = [Family(version) for version in ports]
        self._signed = f"tcp urgptr {signature(marks.slot)}"

    def _each(self, template: str) -> list[str]:
        """A rule for each IP version. In the template `f` is the Family, and `v` its number."""
        return [template.format(f=family, v=family.version) for family in self._families]

    def _log(self, event: Event) -> str:
        return f'log prefix "{event}" group {log_group(self._marks.slot)} queue-threshold 1'

    def _report(self, event: Event) -> str:
        """For packets whose rate other hosts choose. Beyond the limit the rule ends here."""
        return f"limit rate 1000/second burst 1000 packets {self._log(event)}"

    def _noting_route(self, then: str) -> list[str]:
        """An update fails when its set is full, which ends the rule: the SYN goes direct."""
        return [f"update @routes{f.version} {{ {f.route} }} {then}" for f in self._families]
