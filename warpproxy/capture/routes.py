"""The policy routes that deliver marked packets to this host, whatever their destination.

    ip rule add pref P   fwmark DIVERTED iif lo goto P+2
    ip rule add pref P+1 fwmark LOCAL/MASK lookup TABLE
    ip rule add pref P+2 fwmark DIVERTED nop
    ip route add local default dev lo table TABLE features ecn

The first and third let rp_filter's reverse lookup pass over the second where src_valid_mark is on.
All three name TABLE, by which `cleanup` knows them under any layout of the marks.
Nothing here matches without our marks, so what kill -9 leaves behind does no harm.
"""

import contextlib
import socket
import struct
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network

from warpproxy.capture.marks import SLOTS, Kind, Marks
from warpproxy.capture.netlink import CREATE, DUMP, NETLINK_ROUTE, Netlink, attribute, attributes
from warpproxy.capture.segments import FAMILIES

_FIRST_TABLE = 947000
_USUAL_PRIORITY = 100
_RULE_COUNT = 3
_NEW_ROUTE, _DELETE_ROUTE, _GET_ROUTE = 24, 25, 26
_NEW_RULE, _DELETE_RULE, _GET_RULE = 32, 33, 34
_RULE_IIF, _RULE_GOTO, _RULE_PRIORITY, _RULE_MARK, _RULE_TABLE, _RULE_MASK = 3, 4, 6, 10, 15, 16
_LOOKUP, _GOTO, _NOP = 1, 2, 3
_ROUTE_DESTINATION, _ROUTE_OIF, _ROUTE_METRICS, _ROUTE_TABLE, _ROUTE_MARK = 1, 4, 8, 15, 16
_METRIC_FEATURES, _METRIC_ALGORITHM, _FEATURE_ECN = 12, 16, 1
_UNICAST = 1
# RTNLGRP_IPV4_RULE and RTNLGRP_IPV6_RULE.
_RULE_GROUPS = 1 << 7 | 1 << 18
_CHANGES_PER_CALL = 256
_LOCAL, _STATIC, _HOST_SCOPE, _LOOPBACK_INDEX = 2, 4, 254, 1
# rtmsg and fib_rule_hdr: family, prefix length, protocol, scope, and the type or action.
_HEADER = struct.Struct("=BB3xBBB4x")
#: Documentation addresses. Nothing for them leaves this host.
ELSEWHERE = {4: "203.0.113.254", 6: "2001:db8:ffff::fe"}


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("=I", value))


@dataclass(frozen=True)
class _Rule:
    message: bytes
    priority: int
    #: None for a rule that is not ours.
    slot: int | None
    mark: int
    mask: int


@dataclass(frozen=True)
class Route:
    network: IPv4Network | IPv6Network
    #: The interface's index, or 0 if there are several.
    device: int
    #: Its `congctl`, if it has one.
    algorithm: str


class Routes:
    """Each slot has its own, for each IP version. Changes raise OSError."""

    def __init__(self) -> None:
        self._netlink = Netlink(NETLINK_ROUTE)

    def install(self, marks: Marks, version: int) -> None:
        """Replaces what the slot had, ahead of the operator's own rules."""
        slot = marks.slot
        self.remove(slot, version)
        others = [rule.priority for rule in self._rules(version) if rule.slot is None]
        first = max(1, min([_USUAL_PRIORITY, *(p - _RULE_COUNT for p in others if p)]))
        diverted = _number(_RULE_MARK, marks.of(Kind.DIVERTED)) + _number(_RULE_MASK, marks.mask)
        local = _number(_RULE_MARK, marks.own | marks.local_bit)
        rules = (
            (_GOTO, diverted + attribute(_RULE_IIF, b"lo\0") + _number(_RULE_GOTO, first + 2)),
            (_LOOKUP, local + _number(_RULE_MASK, marks.own_mask | marks.local_bit)),
            (_NOP, diverted),
        )
        asking_ecn = attribute(_ROUTE_METRICS, _number(_METRIC_FEATURES, _FEATURE_ECN))
        self._netlink.request(_NEW_ROUTE, _local_route(slot, version) + asking_ecn, CREATE)
        for priority, (action, selector) in enumerate(rules, first):
            header = _HEADER.pack(FAMILIES[version], 0, 0, 0, action)
            body = header + selector + _number(_RULE_PRIORITY, priority)
            body += _number(_RULE_TABLE, _FIRST_TABLE + slot)
            self._netlink.request(_NEW_RULE, body, CREATE)

    def deliver_locally(self, marks: Marks, version: int) -> bool:
        """Whether they work. A network manager may delete them, and a VPN may get ahead of them."""
        address = socket.inet_pton(FAMILIES[version], ELSEWHERE[version])
        return self.is_local(address, marks.of(Kind.LOOPED))

    def are_overtaken(self, slot: int, version: int) -> bool:
        """Whether there is another's rule ahead of ours, and room ahead of that.

        It may take only some destinations, as one of wg-quick's does, and so pass a trial.
        """
        rules = self._rules(version)
        ours = min((rule.priority for rule in rules if rule.slot == slot), default=0)
        others = [rule.priority for rule in rules if rule.slot is None and rule.priority]
        return _RULE_COUNT < min(others, default=0) < ours + _RULE_COUNT

    def is_local(self, address: bytes, mark: int = 0) -> bool:
        body = _HEADER.pack(FAMILIES[4 if len(address) == 4 else 6], 8 * len(address), 0, 0, 0)
        body += attribute(_ROUTE_DESTINATION, address) + _number(_ROUTE_MARK, mark)
        try:
            (route,) = self._netlink.request(_GET_ROUTE, body)
        except OSError:
            return False
        return bool(_HEADER.unpack_from(route)[-1] == _LOCAL)

    def remove(self, slot: int, version: int) -> None:
        # The route first: the rules are how `cleanup` finds a slot.
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            self._netlink.request(_DELETE_ROUTE, _local_route(slot, version))
        for rule in self._rules(version):
            if rule.slot == slot:
                with contextlib.suppress(FileNotFoundError):
                    self._netlink.request(_DELETE_RULE, rule.message)

    def slots(self, version: int) -> set[int]:
        """Those that have rules."""
        return {rule.slot for rule in self._rules(version) if rule.slot is not None}

    def foreign_mark_tests(self, version: int) -> set[tuple[int, int]]:
        """The mask and the value of each `fwmark` in other software's rules."""
        return {(r.mask, r.mark) for r in self._rules(version) if r.slot is None and r.mask}

    def unicast(self, version: int) -> list[Route]:
        """Those of every table."""
        family, found = FAMILIES[version], []
        for message in self._netlink.request(_GET_ROUTE, _HEADER.pack(family, 0, 0, 0, 0), DUMP):
            route_family, prefix_length, _, _, kind = _HEADER.unpack_from(message)
            if (route_family, kind) == (family, _UNICAST):
                parts = attributes(message[_HEADER.size :])
                start = parts.get(_ROUTE_DESTINATION, bytes(4 if version == 4 else 16))
                (device,) = struct.unpack("=I", parts.get(_ROUTE_OIF, bytes(4)))
                name = attributes(parts.get(_ROUTE_METRICS, b"")).get(_METRIC_ALGORITHM, b"")
                algorithm = name.rstrip(b"\0").decode(errors="replace")
                found.append(Route(ip_network((start, prefix_length)), device, algorithm))
        return found

    def _rules(self, version: int) -> list[_Rule]:
        family = FAMILIES[version]
        rules = []
        for message in self._netlink.request(_GET_RULE, _HEADER.pack(family, 0, 0, 0, 0), DUMP):
            found = attributes(message[_HEADER.size :])
            priority, mark, mask, table = (
                struct.unpack("=I", found.get(kind, bytes(4)))[0]
                for kind in (_RULE_PRIORITY, _RULE_MARK, _RULE_MASK, _RULE_TABLE)
            )
            # A kernel without IPv6 answers with the rules of every family.
            if message[0] == family:
                rules.append(_Rule(message, priority, _slot_of(mark, table), mark, mask))
        return rules

    def close(self) -> None:
        self._netlink.close()


class RuleChanges:
    """Tells when to list the routing rules again, of which a host may have thousands."""

    def __init__(self) -> None:
        self._netlink = Netlink(NETLINK_ROUTE)
        self._netlink.socket.bind((0, _RULE_GROUPS))

    def have_come(self) -> bool:
        """Since the last call."""
        for count in range(_CHANGES_PER_CALL):
            try:
                self._netlink.receive()
            except BlockingIOError:
                return count > 0
            except OSError:
                pass  # So many that some were lost.
        return True

    def close(self) -> None:
        self._netlink.close()


def _slot_of(mark: int, table: int) -> int | None:
    if table - _FIRST_TABLE in range(SLOTS):
        return table - _FIRST_TABLE
    # Earlier versions, which had only the default marks, named the table in one rule of the three.
    slot = mark >> 16 & SLOTS - 1
    return slot if not table and mark == Marks(slot).of(Kind.DIVERTED) else None


def _local_route(slot: int, version: int) -> bytes:
    return (
        _HEADER.pack(FAMILIES[version], 0, _STATIC, _HOST_SCOPE, _LOCAL)
        + _number(_ROUTE_TABLE, _FIRST_TABLE + slot)
        + _number(_ROUTE_OIF, _LOOPBACK_INDEX)
    )
