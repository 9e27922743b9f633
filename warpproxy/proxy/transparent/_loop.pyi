from collections.abc import Iterable, Mapping
from typing import Self, TypeAlias, final

from warpproxy.proxy.transparent._machine import Machine

_Ends: TypeAlias = tuple[bytes, int, bytes, int]

@final
class Loop:
    def __new__(cls, machine: Machine, event_names: Iterable[bytes]) -> Self: ...
    def run(self) -> None:
        """Be the thread until `stop`."""

    def stop(self) -> None: ...
    def release(self) -> None:
        """Close its descriptors, once `run` has returned."""

    def renew(self, terms: Mapping[str, object]) -> bool:
        """Takes the fields of `Terms`. Returns whether the last lease had lapsed."""

    def end_all(self) -> None:
        """Unanswered SYNs go direct, and the rest are abandoned."""

    def __enter__(self) -> None:
        """Keeps the thread still, and so from giving a descriptor's number to another leg."""

    def __exit__(self, *_error: object) -> None: ...
    def take_captures(self) -> list[tuple[int, int, _Ends, int, _Ends, float]]:
        """Since the last call, less those known to have ended: direction, two legs, and time."""

    @property
    def held_count(self) -> int: ...
    @property
    def is_full(self) -> bool: ...
    @property
    def outcomes(self) -> list[int]: ...
