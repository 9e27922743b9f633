from collections.abc import Sequence
from mmap import mmap
from typing import Self, TypeAlias

_Rule: TypeAlias = tuple[bytes, bytes, int, int, int, int, bool, int]

LAYOUT: int
FIRST_LEG_PORT: int
MOST_INSTANCES: int
ETHERTYPE_HELD: int
LEG_NETWORK: int
LEG_BITS: int
LEASE_S: float
OUTCOME_COUNT: int

def pack_interface(link_bytes: int, mtu: int, is_wanted: bool, is_port: bool) -> bytes: ...
def pack_rule(fields: _Rule) -> bytes: ...

class Tables:
    is_drained: bool
    def __new__(cls, settings: mmap, rules: mmap, flows: mmap) -> Self: ...
    def identify(self, leg_port: int, peer_seed: int) -> None: ...
    def configure(
        self,
        *,
        is_sidecar: bool,
        unwraps_gtp: bool,
        own_mark: int,
        holdout_ratio: float,
        most_flows: int,
        most_delay_ms: int,
    ) -> None: ...
    def renew(self, *, is_open: bool) -> None: ...
    @property
    def leg_port(self) -> int: ...
    @property
    def flow_count(self) -> int: ...
    @property
    def most_flows(self) -> int: ...
    def set_rules(self, sections: Sequence[Sequence[_Rule]]) -> None:
        """All at once. A rule that was there before remembers that it has matched."""

    def matched_rules(self) -> set[tuple[int, _Rule]]:
        """Each with the number of its section."""

    def peer_of(self, leg_address: int) -> tuple[bytes, int] | None:
        """The real address that a leg faces, mapped into IPv6, and the handshake's RTT in us."""
    def renew_windows(self) -> None:
        """Without this for LEASE_S, the kernel narrows no window."""

    def announced_downloads(self) -> set[int]:
        """The keys of flows whose far ends have been busy since the last call."""

    def download_ends(self, key: int) -> tuple[bytes, bytes, tuple[int, int], int, int] | None:
        """The near and far address, the ports, the handshake's RTT in us, and the MSS."""

    def download_counts(self, key: int) -> tuple[int, int, int, int] | None:
        """Bytes, round trips and pauses, which wrap at 2^32, and the last RTT in us."""

    def set_window(self, key: int, window_bytes: float) -> None:
        """0 is no limit."""
