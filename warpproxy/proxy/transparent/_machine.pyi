from collections.abc import Mapping
from typing import Protocol, Self, final, type_check_only

from warpproxy.relay._engine import Engine

#: The C functions of _machine.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]

@type_check_only
class Listener(Protocol):
    def failed(self, syn: bytes, fault: int, is_wide: bool) -> None: ...
    def saw_flow(self, event: int, packet: bytes, mark: int, into: int, out_of: int) -> None: ...
    def became_full(self, is_late: bool) -> None: ...
    def has_room_again(self) -> None: ...
    def algorithm_refused(self, error: int) -> None: ...

@final
class Machine:
    def __new__(
        cls,
        engine: Engine,
        listener: Listener,
        wiring: Mapping[str, object],
        lan: bytes,
        secret: int,
    ) -> Self:
        """`wiring` has the fields of `Wiring`. Its descriptors are borrowed."""
