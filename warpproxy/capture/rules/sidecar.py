"""The rules of --sidecar.

The application's packets for one of our sockets are *looped*: routed to lo, though addressed
elsewhere. No rule on the way out can look for the socket that a packet would reach, so they are
known in two ways, of which either is enough. A conntrack label outlives the process in an upgrade.
A set, which our legs' own packets keep fresh, outlives a flush or a timeout of conntrack.
"""

from collections.abc import Iterator

from warpproxy.capture.marks import Kind
from warpproxy.capture.packet_log import Event
from warpproxy.capture.rules.text import (
    AFTER_FIREWALL,
    BEFORE_CONNTRACK,
    BEFORE_SOURCE_NAT,
    LEGS,
    MANY,
    QUIET_FLOW_S,
    SYN,
    SYN_ACK,
    TCP,
    Rules,
    chain,
    expiring_set,
)

LOOPED_LABEL = 94

_SUPERSEDED_S = 5


class SidecarRules(Rules):
    def __iter__(self) -> Iterator[str]:
        for f in self._families:
            yield expiring_set(f"looped{f.version}", f.ends_type, QUIET_FLOW_S, MANY)
            yield expiring_set(f"superseded{f.version}", f.ends_type, _SUPERSEDED_S)
        yield chain("note_inherited", self._each("update @looped{v} {{ {f.ends} }}"), "drop")
        yield chain("note_watch", "drop")
        yield from self._holding()
        yield from self._looping()

    def _hold(self, event: Event) -> list[str]:
        return self._each("update @held{v} {{ {f.ends} }} " + self._log(event) + " drop")

    def _holding(self) -> Iterator[str]:
        to_hold = f"{self._marks.of(Kind.TO_HOLD):#x}"
        yield chain("hold_inbound", self._hold(Event.INBOUND))
        yield chain(
            "sidecar_syn_in",
            self._each("{f.reversed_ends} @looped{v} add @superseded{v} {{ {f.reversed_ends} }}"),
            # A mark says that other software routes its replies, or proxies it.
            "meta mark 0 goto choose_inbound",
        )
        yield chain(
            "sidecar_in",
            f"{SYN} iif != lo goto sidecar_syn_in",
            hook=f"filter hook input priority {AFTER_FIREWALL}",
        )
        yield chain("hold_outbound", self._noting_route(f"meta mark set {to_hold}"))
        yield chain(
            "sidecar_repeats",
            f"{SYN} meta mark 0 goto repeats",
            hook=f"filter hook output priority {BEFORE_CONNTRACK}",
        )
        # A socket that is bound to a device cannot be rerouted to us. Its SYN shows that, by not
        # being on lo now, and goes direct.
        yield chain("sidecar_held", self._hold(Event.OUTBOUND), "meta mark set 0")
        yield chain(
            "sidecar_rerouted",
            f"meta mark {to_hold} oif lo goto sidecar_held",
            f"meta mark {to_hold} meta mark set 0",
            hook=f"filter hook postrouting priority {BEFORE_SOURCE_NAT}",
        )

    def _looping(self) -> Iterator[str]:
        marks = self._marks
        label = f"ct label set {LOOPED_LABEL}"
        loop = f"meta mark set {marks.of(Kind.LOOPED):#x}"
        # With the set full, the handshake fails and the connection goes direct.
        for name, ends in (("admitted", "{f.ends}"), ("dialled", "{f.reversed_ends}")):
            noting = self._each("update @looped{v} {{ " + ends + " }} accept")
            yield chain(f"sidecar_{name}", label, noting, "drop")
        forget = self._each("delete @looped{v} {{ {f.ends} }}")
        yield chain(
            "sidecar_ours",
            f"{SYN} {marks.is_kind(Kind.ADMITTED_LOCAL)} goto sidecar_admitted",
            f"{SYN} {marks.is_kind(Kind.SERVER_LEG)} oif lo goto sidecar_dialled",
            (f"{marks.is_kind(Kind.RELEASED)} {rule}" for rule in forget),
            (
                f"oif lo {marks.is_kind(*LEGS, any_slot=True)} {rule}"
                for rule in self._each("update @looped{v} {{ {f.reversed_ends} }}")
            ),
        )
        # The ends of a flow that is over may come up again in a direct connection.
        yield chain("sidecar_syn_out", forget, "meta mark 0 oif != lo goto choose_outbound")
        yield chain(
            "sidecar_out",
            "meta l4proto != 6 return",
            f"{marks.is_any_proxys()} goto sidecar_ours",
            f"{marks.is_any_proxys('socket')} return",
            f"{SYN} goto sidecar_syn_out",
            (
                f"{SYN_ACK} {f.ends} @superseded{f.version} {rule}"
                for f, rule in zip(self._families, forget, strict=True)
            ),
            f"{TCP} ct label {LOOPED_LABEL} {loop} return",
            self._each("{f.ends} @looped{v} " + loop),
            hook=f"route hook output priority {AFTER_FIREWALL}",
        )
