"""The policy routes that deliver marked packets to this host, whatever their destination.

    ip rule add pref P   fwmark DIVERTED iif lo goto P+2
    ip rule add pref P+1 fwmark LOCAL/MASK lookup TABLE
    ip rule add pref P+2 fwmark DIVERTED nop
    ip route add local default dev lo table TABLE

The first and third let rp_filter's reverse lookup pass over the second where src_valid_mark is on.
Nothing here matches without our marks, so what kill -9 leaves behind does no harm.
"""

import contextlib
import socket
import struct
from dataclasses import dataclass

from warpproxy.capture import marks
from warpproxy.capture.marks import Kind
from warpproxy.capture.netlink import CREATE, DUMP, NETLINK_ROUTE, Netlink, attribute, attributes
from warpproxy.capture.segments import FAMILIES

_FIRST_TABLE = 947000
_USUAL_PRIORITY = 100
_RULE_COUNT = 3
_NEW_ROUTE, _DELETE_ROUTE, _GET_ROUTE = 24, 25, 26
_NEW_RULE, _DELETE_RULE, _GET_RULE = 32, 33, 34
_RULE_IIF, _RULE_GOTO, _RULE_PRIORITY, _RULE_MARK, _RULE_TABLE, _RULE_MASK = 3, 4, 6, 10, 15, 16
_LOOKUP, _GOTO, _NOP = 1, 2, 3
_ROUTE_DESTINATION, _ROUTE_OIF, _ROUTE_TABLE, _ROUTE_MARK = 1, 4, 15, 16
_LOCAL, _STATIC, _HOST_SCOPE, _LOOPBACK_INDEX = 2, 4, 254, 1
# rtmsg and fib_rule_hdr: family, prefix length, protocol, scope, and the type or action.
_HEADER = struct.Struct("=BB3xBBB4x")
# Documentation addresses. They are only looked up: nothing is sent to them.
_ELSEWHERE = {4: "203.0.113.254", 6: "2001:db8:ffff::fe"}


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("=I", value))


@dataclass(frozen=True)
class _Rule:
    message: bytes
    priority: int
    #: None for a rule that is not ours.
    slot: int | None


class Routes:
    """Each slot has its own, for each IP version. Changes raise OSError."""

    def __init__(self) -> None:
        self._netlink = Netlink(NETLINK_ROUTE)

    def install(self, slot: int, version: int) -> None:
        """Replaces what the slot had, ahead of the operator's own rules."""
        self.remove(slot, version)
        others = [rule.priority for rule in self._rules(version) if rule.slot is None]
        first = max(1, min([_USUAL_PRIORITY, *(p - _RULE_COUNT for p in others if p)]))
        diverted = _number(_RULE_MARK, marks.mark(slot, Kind.DIVERTED))
        local = marks.mark(slot, marks.LOCAL_BIT)
        rules = (
            (_GOTO, diverted + attribute(_RULE_IIF, b"lo\0") + _number(_RULE_GOTO, first + 2)),
            (
                _LOOKUP,
                _number(_RULE_MARK, local)
                + _number(_RULE_MASK, 0xFFFF_0000 | marks.LOCAL_BIT)
                + _number(_RULE_TABLE, _FIRST_TABLE + slot),
            ),
            (_NOP, diverted),
        )
        self._netlink.request(_NEW_ROUTE, _local_route(slot, version), CREATE)
        for priority, (action, selector) in enumerate(rules, first):
            header = _HEADER.pack(FAMILIES[version], 0, 0, 0, action)
            body = header + selector + _number(_RULE_PRIORITY, priority)
            self._netlink.request(_NEW_RULE, body, CREATE)

    def deliver_locally(self, slot: int, version: int) -> bool:
        """Whether they work. A network manager may delete them, and a VPN may get ahead of them."""
        address = socket.inet_pton(FAMILIES[version], _ELSEWHERE[version])
        return self.is_local(address, marks.mark(slot, Kind.LOOPED))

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

    def _rules(self, version: int) -> list[_Rule]:
        family = FAMILIES[version]
        rules = []
        for message in self._netlink.request(_GET_RULE, _HEADER.pack(family, 0, 0, 0, 0), DUMP):
            found = attributes(message[_HEADER.size :])
            priority, mark = (
                struct.unpack("=I", found.get(kind, bytes(4)))[0]
                for kind in (_RULE_PRIORITY, _RULE_MARK)
            )
            # A kernel without IPv6 answers with the rules of every family.
            if message[0] == family:
                rules.append(_Rule(message, priority, marks.slot_of(mark)))
        return rules

    def close(self) -> None:
        self._netlink.close()


def _local_route(slot: int, version: int) -> bytes:
    return (
        _HEADER.pack(FAMILIES[version], 0, _STATIC, _HOST_SCOPE, _LOCAL)
        + _number(_ROUTE_TABLE, _FIRST_TABLE + slot)
        + _number(_ROUTE_OIF, _LOOPBACK_INDEX)
    )
