"""The rules of --gateway.

A leg's packets are this host's input and output, which the forward chain never sees. So a leg may
leave only by a *way* that the forward chain has allowed: a client, a server, its port and an
interface. When a route moves, or conntrack forgets a flow, the next packet of the real endpoint is
given up for an *audit*. It is forwarded to the end of the forward chain, to learn the verdict.
"""

from collections.abc import Iterator

from warpproxy.capture.injector import signature
from warpproxy.capture.marks import SLOTS, Kind
from warpproxy.capture.packet_log import Event
from warpproxy.capture.rules.text import (
    AFTER_FIREWALL,
    BEFORE_CONNTRACK,
    BEFORE_SOURCE_NAT,
    MANY,
    QUIET_FLOW_S,
    SERVER_LEGS,
    SYN,
    SYN_ACK,
    TCP,
    Rules,
    chain,
    expiring_set,
)

#: Both legs have the same addresses and ports, so the client's is tracked apart.
CLIENT_ZONE = 9470
WATCH_S = 10
#: With a slot's number: where the packet path puts the TCP that it takes out of GTP-U.
UNWRAPPING_DEVICE = "warpgtp"

_DOUBT_S = 3
_TCP_OR_ICMP = "meta l4proto { 6, 1, 58 }"
#: The kernel forwards no packet for which it finds a local socket, so an audit flips this bit of
#: the client's port. It leaves the port in its range.
_PORT_FLIP = 0x200
# Not `tcp flags set`, which also writes the data offset. Recent kernels refuse that.
_SET_FIN = "@th,104,8 set 0x11"


def ways_set(version: int) -> str:
    return f"ways{version}"


class GatewayRules(Rules):
    def __iter__(self) -> Iterator[str]:
        for f in self._families:
            way = f"{f.address_type} . {f.address_type} . inet_service . iface_index"
            yield expiring_set(ways_set(f.version), way, QUIET_FLOW_S, MANY)
            yield expiring_set(f"trusted{f.version}", f.ends_type, QUIET_FLOW_S, MANY)
            yield expiring_set(f"doubted{f.version}", f.ends_type, _DOUBT_S)
            yield expiring_set(f"watched{f.version}", f.ends_type, WATCH_S)
        for note, name in (("inherited", "trusted"), ("watch", "watched")):
            both = (
                "update @" + name + "{v} {{ {f." + key + "} }}" for key in ("ends", "reversed_ends")
            )
            yield chain(f"note_{note}", *map(self._each, both), "drop")
        yield from self._holding()
        yield from self._evicting()
        yield from self._diverting()
        yield from self._keeping_to_ways()
        yield from self._auditing()

    def _holding(self) -> Iterator[str]:
        """Chosen while being forwarded, and held only once the postrouting filters have had it."""
        lan = self._policy.config.gateway
        yield chain(
            "chosen",
            self._each(
                "update @ways{v} {{ {f.use} . meta oif }} update @ways{v} {{ {f.use} . meta iif }} "
                "update @held{v} {{ {f.ends} }}"
            ),
        )
        yield chain("hold_routed", self._noting_route("goto chosen"))
        yield chain(
            "gateway_hold",
            self._each(
                SYN + " iif != 0 {f.ends} @held{v} meta nfproto @alive "
                f"{self._log(Event.ROUTED)} drop"
            ),
            hook=f"filter hook postrouting priority {BEFORE_SOURCE_NAT}",
        )
        yield chain(
            "gateway_forward",
            f'{SYN} iifname "{lan}" goto choose_routed',
            f'{SYN} oifname "{lan}" goto choose_routed',
            f'{SYN} iifname "{UNWRAPPING_DEVICE}*" goto choose_routed',
            hook=f"filter hook forward priority {AFTER_FIREWALL}",
        )

    def _evicting(self) -> Iterator[str]:
        """TPROXY ends the TIME_WAIT that a SYN meets.

        The decoy, not being transparent, then does not get the SYN, which goes on as if nothing had
        been there.
        """
        yield chain("evict", (f.tproxy(self._ports[f.version].decoy) for f in self._families))
        evicting = self._marks.is_kind(Kind.EVICTING)
        yield chain(
            "gateway_evict",
            f"{evicting} jump evict",
            f"{evicting} drop",
            hook=f"filter hook prerouting priority {BEFORE_CONNTRACK - 2}",
        )

    def _diverting(self) -> Iterator[str]:
        marks, lan = self._marks, self._policy.config.gateway
        zone = f"ct zone set {CLIENT_ZONE}"
        divert = marks.setting(Kind.DIVERTED)
        # Twice, since replies to a masqueraded server leg find their socket only after NAT.
        yield from (chain("zone_client", zone), chain("zone_server"), chain("zone_remnant", zone))
        yield from self._by_socket("zone", BEFORE_CONNTRACK)
        for leg in ("client", "server"):
            yield chain(f"divert_{leg}", f"{TCP} {marks.is_own('socket')} jump check_{leg}", divert)
        yield chain("divert_remnant", divert)
        yield from self._by_socket("divert", AFTER_FIREWALL)
        yield chain(
            "gateway_out",
            f"{TCP} {marks.is_kind(Kind.CLIENT_LEG, Kind.ADMITTED_REMOTE, any_slot=True)} {zone}",
            f"{marks.is_kind(Kind.EVICTING, Kind.LOOPED)} notrack",
            # With one interface, a redirect would lead a client around us in mid-flow.
            f'oifname "{lan}" icmp type redirect drop',
            f'oifname "{lan}" icmpv6 type nd-redirect drop',
            hook=f"filter hook output priority {BEFORE_CONNTRACK}",
        )

    def _by_socket(self, name: str, priority: int) -> Iterator[str]:
        """Sorts the packets, and the ICMP errors, by the leg that they belong to."""
        # Sockets in SYN_RECV and TIME_WAIT show no mark, and have no `wildcard`. A handshake that
        # meets one is that of a new connection, which the kernel will not forward while the old
        # socket is there. Other transparent proxies have such sockets too.
        yield chain(
            f"{name}_unmarked",
            "socket wildcard <= 1 return",
            f"{SYN} goto evict",
            f"{SYN_ACK} {self._report(Event.BLOCKED)}",
            f"{SYN_ACK} return",
            self._each("{f.use} . meta iif @ways{v} goto " + name + "_remnant"),
            self._each("{f.reversed_use} . meta iif @ways{v} goto " + name + "_remnant"),
        )
        mask = self._marks.any_slot_mask
        legs = {Kind.CLIENT_LEG: "client"} | dict.fromkeys(SERVER_LEGS, "server")
        chains = (f"{self._marks.of(k) & mask:#x} : goto {name}_{leg}" for k, leg in legs.items())
        yield chain(
            f"gateway_{name}",
            "iif lo return",
            f"{_TCP_OR_ICMP} socket mark & {mask:#x} vmap {{ {', '.join(chains)} }}",
            f"{TCP} socket transparent 1 goto {name}_unmarked",
            # The rehearsal of a client's ACK has no socket.
            self._each(self._signed + " {f.ends} @held{v} goto " + name + "_remnant"),
            hook=f"filter hook prerouting priority {priority}",
        )

    def _keeping_to_ways(self) -> Iterator[str]:
        legs = {
            Kind.SERVER_LEG: "{f.use} . meta oif",
            Kind.CLIENT_LEG: "{f.reversed_use} . meta oif",
        }
        for kind, way in legs.items():
            keep = "update @ways{v} {{ " + way + " }}"
            yield chain(
                f"way_of_{kind.name.lower()}",
                self._each("{f.ends} @watched{v} " + self._report(Event.STUCK)),
                self._each(
                    "{f.ends} @trusted{v} " + keep + " delete @trusted{v} {{ {f.ends} }} return"
                ),
                self._each(way + " @ways{v} " + keep + " return"),
                self._each(
                    "{f.ends} != @doubted{v} add @doubted{v} {{ {f.ends} }} "
                    + self._report(Event.DOUBTED)
                ),
                "drop",
            )
        yield chain(
            "gateway_ways",
            "iif != 0 return",
            "tcp flags & syn == syn return",
            (f"{TCP} {self._marks.is_kind(kind)} goto way_of_{kind.name.lower()}" for kind in legs),
            hook=f"filter hook postrouting priority {BEFORE_CONNTRACK}",
        )

    def _auditing(self) -> Iterator[str]:
        """A leg's packets have the ends of those that arrive at the other leg."""
        sides = {
            "client": ("tcp sport", "{f.use}", Event.CLIENT_UNTRACKED),
            "server": ("tcp dport", "{f.reversed_use}", Event.SERVER_UNTRACKED),
        }
        verdicts = []
        for number, (leg, (port, use, untracked)) in enumerate(sides.items(), 1):
            flip = f"{port} set {port} ^ {_PORT_FLIP}"
            signed = signature(self._marks.slot) + number * SLOTS
            yield chain(
                f"check_{leg}",
                "tcp flags & (syn | rst) != 0 return",
                self._each("{f.ends} @watched{v} " + self._report(Event.HEARD)),
                self._each("{f.ends} @doubted{v} goto audit_" + leg),
                f"ct state new goto audit_{leg}",
                # Conntrack takes up no connection at its FIN.
                f"ct state invalid tcp flags & fin == fin {self._report(untracked)}",
            )
            yield chain(
                f"audit_{leg}",
                # Else a flowtable would adopt the connection, and forward it around us.
                f"{_SET_FIN} tcp urgptr set {signed} {flip} accept",
                "drop",
            )
            verdicts.append(
                f"tcp urgptr {signed} tcp flags & (fin | urg) == fin {flip} goto allowed_{leg}"
            )
            yield chain(
                f"allowed_{leg}",
                self._each("update @ways{v} {{ " + use + " . meta oif }}"),
                self._each(
                    "{f.ends} @doubted{v} delete @doubted{v} {{ {f.ends} }} "
                    + self._report(Event.ALLOWED)
                ),
                f"ct state new {self._report(untracked)}",
                "drop",
            )
        yield chain(
            "gateway_audit", verdicts, hook=f"filter hook forward priority {AFTER_FIREWALL + 1}"
        )
