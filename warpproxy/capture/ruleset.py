"""The capture rules, as text for nftables. docs/capture.md follows a connection through them.

A SYN is held only after the host's firewall has accepted it, and only while the lease runs. Later
packets are steered by the socket or the conntrack entry that they belong to, and so need no lease.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from warpproxy.capture import marks
from warpproxy.capture.injector import LOOPBACK
from warpproxy.capture.marks import Kind
from warpproxy.capture.packet_log import Event, log_group
from warpproxy.capture.policy import Policy
from warpproxy.config import Address

#: Under a second, so that a SYN held by a proxy that hangs goes direct when it is first resent.
LEASE_S = 0.9
#: For how long a client's repeats of a held SYN are dropped, unless the proxy settles it sooner.
HELD_WHILE_DIALLING_S = 4
HELD_WHILE_ADMITTING_S = 20
AVOID_PORT_S = 60
AVOID_HOST_S = 300
#: At a gateway both legs have the same addresses and ports, so the client's is tracked apart.
CLIENT_ZONE = 9470
#: In a sidecar, on the connections whose far end is in truth one of our sockets.
LOOPED_LABEL = 94

_ROUTE_S = 5
# Also how late a change may be seen: nftables 1.0.6 keeps only part of an IPv6 DSCP in a key.
_CLASS_REPORT_S = 2
_CLASSED_S = 3600
_SET_SIZE = 65535
_BEFORE_CONNTRACK = -310
_FIRST_NAT = -199
_BEFORE_SOURCE_NAT = 99
_AFTER_FIREWALL = 2_000_000_000

# Protocols go by number, since their names need /etc/protocols.
_TCP = "meta l4proto 6"
_TCP_OR_ICMP = "meta l4proto { 6, 1, 58 }"
_SYN = "tcp flags & (fin | syn | rst | ack) == syn"
_SYN_ACK = "tcp flags & (syn | ack) == syn | ack"
_DECRYPTED_IPV6 = "meta nfproto ipv6 meta ipsec exists"
# Expected, confirmed (an earlier copy went direct), DNAT, and watched by a helper such as FTP's.
_NOT_OURS_TO_TAKE = 0x1 | 0x8 | 0x20 | 0x2000
# MD5, TCP-AO and Multipath TCP do not survive a split.
_END_TO_END_OPTIONS = (19, 29, 30)


@dataclass(frozen=True)
class Ports:
    """One IP version's listeners, on the loopback address."""

    listener: int
    #: An ordinary one that never accepts.
    decoy: int


@dataclass(frozen=True)
class _Family:
    version: int
    ip: str

    @property
    def ends(self) -> str:
        return f"{self.ip} saddr . tcp sport . {self.ip} daddr . tcp dport"

    @property
    def route(self) -> str:
        return f"{self.ip} saddr . {self.ip} daddr . meta oif . rt {self.ip} nexthop"

    @property
    def service(self) -> str:
        return f"{self.ip} daddr . tcp dport"

    @property
    def use(self) -> str:
        """One client's use of a service."""
        return f"{self.ip} saddr . {self.service}"

    def tproxy(self, port: int) -> str:
        return f"{_TCP} tproxy {self.ip} to {Address(LOOPBACK[self.version], port)}"


def _chain(name: str, *rules: str | Iterator[str] | list[str], hook: str = "") -> str:
    lines = [line for rule in rules for line in ([rule] if isinstance(rule, str) else rule)]
    return "\n".join([f"chain {name} {{", *([f"type {hook};"] if hook else []), *lines, "}"])


def _set(name: str, key: str, timeout_s: float, size: int = _SET_SIZE) -> str:
    timeout = f"timeout {round(timeout_s * 1000)}ms"
    return f"set {name} {{ type {key}; flags dynamic, timeout; {timeout}; size {size}; }}"


class Ruleset:
    """`ports` has an entry for each IP version to capture."""

    def __init__(self, slot: int, policy: Policy, ports: Mapping[int, Ports]) -> None:
        self._slot = slot
        self._policy = policy
        self._ports = ports
        self._families = [_Family(v, "ip" if v == 4 else "ip6") for v in ports]
        self._admitted = self._marked(Kind.ADMITTED_REMOTE, Kind.ADMITTED_LOCAL)

    def __str__(self) -> str:
        lan = self._policy.config.gateway
        parts = (
            self._sets(),
            self._notes(),
            self._choosing(),
            self._handshakes(),
            self._traffic_classes(),
            self._policy.chains(),
            self._gateway(lan) if lan else self._sidecar(),
        )
        return "\n".join(text for part in parts for text in part)

    def _mark(self, kind: Kind) -> str:
        return hex(marks.mark(self._slot, kind))

    def _marked(self, *kinds: Kind) -> str:
        return f"meta mark {{ {', '.join(map(self._mark, kinds))} }}"

    def _log(self, event: Event) -> str:
        return f'log prefix "{event}" group {log_group(self._slot)} queue-threshold 1'

    def _hold(self, event: Event) -> list[str]:
        noting = [f"update @held{f.version} {{ {f.ends} }}" for f in self._families]
        return [*noting, f"{self._log(event)} drop"]

    def _noting_route(self, then: str) -> list[str]:
        """An update fails when its set is full, which ends the rule: the SYN goes direct."""
        return [f"update @routes{f.version} {{ {f.route} }} {then}" for f in self._families]

    def _sets(self) -> Iterator[str]:
        # The lease has two parts. `alive`: the proxy runs. `open`: it takes new connections.
        yield _set("alive", "nf_proto", LEASE_S, size=1024)
        yield _set("open", "nf_proto", LEASE_S, size=1024)
        for version in self._ports:
            address = f"ipv{version}_addr"
            service = f"{address} . inet_service"
            yield _set(f"held{version}", f"{service} . {service}", HELD_WHILE_DIALLING_S)
            route = f"{address} . {address} . iface_index . {address}"
            yield _set(f"routes{version}", route, _ROUTE_S)
            yield _set(f"avoided_ports{version}", service, AVOID_PORT_S)
            yield _set(f"avoided_clients{version}", f"{address} . {service}", AVOID_PORT_S)
            yield _set(f"avoided_hosts{version}", address, AVOID_HOST_S)

    def _notes(self) -> Iterator[str]:
        def note(kind: Kind, *statements: str) -> str:
            return f"meta mark {self._mark(kind)} {' '.join(statements)}"

        rules = [
            note(Kind.NOTE_OPEN, "update @alive { meta nfproto }", "update @open { meta nfproto }"),
            note(Kind.NOTE_ALIVE, "update @alive { meta nfproto }"),
            note(Kind.NOTE_ALIVE, "delete @open { meta nfproto }"),
        ]
        for f in self._families:
            rules += [
                note(Kind.NOTE_AVOID_PORT, f"update @avoided_ports{f.version} {{ {f.service} }}"),
                note(Kind.NOTE_AVOID_CLIENT, f"update @avoided_clients{f.version} {{ {f.use} }}"),
                note(Kind.NOTE_AVOID_HOST, f"update @avoided_hosts{f.version} {{ {f.ip} daddr }}"),
                note(Kind.NOTE_SETTLED, f"delete @held{f.version} {{ {f.ends} }}"),
            ]
        yield _chain("notes", rules, "drop")
        first, last = self._mark(Kind.NOTE_ALIVE), self._mark(Kind.NOTE_AVOID_HOST)
        yield _chain(
            "notes_out",
            f"meta mark {first}-{last} goto notes",
            hook=f"filter hook output priority {_BEFORE_CONNTRACK - 100}",
        )

    def _choosing(self) -> Iterator[str]:
        unfit = [
            "meta nfproto != @open return",
            "ct state != new return",
            f"ct status & {_NOT_OURS_TO_TAKE:#x} != 0 return",
            "ip hdrlength != 5 return",
            "ip6 nexthdr != 6 return",
            "ip6 saddr fe80::/10 return",
            "ip6 daddr fe80::/10 return",
            *(f"tcp option {kind} exists return" for kind in _END_TO_END_OPTIONS),
        ]
        for f in self._families:
            unfit.append(f"{f.ip} daddr @avoided_hosts{f.version} return")
            unfit.append(f"{f.use} @avoided_clients{f.version} return")
            unfit.append(f"{f.service} @avoided_ports{f.version} return")
        for direction in self._policy.directions:
            # The copy that we admit would fail the IPsec policy, which only IPv4 waives on lo.
            decrypted = "" if direction is Event.OUTBOUND else _DECRYPTED_IPV6 + " return"
            yield _chain(f"choose_{direction}", unfit, decrypted, f"goto policy_{direction}")

    def _handshakes(self) -> Iterator[str]:
        """What both modes do between holding a SYN and accepting its connection."""
        families = self._families
        # Before conntrack, where a repeat would disturb the entry of our own SYN.
        yield _chain(
            "repeats",
            [f"{f.ends} @held{f.version} meta nfproto @alive drop" for f in families],
        )
        yield _chain(
            "handshakes_in",
            f"{_SYN} iif != lo goto repeats",
            [
                f"tcp flags & rst == rst {f.ends} @held{f.version} "
                f"limit rate 1000/second burst 1000 packets {self._log(Event.RESET)}"
                for f in families
            ],
            hook=f"filter hook prerouting priority {_BEFORE_CONNTRACK - 1}",
        )
        yield _chain(
            "handshakes_listener",
            f"{self._admitted} goto admit",
            hook=f"filter hook prerouting priority {_AFTER_FIREWALL - 1}",
        )
        yield _chain(
            "admit",
            [
                f"update @held{f.version} {{ {f.ends} timeout {HELD_WHILE_ADMITTING_S}s }}"
                for f in families
            ],
            [f"{f.tproxy(self._ports[f.version].listener)} accept" for f in families],
            "drop",
        )
        yield _chain(
            "handshakes_arrived",
            f"{self._admitted} {self._log(Event.ARRIVED)}",
            hook=f"filter hook input priority {_AFTER_FIREWALL}",
        )
        yield _chain(
            "handshakes_release",
            f"meta mark {self._mark(Kind.RELEASING)} meta mark set {self._mark(Kind.RELEASED)}",
            hook=f"route hook output priority {_AFTER_FIREWALL - 1}",
        )
        # Routing by incoming interface, mark or user does not apply to our SYN. It must not
        # leave by another way than the one that the firewall allowed, such as around a VPN.
        local = f"meta mark & {0xFFFF_0000 | marks.LOCAL_BIT:#x} == {self._mark(Kind.DIVERTED)}"
        yield _chain(
            "same_way_out",
            "oif lo return",
            f"meta mark != {self._mark(Kind.TO_HOLD)} {local} drop",
            [
                f"{_SYN} {self._marked(Kind.SERVER_LEG, Kind.RELEASED)} "
                f"{f.route} != @routes{f.version} {self._log(Event.ASTRAY)} drop"
                for f in families
            ],
            hook=f"filter hook postrouting priority {_BEFORE_CONNTRACK}",
        )
        # Mapping an address to itself keeps the operator's NAT rules, which the client's SYN has
        # passed already, off our copies of it. Only their source NAT on the way out applies.
        copies = self._marked(
            Kind.ADMITTED_REMOTE, Kind.ADMITTED_LOCAL, Kind.SERVER_LEG, Kind.RELEASING
        )
        yield _chain(
            "keep_destination",
            [f"{_TCP} {copies} dnat {f.ip} to {f.ip} daddr" for f in families],
            hook=f"nat hook output priority {_FIRST_NAT}",
        )
        ours = f"meta mark & 0xffff0000 == {marks.mark(self._slot, 0):#x}"
        yield _chain(
            "keep_source",
            [f"oif lo {ours} snat {f.ip} to {f.ip} saddr" for f in families],
            hook=f"nat hook postrouting priority {_FIRST_NAT}",
        )

    def _traffic_classes(self) -> Iterator[str]:
        """Reports a leg's DSCP when it changes, and now and then, in case it has changed back."""
        ours = f"socket mark & 0xffff0000 == {marks.mark(self._slot, 0):#x}"
        report = f"limit rate 1000/second burst 1000 packets {self._log(Event.CLASSED)}"
        rules = []
        for f in self._families:
            address, version = f"ipv{f.version}_addr", f.version
            ends = f"{address} . inet_service . {address} . inet_service"
            yield _set(f"reported{version}", f"{ends} . dscp", _CLASS_REPORT_S)
            yield _set(f"classed{version}", ends, _CLASSED_S)
            classed = f"{f.ends} . {f.ip} dscp"
            rules += [
                f"{f.ip} dscp != 0 {classed} != @reported{version} {ours} {report} "
                f"add @reported{version} {{ {classed} }} update @classed{version} {{ {f.ends} }}",
                f"{f.ip} dscp 0 {f.ends} @classed{version} {ours} {report} "
                f"delete @classed{version} {{ {f.ends} }}",
            ]
        yield _chain(
            "classes", rules, hook=f"filter hook prerouting priority {_AFTER_FIREWALL - 2}"
        )

    def _gateway(self, lan: str) -> Iterator[str]:
        families = self._families
        # Chosen while being forwarded, and held only once the postrouting filters have had it.
        yield _chain("chosen", [f"update @held{f.version} {{ {f.ends} }}" for f in families])
        yield _chain("hold_routed", self._noting_route("goto chosen"))
        yield _chain(
            "gateway_hold",
            f"meta mark & {marks.PREFIX_MASK:#x} == {marks.PREFIX:#x} return",
            [
                f"{_SYN} {f.ends} @held{f.version} meta nfproto @alive "
                f"{self._log(Event.ROUTED)} drop"
                for f in families
            ],
            hook=f"filter hook postrouting priority {_BEFORE_SOURCE_NAT}",
        )
        yield _chain(
            "gateway_forward",
            f'{_SYN} iifname "{lan}" goto choose_routed',
            f'{_SYN} oifname "{lan}" goto choose_routed',
            hook=f"filter hook forward priority {_AFTER_FIREWALL}",
        )
        # TPROXY ends the TIME_WAIT that a SYN meets. The decoy, not being transparent, then does
        # not get the SYN, which goes on as if nothing had been there.
        yield _chain("evict", [f.tproxy(self._ports[f.version].decoy) for f in families])
        evicting = f"meta mark {self._mark(Kind.EVICTING)}"
        yield _chain(
            "gateway_evict",
            f"{evicting} jump evict",
            f"{evicting} drop",
            hook=f"filter hook prerouting priority {_BEFORE_CONNTRACK - 2}",
        )
        zone = f"ct zone set {CLIENT_ZONE}"
        divert = f"meta mark set {self._mark(Kind.DIVERTED)}"
        # Twice, since replies to a masqueraded server leg find their socket only after NAT.
        yield from self._by_socket("zone", _BEFORE_CONNTRACK, client=zone, server="")
        yield from self._by_socket("divert", _AFTER_FIREWALL, client=divert, server=divert)
        client_leg = f"meta mark & {marks.ANY_SLOT_MASK:#x} == {marks.mark(0, Kind.CLIENT_LEG):#x}"
        admitted = f"meta mark {self._mark(Kind.ADMITTED_REMOTE)}"
        yield _chain(
            "gateway_out",
            f"{_TCP} {client_leg} {zone}",
            f"{admitted} {zone}",
            f"{evicting} notrack",
            # With one interface, a redirect would lead a client around us in mid-flow.
            f'oifname "{lan}" icmp type redirect drop',
            f'oifname "{lan}" icmpv6 type nd-redirect drop',
            hook=f"filter hook output priority {_BEFORE_CONNTRACK}",
        )

    def _by_socket(self, name: str, priority: int, client: str, server: str) -> Iterator[str]:
        """Applies a statement to the packets, and the ICMP errors, that belong to each leg."""
        yield _chain(f"{name}_client", client)
        yield _chain(f"{name}_server", server)
        # Sockets in SYN_RECV and TIME_WAIT show no mark. A handshake that meets one is that of a
        # new connection, which the kernel will not forward while the old socket is there.
        yield _chain(
            f"{name}_unmarked",
            f"{_SYN} goto evict",
            f"{_SYN_ACK} limit rate 1000/second burst 1000 packets {self._log(Event.BLOCKED)}",
            f"{_SYN_ACK} return",
            client,
        )
        legs = ", ".join(
            f"{marks.mark(0, kind):#x} : goto {name}_{leg}"
            for kind, leg in ((Kind.CLIENT_LEG, "client"), (Kind.SERVER_LEG, "server"))
        )
        yield _chain(
            f"gateway_{name}",
            "iif lo return",
            f"{_TCP_OR_ICMP} socket mark & {marks.ANY_SLOT_MASK:#x} vmap {{ {legs} }}",
            f"{_TCP} socket transparent 1 goto {name}_unmarked",
            hook=f"filter hook prerouting priority {priority}",
        )

    def _sidecar(self) -> Iterator[str]:
        to_hold = self._mark(Kind.TO_HOLD)
        label = f"ct label set {LOOPED_LABEL}"
        yield _chain("hold_inbound", self._hold(Event.INBOUND))
        yield _chain(
            "sidecar_in",
            f"{_SYN} iif != lo goto choose_inbound",
            hook=f"filter hook input priority {_AFTER_FIREWALL}",
        )
        yield _chain("hold_outbound", self._noting_route(f"meta mark set {to_hold}"))
        yield _chain(
            "sidecar_repeats",
            f"{_SYN} meta mark 0 goto repeats",
            hook=f"filter hook output priority {_BEFORE_CONNTRACK}",
        )
        yield _chain(
            "sidecar_out",
            f"meta mark {self._mark(Kind.ADMITTED_LOCAL)} {label}",
            f"meta mark {self._mark(Kind.SERVER_LEG)} oif lo {_SYN} {label}",
            f"meta mark & {marks.PREFIX_MASK:#x} == {marks.PREFIX:#x} return",
            f"{_SYN} meta mark 0 oif != lo goto choose_outbound",
            f"{_SYN} return",
            f"{_TCP} ct label {LOOPED_LABEL} meta mark set {self._mark(Kind.LOOPED)}",
            hook=f"route hook output priority {_AFTER_FIREWALL}",
        )
        # A socket that is bound to a device cannot be rerouted to us. Its SYN shows that, by not
        # being on lo now, and goes direct.
        yield _chain("sidecar_held", self._hold(Event.OUTBOUND))
        yield _chain(
            "sidecar_rerouted",
            f"meta mark {to_hold} oif lo goto sidecar_held",
            f"meta mark {to_hold} meta mark set 0",
            hook=f"filter hook postrouting priority {_BEFORE_SOURCE_NAT}",
        )
