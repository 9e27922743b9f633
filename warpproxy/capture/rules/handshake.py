"""What both modes do between choosing a SYN and accepting its connection."""

from collections.abc import Iterator

from warpproxy.capture.marks import Kind
from warpproxy.capture.packet_log import Event
from warpproxy.capture.rules.text import (
    AFTER_FIREWALL,
    BEFORE_CONNTRACK,
    FIRST_NAT,
    SERVER_LEGS,
    SYN,
    SYN_ACK,
    TCP,
    Rules,
    chain,
    expiring_set,
)

#: Under a second, so that a SYN held by a proxy that hangs goes direct when it is first resent.
LEASE_S = 0.9
#: For how long a client's repeats of a held SYN are dropped, unless the proxy settles it sooner.
HELD_WHILE_DIALLING_S = 4
HELD_WHILE_ADMITTING_S = 20
AVOID_S = {
    Kind.NOTE_AVOID_PORT: 60,
    Kind.NOTE_AVOID_CLIENT: 60,
    Kind.NOTE_AVOID_SOURCE: 60,
    Kind.NOTE_AVOID_HOST: 300,
}
#: The comment of the rule that counts the SYNs whose marks we cannot carry.
MARK_CLASH = "marked in capture.mark_mask"

_ROUTE_S = 5
_ADMITTING_S = 1
# Also how late a change may be seen: nftables 1.0.6 keeps only part of an IPv6 DSCP in a key.
_CLASS_REPORT_S = 2
_CLASSED_S = 3600
_DECRYPTED_IPV6 = "meta nfproto ipv6 meta ipsec exists"
# Expected, confirmed (an earlier copy went direct), DNAT, and watched by a helper such as FTP's.
_NOT_OURS_TO_TAKE = 0x1 | 0x8 | 0x20 | 0x2000
# MD5, TCP-AO and Multipath TCP do not survive a split.
_END_TO_END_OPTIONS = (19, 29, 30)
_ADMITTED = (Kind.ADMITTED_REMOTE, Kind.ADMITTED_LOCAL)
#: For each note that bypasses: its set, the set's type, and the key in a client's SYN.
_AVOIDED = {
    Kind.NOTE_AVOID_HOST: ("hosts", "{f.address_type}", "{f.ip} daddr"),
    Kind.NOTE_AVOID_SOURCE: ("sources", "{f.address_type}", "{f.ip} saddr"),
    Kind.NOTE_AVOID_PORT: ("ports", "{f.address_type} . inet_service", "{f.service}"),
    Kind.NOTE_AVOID_CLIENT: (
        "clients",
        "{f.address_type} . {f.address_type} . inet_service",
        "{f.use}",
    ),
}


class HandshakeRules(Rules):
    def __iter__(self) -> Iterator[str]:
        yield from self._sets()
        yield from self._notes()
        yield from self._choosing()
        yield from self._arriving()
        yield from self._leaving()
        yield from self._keeping_addresses()
        yield from self._traffic_classes()

    def _sets(self) -> Iterator[str]:
        # The lease has two parts. `alive`: the proxy runs. `open`: it takes new connections.
        yield expiring_set("alive", "nf_proto", LEASE_S, size=1024)
        yield expiring_set("open", "nf_proto", LEASE_S, size=1024)
        for f in self._families:
            yield expiring_set(f"held{f.version}", f.ends_type, HELD_WHILE_DIALLING_S)
            # Of those. In a handover both tables may note a SYN as held, though only one gets it.
            yield expiring_set(f"admitting{f.version}", f.ends_type, _ADMITTING_S)
            route = f"{f.address_type} . {f.address_type} . iface_index . {f.address_type}"
            yield expiring_set(f"routes{f.version}", route, _ROUTE_S)
            for note, (name, key_type, _) in _AVOIDED.items():
                yield expiring_set(
                    f"avoided_{name}{f.version}", key_type.format(f=f), AVOID_S[note]
                )

    def _notes(self) -> Iterator[str]:
        notes = {
            Kind.NOTE_OPEN: ["update @alive { meta nfproto } update @open { meta nfproto }"],
            Kind.NOTE_ALIVE: ["update @alive { meta nfproto }", "delete @open { meta nfproto }"],
            Kind.NOTE_SETTLED: self._each("delete @held{v} {{ {f.ends} }}"),
        }
        for note, (name, _, key) in _AVOIDED.items():
            notes[note] = self._each("update @avoided_" + name + "{v} {{ " + key + " }}")
        yield from (chain(note.name.lower(), rules, "drop") for note, rules in notes.items())
        # Each mode has its own chains for the last two.
        kinds = (*notes, Kind.NOTE_INHERITED, Kind.NOTE_WATCH)
        chains = ", ".join(f"{self._marks.of(k):#x} : goto {k.name.lower()}" for k in kinds)
        yield chain(
            "notes_out",
            f"{self._marks.is_local()} meta mark vmap {{ {chains} }}",
            hook=f"filter hook output priority {BEFORE_CONNTRACK - 100}",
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
            f'meta mark & {self._marks.mask:#x} != 0 counter return comment "{MARK_CLASH}"',
        ]
        for name, _, key in _AVOIDED.values():
            unfit += self._each(key + " @avoided_" + name + "{v} return")
        for direction in self._policy.directions:
            # The copy that we admit would fail the IPsec policy, which only IPv4 waives on lo.
            decrypted = "" if direction is Event.OUTBOUND else _DECRYPTED_IPV6 + " return"
            yield chain(f"choose_{direction}", unfit, decrypted, f"goto policy_{direction}")

    def _arriving(self) -> Iterator[str]:
        """Other software may change a mark on its way in, so our SYN is known by its ends."""
        # Before conntrack, where a repeat would disturb the entry of our own SYN.
        yield chain("repeat", self._report(Event.REPEATED), "drop")
        yield chain("repeats", self._each("{f.ends} @held{v} meta nfproto @alive goto repeat"))
        yield chain(
            "handshakes_in",
            f"{SYN} iif != lo goto repeats",
            self._each("tcp flags & rst == rst {f.ends} @held{v} " + self._report(Event.RESET)),
            hook=f"filter hook prerouting priority {BEFORE_CONNTRACK - 1}",
        )
        yield chain(
            "admit",
            (
                f"update @held{f.version} {{ {f.ends} timeout {HELD_WHILE_ADMITTING_S}s }}"
                for f in self._families
            ),
            (f"{f.tproxy(self._ports[f.version].listener)} accept" for f in self._families),
            "drop",
        )
        yield chain(
            "handshakes_listener",
            self._each("iif lo " + SYN + " {f.ends} @held{v} {f.ends} @admitting{v} goto admit"),
            hook=f"filter hook prerouting priority {AFTER_FIREWALL - 1}",
        )
        # A SYN-ACK of ours that has passed all of the host's rules. A rehearsal ends here.
        yield chain(
            "answered",
            self._each("{f.reversed_ends} @held{v} " + self._log(Event.ANSWERED)),
            f"{self._signed} drop",
        )
        yield chain(
            "rehearsing",
            f"iif lo {SYN} {self._log(Event.REHEARSED)} drop",
            self._each("iif != lo {f.ends} @held{v} " + self._log(Event.REHEARSED) + " drop"),
        )
        yield chain(
            "handshakes_arrived",
            f"{self._signed} jump rehearsing",
            "tcp flags & syn == 0 return",
            f"{SYN_ACK} {self._marks.is_kind(*SERVER_LEGS, on='socket')} "
            f"limit rate 50000/second burst 5000 packets {self._log(Event.GREETED)}",
            f"iif lo {SYN_ACK} goto answered",
            hook=f"filter hook input priority {AFTER_FIREWALL}",
        )

    def _leaving(self) -> Iterator[str]:
        marks = self._marks

        def turning(kind: Kind, into: Kind) -> str:
            change = marks.of(kind) ^ marks.of(into)
            sent = marks.is_kind(kind, on="socket")
            return f"{TCP} {sent} meta mark set socket mark ^ {change:#x} return"

        # Other software may have overwritten the mark. Only a sidecar's answer to a remote client
        # is the host's own traffic, which it may route as it likes. A tunnel's outer packet still
        # names the inner socket, and is told from it by not being TCP.
        admitted = marks.is_kind(*_ADMITTED, on="socket")
        restore = "meta mark set socket mark"
        staying = "" if self._policy.config.gateway else "oif lo"
        yield chain(
            "handshakes_out",
            f"{marks.is_own('socket')} goto restore_mark",
            hook=f"route hook output priority {AFTER_FIREWALL - 1}",
        )
        yield chain(
            "restore_mark",
            f"{TCP} {marks.is_kind(Kind.SERVER_LEG, on='socket')} {restore} return",
            f"{TCP} {staying} {marks.is_kind(Kind.CLIENT_LEG, on='socket')} {restore} return",
            turning(Kind.RELEASING, Kind.RELEASED),
            turning(Kind.ASKING_ECN, Kind.SERVER_LEG),
            (f"{admitted} update @admitting{f.version} {{ {f.ends} }}" for f in self._families),
            f"{marks.is_local('socket')} {restore}",
        )
        # Routing by incoming interface or user does not apply to our SYN. It must not leave by
        # another way than the one that the firewall allowed, such as around a VPN.
        yield chain(
            "same_way_out",
            "oif lo return",
            f"meta mark != {marks.of(Kind.TO_HOLD):#x} {marks.is_local()} drop",
            f"{SYN} {marks.is_kind(Kind.SERVER_LEG, Kind.RELEASED)} goto our_syn",
            hook=f"filter hook postrouting priority {BEFORE_CONNTRACK}",
        )
        yield chain(
            "our_syn",
            self._each("{f.route} != @routes{v} " + self._log(Event.ASTRAY) + " drop"),
            f"{marks.is_kind(Kind.SERVER_LEG)} {self._log(Event.DIALLED)}",
        )
        yield chain(
            "handshakes_left",
            f"{SYN_ACK} iif 0 oif != lo goto answered",
            hook=f"filter hook postrouting priority {AFTER_FIREWALL}",
        )

    def _keeping_addresses(self) -> Iterator[str]:
        """Mapping an address to itself keeps the operator's NAT rules off our copies of a SYN.

        The client's has passed them already. Only their source NAT on the way out applies.
        """
        marks = self._marks
        copies = marks.is_kind(
            *_ADMITTED, *SERVER_LEGS, Kind.CLIENT_LEG, Kind.RELEASING, on="socket"
        )
        yield chain(
            "keep_destination",
            (f"{TCP} {copies} dnat {f.ip} to {f.ip} daddr" for f in self._families),
            hook=f"nat hook output priority {FIRST_NAT}",
        )
        yield chain(
            "keep_source",
            (
                f"{ours} snat {f.ip} to {f.ip} saddr"
                for ours in (f"oif lo {marks.is_own()}", f"{TCP} {marks.is_kind(Kind.CLIENT_LEG)}")
                for f in self._families
            ),
            hook=f"nat hook postrouting priority {FIRST_NAT}",
        )

    def _traffic_classes(self) -> Iterator[str]:
        """Reports a leg's DSCP when it changes, and now and then, in case it has changed back."""
        report = f"{self._marks.is_own('socket')} {self._report(Event.CLASSED)}"
        rules = []
        for f in self._families:
            version = f.version
            yield expiring_set(f"reported{version}", f"{f.ends_type} . dscp", _CLASS_REPORT_S)
            yield expiring_set(f"classed{version}", f.ends_type, _CLASSED_S)
            classed = f"{f.ends} . {f.ip} dscp"
            rules += [
                f"{f.ip} dscp != 0 {classed} != @reported{version} {report} "
                f"add @reported{version} {{ {classed} }} update @classed{version} {{ {f.ends} }}",
                f"{f.ip} dscp 0 {f.ends} @classed{version} {report} "
                f"delete @classed{version} {{ {f.ends} }}",
            ]
        yield chain("classes", rules, hook=f"filter hook prerouting priority {AFTER_FIREWALL - 2}")
