"""Loads the eBPF onlooker, and owns its socket and its maps."""

import struct
from collections.abc import Collection
from contextlib import ExitStack
from ipaddress import IPv6Address
from itertools import islice

from warpproxy.bpf.loader import BpfObject, read_image, refusal
from warpproxy.capture import links, policy
from warpproxy.capture._tables import pack_rule
from warpproxy.capture.netlink import NETLINK_ROUTE, Netlink
from warpproxy.config import Config
from warpproxy.errors import explaining
from warpproxy.watch.counts import MOST_PEERS, Counts, Direction

# `struct counts` and `struct policy` of ext/bpf/watch.
_COUNTS = struct.Struct(f"={len(Counts._fields)}Q")
_POLICY = struct.Struct("=4I")
_INDEX = struct.Struct("=I")


class Tap(ExitStack):
    """Raises WarpproxyError. It counts nothing before `set_policy` and `find_devices`."""

    def __init__(self) -> None:
        super().__init__()
        self._policy_number = 0
        self._devices: set[int] = set()
        with ExitStack() as stack:
            try:
                image = read_image(__package__, "watch.bpf.o")
                self._programs = stack.enter_context(BpfObject(image))
                self._programs.load()
            except OSError as error:
                raise refusal(error, "the eBPF program that watches") from None
            with explaining("watch the packets", "grant CAP_NET_RAW, and allow AF_PACKET sockets"):
                self._programs.tap("watch")
            self.push(stack.pop_all())

    def set_policy(self, config: Config, own_ports: Collection[int]) -> None:
        sections = policy.rules(config, own_ports, ())
        bypass = sections[policy.Section.BYPASS]
        rules = bypass + sections[policy.Section.ACCELERATE]
        table = self._programs.map("watch_rules")
        for index, rule in enumerate(rules):
            table.update(_INDEX.pack(index), pack_rule(rule))
        # With a new number, each connection is held against the rules again.
        self._policy_number += 1
        packed = _POLICY.pack(self._policy_number, config.capture.sidecar, len(bypass), len(rules))
        self._programs.map("watch_policy").update(_INDEX.pack(0), packed)

    def find_devices(self, lans: Collection[str]) -> list[str]:
        """Watches where the splice would be, and returns the names."""
        with Netlink(NETLINK_ROUTE) as netlink:
            wanted = links.to_capture_at(links.list_links(netlink), lans)
        table = self._programs.map("watch_devices")
        found = {link.index: link.name for link in wanted[: table.entries]}
        for index in self._devices - found.keys():
            table.discard(_INDEX.pack(index))
        for index in found.keys() - self._devices:
            table.update(_INDEX.pack(index), b"\1")
        self._devices = set(found)
        return list(found.values())

    def take(self) -> dict[str, dict[Direction, Counts]]:
        """By peer, what was counted since the last call."""
        table, second = self._programs.map("watch_peers"), {}
        for key in set(islice(table.keys(), MOST_PEERS)):
            if record := table.pop(key):
                address = IPv6Address(key)
                counts = (Counts(*each) for each in _COUNTS.iter_unpack(record))
                second[str(address.ipv4_mapped or address)] = dict(
                    zip(Direction, counts, strict=True)
                )
        return second
